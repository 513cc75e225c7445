"""Shards that cost the same for any lengths. A rank that cuts a document takes some first and some last tokens of it.

The documents lie in a row, the costliest for a token first. Each rank takes from both ends of the row, in about the
proportion that gives it the mean cost. So a long document is cut among neighbours, and among no more than its cost
needs. A rank usually cuts only one document, and makes up its cost by how many of that one's last tokens it takes.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from seqshard.parallel.ranges import without
from seqshard.parallel.scores import Ranking, Scores

# A rank tries so many of the proportions that cut a document at only one end of the row.
_TRIED = 3


class _Rest(NamedTuple):
    """The middle of a document, which no rank has taken yet."""

    start: int
    """Of the document."""
    tokens: range
    cost: int

    def mean_cost(self, count: int) -> int:
        return self.cost * count // len(self.tokens)


class _End:
    """What a rank could take from one end of the row."""

    def __init__(self, row: Iterable[_Rest], size: int) -> None:
        self._rests, self.edges, self._costs = list[_Rest](), [0], [0]
        for rest in row:
            self._rests.append(rest)
            if self.edges[-1] + len(rest.tokens) > size:
                break
            self.edges.append(self.edges[-1] + len(rest.tokens))
            self._costs.append(self._costs[-1] + rest.cost)

    def split(self, count: int) -> tuple[int, _Rest, int]:
        """So many tokens are some full rests, and of the next one some tokens."""
        full = bisect_right(self.edges, count) - 1
        return full, self._rests[full], count - self.edges[full]

    def cost(self, count: int) -> int:
        full, rest, more = self.split(count)
        return self._costs[full] + rest.mean_cost(more)


class _Choice(NamedTuple):
    """For one rank's shard."""

    excess: int
    full: list[int]
    """How many rests it takes from each end."""
    kept: dict[int, _Rest]
    """What it leaves of those that it cuts, by their document's start."""

    @property
    def fetched(self) -> int:
        """The keys that these cuts add, for the rank and for the next together."""
        return sum(rest.tokens.stop - rest.start for rest in self.kept.values())


def zigzag(scores: Scores, documents: Ranking, sizes: Sequence[int], slack: int) -> list[list[range]]:
    """Each rank's tokens, with those that it cuts off last. The first ranks together may be `slack` scores off."""
    starts, stops = documents.starts.tolist(), (documents.starts + documents.lengths).tolist()
    row = deque(map(_Rest, starts, map(range, starts, stops), documents.costs.tolist()))
    shards, excess, total = [], 0, int(documents.costs.sum())
    for rank, size in enumerate(sizes[:-1]):
        share = (total + rank) // len(sizes)  # these add up to the total
        excess, full, kept = _best_choice(scores, row, size, share - excess, slack)
        shard = [row.popleft().tokens for _ in range(full[0])] + [row.pop().tokens for _ in range(full[1])]
        for end in (0, -1):
            if rest := kept.pop(row[end].start, None):
                shard += without((row[end].tokens,), (rest.tokens,))
                row[end] = rest
        shards.append(shard)
    return [*shards, [rest.tokens for rest in row]]


def _best_choice(scores: Scores, row: deque[_Rest], size: int, wanted: int, slack: int) -> _Choice:
    costly, cheap = _End(row, size), _End(reversed(row), size)

    def excess_at(count: int) -> int:
        """With so many tokens from the costly end, and cut tokens at their rest's mean cost."""
        return costly.cost(count) + cheap.cost(size - count) - wanted

    def choice(count: int) -> _Choice:
        excess, splits, kept = excess_at(count), (costly.split(count), cheap.split(size - count)), dict[int, _Rest]()
        for _, rest, more in splits:
            if more:
                excess -= rest.mean_cost(more)
                before = kept.get(rest.start, rest)
                kept[rest.start] = after = _cut(scores, before, more, -excess, slack)
                excess += before.cost - after.cost
        return _Choice(excess, [full for full, _, _ in splits], kept)

    def best(counts: list[int]) -> _Choice:
        return min(map(choice, counts), key=lambda one: (max(abs(one.excess), slack), one.fetched))

    counts = sorted({*costly.edges, *(size - edge for edge in cheap.edges)}, reverse=True)
    excesses = {count: excess_at(count) for count in counts}
    with_two_cuts = [
        one + (other - one) * above // (above - below)
        for (one, above), (other, below) in pairwise(excesses.items())
        if above * below < 0
    ]
    tried = sorted(counts, key=lambda count: abs(excesses[count]))[:_TRIED] + with_two_cuts[:1]
    if abs((chosen := best(tried)).excess) <= slack:
        return chosen
    # In a small shard one token matters, and a rest may cost more or less than its place in the row says.
    return best(counts + [near for count in tried for near in range(max(count - 2, 0), min(count + 2, size) + 1)])


def _cut(scores: Scores, rest: _Rest, count: int, wanted: int, slack: int) -> _Rest:
    """What stays once `count` tokens are taken that cost about `wanted`. First tokens alone need the fewest keys."""
    first, length = rest.tokens.start + count, len(rest.tokens) - count

    def excess(last: int) -> int:
        return rest.cost - scores.before(first - last + length) + scores.before(first - last) - wanted

    last = 0
    if (least := excess(0)) < -slack:
        most = excess(count)
        last = round(count * least / (least - most)) if most > 0 else count
        if most > 0 and abs(excess(last)) > max(slack, length):  # in a tree, the cost does not rise evenly
            last = bisect_left(range(count), 0, key=excess)
    return _Rest(rest.start, range(first - last, first - last + length), rest.cost - wanted - excess(last))
