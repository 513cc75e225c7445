"""The trivial kernel that `check_triton` launches. It has a module of its own, as Triton need not be installed."""

import torch
import triton
import triton.language as tl

from seqshard.parallel.devices import on_device


@triton.jit
def _store_one(target: tl.tensor) -> None:
    tl.store(target, 1.0)


def launch(device: torch.device) -> None:
    with on_device(device):
        _store_one[(1,)](torch.empty(1, dtype=torch.float32, device=device))
