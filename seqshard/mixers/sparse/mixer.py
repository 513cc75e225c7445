"""The two kinds of sparse attention as `Mixer`s: over compressed keys, and over the tokens of chosen blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Extent, LayerCache, Mixer, Prefilled, RouteOf
from seqshard.mixers.sparse import cache
from seqshard.mixers.sparse.attend import attend, tied
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.compressed import Compression, compressed_attention
from seqshard.mixers.sparse.pattern import Pattern, past_by_position
from seqshard.mixers.sparse.selection import Selection, choose
from seqshard.mixers.sparse.sharded_cache import StripedBlocks
from seqshard.mixers.step import Tensors
from seqshard.mixers.store import Store
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.precision import matmul_dtype


@dataclass(frozen=True)
class SparseAttention(Mixer):
    keeps_choice = True

    cache_mesh: Mesh | None = field(default=None, kw_only=True)
    """In a rollout, if the prompts' blocks are striped over its SP group."""

    @property
    def _blocks(self) -> cache.MakeBlocks:
        return cache.Blocks if self.cache_mesh is None else partial(StripedBlocks, self.cache_mesh)

    def pattern(self, layout: Layout) -> Pattern:
        """The same on all ranks. Its `work` counts what each has to do."""
        raise NotImplementedError

    def _routed(self, route: RouteOf, output: Tensor, state: Tensors) -> Prefilled:
        sends = {name: route(self.extents[self.axes[name][0]]) for name in state}
        return output, {name: send(state[name][send.rows]) for name, send in sends.items()}


@dataclass(frozen=True)
class CompressedAttention(SparseAttention):
    kind = "compressed_attention"
    shared = ("blocks",)
    axes: ClassVar = {
        "window": ("token", "key_dim"),
        "pending": ("pending_token", "series", "channel"),
        "blocks": ("block", "channel"),
    }

    window: int
    blocking: Blocking | None
    """None if the layer has only its window."""
    by_position: bool
    """Whether position ids and not token counts say which blocks are past. In a prefix tree they may then lag behind
    the token counts, but not run ahead."""

    def pattern(self, layout: Layout) -> Pattern:
        tokens = layout.spans.paths.token_depths + 1
        if self.blocking is None:
            return Pattern(layout, tokens.clip(0, self.window), np.zeros_like(tokens))
        blocks = (past_by_position(layout) if self.by_position else tokens) // self.blocking.rate
        return Pattern(layout, tokens.clip(0, self.window), blocks, self.blocking.rate)

    def plan(self, layout: Layout) -> BlockPlan:
        return BlockPlan(layout, self.pattern(layout), self.blocking)

    def forward(
        self, plan: BlockPlan, query: Tensor, key: Tensor, compression: Compression | None, scoring: Scoring
    ) -> Tensor:
        return compressed_attention(query, key, compression, plan, scoring)[0]

    def prefill(
        self,
        plan: BlockPlan,
        route: RouteOf,
        query: Tensor,
        key: Tensor,
        compression: Compression | None,
        scoring: Scoring,
    ) -> Prefilled:
        output, own_blocks = compressed_attention(query, key, compression, plan, scoring)
        state = {"window": key.to(output.dtype)}
        if compression is not None:
            state |= {"pending": compression.rows, "blocks": own_blocks}
        return self._routed(route, output, state)

    def cache(self, store: Store) -> LayerCache:
        return cache.CompressedCache(store, self.window, self.blocking, self._blocks)

    @property
    def extents(self) -> dict[str, Extent]:
        if self.blocking is None:
            return super().extents
        return super().extents | {
            "pending_token": Extent(self.blocking.span),
            "block": Extent(None, self.blocking.rate),
        }

    @property
    def header(self) -> dict[str, Any]:
        return super().header | ({"blocking": self.blocking._asdict()} if self.blocking else {})


@dataclass(frozen=True)
class IndexedAttention(SparseAttention):
    """A query attends to all the tokens of the blocks that an indexer chooses for it.

    A row of `states` [tokens, KV heads, width] begins with its key, and has its value at `values`.
    """

    kind = "indexed_attention"
    shared = ("states", "index_keys")
    axes: ClassVar = {
        "states": ("token", "kv_head", "channel"),
        "index_keys": ("block", "index_dim"),
        "pending": ("pending_token", "index_channel"),
    }

    window: None = None
    rate: int = 1
    """The tokens of a block."""
    has_tail: bool = False
    """Whether a query also attends to the tokens of its unfinished block."""
    local_blocks: int = 0
    """A query always attends to so many latest blocks, its own included, and chooses among the others."""

    def pattern(self, layout: Layout) -> Pattern:
        depths = layout.spans.paths.token_depths
        blocks = (
            (depths // self.rate + 1 - self.local_blocks).clip(0) if self.local_blocks else (depths + 1) // self.rate
        )
        rest = (depths + 1 - blocks * self.rate) * (self.has_tail or self.local_blocks > 0)
        return Pattern(layout, rest, blocks, self.rate, block_size=self.rate)

    def plan(self, layout: Layout) -> BlockPlan:
        return BlockPlan(layout, self.pattern(layout), Blocking(self.rate, 1))

    def forward(
        self, plan: BlockPlan, query: Tensor, states: Tensor, values: slice, selection: Selection, scoring: Scoring
    ) -> Tensor:
        return _attend(plan, partial(self._index_keys, plan, selection), query, states, values, selection, scoring)

    def prefill(
        self,
        plan: BlockPlan,
        route: RouteOf,
        query: Tensor,
        states: Tensor,
        values: slice,
        selection: Selection,
        scoring: Scoring,
    ) -> Prefilled:
        dtype = matmul_dtype(query, states)
        state = {"states": states.to(dtype)}
        if selection.rows is not None:
            keys = self._index_keys(plan, selection)
            state["index_keys"] = keys.flatten(1).to(dtype)
            state |= {"pending": selection.rows} if self.rate > 1 else {}
        return self._routed(route, _attend(plan, lambda: keys, query, states, values, selection, scoring), state)

    def _index_keys(self, plan: BlockPlan, selection: Selection) -> Tensor:
        """[own blocks, members, dim]."""
        assert selection.rows is not None
        members = selection.rows[:, None] if self.rate == 1 else plan.pooling.members(selection.rows[:, None])
        keys = members if selection.pool is None else selection.pool(members)
        keys = keys if self.rate == 1 else keys[: plan.pooling.own_blocks]
        return keys if keys.ndim == 3 else keys[:, None]

    def cache(self, store: Store) -> LayerCache:
        return cache.IndexedCache(store, self.rate, self.has_tail, self.local_blocks, self._blocks)

    @property
    def extents(self) -> dict[str, Extent]:
        return super().extents | {"pending_token": Extent(self.rate), "block": Extent(None, self.rate)}

    @property
    def header(self) -> dict[str, Any]:
        return super().header | {"rate": self.rate, "has_tail": self.has_tail, "local_blocks": self.local_blocks}


def _attend(
    plan: BlockPlan,
    index_keys: Callable[[], Tensor],
    query: Tensor,
    states: Tensor,
    values: slice,
    selection: Selection,
    scoring: Scoring,
) -> Tensor:
    dtype = matmul_dtype(query, states)
    if (index := selection.index) is not None:
        selection.chosen = choose(plan, index, index_keys)
        states = tied(states, index.queries, index.weights, selection.rows)
    assert selection.chosen is not None, "A layer without an indexer needs an earlier layer's choice."
    return attend(plan, query.to(dtype), states.to(dtype), None, selection.chosen, values, scoring)
