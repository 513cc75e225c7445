"""A rank's index tables: which tokens it pools into blocks, which queries it computes, and which keys those see.

They are built on the host, so no layer syncs.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.sparse.balance import balanced
from seqshard.mixers.sparse.choice import Choices
from seqshard.mixers.sparse.pattern import Pattern
from seqshard.mixers.sparse.tiles import Bounds, Visibility
from seqshard.mixers.sparse.transfer import Transfer, among, on_device
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype


class Blocking(NamedTuple):
    rate: int
    """The tokens of a block."""
    series: int
    """How many blocks' tokens one compressed key pools: its own, and with 2 also the one before."""

    @property
    def span(self) -> int:
        return self.rate * self.series

    def members(
        self, last_tokens: Tensor, numbers: Tensor, before: Callable[[Tensor, Tensor], Tensor] = torch.sub
    ) -> Tensor:
        """[blocks] -> [blocks, span]: rows of a flattened [tokens, series]. `numbers` count within the document.

        A document's first block has none before it. Its last token fills those rows, which must get no weight.
        """
        back = torch.arange(self.span - 1, -1, -1, device=numbers.device)
        tokens = before(last_tokens[:, None], back * (back // self.rate <= numbers[:, None]))
        return tokens * self.series + back.flip(0) // self.rate


class BlockPlan:
    """For the layers of one kind on one device.

    The indexer and attention are balanced apart, because the ranks meet between them. So where only the indexer's
    work is uneven, as in a document far longer than the budget, only its small queries move.
    """

    def __init__(self, layout: Layout, pattern: Pattern, blocking: Blocking | None) -> None:
        self._layout, self.pattern, self._blocking = layout, pattern, blocking
        self._shares: dict[tuple[bool, int | None], Share] = {}

    @cached_property
    def pooling(self) -> "Pooling":
        assert self._blocking is not None
        return Pooling(self._layout, self.pattern, self._blocking)

    def indexer(self, budget: int) -> "Share":
        """Of only the queries that see more blocks than that."""
        return self._share(budget, attends=False)

    def attention(self, budget: int | None) -> "Share":
        return self._share(budget, attends=True)

    def _share(self, budget: int | None, *, attends: bool) -> "Share":
        if (attends, budget) not in self._shares:
            self._shares[attends, budget] = Share(self._layout, self.pattern, budget, attends=attends)
        return self._shares[attends, budget]


class Pooling:
    """The tokens of this rank's own blocks. A rank without a block has a filler, so that all call the same modules."""

    def __init__(self, layout: Layout, pattern: Pattern, blocking: Blocking) -> None:
        rank, shards = layout.mesh.sp_rank, np.split(np.arange(pattern.edges[-1]), pattern.edges[1:-1])
        wanted = [pattern.latest_tokens(shard, (pattern.depths[shard] + 1).clip(0, blocking.span)) for shard in shards]
        self._halo = Transfer(
            layout, pattern.edges, among(wanted), crosses=pattern.cuts_documents and blocking.span > 1
        )

        def row_before(tokens: Tensor, steps: Tensor) -> Tensor:
            return torch.from_numpy(self._halo.rows.searchsorted(pattern.paths.before(tokens.numpy(), steps.numpy())))

        last_tokens = pattern.last_tokens[slice(*pattern.block_edges[rank : rank + 2])]
        self.own_blocks, numbers = len(last_tokens), torch.from_numpy(pattern.depths[last_tokens] // blocking.rate)
        members = blocking.members(torch.from_numpy(last_tokens), numbers, row_before)
        if not self.own_blocks:
            numbers, members = numbers.new_zeros(1), members.new_zeros(1, blocking.span)
        self.numbers, self._members = (send_ahead(table, layout.device) for table in (numbers, members))

    def members(self, rows: Tensor) -> Tensor:
        """[local tokens, series, width] -> [own blocks or the filler, span, width]."""
        return (
            self._halo.take(rows)
            .flatten(0, 1)
            .index_select(0, self._members.flatten())
            .unflatten(0, self._members.shape)
        )


class Share:
    """The queries that this rank computes for the indexer or for attention, and the keys that they see.

    It gets each key once, however many branches reach it, and no others.
    """

    def __init__(self, layout: Layout, pattern: Pattern, budget: int | None, *, attends: bool) -> None:
        self.layout, self.pattern, self._budget = layout, pattern, budget
        costs = pattern.attention_costs(budget) if attends else pattern.indexer_costs(budget)
        self._of_ranks, has_moves = balanced(costs, pattern.edges)
        self._crosses, self._attends = has_moves or pattern.cuts_documents, attends
        self.queries = Transfer(layout, pattern.edges, among(self._of_ranks), crosses=has_moves)
        self.blocks = Transfer(
            layout,
            pattern.block_edges,
            lambda rank, start, stop: pattern.seen_blocks(self._of_ranks[rank], start, stop),
            crosses=self._crosses and pattern.most_blocks > 0,
        )

    def _window_of(self, queries: np.ndarray) -> np.ndarray:
        return self.pattern.latest_tokens(queries, self.pattern.window_lengths[queries] * self._attends)

    @cached_property
    def window(self) -> Transfer:
        wanted = among(list(map(self._window_of, self._of_ranks)))
        return Transfer(self.layout, self.pattern.edges, wanted, crosses=self._crosses)

    @cached_property
    def past(self) -> "Past":
        tokens = Transfer(
            self.layout,
            self.pattern.edges,
            lambda rank, start, stop: self.pattern.past_tokens(self._of_ranks[rank], start, stop),
            crosses=self._crosses,
        )
        return Past(self.layout, self.pattern, tokens, self._window_of(self.queries.rows), self.blocks.rows)

    @cached_property
    def visibility(self) -> Visibility:
        pattern, queries, blocks = self.pattern, self.queries.rows, self.blocks.rows
        window, lengths = self._window_of(queries), pattern.window_lengths[queries] * self._attends
        stops = window.searchsorted(queries, "right")
        firsts = np.where(lengths, window.searchsorted(pattern.paths.before(queries, (lengths - 1).clip(0))), stops)
        block_bounds = (blocks.searchsorted(bound[queries]) for bound in (pattern.first_blocks, pattern.block_stops))
        bounds = Bounds(*map(torch.from_numpy, (firsts, stops, *block_bounds, pattern.block_counts[queries])))
        tree = None
        if pattern.is_tree:
            ends = pattern.paths.token_ends
            tree = tuple(map(torch.from_numpy, (queries, ends[window], ends[pattern.last_tokens[blocks]])))
        return Visibility(bounds, tree, int(lengths.max(initial=0)), self.layout.device)

    @cached_property
    def choices(self) -> Choices:
        assert self._budget is not None
        return Choices(self.layout, self.pattern, self.queries.rows, self.blocks.rows, self._budget)


class Past:
    """Where blocks stand for their tokens' own keys: all the tokens up to a share's queries, as a window and blocks."""

    def __init__(
        self, layout: Layout, pattern: Pattern, tokens: Transfer, window: np.ndarray, blocks: np.ndarray
    ) -> None:
        self._tokens, self._size = tokens, pattern.block_size
        self._window = self._members = None
        if len(window) or len(blocks) != len(tokens.rows):
            members = pattern.paths.before(pattern.last_tokens[blocks, None], np.arange(self._size)[::-1]).flatten()
            self._window, self._members = (
                on_device(tokens.rows.searchsorted(one), layout) for one in (window, members)
            )

    def fetch(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """[local tokens, ...] -> [the window's tokens, ...] and [blocks, their tokens, ...]."""
        past = self._tokens.take(states)
        if self._window is None or self._members is None:
            return past[:0], past[:, None]
        return past.index_select(0, self._window), past.index_select(0, self._members).unflatten(0, (-1, self._size))

    def gradient(self, of_window: Tensor, of_blocks: Tensor, dtype: torch.dtype) -> Tensor:
        """`fetch`'s backward."""
        past = of_blocks.flatten(0, 1)
        if self._window is not None and self._members is not None:
            past = past.new_zeros(len(self._tokens.rows), *past.shape[1:], dtype=accumulator_dtype(dtype))
            past.index_add_(0, self._window, of_window.to(past.dtype))
            past.index_add_(0, self._members, of_blocks.flatten(0, 1).to(past.dtype))
        return self._tokens.sum_back(past, dtype)
