"""Attention across shards: each rank fetches what its pieces lack, attends, and returns the outputs of other ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from seqshard.mixers.attention.all_to_all import (
    Exchange,
    Route,
    StartHeadsToTokens,
    StartTokensToHeads,
    WaitHeadsToTokens,
    WaitTokensToHeads,
)
from seqshard.mixers.attention.kernels import Workload, attend, choose_kernel
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import IDLE, NOTHING, Block, Partition, Piece, group_sizes
from seqshard.mixers.attention.schemes import plan_rounds
from seqshard.parallel.layout import Layout, Spans
from seqshard.parallel.precision import matmul_dtype
from seqshard.parallel.ranges import Ranges, common, count, merged, rows_of


def attend_across_shards(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Causal attention over the full sequence. Takes and gives [local tokens, all heads, dim]."""
    dtype = matmul_dtype(query, key, value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if scoring.kernel != "auto":  # so that it is refused whatever the batch, and on a rank without a piece too
        choose_kernel(Workload.of(query, value), scoring)
    if layout.mesh.sp_size == 1:
        return attend(query, key, value, layout.spans, scoring)

    kind = (query.shape[1], key.shape[1], scoring.window, scoring.exchange)
    if (ExchangePlan, kind) not in layout.plans:
        layout.plans[ExchangePlan, kind] = ExchangePlan(layout, *kind)
    plan: ExchangePlan = layout.plans[ExchangePlan, kind]
    if plan.local_spans is not None:
        return attend(query, key, value, plan.local_spans, scoring)
    inputs, outputs = Exchange(plan.queries, plan.keys, plan.keys), Exchange(plan.queries)

    dependency = StartTokensToHeads.apply(inputs, query, key, value)
    if scoring.sinks is not None:  # they get a gradient on a rank without a piece too
        dependency = dependency + scoring.sinks[:0].to(dtype)
    received: list[list[Tensor]] = []
    for index, call in enumerate(plan.calls):
        dependency, queries, *keys_and_values = WaitTokensToHeads.apply(inputs, index, dependency)
        received.append(keys_and_values)
        if call is None:
            output = value.new_empty(0, 0, value.shape[2])
        else:
            keys, values = (_rows(states, call.keys) for states in received[call.keys_round])
            output = attend(queries, keys, values, call.spans, _of_heads(scoring, call.heads), call.repeats)
        dependency = StartHeadsToTokens.apply(outputs, index, dependency, output)
    return WaitHeadsToTokens.apply(outputs, dependency)[0]


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """As `attend_across_shards`, and contiguous. At sp=1 a long sequence is attended to one group of heads at a time.

    A GPU kernel's backward has a workspace of up to four hidden states, which would be a tiled layer's peak. Groups
    divide that, at the price of holding the output twice. At sp > 1 the heads arrive in groups anyway.
    """
    (tokens, heads, _), kv_heads = query.shape, key.shape[1]
    kv_sizes = group_sizes(kv_heads, tokens * heads)
    if len(kv_sizes) == 1 or layout.mesh.sp_size > 1:
        return attend_across_shards(query, key, value, layout, scoring).contiguous()
    sizes = [size * heads // kv_heads for size in kv_sizes]
    sinks = [None] * len(sizes) if scoring.sinks is None else scoring.sinks.split(sizes)
    parts = zip(query.split(sizes, 1), key.split(kv_sizes, 1), value.split(kv_sizes, 1), sinks, strict=True)
    outputs = [
        attend_across_shards(queries, keys, values, layout, replace(scoring, sinks=own))
        for queries, keys, values, own in parts
    ]
    return torch.cat(outputs, 1)


class _Call(NamedTuple):
    """A piece, as this rank runs it."""

    heads: range
    keys_round: int
    keys: range
    """Rows of the block that arrives in that round."""
    spans: Spans
    repeats: int


class ExchangePlan:
    """Made once a forward for each kind of layer. Round `i` brings a rank what it lacks for its call `i`."""

    def __init__(self, layout: Layout, heads: int, kv_heads: int, window: int | None, exchange: str = "auto") -> None:
        partition = Partition(layout.spans.paths, layout.shards, heads, kv_heads, window)
        rounds = plan_rounds(partition, layout.mesh, exchange)
        self.queries = Route([[piece.queries for piece in pieces] for pieces in rounds], heads, layout)
        keys_by_rank = map(_keys_once, zip(*rounds, strict=True))
        self.keys = Route(list(zip(*keys_by_rank, strict=True)), kv_heads, layout)

        self.pieces = [pieces[layout.mesh.sp_rank] for pieces in rounds]
        keys = [piece.keys for piece in self.pieces]
        shapes = [(len(piece.queries.heads), len(piece.keys.heads), piece.queries.tokens) for piece in self.pieces]
        parts: dict[tuple[Ranges, Ranges], tuple[range, Spans]] = {}
        self.calls: list[_Call | None] = []
        for piece, shape in zip(self.pieces, shapes, strict=True):
            if piece == IDLE:
                self.calls.append(None)
                continue
            if (tokens := (piece.queries.tokens, piece.keys.tokens)) not in parts:
                parts[tokens] = _part(layout.spans, *tokens, partition.keys_of(tokens[0])[0].start)
            self.calls.append(_Call(piece.queries.heads, keys.index(piece.keys), *parts[tokens], shapes.count(shape)))

        calls = list(filter(None, self.calls))
        travels = any(one.travels for route in (self.queries, self.keys) for one in route.rounds)
        self.local_spans = calls[0].spans if len(calls) == 1 and not travels else None
        """If nothing travels, and one call serves the shard."""


def _keys_once(pieces: Sequence[Piece]) -> list[Block]:
    """Keys come with a rank's first piece that needs them."""
    blocks: list[Block] = []
    for piece in pieces:
        blocks.append(NOTHING if piece.keys in blocks else piece.keys)
    return blocks


def _part(spans: Spans, queries: Ranges, keys: Ranges, first_key: int) -> tuple[range, Spans]:
    """The rows of a block of `keys` that these queries read, and their documents there."""
    read = common(keys, (range(first_key, queries[-1].stop),))
    return merged(rows_of(read, keys))[0], spans.part(count(queries), read)


def _rows(states: Tensor, rows: range) -> Tensor:
    return states if len(rows) == len(states) else states[rows.start : rows.stop]  # a slice's backward would copy


def _of_heads(scoring: Scoring, heads: range) -> Scoring:
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks[heads.start : heads.stop])
