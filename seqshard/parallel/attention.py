"""Causal attention within each document, by the fastest kernel that has what the layer needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from seqshard.parallel.blockwise import blockwise_attention
from seqshard.parallel.cpu_attention import cpu_attention
from seqshard.parallel.flash_attn import flash_kernel
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import HALF_DTYPES, is_ampere_or_later
from seqshard.parallel.scoring import Scoring
from seqshard.parallel.sinks import flash_attention_with_sinks

Kernel = Callable[[Tensor, Tensor, Tensor, Spans, Scoring], Tensor]

# Of a mean document, as length² × heads × head size: 23,000 tokens of 32 heads of 128.
CUDNN_WORK = 2**41
_FLASH_MAX_DIM = 256
_DIM_ALIGNMENT = 8
_VARLEN_GROUPS_HEADS = "enable_gqa" in signature(varlen_attn).parameters


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """All tensors are [tokens, heads, dim]. Key heads may be fewer, and value heads of another size."""
    if scoring.window is not None and scoring.window >= spans.longest_keys:
        scoring = replace(scoring, window=None)
    # Fused kernels want one aligned head size. Zeros change no score, and are cut from the output.
    value_dim = value.shape[2]
    dim = -(-max(query.shape[2], value_dim) // _DIM_ALIGNMENT) * _DIM_ALIGNMENT
    query, key, value = (
        states if states.shape[2] == dim else F.pad(states, (0, dim - states.shape[2]))
        for states in (query, key, value)
    )
    output = choose_kernel(query, spans, scoring)(query, key, value, spans, scoring)
    return output if dim == value_dim else output[..., :value_dim]


def choose_kernel(query: Tensor, spans: Spans, scoring: Scoring) -> Kernel:
    if installed := flash_kernel(query, scoring):
        return installed
    if _runs_flash(query) and not scoring.softcap and not scoring.dropout:
        if scoring.sinks is not None:
            return flash_attention_with_sinks
        return sdpa_attention if _cudnn_pays(query, spans, scoring) else varlen_attention
    if scoring.softcap or scoring.window or scoring.sinks is not None:
        return blockwise_attention
    if query.device.type == "cpu":  # where, with dropout, sdpa builds the length × length scores
        return blockwise_attention if scoring.dropout else cpu_attention
    return blockwise_attention if spans.lead else sdpa_attention


def _runs_flash(query: Tensor) -> bool:
    return query.dtype in HALF_DTYPES and query.shape[2] <= _FLASH_MAX_DIM and is_ampere_or_later(query.device)


def _cudnn_pays(query: Tensor, spans: Spans, scoring: Scoring) -> bool:
    """From Hopper on, sdpa has cuDNN's kernel, which is faster than varlen's, but is planned anew for each length."""
    if scoring.window or spans.lead or torch.version.hip or torch.cuda.get_device_capability(query.device) < (9, 0):
        return False
    return spans.squared_lengths * query.shape[1] * query.shape[2] >= CUDNN_WORK * len(spans.lengths)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    grouping: dict[str, bool] = {}
    if _VARLEN_GROUPS_HEADS:
        grouping["enable_gqa"] = key.shape[1] != query.shape[1]
    else:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    output = varlen_attn(
        query,
        key,
        value,
        spans.offsets,
        spans.key_offsets,
        spans.longest,
        spans.longest_keys,
        scale=scoring.scale,
        window_size=(scoring.window - 1 if scoring.window else -1, 0),
        **grouping,  # type: ignore[arg-type]
    )
    assert isinstance(output, Tensor)
    return output


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    if not _runs_flash(query):  # the one fused kernel that is left cannot group heads, and sdpa would build the scores
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    grouped = key.shape[1] != query.shape[1]
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True, scale=scoring.scale, enable_gqa=grouped)
    outputs = []
    # The backward of a split copies, even that of a split into one.
    parts = (states.split(spans.lengths) if len(spans.lengths) > 1 else [states] for states in (query, key, value))
    for document in zip(*parts, strict=True):
        queries, keys, values = (states[None].transpose(1, 2) for states in document)
        outputs.append(sdpa(queries, keys, values, dropout_p=scoring.dropout).squeeze(0).transpose(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _repeat_heads(states: Tensor, query: Tensor) -> Tensor:
    group_size = query.shape[1] // states.shape[1]
    return states if group_size == 1 else states.repeat_interleave(group_size, dim=1)
