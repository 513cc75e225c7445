"""Ulysses attention: trade token shards for shares of the heads, attend within each document, and trade back."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from seqshard.mixers.attention.all_to_all import NOTHING, Collect, Deal, GiveBack, Relay, Route, Take
from seqshard.mixers.attention.kernels import Workload, attend, choose_kernel
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import Block, Piece, group_sizes, partition_attention
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype


@torch.compiler.disable
def ulysses_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Causal attention over the whole sequence. Takes and gives [local tokens, all heads, dim]."""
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
    there, back = Relay(plan.queries, plan.keys, plan.keys), Relay(plan.queries)

    baton = Deal.apply(there, query, key, value)
    if scoring.sinks is not None:  # they get a gradient on a rank without a piece too
        baton = baton + scoring.sinks[:0].to(dtype)
    held: dict[range, tuple[range, Tensor, Tensor]] = {}
    for index, block in enumerate(plan.keys.blocks):
        baton, queries, keys, values = Take.apply(there, index, baton)
        held[block.heads] = (block.tokens, keys, values)
        if index < len(plan.pieces):
            piece = plan.pieces[index]
            keys, values = _keys_of(piece, *held[piece.keys.heads])
            output = attend(queries, keys, values, plan.spans[index], _for(piece, scoring), plan.repeats[index])
        else:
            output = value.new_empty(0, 0, value.shape[2])
        baton = GiveBack.apply(back, index, baton, output)
    return Collect.apply(back, baton)[0]


class ExchangePlan:
    """Round `i` brings each rank the queries of its piece `i`, and those of its keys that the rank lacks."""

    def __init__(self, layout: Layout, heads: int, key_heads: int, window: int | None) -> None:
        shares = partition_attention(layout.spans.lengths, heads, key_heads, window, layout.mesh.sp_size)
        self.pieces = shares[layout.mesh.sp_rank]
        everything = range(sum(layout.counts.held))
        self.spans = [
            layout.spans if queries == everything else layout.spans.part(queries, keys)
            for queries, keys in ((piece.queries.tokens, piece.keys.tokens) for piece in self.pieces)
        ]
        shapes = [(len(piece.queries.heads), len(piece.keys.heads), piece.queries.tokens) for piece in self.pieces]
        self.repeats = [shapes.count(shape) for shape in shapes]
        self.queries = Route(_rounds([[piece.queries for piece in share] for share in shares]), heads, layout)
        self.keys = Route(_rounds([_keys_once(share) for share in shares]), key_heads, layout)


def _rounds(blocks_by_rank: list[list[Block]]) -> list[Sequence[Block]]:
    return list(zip_longest(*blocks_by_rank, fillvalue=NOTHING))


def _keys_once(pieces: list[Piece]) -> list[Block]:
    """A key head comes with the first piece that needs it, and with all the tokens that later pieces need."""
    blocks: list[Block] = []
    for piece in pieces:
        heads = piece.keys.heads
        needed = [other.keys.tokens for other in pieces if other.keys.heads == heads]
        tokens = range(min(run.start for run in needed), max(run.stop for run in needed))
        blocks.append(NOTHING if Block(heads, tokens) in blocks else Block(heads, tokens))
    return blocks


def _keys_of(piece: Piece, tokens: range, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if piece.keys.tokens == tokens:  # a slice's backward would copy
        return keys, values
    wanted = slice(piece.keys.tokens.start - tokens.start, piece.keys.tokens.stop - tokens.start)
    return keys[wanted], values[wanted]


def _for(piece: Piece, scoring: Scoring) -> Scoring:
    heads = piece.queries.heads
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks[heads.start : heads.stop])


# One rank's attention on a long sequence, a group of heads at a time.
#
# A GPU kernel's backward has a workspace of up to four hidden states, which would be a tiled layer's peak. Groups
# divide that, at the price of holding the output twice. Several ranks exchange their heads in groups anyway.


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """As `ulysses_attention`, and contiguous."""
    (tokens, heads, _), key_heads = query.shape, key.shape[1]
    key_sizes = group_sizes(key_heads, tokens * heads)
    if len(key_sizes) == 1 or layout.mesh.sp_size > 1:
        return ulysses_attention(query, key, value, layout, scoring).contiguous()
    sizes = [size * heads // key_heads for size in key_sizes]
    sinks = [None] * len(sizes) if scoring.sinks is None else scoring.sinks.split(sizes)
    parts = zip(query.split(sizes, 1), key.split(key_sizes, 1), value.split(key_sizes, 1), sinks, strict=True)
    outputs = [
        ulysses_attention(queries, keys, values, layout, replace(scoring, sinks=own))
        for queries, keys, values, own in parts
    ]
    return torch.cat(outputs, 1)
