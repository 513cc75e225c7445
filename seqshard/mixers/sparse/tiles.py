"""The keys that a rank's queries see, and the tiles of queries in which plain torch scores them."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.sparse.seen import Seen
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

    def of(self, rows: Tensor, dim: int = 0) -> Tensor:
        """A view, if there is one run."""
        parts = [rows.narrow(dim, run.start, run.stop - run.start) for run in self.slices]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


class Tile(NamedTuple):
    """A run of queries, perhaps of many documents or branches, and the keys that any of them sees."""

    queries: slice
    window: Runs
    blocks: Runs
    most_blocks: int
    """The most that one query sees."""


class Bounds(NamedTuple):
    """Each is [queries], on the host. They count among the tokens and the blocks that the kernels are given."""

    first_tokens: Tensor
    token_stops: Tensor
    first_blocks: Tensor
    block_stops: Tensor
    block_counts: Tensor


class Visibility:
    """A query sees the keys within its bounds, which may be none. The queries may be any tokens, in any order.

    In a prefix tree, other branches' keys lie there too. So `tree` has the queries' `Seen.places`, and then the
    `Seen.ends` of the tokens and of the blocks. `window` is the most tokens that a query sees.
    """

    def __init__(self, bounds: Bounds, tree: Sequence[Tensor] | None, window: int, device: torch.device) -> None:
        stacked = torch.stack(bounds).int()
        self._bounds, self._window, self._device = stacked.numpy(), window, device
        self._tree = None if tree is None else [part.numpy() for part in tree]
        self.most_blocks = int(self._bounds[4].max(initial=0))
        """The most that one query sees."""
        places, *ends = [None] * 3 if tree is None else [send_ahead(part.int(), device) for part in tree]
        sent, host = send_ahead(stacked[:4], device), self._bounds
        self.tokens = Seen(sent[0], sent[1], places, ends[0], host[0], host[1])
        self.blocks = Seen(sent[2], sent[3], places, ends[1], host[2], host[3])

    @cached_property
    def tiles(self) -> list[Tile]:
        return _tiles(
            self._bounds, self._tree, self._window, CPU_TILE if self._device.type == "cpu" else ACCELERATOR_TILE
        )

    def indices(self, keys: Runs) -> Tensor:
        """[keys], on the device."""
        return keys.of(self._indices)

    @cached_property
    def _indices(self) -> Tensor:
        return torch.arange(int(self._bounds[1:4:2].max(initial=0)), dtype=torch.int32, device=self._device)


def _tiles(bounds: np.ndarray, tree: list[np.ndarray] | None, window: int, size: int) -> list[Tile]:
    def cut(start: int, stop: int) -> Iterator[Tile]:
        tile = _tile(bounds, tree, slice(start, stop))
        # Queries that lie far apart each bring a window of their own, which all the tile's queries would score.
        if tile.window.size > 2 * (size + window) and stop - start > 1:
            yield from cut(start, middle := (start + stop) // 2)
            yield from cut(middle, stop)
        else:
            yield tile

    count = bounds.shape[1]
    return [tile for start in range(0, count, size) for tile in cut(start, min(start + size, count))]


def _tile(bounds: np.ndarray, tree: list[np.ndarray] | None, queries: slice) -> Tile:
    own = bounds[:, queries]
    window, blocks = (
        _seen_by_any(own[2 * kind], own[2 * kind + 1], tree and (tree[0][queries], tree[1 + kind])) for kind in (0, 1)
    )
    return Tile(queries, window, blocks, int(own[4].max()))


def _seen_by_any(starts: np.ndarray, stops: np.ndarray, tree: Sequence[np.ndarray] | None) -> Runs:
    if not (sees := starts < stops).any():
        return Runs.between(0, 0)
    start, stop = int(starts[sees].min()), int(stops[sees].max())
    if tree is None:
        return Runs.between(start, stop)
    # In depth-first order, what descends from an earlier key is the first few of the queries, or none of them.
    places, ends = tree[0][sees], tree[1][start:stop]
    order = places.argsort()
    reached = np.minimum.accumulate(np.append(stop, starts[sees][order]))[places[order].searchsorted(ends)]
    return Runs.where(reached <= np.arange(start, stop), start)
