"""Which tokens make up each compression block, which rank compresses it, and which keys each query sees.

Blocks count from their document's start, and an unfinished one does not exist. A block belongs to the rank that holds
its last token.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, overlap

# Of queries. A larger tile means fewer launches, but scores more keys that are outside each query's window.
CPU_TILE = 64
ACCELERATOR_TILE = 256


class Blocking(NamedTuple):
    rate: int
    """The tokens of a block."""
    series: int
    """How many blocks' tokens one compressed key pools: its own, and with 2 also the one before."""

    @property
    def span(self) -> int:
        return self.rate * self.series

    def members(self, last_tokens: Tensor, numbers: Tensor) -> Tensor:
        """[blocks] -> [blocks, span]: rows of a flattened [tokens, series]. `numbers` count within the document.

        A document's first block has none before it. Its last token fills those rows, which must get no weight.
        """
        back = torch.arange(self.span - 1, -1, -1, device=numbers.device)
        tokens = last_tokens[:, None] - back * (back // self.rate <= numbers[:, None])
        return tokens * self.series + back.flip(0) // self.rate


class Tile(NamedTuple):
    """A run of queries, and the keys that any of them sees."""

    queries: slice
    window: range
    blocks: range
    most_blocks: int
    """The most that one query sees."""


@dataclass(frozen=True, eq=False)
class Visibility:
    """The keys that this rank's queries attend to. A mask is True where a key is masked out.

    Tokens count from the start of the rank's halo, and blocks from the first one that it fetches.
    """

    tiles: list[Tile]
    bounds: Tensor
    """[4, local tokens, 1]: each query's first token, the one after its last, and the same of its blocks."""

    def token_mask(self, tile: Tile) -> Tensor:
        """[queries, the tile's window]."""
        tokens = torch.arange(tile.window.start, tile.window.stop, device=self.bounds.device)
        return (tokens < self.bounds[0, tile.queries]) | (tokens >= self.bounds[1, tile.queries])

    def block_mask(self, tile: Tile, blocks: Tensor | None = None) -> Tensor:
        """[queries, the tile's blocks], or the mask of these [queries, any] blocks."""
        if blocks is None:
            blocks = torch.arange(tile.blocks.start, tile.blocks.stop, device=self.bounds.device)
        return (blocks < self.bounds[2, tile.queries]) | (blocks >= self.bounds[3, tile.queries])


class BlockTables:
    """Index tables for the layers of one kind on one device. They are built on the host, so no layer syncs."""

    def __init__(self, plan: "BlockPlan", window: int, blocking: Blocking | None, device: torch.device) -> None:
        layout, self._mesh = plan.layout, plan.layout.mesh
        assert layout.tree is None, "these tables do not follow forks yet"
        reach = max(window, blocking.span if blocking else 1) - 1
        self.halo = Halo(layout, reach)
        edges = layout.counts.edges
        local = slice(edges[self._mesh.sp_rank], edges[self._mesh.sp_rank + 1])
        lengths = torch.tensor(layout.spans.lengths)
        offsets = torch.arange(edges[-1]) - layout.spans.host_offsets[:-1].repeat_interleave(lengths)
        tokens = torch.arange(local.stop - local.start) + min(int(offsets[local.start]), reach)
        firsts = stops = torch.zeros_like(tokens)

        if blocking is not None:
            ends = (offsets + 1) % blocking.rate == 0
            stops = finished = ends.cumsum(0)
            firsts = finished - (offsets + 1) // blocking.rate
            if plan.by_position:
                positions = F.pad(layout.documents.positions, (0, layout.counts.fillers))
                stops = firsts + torch.minimum(positions + 1, lengths.repeat_interleave(lengths)) // blocking.rate
            owned = [range(*pair) for pair in pairwise([0, *(int(finished[edge - 1]) for edge in edges[1:])])]
            wanted = [range(int(firsts[start]), int(stops[start:stop].max())) for start, stop in pairwise(edges)]
            own, fetched = owned[self._mesh.sp_rank], wanted[self._mesh.sp_rank]
            self._sent = [overlap(blocks, own) for blocks in wanted]
            self._received = [len(overlap(fetched, blocks)) for blocks in owned]
            firsts, stops = firsts[local] - fetched.start, stops[local] - fetched.start

            self.own_blocks = len(own)
            # A rank without a block compresses a filler, so that every rank calls the same modules.
            numbers = offsets[local][ends[local]] // blocking.rate if own else torch.zeros(1, dtype=torch.long)
            members = blocking.members(tokens[ends[local]], numbers) if own else numbers.repeat(1, blocking.span)
            self.numbers, self.members = (send_ahead(table, device) for table in (numbers, members))

        bounds = torch.stack([tokens - offsets[local].clamp(max=window - 1), tokens + 1, firsts, stops])
        tiles = _tiles(bounds, CPU_TILE if device.type == "cpu" else ACCELERATOR_TILE)
        self.visibility = Visibility(tiles, send_ahead(bounds[..., None], device))

    def fetch(self, own: Tensor) -> Tensor:
        """[own blocks, ...] -> the blocks that this rank's queries see. Those of other documents are not sent."""
        parts = [own[part.start : part.stop] for part in self._sent]
        if self._mesh.sp_size == 1:
            return parts[0]
        return all_to_all(torch.cat(parts), [len(part) for part in parts], self._received, self._mesh)


class BlockPlan:
    """Made once for a forward. With `by_position`, position ids and not token counts say which blocks are past."""

    def __init__(self, layout: Layout, *, by_position: bool = False) -> None:
        self.layout, self.by_position = layout, by_position
        self._tables: dict[tuple[int, Blocking | None, torch.device], BlockTables] = {}

    def to(self, *args: Any, **kwargs: Any) -> "BlockPlan":
        """One plan serves every device, because `tables` keeps each device's apart."""
        return self

    def tables(self, window: int, blocking: Blocking | None, device: torch.device) -> BlockTables:
        if (key := (window, blocking, device)) not in self._tables:
            self._tables[key] = BlockTables(self, *key)
        return self._tables[key]


def _tiles(bounds: Tensor, size: int) -> list[Tile]:
    count = bounds.shape[1]
    tiled = torch.cat([bounds, bounds[:, -1:].expand(-1, -count % size)], 1).unflatten(1, (-1, size))
    limits = (tiled[0].amin(1), tiled[1].amax(1), tiled[2].amin(1), tiled[3].amax(1), (tiled[3] - tiled[2]).amax(1))
    return [
        Tile(slice(start, min(start + size, count)), range(*row[:2]), range(*row[2:4]), row[4])
        for start, row in zip(range(0, count, size), torch.stack(limits, 1).tolist(), strict=True)
    ]
