"""Distribute jobs over ranks by their cost, and send their results to the ranks that hold their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heapreplace

from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh


def distribute_by_cost(costs: Sequence[float], ranks: int) -> list[int]:
    """The rank of each job. Greedy: the costliest job first, each to the least loaded rank."""
    loads = [(0.0, rank) for rank in range(ranks)]
    assigned = [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        load, assigned[job] = loads[0]
        heapreplace(loads, (load + costs[job], assigned[job]))
    return assigned


@dataclass(frozen=True, eq=False)
class RowExchange:
    """One all-to-all for rows, such as image features, that each belong to a token but are computed on any rank."""

    mesh: Mesh
    sent: list[int]
    received: list[int]
    outgoing: Tensor | None
    """Sorts the rows that were computed here by where their tokens are held, unless they are so already."""
    order: Tensor
    """Sorts the rows that arrive, which come by sender, by token."""
    places: Tensor
    """Which of this rank's tokens get a row, ascending."""

    @classmethod
    def plan(cls, tokens: Tensor, producers: Tensor, layout: Layout) -> "RowExchange":
        """`tokens` ascend, in the batch's order or the tree's. SP rank `producers[i]` computes that of `tokens[i]`."""
        rank, size, device = layout.mesh.sp_rank, layout.mesh.sp_size, layout.slots.device
        outgoing = None
        if layout.order is not None:
            tokens, by_place = layout.places(tokens).sort()
            producers = producers[by_place]
            outgoing = send_ahead(by_place[producers == rank].argsort().argsort(), device)
        owners = layout.counts.holders(tokens)
        senders = producers[owners == rank]
        return cls(
            mesh=layout.mesh,
            sent=owners[producers == rank].bincount(minlength=size).tolist(),
            received=senders.bincount(minlength=size).tolist(),
            outgoing=outgoing,
            order=send_ahead(senders.argsort(stable=True).argsort(), device),
            places=send_ahead(tokens[owners == rank] - layout.local_range.start, device),
        )

    def __call__(self, rows: Tensor) -> Tensor:
        """[rows computed here, ...] -> [rows for `places`, ...]. Either may be empty."""
        if self.mesh.sp_size == 1:
            return rows
        rows = rows if self.outgoing is None else rows.index_select(0, self.outgoing)
        return all_to_all(rows, self.sent, self.received, self.mesh).index_select(0, self.order)
