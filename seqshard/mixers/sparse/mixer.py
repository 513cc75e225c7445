"""Attention over a sliding window and compressed keys as a `Mixer`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf, Tensors
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.cache import CompressedCache
from seqshard.mixers.sparse.compressed import Compression, compressed_attention
from seqshard.mixers.sparse.selection import Selection as Selection
from seqshard.parallel.layout import Layout


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    kind = "compressed_attention"
    axes: ClassVar = {
        "window": ("token", "key_dim"),
        "pending": ("pending_token", "series", "channel"),
        "blocks": ("block", "channel"),
    }

    window: int
    blocking: Blocking | None
    """None if the layer has only its window."""
    by_position: bool
    """As in `BlockPlan`."""

    def plan(self, layout: Layout) -> BlockPlan:
        return BlockPlan(layout, self.window, self.blocking, by_position=self.by_position)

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
        parts = {"window": key.to(output.dtype)}
        if compression is not None:
            parts |= {"pending": compression.rows, "blocks": own_blocks}
        sends = {name: route(self.extents[self.axes[name][0]]) for name in parts}
        return output, {name: send(parts[name][send.rows]) for name, send in sends.items()}

    def cache(self, starts: list[Tensors | None], blocks: list[list[Tensors]]) -> CompressedCache:
        return CompressedCache(starts, blocks, self.window, self.blocking)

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
class IndexedAttention(Mixer):
    """A query attends to all the tokens of the blocks that an indexer chooses for it."""

    kind = "indexed_attention"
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

    @property
    def extents(self) -> dict[str, Extent]:
        return super().extents | {"pending_token": Extent(self.rate), "block": Extent(None, self.rate)}

    @property
    def header(self) -> dict[str, Any]:
        return super().header | {"rate": self.rate, "has_tail": self.has_tail, "local_blocks": self.local_blocks}
