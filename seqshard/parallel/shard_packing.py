"""Order documents so that contiguous shards cost the same, and their edges cut off few tokens, or none."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from heapq import heappop, heappush, heapreplace
from itertools import accumulate, pairwise

import numpy as np

from seqshard.parallel.scores import Ranking, Scores

# A shard makes at most so many swaps, each among at most so many documents on either side.
_SWAPS, _CHOICES = 2, 48
# A hundredth too many scores is as bad as cutting off so many hundredths of the shard.
_IMBALANCE = 8
_NOTHING = -1


class Packing:
    """Documents longer than a shard go first, and the others are distributed by cost.

    Each shard in turn then swaps documents with the later ones for a better fit, and fills the gap that is left with
    the beginning of a short one. The next rank fetches only that beginning. Documents go by their place in the ranking.
    """

    def __init__(self, scores: Scores, documents: Ranking, sizes: Sequence[int], slack: int) -> None:
        self._scores, self._starts, self._slack, self._cuts = scores, documents.starts, slack, [0, *accumulate(sizes)]
        # They end with an entry for `_NOTHING`, in a swap for which a shard only takes a document, or only gives one.
        self._lengths, self._costs = [*documents.lengths.tolist(), 0], [*documents.costs.tolist(), 0]
        self._table, self._total = np.array([self._lengths, self._costs], np.int64), sum(self._costs)
        self.order, self._edges, self._costs_before = list[int](), [0], [0]
        self._waiting = list(range(len(documents.starts)))
        self._members: list[list[int]] = [[] for _ in self._cuts]
        """The waiting documents that are meant for each rank, and last those that fit nowhere."""
        self._ranks = [len(sizes)] * len(self._lengths)

        self._place([document for document in self._waiting if self._lengths[document] > sizes[0]])
        self._distribute()
        for rank, stop in enumerate(self._cuts[1:-1]):
            own = self._members[rank]
            fitting = bisect_right(list(accumulate(map(self._lengths.__getitem__, own))), stop - self._edges[-1])
            for document in own[fitting:]:
                self._move(document, len(sizes))
            for _ in range(_SWAPS):
                if self._edges[-1] >= stop or self._swap(rank):
                    break
            self._place(own)
            while (gap := stop - self._edges[-1]) > 0:
                filler = next((one for one in reversed(self._waiting) if self._lengths[one] >= gap), self._waiting[0])
                self._members[self._ranks[filler]].remove(filler)
                self._place([filler])
        self._place(self._waiting.copy())

    def loads(self) -> list[int]:
        """Each shard's scores, as far as it is filled."""
        return [stop - start for start, stop in pairwise(map(self._cost_before, self._cuts))]

    def _cost_before(self, token: int) -> int:
        at = bisect_right(self._edges, token) - 1
        if at == len(self.order) or token == self._edges[at]:
            return self._costs_before[at]
        start = int(self._starts[self.order[at]])
        return self._costs_before[at] + self._scores.of((range(start, start + token - self._edges[at]),))

    def _place(self, documents: list[int]) -> None:
        for document in documents:
            del self._waiting[bisect_left(self._waiting, document)]
            self.order.append(document)
            self._edges.append(self._edges[-1] + self._lengths[document])
            self._costs_before.append(self._costs_before[-1] + self._costs[document])

    def _move(self, document: int, rank: int) -> None:
        if document != _NOTHING:
            self._members[self._ranks[document]].remove(document)
            insort(self._members[rank], document)
            self._ranks[document] = rank

    def _distribute(self) -> None:
        """Each goes to the shard that lacks the most scores for a token of its room, if one has room for it."""
        rooms = [max(stop - max(start, self._edges[-1]), 0) for start, stop in pairwise(self._cuts)]
        surplus = [load - self._total // len(rooms) for load in self.loads()]
        roomy, tight = list[tuple[float, int]](), sorted((-room, rank) for rank, room in enumerate(rooms))
        for document in self._waiting:
            length = self._lengths[document]
            while tight and -tight[0][0] >= length:
                rank = heappop(tight)[1]
                heappush(roomy, (surplus[rank] / rooms[rank], rank))
            while roomy and rooms[rank := roomy[0][1]] < length:
                heappush(tight, (-rooms[rank], heappop(roomy)[1]))
            if roomy:
                self._ranks[document] = rank
                rooms[rank], surplus[rank] = rooms[rank] - length, surplus[rank] + self._costs[document]
                heapreplace(roomy, (surplus[rank] / (rooms[rank] or 1), rank))
            self._members[self._ranks[document]].append(document)

    def _swap(self, rank: int) -> bool:
        """Whether the shard is then as good as it gets. It keeps its first document, which is the hardest to place."""
        own, (start, stop) = self._members[rank], self._cuts[rank : rank + 2]
        before = self._cost_before(start)
        mean = (self._total - before) // (len(self._cuts) - 1 - rank)
        gap = stop - self._edges[-1] - sum(map(self._lengths.__getitem__, own))
        lack = before + mean - self._costs_before[-1] - sum(map(self._costs.__getitem__, own))
        given = [_NOTHING, *_sample(own[1:])]
        taken = [_NOTHING, *(one for one in _sample(self._waiting) if self._ranks[one] != rank)]
        changes = self._table.take(given, 1)[:, :, None] - self._table.take(taken, 1)[:, None]
        gaps, first = changes[0] + gap, self._waiting[0]
        # The cost of what will fill the gap. That is exact for the beginning of a document, and a guess for a tree's.
        filling = gaps * np.minimum((gaps + 1) // 2, self._costs[first] // self._lengths[first])
        errors = abs(changes[1] + lack - filling)
        badness = np.maximum(errors, self._slack) * _IMBALANCE + gaps * (mean // (stop - start))
        badness[gaps < 0] = 2**62
        out, into = divmod(int(badness.argmin()), len(taken))
        self._move(given[out], self._ranks[taken[into]])
        self._move(taken[into], rank)
        return not (out or into) or bool(errors[out, into] <= self._slack)


def _sample(documents: list[int]) -> list[int]:
    """The cheapest first, which win a tie."""
    return documents[:: -(len(documents) // _CHOICES + 1)]
