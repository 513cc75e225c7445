"""Attention across shards: each rank fetches what its pieces lack, attends, and returns the outputs of other ranks."""

from dataclasses import replace

import torch
from torch import Tensor

from seqshard.mixers.attention.all_to_all import (
    Exchange,
    StartHeadsToTokens,
    StartTokensToHeads,
    WaitHeadsToTokens,
    WaitTokensToHeads,
)
from seqshard.mixers.attention.exchange_plan import ExchangePlan, PieceCall
from seqshard.mixers.attention.kernels import Workload, attend, choose_kernel
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import group_sizes
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype


def attend_across_shards(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Causal attention over the full sequence. Takes and gives [local tokens, all heads, dim]."""
    query, key, value = kernel_inputs(query, key, value, scoring)
    if layout.mesh.sp_size == 1:
        return attend(query, key, value, layout.spans, scoring)

    plan = plan_exchange(layout, query.shape[1], key.shape[1], scoring)
    if plan.local_spans is not None:
        return attend(query, key, value, plan.local_spans, scoring)
    inputs, outputs = Exchange(plan.queries, plan.keys, plan.keys), Exchange(plan.queries)

    dependency = StartTokensToHeads.apply(inputs, query, key, value)
    if scoring.sinks is not None:  # they get a gradient on a rank without a piece too
        dependency = dependency + scoring.sinks[:0].to(query.dtype)
    received: list[list[Tensor]] = []
    for index, call in enumerate(plan.calls):
        dependency, queries, *keys_and_values = WaitTokensToHeads.apply(inputs, index, dependency)
        received.append(keys_and_values)
        if call is None:
            output = value.new_empty(0, 0, value.shape[2])
        else:
            keys, values = received[call.keys_round]
            output = attend_piece(call, queries, keys, values, scoring)
        dependency = StartHeadsToTokens.apply(outputs, index, dependency, output)
    return WaitHeadsToTokens.apply(outputs, dependency)[0]


def kernel_inputs(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    """In the one dtype that they travel and are attended in."""
    dtype = matmul_dtype(query, key, value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if scoring.kernel != "auto":  # so that it is refused whatever the batch, and on a rank without a piece too
        choose_kernel(Workload.of(query, value), scoring)
    return query, key, value


def plan_exchange(layout: Layout, heads: int, kv_heads: int, scoring: Scoring) -> ExchangePlan:
    kind = (heads, kv_heads, scoring.window, scoring.exchange, scoring.blocks)
    if (ExchangePlan, kind) not in layout.plans:
        layout.plans[ExchangePlan, kind] = ExchangePlan(layout, *kind)
    return layout.plans[ExchangePlan, kind]


def attend_piece(call: PieceCall, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """On the blocks that have arrived."""
    keys, values = _rows(keys, call.keys), _rows(values, call.keys)
    return attend(queries, keys, values, call.spans, _of_heads(scoring, call.heads), call.repeats)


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


def _rows(states: Tensor, rows: range) -> Tensor:
    return states if len(rows) == len(states) else states[rows.start : rows.stop]  # a slice's backward would copy


def _of_heads(scoring: Scoring, heads: range) -> Scoring:
    return scoring if scoring.sinks is None else replace(scoring, sinks=scoring.sinks[heads.start : heads.stop])
