"""Choose each rank's tokens so that most documents are inside one shard, and attention's work is balanced.

The documents of a prefix tree that have one root count as one document here.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from seqshard.parallel.branches import Branches
from seqshard.parallel.ranges import Ranges, merged
from seqshard.parallel.scores import Scores

Freedom = Literal["none", "order", "zigzag"]
"""What the mixers allow: contiguous shards of the batch as given, or of its documents in any order, or any shards."""

TOLERANCE = 0.015
"""Of a rank's mean scores. To spare a cut, the first ranks together may have so many too many or too few."""
# A slice of a tree does not cost in proportion to its length, so its cost is also taken at so many points.
_POINTS = 32


class Arrangement(NamedTuple):
    order: list[int] | None
    """Of the documents, if it is not the batch's."""
    shards: list[Ranges]
    """Each rank's tokens, counted in that order."""


def contiguous(sizes: Sequence[int]) -> list[Ranges]:
    return [(range(*pair),) for pair in pairwise([0, *accumulate(sizes)])]


def arrange(paths: Branches, sizes: Sequence[int], freedom: Freedom) -> Arrangement:
    """Rank `r` gets `sizes[r]` tokens."""
    as_given = Arrangement(None, contiguous(sizes))
    if freedom == "none" or len(sizes) == 1:
        return as_given
    scores, edges, cuts = Scores(paths), np.array(paths.root_edges), np.cumsum([0, *sizes])
    loads = np.diff(scores.before_each(cuts))
    if np.isin(cuts, edges).all() and loads.max() <= (1 + 2 * TOLERANCE) * loads.mean():
        return as_given
    lengths, costs = np.diff(edges), np.diff(scores.before_each(edges))
    order = np.argsort(-costs / lengths, kind="stable")
    if freedom == "order":
        return Arrangement(_packed(order.tolist(), lengths.tolist(), costs.tolist(), sizes), as_given.shards)
    return Arrangement(order.tolist(), _Tape(scores, edges[order], lengths[order], costs[order]).shards(sizes))


def _packed(order: list[int], lengths: list[int], costs: list[int], sizes: Sequence[int]) -> list[int]:
    """Each document in turn joins the cheapest shard that has room. A shard's edges then fall among short ones."""
    long = [document for document in order if lengths[document] > sizes[0]]
    taken = sum(lengths[document] for document in long)
    rooms = [min(max(stop - taken, 0), size) for stop, size in zip(accumulate(sizes), sizes, strict=True)]
    members: list[list[int]] = [[] for _ in sizes]
    cheapest = [(0, rank) for rank, room in enumerate(rooms) if room]
    for document in (document for document in order if lengths[document] <= sizes[0]):
        passed = []
        while cheapest and rooms[cheapest[0][1]] < lengths[document]:
            passed.append(heappop(cheapest))
        if not cheapest:
            cheapest.append(passed.pop(max(range(len(passed)), key=lambda at: rooms[passed[at][1]])))
        load, rank = heappop(cheapest)
        members[rank].append(document)
        rooms[rank] -= lengths[document]
        for entry in (*passed, (load + costs[document], rank)):
            if rooms[entry[1]] > 0:
                heappush(cheapest, entry)
    return long + [document for own in members for document in own]


class _Tape:
    """The documents end to end, the costliest for a token first, and each folded: first token, last, second and so on.

    Any stretch of a folded document is a zigzag slice, whose tokens cost the document's mean. So a rank can take from
    the costly end of the tape and from the cheap end in the proportion that gives it the mean cost. That cuts at most
    two documents for each rank, and cuts a long one among neighbours, and among no more than its cost needs.
    """

    def __init__(self, scores: Scores, starts: np.ndarray, lengths: np.ndarray, costs: np.ndarray) -> None:
        self._scores, self._starts, self._lengths = scores, starts, lengths
        self._edges, self._costs_before = np.cumsum([0, *lengths]), np.cumsum([0, *costs])

    def shards(self, sizes: Sequence[int]) -> list[Ranges]:
        low, high, mean = 0, int(self._edges[-1]), int(self._costs_before[-1]) / len(sizes)
        shards = []
        for rank, size in enumerate(sizes):
            left = mean * (len(sizes) - rank - 1)
            costly = self._from_costly_end(low, high, size, left, mean * TOLERANCE) if left else size
            shards.append(merged([*self._tokens(low, low + costly), *self._tokens(high - size + costly, high)]))
            low, high = low + costly, high - size + costly
        return shards

    def _from_costly_end(self, low: int, high: int, size: int, left: float, tolerance: float) -> int:
        """How many of a rank's `size` tokens, so that what stays between `low` and `high` costs `left`."""
        edges, shift = self._edges, high - size
        whole = [edges[slice(*edges.searchsorted([first, first + size]))] - first for first in (low, shift)]
        counts = np.unique(np.concatenate([*whole, np.arange(_POINTS + 1) * size // _POINTS]))[::-1]
        excess = left - (self._cost_before(shift + counts) - self._cost_before(low + counts))
        if (fits := abs(excess) <= tolerance).any():
            cut = self._cut_length(low + counts) * (counts > 0) + self._cut_length(shift + counts) * (counts < size)
            return int(counts[fits][cut[fits].argmin()])
        for at in np.flatnonzero(excess[:-1] * excess[1:] < 0)[:1]:
            return round(counts[at] + (counts[at + 1] - counts[at]) * excess[at] / (excess[at] - excess[at + 1]))
        return int(counts[abs(excess).argmin()])

    def _place(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The document that each point is in, and how far into it."""
        documents = self._edges[:-1].searchsorted(points, "right") - 1
        return documents, points - self._edges[documents]

    def _cut_length(self, points: np.ndarray) -> np.ndarray:
        documents, taken = self._place(points)
        return self._lengths[documents] * (taken % self._lengths[documents] > 0)

    def _cost_before(self, points: np.ndarray) -> np.ndarray:
        documents, taken = self._place(points)
        start, before = self._starts[documents], self._scores.before_each
        middle = before(start + self._lengths[documents] - taken // 2) - before(start + taken - taken // 2)
        return self._costs_before[documents + 1] - middle

    def _tokens(self, low: int, high: int) -> list[range]:
        """Of that stretch of the tape."""
        documents, taken = (values.tolist() for values in self._place(np.array([low, high])))
        (first, last), edges = documents, self._edges[[documents, np.add(documents, 1)]].T.tolist()
        # At each point, the middle of its document is what the tape has yet to reach.
        (front, back), (later_front, later_back) = (
            (start + count - count // 2, stop - count // 2) for (start, stop), count in zip(edges, taken, strict=True)
        )
        if first == last:
            return [range(front, later_front), range(later_back, back)]
        return [range(front, back), range(edges[0][1], later_front), range(later_back, edges[1][1])]
