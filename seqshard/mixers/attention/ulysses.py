"""Ulysses attention: an all-to-all from token shards to heads, attention within each document, and one back."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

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
from seqshard.mixers.attention.partition import Block, Piece, group_sizes, partition_attention
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype

_EMPTY = Block(range(0), range(0))


def ulysses_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Causal attention over the full sequence. Takes and gives [local tokens, all heads, dim]."""
    dtype = matmul_dtype(query, key, value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if scoring.kernel != "auto":  # so that it is refused whatever the batch, and on a rank without a piece too
        choose_kernel(Workload.of(query, value), scoring)
    if layout.mesh.sp_size == 1:
        return attend(query, key, value, layout.spans, scoring)

    kind = (query.shape[1], key.shape[1], scoring.window)
    if (ExchangePlan, kind) not in layout.plans:
        layout.plans[ExchangePlan, kind] = ExchangePlan(layout, *kind)
    plan: ExchangePlan = layout.plans[ExchangePlan, kind]
    inputs, outputs = Exchange(plan.queries, plan.keys, plan.keys), Exchange(plan.queries)

    dependency = StartTokensToHeads.apply(inputs, query, key, value)
    if scoring.sinks is not None:  # they get a gradient on a rank without a piece too
        dependency = dependency + scoring.sinks[:0].to(dtype)
    received_kv: dict[range, tuple[range, Tensor, Tensor]] = {}
    for index, block in enumerate(plan.keys.blocks):
        dependency, queries, keys, values = WaitTokensToHeads.apply(inputs, index, dependency)
        received_kv[block.heads] = (block.tokens, keys, values)
        if index < len(plan.pieces):
            piece = plan.pieces[index]
            keys, values = _keys_of(piece, *received_kv[piece.keys.heads])
            output = attend(queries, keys, values, plan.spans[index], _scoring_of(piece, scoring), plan.repeats[index])
        else:
            output = value.new_empty(0, 0, value.shape[2])
        dependency = StartHeadsToTokens.apply(outputs, index, dependency, output)
    return WaitHeadsToTokens.apply(outputs, dependency)[0]


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """As `ulysses_attention`, and contiguous. At sp=1 a long sequence is attended to one group of heads at a time.

    A GPU kernel's backward has a workspace of up to four hidden states, which would be a tiled layer's peak. Groups
    divide that, at the price of holding the output twice. At sp > 1 the heads arrive in groups anyway.
    """
    (tokens, heads, _), kv_heads = query.shape, key.shape[1]
    kv_sizes = group_sizes(kv_heads, tokens * heads)
    if len(kv_sizes) == 1 or layout.mesh.sp_size > 1:
        return ulysses_attention(query, key, value, layout, scoring).contiguous()
    sizes = [size * heads // kv_heads for size in kv_sizes]
    sinks = [None] * len(sizes) if scoring.sinks is None else scoring.sinks.split(sizes)
    parts = zip(query.split(sizes, 1), key.split(kv_sizes, 1), value.split(kv_sizes, 1), sinks, strict=True)
    outputs = [
        ulysses_attention(queries, keys, values, layout, replace(scoring, sinks=own))
        for queries, keys, values, own in parts
    ]
    return torch.cat(outputs, 1)


class ExchangePlan:
    """Made once a forward for each kind of layer. Round `i` brings a rank what it lacks for its piece `i`."""

    def __init__(self, layout: Layout, heads: int, kv_heads: int, window: int | None) -> None:
        lengths, branches = layout.spans.lengths, layout.spans.branches
        pieces_by_rank = partition_attention(lengths, heads, kv_heads, window, layout.mesh.sp_size, branches)
        self.pieces = pieces_by_rank[layout.mesh.sp_rank]
        everything = range(sum(layout.counts.held))
        self.spans = [
            layout.spans if queries == everything else layout.spans.part(queries, keys)
            for queries, keys in ((piece.queries.tokens, piece.keys.tokens) for piece in self.pieces)
        ]
        shapes = [(len(piece.queries.heads), len(piece.keys.heads), piece.queries.tokens) for piece in self.pieces]
        self.repeats = [shapes.count(shape) for shape in shapes]
        self.queries = Route(_rounds([[piece.queries for piece in own] for own in pieces_by_rank]), heads, layout)
        self.keys = Route(_rounds([_keys_once(own) for own in pieces_by_rank]), kv_heads, layout)


def _rounds(blocks_by_rank: list[list[Block]]) -> list[Sequence[Block]]:
    return list(zip_longest(*blocks_by_rank, fillvalue=_EMPTY))


def _keys_once(pieces: list[Piece]) -> list[Block]:
    """A KV head comes with the first piece that needs it, and with all the tokens that later pieces need."""
    blocks: list[Block] = []
    for piece in pieces:
        heads = piece.keys.heads
        needed = [other.keys.tokens for other in pieces if other.keys.heads == heads]
        tokens = range(min(run.start for run in needed), max(run.stop for run in needed))
        blocks.append(_EMPTY if Block(heads, tokens) in blocks else Block(heads, tokens))
    return blocks


def _keys_of(piece: Piece, tokens: range, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if piece.keys.tokens == tokens:  # a slice's backward would copy
        return keys, values
    wanted = slice(piece.keys.tokens.start - tokens.start, piece.keys.tokens.stop - tokens.start)
    return keys[wanted], values[wanted]


def _scoring_of(piece: Piece, scoring: Scoring) -> Scoring:
    heads = piece.queries.heads
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks[heads.start : heads.stop])
