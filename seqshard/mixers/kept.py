"""What a checkpointed layer keeps from its first run, so that its second does not compute it again."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor


class Keeper(Protocol):
    """One checkpointed call of a layer. Its second run gets the results of the first, in the same order."""

    def keep_choice(self, choose: Callable[[], Tensor]) -> Tensor: ...

    def keep_attention(self, attend: Callable[[], Tensor], draws_on: torch.device | None) -> Tensor: ...


KEEPER: ContextVar[Keeper | None] = ContextVar("seqshard_keeper", default=None)


def kept_choice(choose: Callable[[], Tensor]) -> Tensor:
    """For what is small, costly and has no gradient. It is kept with any checkpointing, if the mixer `keeps_choice`."""
    keeper = KEEPER.get()
    return choose() if keeper is None else keeper.keep_choice(choose)


def kept_attention(attend: Callable[[], Tensor], draws_on: torch.device | None) -> Tensor:
    """Kept under `keep_attention`, with all that it saves for backward. It may have dropout on that device."""
    keeper = KEEPER.get()
    return attend() if keeper is None else keeper.keep_attention(attend, draws_on)
