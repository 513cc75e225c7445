"""Run a model in the middle of its training, and leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, where `train()` would give them all the same."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def reshard(model: nn.Module, *hook_arguments: Any) -> None:
    """A forward without a backward leaves FSDP2's root whole, and so it would miss the next optimizer step."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
