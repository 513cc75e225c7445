"""What causal attention costs. A query costs one score for each key that it attends to, so in a tree its depth."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from seqshard.parallel.branches import Branches
from seqshard.parallel.ranges import Ranges


class Ranking(NamedTuple):
    """Documents, the costliest for a token first."""

    numbers: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    costs: np.ndarray


class Scores:
    """Of one head."""

    def __init__(self, paths: Branches, window: int | None = None) -> None:
        self._paths, self._window = paths, min(window or paths.edges[-1], paths.edges[-1])
        self._starts, self._depths = np.array(paths.edges[:-1], np.int64), np.array(paths.depths, np.int64)
        own = self._of_first(self._depths + paths.lengths) - self._of_first(self._depths)
        # For each branch, all that comes before it, less what its path alone would cost.
        self._bases = own.cumsum() - own - self._of_first(self._depths)

    def _of_first(self, queries: Any) -> Any:
        """Of a document's first `queries`, for one count or an array of them."""
        beyond = (queries > self._window) * (queries - self._window)
        return (queries * (queries + 1) - beyond * (beyond + 1)) // 2

    def ranking(self, edges: np.ndarray) -> Ranking:
        """Of the documents between these `edges`."""
        branches = self._starts.searchsorted(edges, "right") - 1
        before = self._bases[branches] + self._of_first(self._depths[branches] + edges - self._starts[branches])
        lengths, costs = np.diff(edges), np.diff(before)
        numbers = np.argsort(-costs / lengths, kind="stable")
        return Ranking(numbers, edges[numbers], lengths[numbers], costs[numbers])

    def before(self, token: int) -> int:
        edges = self._paths.edges
        branch = bisect_right(edges, token, hi=len(edges) - 1) - 1
        return int(self._bases[branch]) + self._of_first(self._paths.depths[branch] + token - edges[branch])

    def of(self, queries: Iterable[range]) -> int:
        return sum(self.before(one.stop) - self.before(one.start) for one in queries)

    def token_at(self, queries: Ranges, scores: int) -> int:
        """The first token that has at least so many scores of `queries` before it."""
        for one in queries:
            first = self.before(one.start)
            if scores <= (own := self.before(one.stop) - first):
                return one.start + bisect_left(one, first + scores, key=self.before)
            scores -= own
        return queries[-1].stop
