"""Tiles of queries, the keys that each tile scores, and their masks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.parallel.devices import send_ahead

# Of queries. A larger tile means fewer launches, but scores more keys that are outside each query's window.
CPU_TILE = 64
ACCELERATOR_TILE = 256


class Runs(NamedTuple):
    """Some of a rank's tokens or blocks, in order. Without a tree they are one run."""

    slices: list[slice]
    size: int

    @classmethod
    def between(cls, start: int, stop: int) -> "Runs":
        return cls([slice(start, stop)], stop - start)

    @classmethod
    def where(cls, is_in: np.ndarray, start: int) -> "Runs":
        edges = np.flatnonzero(np.diff(is_in, prepend=False, append=False)).reshape(-1, 2) + start
        return cls([slice(*pair) for pair in edges.tolist()] or [slice(0, 0)], int(np.diff(edges).sum()))

    def parts(self, rows: Tensor) -> list[Tensor]:
        return [rows[run] for run in self.slices]

    def of(self, rows: Tensor) -> Tensor:
        """A view, if there is one run."""
        return torch.cat(self.parts(rows)) if len(self.slices) > 1 else rows[self.slices[0]]


class Tile(NamedTuple):
    """A run of queries, perhaps of many documents or branches, and the keys that any of them sees."""

    queries: slice
    window: Runs
    blocks: Runs
    most_blocks: int
    """The most that one query sees."""


class Bounds(NamedTuple):
    """Each is [local tokens], on the host. Tokens count from the start of the rank's halo, and blocks from the first
    one that it fetches.
    """

    first_tokens: Tensor
    token_stops: Tensor
    """The token after the query's own."""
    first_blocks: Tensor
    block_stops: Tensor
    block_counts: Tensor


class Visibility:
    """The keys that this rank's queries attend to. A mask is True where a key is masked out.

    A query sees the keys within its bounds. In a prefix tree, other branches' keys lie there too, so `ends` has for
    each token, and for each block, the token after the last that descends from it.
    """

    def __init__(self, bounds: Bounds, ends: list[Tensor] | None, window: int, device: torch.device) -> None:
        stacked = torch.stack(bounds)
        size = CPU_TILE if device.type == "cpu" else ACCELERATOR_TILE
        self.tiles = _tiles(stacked.numpy(), None if ends is None else [end.numpy() for end in ends], window, size)
        self._bounds = send_ahead(stacked[:4].view(2, 2, -1, 1), device)
        self._ends = None if ends is None else [send_ahead(end, device) for end in ends]
        self._places = torch.arange(int(stacked[1:4:2].max()), dtype=torch.int32, device=device)

    def places(self, keys: Runs) -> Tensor:
        """[keys]: their indices, on the device."""
        return keys.of(self._places)

    def token_mask(self, tile: Tile) -> Tensor:
        """[queries, the tile's window]."""
        return self._mask(0, tile.queries, self.places(tile.window))

    def block_mask(self, tile: Tile, blocks: Tensor) -> Tensor:
        """[queries, any], of these [any] or [queries, any] blocks."""
        return self._mask(1, tile.queries, blocks)

    def _mask(self, kind: int, queries: slice, keys: Tensor) -> Tensor:
        mask = (keys < self._bounds[kind, 0, queries]) | (keys >= self._bounds[kind, 1, queries])
        return mask if self._ends is None else mask | (self._ends[kind][keys] < self._bounds[0, 1, queries])


def _tiles(bounds: np.ndarray, ends: list[np.ndarray] | None, window: int, size: int) -> list[Tile]:
    def cut(start: int, stop: int) -> Iterator[Tile]:
        tile = _tile(bounds, ends, slice(start, stop))
        # Short branches that fork far apart each bring a window of their own, which all the tile's queries would score.
        if tile.window.size > 2 * (size + window):
            yield from cut(start, middle := (start + stop) // 2)
            yield from cut(middle, stop)
        else:
            yield tile

    count = bounds.shape[1]
    return [tile for start in range(0, count, size) for tile in cut(start, min(start + size, count))]


def _tile(bounds: np.ndarray, ends: list[np.ndarray] | None, queries: slice) -> Tile:
    own = bounds[:, queries]
    first_token, first_query, first_block = (own[:3].min(1) - [0, 1, 0]).tolist()
    _, token_stop, _, block_stop, most_blocks = own.max(1).tolist()
    if ends is None:
        return Tile(queries, Runs.between(first_token, token_stop), Runs.between(first_block, block_stop), most_blocks)
    # In depth-first order, what descends from an earlier key is the tile's first few queries, or none of them.
    descendants = (ends[0][first_token:token_stop] - first_query).clip(0, own.shape[1])
    reached = np.minimum.accumulate(np.append(token_stop, own[0]))[descendants]
    window = Runs.where(reached <= np.arange(first_token, token_stop), first_token)
    return Tile(queries, window, Runs.where(ends[1][first_block:block_stop] > first_query, first_block), most_blocks)
