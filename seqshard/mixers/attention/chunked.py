"""Chunked attention, as in Llama 4: a token attends only within its chunk, and chunks count from its document's start.

Each chunk is treated as a document of its own, so the kernels and exchanges need to know nothing of chunks.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.attention.kv_cache import KVCache
from seqshard.mixers.attention.mixer import Attention
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Prefilled, RouteOf
from seqshard.mixers.step import Grid, Step
from seqshard.mixers.store import Store
from seqshard.parallel.branches import Branches
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, Spans
from seqshard.parallel.prefix_tree import NO_PARENT
from seqshard.parallel.ranges import Ranges, common, merged, rows_of


class Chunks(NamedTuple):
    layout: Layout
    """Its `spans` and `shards` are those of the chunks."""
    rows: Tensor | None
    """The local tokens in that layout's order. None if it is their own, as it is without forks."""
    inverse: Tensor | None


class ChunkedAttention(Attention):
    """`window` is the size of a chunk. A sliding window of that size holds all that the next token reads."""

    kind = "chunked_attention"
    window: int

    def plan(self, layout: Layout) -> Chunks:
        paths, pieces = cut_into_chunks(layout.spans.paths, self.window)
        spans = Spans.of(paths.lengths, layout.device, branches=paths if paths.has_forks else None)
        if pieces == sorted(pieces, key=lambda piece: piece.start):
            return Chunks(replace(layout, spans=spans), None, None)
        shards = [_renumbered(shard, pieces, paths.edges) for shard in layout.shards]
        own = layout.shards[layout.mesh.sp_rank]
        held = (rows for piece in pieces for rows in rows_of(common((piece,), own), own))
        order = torch.from_numpy(np.concatenate([np.arange(rows.start, rows.stop) for rows in held]))
        both = (send_ahead(one, layout.device) for one in (order, order.argsort()))
        return Chunks(replace(layout, spans=spans, shards=shards), *both)

    def forward(self, plan: Chunks, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:  # type: ignore[override]
        if plan.rows is None or plan.inverse is None:
            return super().forward(plan.layout, query, key, value, scoring)
        query, key, value = (states.index_select(0, plan.rows) for states in (query, key, value))
        return super().forward(plan.layout, query, key, value, scoring).index_select(0, plan.inverse)

    def prefill(  # type: ignore[override]
        self, plan: Chunks, route: RouteOf, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Prefilled:
        return super().prefill(plan.layout, route, query, key, value, scoring)

    def cache(self, store: Store) -> KVCache:
        return _ChunkedCache(store, self.window)


def cut_into_chunks(paths: Branches, size: int) -> tuple[Branches, list[range]]:
    """The tree with a root at the start of each chunk, and for each of its branches the tokens of `paths` that it is.

    A root's branches must be neighbours. So one that forks within a chunk moves in front of its parent's later chunks.
    """
    pieces: list[range] = []
    parents: list[int] = []
    for start, length, depth, parent in zip(paths.edges, paths.lengths, paths.depths, paths.parents, strict=False):
        cuts = [start, *range(start + size - depth % size, start + length, size), start + length]
        pieces += map(range, cuts, cuts[1:])
        parents += [parent if depth % size else NO_PARENT, *[NO_PARENT] * (len(cuts) - 2)]
    if not paths.has_forks:
        return Branches(list(map(len, pieces)), parents), pieces

    forks = (np.searchsorted([piece.start for piece in pieces], parents, "right") - 1).tolist()
    roots = list(range(len(pieces)))
    for number, fork in enumerate(forks):
        if parents[number] != NO_PARENT:
            roots[number] = roots[fork]
    order, shifts, start = sorted(range(len(pieces)), key=roots.__getitem__), {}, 0
    for number in order:
        shifts[number], start = start - pieces[number].start, start + len(pieces[number])
    parents = [NO_PARENT if parents[one] == NO_PARENT else parents[one] + shifts[forks[one]] for one in order]
    return Branches([len(pieces[one]) for one in order], parents), [pieces[one] for one in order]


def _renumbered(shard: Ranges, pieces: list[range], starts: list[int]) -> Ranges:
    return merged(
        range(start + tokens.start - piece.start, start + tokens.stop - piece.start)
        for piece, start in zip(pieces, starts, strict=False)
        for tokens in common((piece,), shard)
    )


class _ChunkedCache(KVCache):
    _window: int

    def own_mask(self, step: Step) -> Tensor:
        if (name := (_ChunkedCache, self._window, None)) not in step.plans:
            into_chunk = step.places - self._chunk_starts(step)
            step.plans[name] = step.own_distances(self._window) > into_chunk[..., None]
        return step.plans[name]

    def prompt_mask(self, step: Step, grid: Grid) -> Tensor:
        if (name := (_ChunkedCache, self._window, grid)) not in step.plans:
            places = torch.arange(-step.prompt_keys(grid, self._window), 0, device=step.places.device)
            step.plans[name] = places < grid.arrange(self._chunk_starts(step)).flatten(1)[..., None]
        return step.plans[name]

    def _chunk_starts(self, step: Step) -> Tensor:
        """[rows, width]: where each query's chunk starts, counted as `step.places` are: negative in the prompt."""
        lengths = send_ahead(torch.tensor(step.lengths), step.places.device)[:, None]
        return step.places - (lengths + step.places) % self._window
