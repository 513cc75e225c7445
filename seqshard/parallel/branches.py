"""The shape of a prefix tree, or of a stretch of one: which tokens come before a token in its documents."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from seqshard.parallel.prefix_tree import NO_PARENT
from seqshard.parallel.ranges import Ranges


class Runs(NamedTuple):
    """The tree cut at every fork, so that a token descends from all of another run or from none of it."""

    edges: list[int]
    parents: list[int]
    """For each run, the run before it on its path, or `NO_PARENT`."""
    ends: list[int]
    """For each run, where its descendants end. They start where it ends."""


class Branches:
    """Tokens in depth-first order, with `lengths` and `parents` as in `PrefixTree`. Held on the host."""

    def __init__(self, lengths: list[int], parents: list[int]) -> None:
        self.lengths, self.parents, self.edges = lengths, parents, [0, *accumulate(lengths)]
        self.has_forks, self.depths = parents.count(NO_PARENT) < len(parents), [0] * len(parents)
        for branch, parent in enumerate(parents if self.has_forks else ()):
            if parent != NO_PARENT:
                self.depths[branch] = self._depth_at(parent) + 1

    @cached_property
    def root_edges(self) -> list[int]:
        """Where each root's tokens start, which are a document or those that begin alike, and where the last end."""
        return [
            edge for edge, parent in zip(self.edges, [*self.parents, NO_PARENT], strict=True) if parent == NO_PARENT
        ]

    def in_order(self, roots: list[int]) -> "Branches":
        """With the roots in this order, each with all its branches."""
        if not self.has_forks:
            return Branches([self.lengths[root] for root in roots], self.parents)
        firsts = [branch for branch, parent in enumerate([*self.parents, NO_PARENT]) if parent == NO_PARENT]
        lengths, parents, start = list[int](), list[int](), 0
        for root in roots:
            first, stop = firsts[root : root + 2]
            lengths += self.lengths[first:stop]
            parents += [NO_PARENT, *(parent + start - self.edges[first] for parent in self.parents[first + 1 : stop])]
            start += self.edges[stop] - self.edges[first]
        return Branches(lengths, parents)

    def _branch_at(self, token: int) -> int:
        return bisect_right(self.edges, token) - 1

    def _depth_at(self, token: int) -> int:
        branch = self._branch_at(token)
        return self.depths[branch] + token - self.edges[branch]

    @cached_property
    def token_depths(self) -> np.ndarray:
        """[tokens]: how many come before each on its path."""
        return np.arange(self.edges[-1]) + np.repeat(np.subtract(self.depths, self.edges[:-1]), self.lengths)

    @cached_property
    def token_ends(self) -> np.ndarray:
        """[tokens]: the token after the last that descends from each."""
        runs = self.runs()
        return np.repeat(runs.ends, np.diff(runs.edges))

    def before(self, tokens: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The tokens that many steps earlier on their paths, which must be that long."""
        edges, parents = np.array(self.edges), np.array(self.parents)
        while any(self.depths):
            branches = edges.searchsorted(tokens, "right") - 1
            beyond = steps - (tokens - edges[branches]) - 1
            if not (crosses := beyond >= 0).any():
                break
            tokens, steps = np.where(crosses, parents[branches], tokens), np.where(crosses, beyond, steps)
        return tokens - steps

    def longest_path(self, first: int) -> int:
        """Of those that end with the token `first` or a later one."""
        branch = self._branch_at(first)
        return max(map(sum, zip(self.depths[branch:], self.lengths[branch:], strict=True)))

    def path(self, token: int, count: int) -> Iterator[range]:
        """The last `count` tokens before this one on its path, or as many as there are. The nearest come first."""
        branch, stop = self._branch_at(token), token
        while count:
            if tokens := range(max(self.edges[branch], stop - count), stop):
                yield tokens
            if (parent := self.parents[branch]) == NO_PARENT:
                return
            branch, stop, count = self._branch_at(parent), parent + 1, count - len(tokens)

    def seen_before(self, queries: range, window: int | None) -> list[range]:
        """The earlier tokens that `queries` attend to, nearest first. All lie on the first query's path."""
        first, depth = queries.start, self._depth_at(queries.start)
        if window is None or not (depth and self.has_forks):
            return list(self.path(first, min(depth, (window or depth + 1) - 1)))
        later = range(self._branch_at(first) + 1, self._branch_at(queries[-1]) + 1)
        least = min((self.depths[one] for one in later if NO_PARENT < self.parents[one] < first), default=depth)
        return list(self.path(first, depth - least + window - 1))

    def part(self, tokens: Ranges) -> "Branches":
        """Of only these tokens, end to end. Each follows the nearest on its path that is among them."""
        starts, firsts = [one.start for one in tokens], [0, *accumulate(map(len, tokens))]

        def rows_before(token: int) -> int:
            at = bisect_right(starts, token) - 1
            return 0 if at < 0 else firsts[at] + min(token - starts[at], len(tokens[at]))

        def row_behind(parent: int) -> int:
            while parent >= starts[0]:
                branch = self._branch_at(parent)
                if (row := rows_before(parent + 1) - 1) >= rows_before(self.edges[branch]):
                    return row
                parent = self.parents[branch]
            return NO_PARENT

        lengths: dict[int, int] = {}
        for one in tokens:
            first, stop = self._branch_at(one.start), self._branch_at(one[-1]) + 1
            for branch, (start, end) in enumerate(
                pairwise([one.start, *self.edges[first + 1 : stop], one.stop]), first
            ):
                lengths[branch] = lengths.get(branch, 0) + end - start
        return Branches(list(lengths.values()), [row_behind(self.parents[branch]) for branch in lengths])

    def runs(self, cut: int = 0) -> Runs:
        """With one more edge at `cut`."""
        edges = sorted({cut, *self.edges, *(parent + 1 for parent in self.parents)})
        run_at = {edge: run for run, edge in enumerate(edges)}
        parents, ends = list(range(-1, len(edges) - 2)), edges[1:]
        for start, parent in zip(self.edges, self.parents, strict=False):
            parents[run_at[start]] = run_at[parent + 1] - 1
        for run in reversed(range(len(parents))):
            if (parent := parents[run]) != NO_PARENT:
                ends[parent] = max(ends[parent], ends[run])
        return Runs(edges, parents, ends)
