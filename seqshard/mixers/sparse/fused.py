"""Whether sparse attention's Triton kernels serve a call."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from seqshard.notices import say_once
from seqshard.parallel.triton_check import check_triton


def fused_kernels(name: str, first: Tensor, *others: Any, obstacle: str | None = None) -> Any:
    """That module of this folder, or None if plain torch must run. The arguments are those of its `obstacle`."""
    if not first.is_cuda:
        return None
    if not find_spec("triton"):
        obstacle = "Triton is not installed. Install the version that this torch asks for"
    if obstacle is None:
        kernels = import_module(f"seqshard.mixers.sparse.{name}")
        if (obstacle := kernels.obstacle(first, *others)) is None:
            check_triton(first.device, otherwise="uninstall it, and sparse attention runs slowly in plain torch")
            return kernels
    say_once(f"Sparse attention runs in plain torch, which is slower than its Triton kernels, as {obstacle}.")
    return None
