"""The indexer in Triton. One kernel sums a tile's scores over the heads in registers, and one keeps the best blocks.

Only one chunk of queries' summed scores is in memory at a time. A row of them is whole tiles of keys, from the one
that has its query's first block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from seqshard.mixers.sparse.indexer import LOWEST_SCORE
from seqshard.mixers.sparse.seen import Seen
from seqshard.mixers.sparse.triton_common import (
    bounds,
    chunks,
    dot,
    operand_obstacle,
    tile_size,
    with_dense_rows,
)
from seqshard.parallel.devices import on_device

SCORES = 2**27
"""The most that are held at a time."""
QUERY_TILE = 32
KEY_TILE_ELEMENTS = 2**15
"""Blocks × dim. A program keeps these while every head of its queries passes by, so more of them save reads."""
KEY_TILE = 256
SCAN_TILE = 2048
WIDEST = 256
# CUDA's `topk` reads long rows once for each byte of a score, and twice more to gather the best.
_TOP_K_PASSES = 6
_LOWEST = tl.constexpr(LOWEST_SCORE)


@triton.jit(do_not_specialize=["first", "count", "row_tiles", "weight_stride"])
def score_kernel(
    queries: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    scores: tl.tensor,
    strides: tl.tuple,
    seen: tl.tuple,
    first: tl.int32,
    count: tl.int32,
    row_tiles: tl.int32,
    weight_stride: tl.int32,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DIM: tl.constexpr,
    RECTIFIED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query_stride, head_stride, block_stride, member_stride = strides
    starts, stops, places, ends = seen
    rows = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    at = (first + tl.minimum(rows, count - 1)).to(tl.int64)
    start, stop = tl.load(starts + at), tl.load(stops + at)
    tile = tl.min(start, 0) // KEYS + tl.program_id(0)
    blocks = tile * KEYS + tl.arange(0, KEYS)
    exists = blocks < tl.max(stop, 0)
    # A query sees the blocks in its bounds whose `end` is after its `place`.
    if ends is not None:
        place, end = tl.load(places + at), tl.load(ends + blocks, mask=exists, other=0)
    else:
        place, end = tl.full((QUERIES,), 0, tl.int32), exists.to(tl.int32)
    is_near = (rows < count) & (start < stop) & (start < (tile + 1) * KEYS) & (stop > tile * KEYS)
    is_near &= place < tl.max(end, 0)
    # 1 if the tile's queries keep all that they see, whatever the scores.
    need = tl.max(tl.where(is_near, 1 + (stop - start > BUDGET).to(tl.int32), 0), 0)
    if need == 0:
        return

    best = tl.full((KEYS, QUERIES), 0, tl.float32)
    if need > 1:
        columns = tl.arange(0, COLUMNS)
        key_rows = keys + blocks.to(tl.int64)[:, None] * block_stride + columns[None, :]
        for member in range(MEMBERS):
            key = tl.load(key_rows + member * member_stride, mask=exists[:, None] & (columns < DIM)[None, :], other=0.0)
            sums = tl.full((KEYS, QUERIES), 0, tl.float32)
            head_rows, head_weights = queries + at * query_stride, weights + first
            for _ in range(HEADS):
                query = tl.load(head_rows[None, :] + columns[:, None], mask=(columns < DIM)[:, None], other=0.0)
                products = dot(key, query, None)
                if RECTIFIED:
                    products = tl.maximum(products, 0.0)
                sums += products * tl.load(head_weights + rows)[None, :]
                head_rows += head_stride
                head_weights += weight_stride
            best = sums if MEMBERS == 1 else tl.where(member == 0, sums, tl.maximum(best, sums))
    is_seen = (blocks[:, None] >= start[None, :]) & (blocks[:, None] < stop[None, :]) & (place[None, :] < end[:, None])
    scores += ((rows * row_tiles + tile - start // KEYS) * KEYS)[None, :] + tl.arange(0, KEYS)[:, None]
    tl.store(scores, tl.where(is_seen, tl.where(best < _LOWEST, _LOWEST, best), -float("inf")), mask=is_near[None, :])


@triton.jit(do_not_specialize=["first", "row_tiles"])
def keep_kernel(
    scores: tl.tensor,
    best_scores: tl.tensor,
    chosen: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    first: tl.int32,
    row_tiles: tl.int32,
    BUDGET: tl.constexpr,
    BEST: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
) -> None:
    """`topk` does not say which of equal scores it takes, so it gives only the cut-off, and how many are level."""
    row = tl.program_id(0).to(tl.int64)
    ranks = tl.arange(0, BEST)
    best = tl.load(best_scores + row * BUDGET + ranks, mask=ranks < BUDGET, other=float("inf"))
    cut_off = tl.min(best, 0)
    room = tl.sum(((best == cut_off) & (ranks < BUDGET) & (best > -float("inf"))).to(tl.int32), 0)
    start, stop = tl.load(starts + first + row), tl.load(stops + first + row)
    origin = start // KEYS * KEYS
    span = tl.where(start < stop, (stop + KEYS - 1) // KEYS - start // KEYS, 0) * KEYS
    scores += row * row_tiles * KEYS
    chosen += (first + row) * BUDGET
    kept = tl.full((), 0, tl.int32)
    for offset in range(0, span, SCAN):
        columns = offset + tl.arange(0, SCAN)
        score = tl.load(scores + columns, mask=columns < span, other=-float("inf"))
        # NaN is above all else, as it is to `topk`.
        is_above, is_level = ~(score <= cut_off), score == cut_off
        # One scan counts both kinds.
        marks = is_above.to(tl.int32) + (is_level.to(tl.int32) << 16)
        counts, totals = tl.cumsum(marks, 0), tl.sum(marks, 0)
        place = kept + (counts & 0xFFFF) + tl.minimum(counts >> 16, room) - 1
        is_kept = (is_above | (is_level & (counts >> 16 <= room))) & (place < BUDGET)
        tl.store(chosen + place, origin + columns, mask=is_kept)
        level = tl.minimum(totals >> 16, room)
        kept += (totals & 0xFFFF) + level
        room -= level


class Launch(NamedTuple):
    """Of `score_kernel`, for one chunk of queries."""

    queries: slice
    width: int
    """Of the chunk's scores."""
    reaches: np.ndarray
    """[tiles of queries]: how many tiles of keys lie between their first block and their last."""


