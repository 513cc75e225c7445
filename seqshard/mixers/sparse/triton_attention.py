"""Attention over each query's window and chosen blocks, in Triton. Nothing is gathered into memory.

No two queries need have a key in common, so a program takes one query, and its matmuls run across the heads of a KV
group. The keys of a query are numbered in *slots*: first its window's tokens, then the members of its blocks.

Forward is one kernel with an online softmax. Backward is bound by the atomic adds to the keys' gradients, and these
are fewest if all heads are summed first. All heads by all channels do not fit in registers, so for a chunk of queries
one kernel writes the probabilities and the scores' gradients, and another takes the channels a few at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqshard.mixers.sparse.seen import Seen
from seqshard.mixers.sparse.triton_common import (
    bounds,
    chunks,
    dot,
    operand_obstacle,
    rounded,
    spans,
    tile_size,
    with_dense_rows,
)
from seqshard.parallel.devices import on_device

PROBABILITIES = 2**27
"""The most that backward holds at a time."""
WIDEST = 576
"""Of the channels that forward loads for one key, with their padding."""
# With these no register spills, and 99 KiB of shared memory suffice where a GPU has no more. AMD's have 64.
TILINGS = {
    "forward": {"HEADS": 32, "KEYS": 32, "num_warps": 8, "num_stages": 2},
    "scores": {"HEADS": 128, "KEYS": 64, "COLUMNS": 64, "num_warps": 8, "num_stages": 2},
    "inputs": {"HEADS": 128, "KEYS": 64, "COLUMNS": 64, "num_warps": 8, "num_stages": 2},
}
_ON_AMD = {"forward": {"HEADS": 16, "num_stages": 1}, "inputs": {"KEYS": 32, "num_warps": 4, "num_stages": 1}}
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _slot_count(
    sight: tl.tuple, at: tl.tensor, SIZE: tl.constexpr, BUDGET: tl.constexpr, RANKS: tl.constexpr
) -> tl.tensor:
    """Up to the last block that is chosen."""
    token_starts, token_stops, _, _, block_starts, block_stops, _, _, chosen = sight
    if chosen is None:
        blocks = tl.maximum(tl.load(block_stops + at) - tl.load(block_starts + at), 0)
    else:
        ranks = tl.arange(0, RANKS)
        is_chosen = tl.load(chosen + at * BUDGET + ranks, mask=ranks < BUDGET, other=-1) >= 0
        blocks = tl.max(tl.where(is_chosen, ranks + 1, 0), 0)
    return tl.maximum(tl.load(token_stops + at) - tl.load(token_starts + at), 0) + blocks * SIZE


@triton.jit
def _keys_in(
    slots: tl.tensor,
    sight: tl.tuple,
    keys: tl.tuple,
    at: tl.tensor,
    group: tl.tensor,
    SIZE: tl.constexpr,
    BUDGET: tl.constexpr,
) -> tl.tuple:
    """For each slot: a pointer to its key, whether the query sees it, whether it is a token, and its index as such."""
    token_starts, token_stops, token_places, token_ends, starts, stops, places, ends, chosen = sight
    tokens, token_stride, token_group_stride, blocks, block_stride, member_stride, block_group_stride, unaligned = keys
    first_token = tl.load(token_starts + at)
    window = tl.maximum(tl.load(token_stops + at) - first_token, 0)
    token, is_token = first_token + slots, slots < window
    sees_token = is_token
    if token_ends is not None:
        sees_token = tl.load(token_places + at) < tl.load(token_ends + token, mask=is_token, other=-1)
    rank, member = (slots - window) // SIZE, (slots - window) % SIZE
    if chosen is None:
        block = tl.load(starts + at) + rank
        sees_block = ~is_token & (block < tl.load(stops + at))
        if ends is not None:
            sees_block = tl.load(places + at) < tl.load(ends + block, mask=sees_block, other=-1)
    else:
        block = tl.load(chosen + at * BUDGET + rank, mask=~is_token & (rank < BUDGET), other=-1)
        sees_block = block >= 0
    token, block, member = token.to(tl.int64), block.to(tl.int64), member.to(tl.int64)
    token_rows = tokens + group * token_group_stride + token * token_stride
    block_rows = blocks + group * block_group_stride + block * block_stride + member * member_stride
    # As numbers: for AMD's GPUs, Triton 3.6 fails to compile a choice between pointers into two tensors.
    rows = tl.where(is_token, token_rows.to(tl.int64), block_rows.to(tl.int64)).to(tokens.dtype)
    if unaligned is None:
        # The compiler loses this in the `where`, and would load single channels.
        rows = tl.multiple_of(rows, 16)
    return rows, sees_token | sees_block, is_token, tl.where(is_token, token, block * SIZE + member)


@triton.jit
def _load(rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, STOP: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + columns[None, :], mask=is_row[:, None] & (columns < STOP)[None, :], other=0.0)


@triton.jit
def _heads_of(tile: tl.tensor, GROUP_SIZE: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """A tile's KV group, its heads within the group and among all, and which of them exist."""
    group = (tile // ((GROUP_SIZE + HEADS - 1) // HEADS)).to(tl.int64)
    within = tile % ((GROUP_SIZE + HEADS - 1) // HEADS) * HEADS + tl.arange(0, HEADS)
    return group, within, group * GROUP_SIZE + within, within < GROUP_SIZE


@triton.jit
def forward_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    sight: tl.tuple,
    sinks: tl.tensor,
    output: tl.tensor,
    log_sum_exp: tl.tensor,
    scale: tl.float32,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    BUDGET: tl.constexpr,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
) -> None:
    """The first SHARED channels of a key are its value too, or none are. KEY_COLUMNS hold the rest of it."""
    query, query_stride, head_stride = queries
    # A query's tiles run side by side, and so find its keys in the cache.
    tiles = GROUPS * ((GROUP_SIZE + HEADS - 1) // HEADS)
    at = (tl.program_id(0) // tiles).to(tl.int64)
    group, _, heads, is_head = _heads_of(tl.program_id(0) % tiles, GROUP_SIZE, HEADS)
    query_rows = query + at * query_stride + heads * head_stride
    value_columns, key_columns = tl.arange(0, VALUE_COLUMNS), SHARED + tl.arange(0, KEY_COLUMNS)
    if SHARED > 0:
        shared_query = _load(query_rows, is_head, value_columns, SHARED)
    if SHARED < KEY_DIM:
        other_query = _load(query_rows, is_head, key_columns, KEY_DIM)

    # Scores are to base 2. The peak starts finite, so that a tile with no key gives no inf - inf.
    peak = tl.full((HEADS,), -1e30, tl.float32)
    total = tl.full((HEADS,), 0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=is_head, other=0.0).to(tl.float32) * _LOG2_E
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)
    # Heads are the matmuls' columns, of which Hopper's instructions need fewer than of rows.
    sums = tl.full((VALUE_COLUMNS, HEADS), 0, tl.float32)
    for start in range(0, _slot_count(sight, at, SIZE, BUDGET, RANKS), KEYS):
        rows, is_seen, _is_token, _index = _keys_in(start + tl.arange(0, KEYS), sight, keys, at, group, SIZE, BUDGET)
        value = _load(rows + VALUE_START, is_seen, value_columns, VALUE_DIM)
        scores = tl.full((KEYS, HEADS), 0, tl.float32)
        if SHARED > 0:
            scores = dot(value, tl.trans(shared_query), scores)
        if SHARED < KEY_DIM:
            scores = dot(_load(rows, is_seen, key_columns, KEY_DIM), tl.trans(other_query), scores)
        scores = tl.where(is_seen[:, None], scores * (scale * _LOG2_E), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        sums = dot(tl.trans(value), rounded(weights, value.dtype), sums * decay[None, :])
        peak = new_peak

    places = at * (GROUPS * GROUP_SIZE) + heads
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(
        log_sum_exp + places, tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) / _LOG2_E), mask=is_head
    )
    tl.store(
        output + places[None, :] * VALUE_DIM + value_columns[:, None],
        rounded(sums * (1 / divisor)[None, :], output.dtype.element_ty),
        mask=is_head[None, :] & (value_columns < VALUE_DIM)[:, None],
    )


@triton.jit
def mean_kernel(
    outputs: tl.tuple,
    upstreams: tl.tuple,
    means: tl.tensor,
    ALL_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The softmax's weighted mean of the probabilities' gradients, which is the output · its gradient."""
    output, output_stride, output_head_stride = outputs
    upstream, upstream_stride, upstream_head_stride = upstreams
    at, heads = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)
    is_head, columns = heads < ALL_HEADS, tl.arange(0, COLUMNS)
    left = _load(output + at * output_stride + heads * output_head_stride, is_head, columns, VALUE_DIM)
    right = _load(upstream + at * upstream_stride + heads * upstream_head_stride, is_head, columns, VALUE_DIM)
    tl.store(means + at * ALL_HEADS + heads, tl.sum(left.to(tl.float32) * right.to(tl.float32), 1), mask=is_head)


@triton.jit(do_not_specialize=["first", "width"])
def score_gradient_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    sight: tl.tuple,
    upstreams: tl.tuple,
    probabilities: tl.tensor,
    score_gradients: tl.tensor,
    first: tl.int32,
    width: tl.int32,
    log_sum_exp: tl.tensor,
    means: tl.tensor,
    scale: tl.float32,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of a query's slots. Both results are [chunk, groups, width, a group's heads], set for seen slots."""
    query, query_stride, head_stride = queries
    upstream, upstream_stride, upstream_head_stride = upstreams
    row = tl.program_id(2).to(tl.int64)
    at, slots = first + row, tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    group, within, heads, is_head = _heads_of(tl.program_id(1), GROUP_SIZE, HEADS)
    rows, is_seen, _is_token, _index = _keys_in(slots, sight, keys, at, group, SIZE, BUDGET)
    if tl.max(is_seen.to(tl.int32), 0) == 0:
        return

    query_rows = query + at * query_stride + heads * head_stride
    upstream_rows = upstream + at * upstream_stride + heads * upstream_head_stride
    scores, gradients = tl.full((KEYS, HEADS), 0, tl.float32), tl.full((KEYS, HEADS), 0, tl.float32)
    for start in range(0, VALUE_DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        value = _load(rows + VALUE_START, is_seen, columns, VALUE_DIM)
        gradients = dot(value, tl.trans(_load(upstream_rows, is_head, columns, VALUE_DIM)), gradients)
        if SHARED > 0:
            scores = dot(value, tl.trans(_load(query_rows, is_head, columns, SHARED)), scores)
    for start in range(SHARED, KEY_DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        key = _load(rows, is_seen, columns, KEY_DIM)
        scores = dot(key, tl.trans(_load(query_rows, is_head, columns, KEY_DIM)), scores)

    places = at * (GROUPS * GROUP_SIZE) + heads
    scores = scores * scale - tl.load(log_sum_exp + places, mask=is_head, other=0.0)[None, :]
    is_pair = is_seen[:, None] & is_head[None, :]
    weights = tl.exp2(tl.where(is_pair, scores, 0.0) * _LOG2_E)
    gradients = weights * (gradients - tl.load(means + places, mask=is_head, other=0.0)[None, :])
    pairs = (row * GROUPS + group) * width * GROUP_SIZE + (slots[:, None] * GROUP_SIZE + within[None, :])
    tl.store(probabilities + pairs, rounded(weights, query.dtype.element_ty), mask=is_pair)
    tl.store(score_gradients + pairs, rounded(gradients, query.dtype.element_ty), mask=is_pair)


@triton.jit(do_not_specialize=["first", "width", "token_count"])
def input_gradient_kernel(
    queries: tl.tuple,
    keys: tl.tuple,
    sight: tl.tuple,
    upstreams: tl.tuple,
    probabilities: tl.tensor,
    score_gradients: tl.tensor,
    first: tl.int32,
    width: tl.int32,
    query_gradient: tl.tensor,
    key_gradients: tl.tensor,
    token_count: tl.int32,
    scale: tl.float32,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_START: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROW: tl.constexpr,
    SIZE: tl.constexpr,
    BUDGET: tl.constexpr,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Some channels of a query and of all its keys. `key_gradients` has the tokens' rows, and then the blocks'."""
    query, query_stride, head_stride = queries
    upstream, upstream_stride, upstream_head_stride = upstreams
    row = tl.program_id(2).to(tl.int64)
    at, first_column = first + row, tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    group, within, heads, is_head = _heads_of(tl.program_id(1), GROUP_SIZE, HEADS)
    is_value = (columns >= VALUE_START) & (columns < VALUE_START + VALUE_DIM)
    has_keys = first_column < KEY_DIM
    has_values = (first_column + COLUMNS > VALUE_START) & (first_column < VALUE_START + VALUE_DIM)
    own_query = _load(query + at * query_stride + heads * head_stride, is_head, columns, KEY_DIM)
    upstream_rows = upstream + at * upstream_stride + heads * upstream_head_stride - VALUE_START
    own_upstream = tl.load(
        upstream_rows[:, None] + columns[None, :], mask=is_head[:, None] & is_value[None, :], other=0.0
    )

    offset = (row * GROUPS + group) * width * GROUP_SIZE
    sums = tl.full((HEADS, COLUMNS), 0, tl.float32)
    for start in range(0, _slot_count(sight, at, SIZE, BUDGET, RANKS), KEYS):
        slots = start + tl.arange(0, KEYS)
        rows, is_seen, is_token, index = _keys_in(slots, sight, keys, at, group, SIZE, BUDGET)
        gradients = _load(score_gradients + offset + slots * GROUP_SIZE, is_seen & has_keys, within, GROUP_SIZE)
        weights = _load(probabilities + offset + slots * GROUP_SIZE, is_seen & has_values, within, GROUP_SIZE)
        sums = dot(tl.trans(gradients), _load(rows, is_seen, columns, KEY_DIM), sums)
        # A channel's gradients as a key and as a value are added to memory together.
        both = dot(weights, own_upstream, dot(gradients, own_query, None) * scale)
        targets = key_gradients + (tl.where(is_token, index, index + token_count) * GROUPS + group) * ROW
        is_target = is_seen[:, None] & (columns < ROW)[None, :]
        tl.atomic_add(targets[:, None] + columns[None, :], both, mask=is_target, sem="relaxed")

    tl.store(
        query_gradient + (at * (GROUPS * GROUP_SIZE) + heads)[:, None] * KEY_DIM + columns[None, :],
        rounded(sums * scale, query.dtype.element_ty),
        mask=is_head[:, None] & (columns < KEY_DIM)[None, :],
    )


def obstacle(query: Tensor, tokens: Tensor, values: slice) -> str | None:
    """Why the kernels cannot serve these arguments of `forward`, and blocks of the same dtype."""
    shape = _shape(query, tokens[:, None], None, values)
    rest = shape["KEY_DIM"] - _shared(shape)
    if tile_size(shape["VALUE_DIM"]) + (rest and tile_size(rest)) > WIDEST:
        return (
            f"keys of {shape['KEY_DIM']} channels with values of {shape['VALUE_DIM']} are too wide for them. LoRA with "
            "dropout on kv_b_proj adds its rank to both: if you have that, exclude the module or set the dropout to 0"
        )
    if torch.are_deterministic_algorithms_enabled():
        return "they add gradients in no fixed order, and deterministic algorithms are asked for"
    return operand_obstacle(query, tokens)


def forward(
    query: Tensor,
    tokens: Tensor,
    blocks: Tensor,
    sinks: Tensor | None,
    chosen: Tensor | None,
    seen_tokens: Seen,
    seen_blocks: Seen,
    scale: float,
    values: slice,
) -> tuple[Tensor, Tensor]:
    """The output [queries, heads, value dim], and the scores' fp32 log-sum-exp, sinks included.

    `query` is [queries, heads, key dim], `tokens` [any, groups, width] and `blocks` [any, size, groups, width]. A key
    is the start of such a row, and a value its `values`. A query with no key gives zeros, and without a sink -inf.
    """
    shape = _shape(query, blocks, chosen, values)
    tiling, shared = _tiling("forward", shape), _shared(shape)
    output = query.new_empty(*query.shape[:2], shape["VALUE_DIM"])
    log_sum_exp = query.new_empty(query.shape[:2], dtype=torch.float32)
    with on_device(query.device):
        forward_kernel[(len(query) * _head_tiles(shape, tiling),)](
            *_inputs(query, tokens, blocks, chosen, seen_tokens, seen_blocks),
            None if sinks is None else sinks.contiguous(),
            output,
            log_sum_exp,
            scale,
            SHARED=shared,
            RANKS=tile_size(shape["BUDGET"]),
            VALUE_COLUMNS=tile_size(shape["VALUE_DIM"]),
            KEY_COLUMNS=tile_size(shape["KEY_DIM"] - shared),
            **shape,
            **tiling,
        )
    return output, log_sum_exp


def backward(
    query: Tensor,
    tokens: Tensor,
    blocks: Tensor,
    sinks: Tensor | None,
    chosen: Tensor | None,
    seen_tokens: Seen,
    seen_blocks: Seen,
    scale: float,
    values: slice,
    output: Tensor,
    log_sum_exp: Tensor,
    output_gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of `query`, in its dtype, and of `tokens`, `blocks` and `sinks`, in fp32."""
    shape, (count, heads, _) = _shape(query, blocks, chosen, values), query.shape
    inputs = (
        *_inputs(query, tokens, blocks, chosen, seen_tokens, seen_blocks),
        _strided(output_gradient.to(query.dtype)),
    )
    log_sum_exp, row = log_sum_exp.contiguous(), blocks.shape[3]
    means, query_gradient = torch.empty_like(log_sum_exp), query.new_empty(query.shape)
    key_gradients = log_sum_exp.new_zeros(len(tokens) + len(blocks) * shape["SIZE"], *blocks.shape[2:])
    widths = spans(seen_tokens) + (spans(seen_blocks) if chosen is None else shape["BUDGET"]) * shape["SIZE"]
    by_slots, by_columns = _tiling("scores", shape), _tiling("inputs", shape)
    with on_device(query.device):
        mean_kernel[count, triton.cdiv(heads, 8)](
            _strided(output), inputs[-1], means, heads, output.shape[2], 8, tile_size(output.shape[2])
        )
        for chunk, width in chunks(widths.clip(1), PROBABILITIES // heads):
            size = chunk.stop - chunk.start
            pairs = *(query.new_empty(size, width, heads) for _ in range(2)), chunk.start, width
            score_gradient_kernel[triton.cdiv(width, by_slots["KEYS"]), _head_tiles(shape, by_slots), size](
                *inputs, *pairs, log_sum_exp, means, scale, SHARED=_shared(shape), **shape, **by_slots
            )
            input_gradient_kernel[triton.cdiv(row, by_columns["COLUMNS"]), _head_tiles(shape, by_columns), size](
                *inputs,
                *pairs,
                query_gradient,
                key_gradients,
                len(tokens),
                scale,
                ROW=row,
                RANKS=tile_size(shape["BUDGET"]),
                **shape,
                **by_columns,
            )
            del pairs  # or two chunks' would be held at once
    sink_gradient = None if sinks is None else -(sinks.float() - log_sum_exp).exp_().mul_(means).sum(0)
    return query_gradient, key_gradients[: len(tokens)], key_gradients[len(tokens) :].view(blocks.shape), sink_gradient


def _shape(query: Tensor, blocks: Tensor, chosen: Tensor | None, values: slice) -> dict[str, int]:
    _, size, groups, width = blocks.shape
    start, stop, _ = values.indices(width)
    return {
        "GROUPS": groups,
        "GROUP_SIZE": query.shape[1] // groups,
        "KEY_DIM": query.shape[2],
        "VALUE_START": start,
        "VALUE_DIM": stop - start,
        "SIZE": size,
        "BUDGET": 0 if chosen is None else chosen.shape[1],
    }


def _shared(shape: dict[str, int]) -> int:
    return shape["VALUE_DIM"] if shape["VALUE_START"] == 0 and shape["VALUE_DIM"] <= shape["KEY_DIM"] else 0


def _tiling(kernel: str, shape: dict[str, int]) -> dict[str, int]:
    tiling = TILINGS[kernel] | (_ON_AMD.get(kernel, {}) if torch.version.hip else {})
    heads = tile_size(shape["GROUP_SIZE"], tiling["HEADS"])
    # With so few heads, more warps would only repeat each other's work on the scores.
    return tiling | {"HEADS": heads} | ({"num_warps": 4} if heads == 16 and kernel != "inputs" else {})


def _head_tiles(shape: dict[str, int], tiling: dict[str, int]) -> int:
    return shape["GROUPS"] * triton.cdiv(shape["GROUP_SIZE"], tiling["HEADS"])


def _strided(states: Tensor) -> tuple[Any, ...]:
    states = with_dense_rows(states)
    return states, *states.stride()[:-1]


def _inputs(
    query: Tensor, tokens: Tensor, blocks: Tensor, chosen: Tensor | None, seen_tokens: Seen, seen_blocks: Seen
) -> tuple[tuple[Any, ...], ...]:
    """The kernels' `queries`, `keys` and `sight`."""
    sight = *bounds(seen_tokens), *bounds(seen_blocks), None if chosen is None else chosen.contiguous()
    parts = _strided(tokens), _strided(blocks)
    steps = [step for rows, *strides in parts for step in (rows.data_ptr(), *(rows.itemsize * one for one in strides))]
    # Only None is a constant to the compiler, within a tuple.
    unaligned = 1 if any(step % 16 for step in steps) else None
    return _strided(query), (*parts[0], *parts[1], unaligned), sight
