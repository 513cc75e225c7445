"""Which tokens and blocks each query of a batch sees, and what that costs. All of it is on the host.

Blocks count from their document's start, and an unfinished one does not exist. A block belongs to the rank that holds
its last token. So in a prefix tree a shared block exists once, and one with a fork in it once for each branch that
finishes it. Tokens and blocks are numbered over all shards.
"""

from typing import NamedTuple

import numpy as np
import torch.nn.functional as F

from seqshard.mixers.sparse.balance import balanced
from seqshard.parallel.layout import Layout


class Work(NamedTuple):
    """For each SP rank, its pairs of a query and a key."""

    indexer: list[int]
    attention: list[int]


class Pattern:
    """A query sees a window of its latest `window_lengths` tokens, and its document's first `block_counts` blocks.

    Attention finds `block_size` keys in a block. In a tree, a query cannot see a block that ends after it.
    """

    def __init__(
        self,
        layout: Layout,
        window_lengths: np.ndarray,
        block_counts: np.ndarray,
        rate: int | None = None,
        block_size: int = 1,
    ) -> None:
        self.paths, self.edges, self.is_tree = layout.spans.paths, layout.counts.edges, layout.tree is not None
        self.window_lengths, self.block_counts, self.most_blocks = window_lengths, block_counts, int(block_counts.max())
        self.rate, self.block_size, self.depths = rate, block_size, self.paths.token_depths
        self.cuts_documents = bool(self.depths[self.edges[:-1]].any())

        is_last = np.zeros(len(self.depths), bool) if rate is None else self.depths % rate == rate - 1
        self.last_tokens = np.flatnonzero(is_last)
        """Of each block."""
        self._finished = np.append(0, is_last.cumsum())
        self.block_edges: list[int] = self._finished[self.edges].tolist()
        roots = np.array(self.paths.root_edges)
        self.first_blocks = self._finished[roots[:-1]].repeat(np.diff(roots))
        self.block_stops = self.first_blocks + block_counts
        if self.paths.has_forks and rate is not None:
            back = (self.depths + 1 - block_counts * rate) * (block_counts > 0)
            stops = self._finished[self.paths.before(np.arange(len(back)), back) + 1]
            self.block_stops = np.where(block_counts > 0, stops, self.first_blocks)

    def indexer_costs(self, budget: int | None) -> np.ndarray:
        """[tokens]. A query that sees no more than the `budget` has nothing to choose."""
        return self.block_counts * (budget is not None and self.block_counts > budget)

    def attention_costs(self, budget: int | None) -> np.ndarray:
        """[tokens]. None is 0, so that some rank computes each."""
        return np.maximum(self.window_lengths + self.block_counts.clip(0, budget) * self.block_size, 1)

    def work(self, budget: int | None) -> Work:
        """Of a layer, once its queries are balanced. Without a `budget` it attends to all the blocks."""
        both = (self.indexer_costs(budget), self.attention_costs(budget))
        return Work(*([int(costs[own].sum()) for own in balanced(costs, self.edges)[0]] for costs in both))

    def latest_tokens(self, queries: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """All in these queries' windows, of these `lengths`. Along a path, no window starts before an earlier one."""
        is_first = (np.diff(queries, prepend=-2) != 1) | (np.diff(self.depths[queries], prepend=-2) != 1)
        reaches = (lengths[is_first] - 1).clip(0)
        steps = np.arange(reaches.sum()) + 1 - (reaches.cumsum() - reaches).repeat(reaches)
        earlier = self.paths.before(queries[is_first].repeat(reaches), steps)
        # A window is empty only where a block ends, and then no later one reaches back to it.
        tokens = np.sort(np.append(earlier, queries[lengths > 0]), kind="stable")
        return tokens[np.diff(tokens, prepend=-1) > 0]

    def seen_blocks(self, queries: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Of the blocks from `start` to `stop`, those that any of these queries sees."""
        blocks = _within_any(self.first_blocks[queries], self.block_stops[queries], start, stop)
        return blocks[self._leads_to_any(self.last_tokens[blocks], queries)] if self.is_tree else blocks

    def earliest_blocks(self, queries: np.ndarray, count: int) -> np.ndarray:
        """[queries, count]: the first blocks on each one's path. Where it has fewer, the rest are any."""
        assert self.rate is not None
        back = self.depths[queries, None] + 1 - np.arange(1, count + 1) * self.rate
        return self._finished[self.paths.before(queries[:, None], back.clip(0)) + 1] - 1

    def past_tokens(self, queries: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Of the tokens from `start` to `stop`, those on the path to any of these queries."""
        if not self.is_tree:
            return _within_any(queries - self.depths[queries], queries + 1, start, stop)
        tokens = np.arange(start, stop)
        return tokens[self._leads_to_any(tokens, queries)]

    def _leads_to_any(self, tokens: np.ndarray, queries: np.ndarray) -> np.ndarray:
        return np.append(queries, self.edges[-1])[queries.searchsorted(tokens)] < self.paths.token_ends[tokens]


def _within_any(starts: np.ndarray, stops: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Of the numbers from `start` to `stop`, those in any of the ranges."""
    opened, closed = (
        np.bincount(ends.clip(start, stop) - start, minlength=stop - start + 1) for ends in (starts, stops)
    )
    return np.flatnonzero((opened - closed).cumsum()) + start


def past_by_position(layout: Layout) -> np.ndarray:
    """[tokens]: how many of its document's tokens each one's position id says that there are up to it."""
    paths = layout.spans.paths
    positions = F.pad(layout.computed(layout.documents.positions), (0, layout.counts.fillers)).numpy()
    return np.minimum(positions + 1, np.add(paths.depths, paths.lengths).repeat(paths.lengths))
