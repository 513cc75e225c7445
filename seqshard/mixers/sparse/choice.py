"""The blocks that an indexer chose, as they are sent and kept: two bytes for each, whatever the batch's length.

A choice is uint8 [queries, width]. A row has the low 16 bits of its blocks' numbers in the batch. In a batch with more
blocks than those tell apart, the numbers are sorted, and the row ends with the places where their high bits step up.
The row of a query that sees no more than the budget is zeros, and if all are such, the width is 0.
"""

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.sparse.pattern import Pattern
from seqshard.mixers.sparse.transfer import on_device
from seqshard.parallel.layout import Layout

LOW_BITS = 16


def choice_width(pattern: Pattern, budget: int) -> int:
    return 2 * budget + 4 * _steps(pattern) if pattern.most_blocks > budget else 0


def budget_of(choice: Tensor | None, pattern: Pattern) -> int | None:
    """None if every query attends to all that it sees."""
    return None if choice is None or not choice.shape[1] else choice.shape[1] // 2 - 2 * _steps(pattern)


def _steps(pattern: Pattern) -> int:
    return (pattern.block_edges[-1] - 1) >> LOW_BITS


class Choices:
    """Converts between a choice and the kernels' `chosen`, for these queries, which were given these blocks."""

    def __init__(self, layout: Layout, pattern: Pattern, queries: np.ndarray, blocks: np.ndarray, budget: int) -> None:
        self._budget, self._steps = budget, _steps(pattern)
        places = np.full(pattern.block_edges[-1], -1, np.int32)
        places[blocks] = np.arange(len(blocks))
        rows = np.flatnonzero(pattern.block_counts[queries] <= budget)
        self._has_choice, queries = len(rows) < len(queries), queries[rows]
        self._numbers, self._places, self._rows, self._counts = (
            on_device(table, layout) for table in (blocks.astype(np.int32), places, rows, pattern.block_counts[queries])
        )
        self._lists = None
        if pattern.paths.has_forks:
            # A branch's queries share a list of blocks, as each sees a beginning of the last one's.
            is_last = np.diff(np.searchsorted(pattern.paths.edges, queries, "right"), append=0) != 0
            self._lists = on_device(places[pattern.earliest_blocks(queries[is_last], budget)], layout)
            starts = is_last.cumsum() - is_last
        else:
            starts = blocks.searchsorted(pattern.first_blocks[queries])
        self._starts = on_device(starts.astype(np.int32), layout)

    def packed(self, chosen: Tensor) -> Tensor:
        """Every query has chosen its full budget."""
        numbers = _looked_up(self._numbers, chosen)
        if not self._steps:
            return numbers.short().view(torch.uint8)
        numbers = numbers.sort().values
        edges = torch.arange(1, self._steps + 1, dtype=torch.int32, device=numbers.device) << LOW_BITS
        ends = torch.searchsorted(numbers, edges.repeat(len(numbers), 1), out_int32=True)
        return torch.cat([numbers.short().view(torch.uint8), ends.view(torch.uint8)], 1)

    def unpacked(self, choice: Tensor) -> Tensor | None:
        """What `choose_blocks` would give. A query that had nothing to choose gets all its blocks."""
        if not self._has_choice:
            return None
        columns = torch.arange(self._budget, dtype=torch.int32, device=choice.device)
        numbers = choice.view(torch.int16)[:, : self._budget].int().bitwise_and_((1 << LOW_BITS) - 1)
        if self._steps:
            ends = choice[:, 2 * self._budget :].flatten().clone().view(torch.int32).view(len(choice), -1)
            high = torch.searchsorted(ends, torch.empty_like(numbers).copy_(columns), right=True, out_int32=True)
            numbers.add_(high, alpha=1 << LOW_BITS)
        chosen = _looked_up(self._places, numbers)
        if len(self._rows):
            blocks = self._starts[:, None] + columns if self._lists is None else self._lists[self._starts]
            chosen.index_copy_(0, self._rows, blocks.masked_fill_(columns >= self._counts[:, None], -1))
        return chosen


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view(places.shape)
