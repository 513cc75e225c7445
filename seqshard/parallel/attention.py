"""Attention within each document, by the fastest kernel that has what the layer needs."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.notices import say_once
from seqshard.parallel.blockwise import blockwise_attention
from seqshard.parallel.flash_attn import GENERATIONS, flash_attention
from seqshard.parallel.fused_attention import fused_attention
from seqshard.parallel.kernel_choice import ALIGNMENT, Workload, aligned, choose_kernel, describe, plan_calls
from seqshard.parallel.layout import Spans
from seqshard.parallel.scoring import Scoring


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring, repeats: int = 1) -> Tensor:
    """All tensors are [tokens, heads, dim]. KV heads may be fewer, and value heads of another size.

    The layer makes `repeats` calls of this shape, which share the cost of compiling a kernel for it.
    """
    if scoring.window is not None and scoring.window >= spans.longest_keys:
        scoring = replace(scoring, window=None)
    workload = Workload.of(query, value, spans.longest)
    kernel = choose_kernel(workload, scoring)
    if query.device.type != "cpu":
        say_once(describe(kernel, workload, scoring))
    if kernel == "blockwise":
        return blockwise_attention(query, key, value, spans, scoring)

    value_dim = value.shape[2]
    query, key, value = map(_aligned, (query, key, value))
    width = repeats * query.shape[1] * workload.dim
    if (kind := (kernel, scoring.kernel, scoring.causal, width)) not in spans.calls:
        spans.calls[kind] = plan_calls(kernel, spans, scoring, width)
    run = partial(flash_attention, GENERATIONS[kernel]) if kernel in GENERATIONS else fused_attention
    output = run(query, key, value, spans.calls[kind], scoring)
    return output if output.shape[2] == value_dim else output[..., :value_dim]


def _aligned(states: Tensor) -> Tensor:
    """Each head is dense and starts on a multiple of 8 values, which a slice of a fused projection may not."""
    if padding := aligned(states.shape[2]) - states.shape[2]:
        states = F.pad(states, (0, padding))
    if states.stride(2) != 1 or any(step % ALIGNMENT for step in (*states.stride()[:2], states.storage_offset())):
        return states.clone(memory_format=torch.contiguous_format)
    return states
