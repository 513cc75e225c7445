"""Deal work out to the SP ranks, and bring its results to the ranks that hold their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapreplace

import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh


def distribute_by_cost(costs: Sequence[float], ranks: int) -> list[int]:
    """The rank of each job: the costliest first, each to the rank with the least so far."""
    loads = [(0.0, rank) for rank in range(ranks)]
    dealt = [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        load, dealt[job] = loads[0]
        heapreplace(loads, (load + costs[job], dealt[job]))
    return dealt


@dataclass(frozen=True, eq=False)
class RowExchange:
    """One all-to-all for rows that each belong to a token, but are made on any rank."""

    mesh: Mesh
    sent: list[int]
    received: list[int]
    order: Tensor
    """Sorts the rows that arrive, which come by sender, by token."""
    places: Tensor
    """Which of this rank's tokens get a row, ascending."""

    @classmethod
    def plan(cls, tokens: Tensor, makers: Tensor, layout: Layout) -> "RowExchange":
        """`tokens` ascend through the real tokens, and SP rank `makers[i]` makes the row of `tokens[i]`."""
        rank, size, device = layout.mesh.sp_rank, layout.mesh.sp_size, layout.slots.device
        holders = torch.bucketize(tokens, torch.tensor(layout.counts.real).cumsum(0), right=True)
        senders = makers[holders == rank]
        return cls(
            mesh=layout.mesh,
            sent=holders[makers == rank].bincount(minlength=size).tolist(),
            received=senders.bincount(minlength=size).tolist(),
            order=send_ahead(senders.argsort(stable=True).argsort(), device),
            places=send_ahead(tokens[holders == rank] - layout.local_range.start, device),
        )

    def __call__(self, made: Tensor) -> Tensor:
        """[rows made here, ...] -> [rows for `places`, ...], both in token order. Either may be empty."""
        if self.mesh.sp_size == 1:
            return made
        return all_to_all(made, self.sent, self.received, self.mesh).index_select(0, self.order)


Delivery = RowExchange
