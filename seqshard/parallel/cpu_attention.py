"""Attention by torch's fused CPU kernel, a document at a time, into one output."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.parallel.layout import Spans
from seqshard.parallel.scoring import Scoring

# The operators beneath `scaled_dot_product_attention`, which hides the log-sum-exp.
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    return _ByDocument.apply(query, key, value, spans, scoring.scale)


def _documents(spans: Spans) -> Iterator[tuple[slice, slice]]:
    """Each one's queries, and the keys of the same tokens."""
    for start, stop in pairwise(spans.host_offsets.tolist()):
        yield slice(start, stop), slice(start + spans.lead, stop + spans.lead)


def _batched(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _joined(parts: list[Tensor]) -> Tensor:
    """Several [1, heads, tokens, ...] -> [tokens, heads, ...]."""
    parts = [part[0].transpose(0, 1) for part in parts]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class _ByDocument(torch.autograd.Function):
    """The kernel's causal mask starts at the first key. So the leading keys are a call of their own, with no mask.

    The two results are mixed by their log-sum-exps. Given that mixture, each call's backward is already right.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        query, key, value = (states if states.stride(2) == 1 else states.contiguous() for states in (query, key, value))

        def run(queries: slice, keys: slice, is_causal: bool) -> tuple[Tensor, Tensor]:
            return _forward(*map(_batched, (query[queries], key[keys], value[keys])), 0.0, is_causal, scale=scale)

        results = [run(queries, keys, True) for queries, keys in _documents(spans)]
        if spans.lead:
            own, own_sum = results[0]
            earlier, earlier_sum = run(slice(spans.lengths[0]), slice(spans.lead), False)
            share = (earlier_sum - own_sum).sigmoid()[..., None]
            own.copy_(own.to(share.dtype).lerp_(earlier.to(share.dtype), share))
            own_sum.copy_(torch.logaddexp(own_sum, earlier_sum))
        output, log_sum_exp = (_joined(list(parts)) for parts in zip(*results, strict=True))
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.spans, ctx.scale = spans, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp = ctx.saved_tensors
        spans: Spans = ctx.spans

        def run(queries: slice, keys: slice, is_causal: bool) -> tuple[Tensor, Tensor, Tensor]:
            states = (upstream[queries], query[queries], key[keys], value[keys], output[queries], log_sum_exp[queries])
            return _backward(*map(_batched, states), 0.0, is_causal, scale=ctx.scale)

        results = [run(queries, keys, True) for queries, keys in _documents(spans)]
        of_query, of_key, of_value = (list(parts) for parts in zip(*results, strict=True))
        if spans.lead:
            more, of_earlier_key, of_earlier_value = run(slice(spans.lengths[0]), slice(spans.lead), False)
            of_query[0] += more
            of_key, of_value = [of_earlier_key, *of_key], [of_earlier_value, *of_value]
        return _joined(of_query), _joined(of_key), _joined(of_value), None, None