def obstacle(queries: Tensor, keys: Tensor) -> str | None:
    """Why the kernels cannot serve these arguments of `choose_blocks`."""
    if keys.shape[-1] > WIDEST:
        return f"they take indexer heads of up to {WIDEST} channels, not {keys.shape[-1]}"
    return operand_obstacle(queries, keys)


def choose_blocks(queries: Tensor, weights: Tensor, keys: Tensor, seen: Seen, budget: int, rectified: bool) -> Tensor:
    """[queries, heads, dim], [queries, heads] and [blocks, members, dim] -> int32 [queries, budget].

    Each query's blocks are in order, and then come -1s if it sees fewer. Of equal scores, the earliest block wins.
    """
    queries, keys, key_tile = with_dense_rows(queries), with_dense_rows(keys), _key_tile(keys)
    # By head, and padded: a tile's weights are then one run, which needs no mask.
    weights = torch.nn.functional.pad(weights.float().T, (0, QUERY_TILE)).contiguous()
    (_, heads, dim), strides = queries.shape, (*queries.stride()[:2], *keys.stride()[:2])
    chosen, sight = queries.new_full((len(queries), budget), -1, dtype=torch.int32), bounds(seen)
    with on_device(queries.device):
        for chunk, width, reaches in _launches(seen, budget, key_tile):
            count = chunk.stop - chunk.start
            scores = weights.new_full((count, width), -torch.inf)
            score_kernel[int(reaches.max()), len(reaches)](
                queries,
                weights,
                keys,
                scores,
                strides,
                sight,
                chunk.start,
                count,
                width // key_tile,
                weights.stride(0),
                BUDGET=budget,
                HEADS=heads,
                MEMBERS=keys.shape[1],
                DIM=dim,
                RECTIFIED=rectified,
                QUERIES=QUERY_TILE,
                KEYS=key_tile,
                COLUMNS=tile_size(dim),
                num_warps=4 if torch.version.hip else 8,  # AMD's are twice as wide
                num_stages=2,
            )
            best = scores.topk(budget, sorted=False).values
            settings = {
                "BUDGET": budget,
                "BEST": tile_size(budget),
                "KEYS": key_tile,
                "SCAN": SCAN_TILE,
                "num_warps": 8,
            }
            keep_kernel[(count,)](scores, best, chosen, *sight[:2], chunk.start, width // key_tile, **settings)
            del scores  # or two chunks' would be held at once
    return chosen


def moved_bytes(queries: Tensor, keys: Tensor, seen: Seen, budget: int) -> int:
    """The most that `choose_blocks` reads and writes, if no cache serves any of it. The tensors may be meta ones."""
    (_, heads, dim), key_tile = queries.shape, _key_tile(keys)
    row = dim * queries.element_size()
    tile = keys.shape[1] * (key_tile * row + QUERY_TILE * heads * (row + 4)) + 4 * key_tile
    total = 4 * len(queries) * (budget + 3 * heads)  # the choice is filled, and the weights are padded
    for chunk, width, reaches in _launches(seen, budget, key_tile):
        # Every program reads its queries' bounds, also one that then has nothing to do.
        total += int(reaches.sum()) * tile + int(reaches.max()) * len(reaches) * 12 * QUERY_TILE
        # Scores are filled, written, ranked and scanned. The best are written with their indices, read, and kept.
        total += (chunk.stop - chunk.start) * (4 * width * (3 + _TOP_K_PASSES) + 20 * budget)
    return total


def _key_tile(keys: Tensor) -> int:
    """The best score among a block's members takes registers too."""
    _, members, dim = keys.shape
    return min(KEY_TILE_ELEMENTS // tile_size(dim) // min(members, 2), KEY_TILE)


def _launches(seen: Seen, budget: int, size: int) -> Iterator[Launch]:
    firsts, stops = seen.host_starts.astype(np.int64) // size, -(-seen.host_stops // size)
    for chunk, width in chunks((stops - firsts).clip(triton.cdiv(budget, size)) * size, SCORES, QUERY_TILE):
        edges = np.arange(0, chunk.stop - chunk.start, QUERY_TILE)
        reaches = (np.maximum.reduceat(stops[chunk], edges) - np.minimum.reduceat(firsts[chunk], edges)).clip(0)
        if reaches.any():
            yield Launch(chunk, width, reaches)
