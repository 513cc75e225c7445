"""The work and the transfers that a dry run records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb
from typing import NamedTuple

import numpy as np


class Transfer(NamedTuple):
    """An all-to-all."""

    sent: np.ndarray
    """Bytes, to each rank of the SP group."""
    received: np.ndarray


class Wait(NamedTuple):
    """For the transfer with this place among the events."""

    place: int


Event = int | Transfer | Wait
"""A number is the FLOPs of an attention kernel."""


class Routed(NamedTuple):
    """A call of a layer's routed experts."""

    tokens: int
    experts: int
    top_k: int
    row_bytes: int
    """Of one token's states."""

    def rows_for_a_rank(self, ep: int) -> float:
        """The tokens that choose any of its experts, if all choices are equally likely."""
        missed = comb(self.experts - self.experts // ep, self.top_k) / comb(self.experts, self.top_k)
        return self.tokens * (1 - missed)


class Usage(NamedTuple):
    """One part's forward or backward. Its bytes count from those that were alive when it began."""

    peak: int = 0
    kept: int = 0
    matmul_flops: int = 0
    attention_bytes: int = 0
    """What the kernels save."""
    events: Sequence[Event] = ()
    indexer_flops: int = 0
    routed: Sequence[Routed] = ()
    dispatched: int = 0
    """The bytes for each rank of the EP group, if the routing is even."""
    beside_experts: tuple[int, int] = (0, 0)
    """`peak` and `kept`, without what is as large as the experts' weights, and so shrinks with ep."""

    def at_a_larger_ep(self) -> "Usage":
        """No more than it would take there, where only more rows arrive."""
        return self._replace(peak=self.beside_experts[0], kept=self.beside_experts[1])


@dataclass
class Meter:
    """The work that the real kernels and collectives would have done."""

    events: list[Event] = field(default_factory=list)
    """In the order of the code, which tells what overlaps."""
    attention_bytes: int = 0
    indexer_flops: int = 0
    """An indexer scores once in a step, as it has no backward and its choice is kept."""
    routed: list[Routed] = field(default_factory=list)
    dispatched: int = 0
