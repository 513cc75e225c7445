"""Attention sinks on top of torch's flash kernel, which has none of its own.

A sink adds to each row's denominator and to nothing else. So forward scales the kernel's output down, and the
kernel's backward, given that output and the larger log-sum-exp, is already right.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.parallel.layout import Spans
from seqshard.parallel.scoring import Scoring


def flash_attention_with_sinks(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    return _WithSinks.apply(query, key, value, scoring.sinks, spans, scoring)


def _settings(spans: Spans, scoring: Scoring) -> dict[str, Any]:
    return {
        "cum_seq_q": spans.offsets,
        "cum_seq_k": spans.key_offsets,
        "max_q": spans.longest,
        "max_k": spans.longest_keys,
        "dropout_p": 0.0,
        "is_causal": True,
        "scale": scoring.scale,
        "window_size_left": scoring.window - 1 if scoring.window else -1,
        "window_size_right": 0,
    }


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, spans: Spans, scoring: Scoring
    ) -> Tensor:
        ctx.settings = _settings(spans, scoring)
        # The operator beneath `varlen_attn`, whose backward cannot be given another log-sum-exp.
        output, plain, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, return_debug_mask=False, **ctx.settings
        )
        log_sum_exp = torch.logaddexp(plain, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((plain - log_sum_exp).exp_().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_sum_exp, sinks, rng_state, unused)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sum_exp, sinks, rng_state, unused = ctx.saved_tensors
        gradients = torch.ops.aten._flash_attention_backward(
            upstream.contiguous(),
            query,
            key,
            value,
            output,
            log_sum_exp,
            rng_state=rng_state,
            unused=unused,
            **ctx.settings,
        )
        row_means = (upstream.float() * output).sum(2).T
        sink_gradient = -((sinks.float()[:, None] - log_sum_exp).exp_() * row_means).sum(1)
        return *gradients, sink_gradient, None, None
