"""Order documents so that contiguous shards cost the same, and their edges cut off few tokens, or none."""

from bisect import bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush, heapreplace
from itertools import accumulate, pairwise

import numpy as np

from seqshard.parallel.scores import Ranking, Scores

# A shard makes at most so many swaps, each among at most so many documents on either side.
_SWAPS, _CHOICES = 4, 48
# A hundredth too many scores counts as much as cutting off so many hundredths of the shard.
_IMBALANCE = 8
_PLACED = -1


class Packing:
    """Documents longer than a shard go first, and the others are distributed by cost.

    Each shard in turn then swaps documents with the later ones for a better fit, and fills the gap that is left with
    the beginning of a short one. The next rank fetches only that beginning.
    """

    def __init__(self, scores: Scores, documents: Ranking, sizes: Sequence[int], slack: int) -> None:
        _, starts, lengths, costs = documents
        self.order: list[int] = []
        """Of the documents' places in the ranking."""
        self._scores, self._starts, self._slack, self._cuts = scores, starts, slack, [0, *accumulate(sizes)]
        self._edges, self._costs_before, self._total = [0], [0], int(costs.sum())
        # A swap with this last, empty document only takes one, or only gives one away.
        self._lengths, self._costs = np.append(lengths, 0), np.append(costs, 0)
        self._ranks = np.full(len(self._lengths), _PLACED)
        """Where each document is meant to go. One that fits nowhere yet has the rank after the last."""
        self._place(np.flatnonzero(lengths > sizes[0]))
        self._distribute(np.flatnonzero(lengths <= sizes[0]))
        for rank, stop in enumerate(self._cuts[1:-1]):
            if self._edges[-1] < stop:
                self._place(self._fitted(rank))
            self._ranks[self._ranks == rank] = len(sizes)
            while (gap := stop - self._edges[-1]) > 0:
                later = np.flatnonzero(self._ranks > rank)
                longer = later[self._lengths[later] >= gap]
                self._place(longer[-1:] if len(longer) else later[:1])
        self._place(np.flatnonzero(self._ranks != _PLACED))

    def loads(self) -> list[int]:
        """Each shard's scores, as far as it is filled."""
        return [stop - start for start, stop in pairwise(map(self._cost_before, self._cuts))]

    def _cost_before(self, token: int) -> int:
        if (at := bisect_right(self._edges, token) - 1) == len(self.order):
            return self._costs_before[at]
        start = int(self._starts[self.order[at]])
        return self._costs_before[at] + self._scores.of((range(start, start + token - self._edges[at]),))

    def _place(self, documents: np.ndarray) -> None:
        self._ranks[documents] = _PLACED
        self.order += documents.tolist()
        for sums, values in (self._edges, self._lengths), (self._costs_before, self._costs):
            sums += accumulate(values[documents].tolist(), initial=sums.pop())

    def _distribute(self, documents: np.ndarray) -> None:
        """Each goes to the shard that lacks the most scores for a token of its room, if one has room for it."""
        rooms = [max(stop - max(start, self._edges[-1]), 0) for start, stop in pairwise(self._cuts)]
        surplus = [load - self._total // len(rooms) for load in self.loads()]
        ranks, roomy, tight = [], list[tuple[float, int]](), sorted((-room, rank) for rank, room in enumerate(rooms))
        for length, cost in zip(self._lengths[documents].tolist(), self._costs[documents].tolist(), strict=True):
            while tight and -tight[0][0] >= length:
                rank = heappop(tight)[1]
                heappush(roomy, (surplus[rank] / rooms[rank], rank))
            while roomy and rooms[rank := roomy[0][1]] < length:
                heappush(tight, (-rooms[rank], heappop(roomy)[1]))
            ranks.append(rank if roomy else len(rooms))
            if roomy:
                rooms[rank], surplus[rank] = rooms[rank] - length, surplus[rank] + cost
                heapreplace(roomy, (surplus[rank] / (rooms[rank] or 1), rank))
        self._ranks[documents] = ranks

    def _fitted(self, rank: int) -> np.ndarray:
        """The documents that are to be inside this shard. It keeps its first, which would be harder to place later."""
        lengths, costs, ranks, (start, stop) = self._lengths, self._costs, self._ranks, self._cuts[rank : rank + 2]
        before, no_rank = self._cost_before(start), len(self._cuts) - 1
        mean, own = (self._total - before) // (no_rank - rank), np.flatnonzero(ranks == rank)
        ranks[own[lengths[own].cumsum() > stop - self._edges[-1]]] = no_rank
        for _ in range(_SWAPS):
            own, later = np.flatnonzero(ranks == rank), np.flatnonzero(ranks > rank)
            gap = stop - self._edges[-1] - lengths[own].sum()
            lack = before + mean - self._costs_before[-1] - costs[own].sum()
            given, taken = (np.append(-1, some[:: -(len(some) // _CHOICES + 1)]) for some in (own[1:], later))
            gaps = (gap + lengths[given])[:, None] - lengths[taken]
            # What fills a gap is not chosen yet. For a document that is exact, and for a tree an estimate.
            filling = gaps * np.minimum((gaps + 1) // 2, costs[later[0]] // lengths[later[0]])
            errors = abs((lack + costs[given])[:, None] - costs[taken] - filling)
            badness = np.maximum(errors, self._slack) * _IMBALANCE + gaps * (mean // (stop - start))
            best = divmod(int(np.where(gaps < 0, 2**62, badness).argmin()), len(taken))
            out, into = given[best[0]], taken[best[1]]
            ranks[out], ranks[into] = ranks[into] if best[1] else no_rank, rank
            ranks[-1] = _PLACED
            if not any(best) or errors[best] <= self._slack:
                break
        return np.flatnonzero(ranks == rank)
