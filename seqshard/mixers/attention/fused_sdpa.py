"""Attention as a few calls of torch's fused kernels, whose results are merged by their log-sum-exp.

These are the operators beneath `scaled_dot_product_attention` and `varlen_attn`, which hide the log-sum-exp or cannot
be given another. Two things need that: keys that come before a piece's first query, which are a call of their own with
no mask, and sinks, which only add to each row's denominator. Given the merged output and log-sum-exp, each call's own
backward is already right.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Spans

aten = torch.ops.aten
EFFICIENT_ELEMENTS = 2**31 - 1
"""The most in one tensor of a call of the efficient kernel, whose offsets have 32 bits."""
States = tuple[Tensor, Tensor, Tensor]
"""Queries, keys and values, or their gradients. Each is [tokens, heads, dim]."""


@dataclass(frozen=True, eq=False)
class Call:
    """One launch. In `fused_attention` no two calls share a key, and those that share their queries are neighbours."""

    kernel: str
    queries: slice
    keys: slice
    causal: bool
    documents: Spans | None = None
    """For a varlen call. Without them, the queries and keys are of one document."""

    def cut(self, query: Tensor, key: Tensor, value: Tensor) -> States:
        return query[self.queries], key[self.keys], value[self.keys]


class Kernel(Protocol):
    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp as [heads, queries], and whatever else backward needs."""

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States: ...


def fused_attention(query: Tensor, key: Tensor, value: Tensor, calls: Sequence[Call], scoring: Scoring) -> Tensor:
    return _Merged.apply(query, key, value, scoring.sinks, calls, scoring)


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: list[Call], scoring: Scoring
    ) -> Tensor:
        outputs: dict[int, Tensor] = {}
        lses: dict[int, Tensor] = {}
        ctx.calls, ctx.scoring, ctx.kept = calls, scoring, []
        for call in calls:
            output, lse, kept = KERNELS[call.kernel].forward(call.cut(query, key, value), call, scoring)
            ctx.kept.append(kept)
            if (first := call.queries.start) in outputs:
                weight = (lses[first] - lse).sigmoid_().T[..., None]
                output.copy_(output.to(weight.dtype).lerp_(outputs[first].to(weight.dtype), weight))
                lse = torch.logaddexp(lse, lses[first])
            outputs[first], lses[first] = output, lse
        output, lse = joined(list(outputs.values())), joined(list(lses.values()), 1)
        lse = add_sinks_(output, lse, sinks)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        of_queries: dict[int, Tensor] = {}
        of_keys, of_values = [], []
        for call, kept in zip(ctx.calls, ctx.kept, strict=True):
            rows = call.queries
            of_query, of_key, of_value = KERNELS[call.kernel].backward(
                call.cut(query, key, value), call, ctx.scoring, output[rows], lse[:, rows], kept, upstream[rows]
            )
            of_queries[rows.start] = of_queries[rows.start].add_(of_query) if rows.start in of_queries else of_query
            of_keys.append(of_key)
            of_values.append(of_value)
        of_sinks = sinks_gradient(sinks, output, lse, upstream)
        return joined(list(of_queries.values())), joined(of_keys), joined(of_values), of_sinks, None, None


def add_sinks_(output: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """Scales `output` down by the sinks' share of each row, and gives the log-sum-exp with them."""
    if sinks is None:
        return lse
    total = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
    output.mul_((lse - total).exp_().T[..., None])
    return total


def sinks_gradient(sinks: Tensor | None, output: Tensor, lse: Tensor, upstream: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    row_means = (upstream.to(lse.dtype) * output).sum(2).T
    return -((sinks.to(lse.dtype)[:, None] - lse).exp_() * row_means).sum(1)


class _Cudnn:
    """One document. Its plans are cached by the strides of only some of its tensors, so all get the same layout."""

    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        inputs = (_heads_first(one.contiguous()) for one in states)
        output, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *inputs, None, True, 0.0, call.causal, scale=scoring.scale
        )
        return _tokens_first(output), lse.view(lse.shape[1:3]), (lse.shape, seed, offset, None, *sizes)

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States:
        inputs = (_heads_first(one.contiguous()) for one in (upstream, *states, output))
        of_query, of_key, of_value = aten._scaled_dot_product_cudnn_attention_backward(
            *inputs, lse.contiguous().view(kept[0]), *kept[1:], 0.0, call.causal, scale=scoring.scale
        )
        return _tokens_first(of_query), _tokens_first(of_key), _tokens_first(of_value)


class _Flash:
    """torch's build of FlashAttention-2, on any number of documents. Its causal mask ends at the last key."""

    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        output, lse, rng_state, unused, _ = aten._flash_attention_forward(
            *one_head_size(*states), return_debug_mask=False, **self._settings(call, scoring)
        )
        width = lse.shape[2] if lse.ndim == 3 else None  # torch 2.11 on ROCm has a row for each document
        return output[..., : states[2].shape[2]], _by_token(lse, call) if width else lse, (rng_state, unused, width)

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States:
        rng_state, unused, width = kept
        gradients = aten._flash_attention_backward(
            *one_head_size(upstream, *states, output),
            _by_document(lse, call, width) if width else lse.contiguous(),
            rng_state=rng_state,
            unused=unused,
            **self._settings(call, scoring),
        )
        return own_head_sizes(gradients, states)

    def _settings(self, call: Call, scoring: Scoring) -> dict[str, Any]:
        assert call.documents is not None
        return {
            "cum_seq_q": call.documents.offsets,
            "cum_seq_k": call.documents.key_offsets,
            "max_q": max(call.documents.longest, 2),  # at 1 it takes the call for decoding, and rearranges the heads
            "max_k": call.documents.longest_keys,
            "dropout_p": scoring.dropout,
            "is_causal": call.causal,
            "scale": scoring.scale,
            "window_size_left": scoring.window - 1 if scoring.window else None,
            "window_size_right": 0 if scoring.window else None,
        }


class _Efficient:
    """The memory-efficient kernel: the one with fp32, large heads and old GPUs. In torch 2.11 it has no GQA."""

    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        outputs, lses, kept = [], [], []
        for heads in self._head_runs(states):
            output, lse, seed, offset, *_ = aten._efficient_attention_forward(
                *self._inputs(states, heads), None, compute_log_sumexp=True, **self._settings(states, call, scoring)
            )
            outputs.append(output[0])
            lses.append(_by_token(lse, call))
            kept.append((heads, seed, offset, lse.shape[2]))
        return joined(outputs, 1), joined(lses), kept

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States:
        parts = [
            aten._efficient_attention_backward(
                upstream[None, :, heads],
                *self._inputs(states, heads),
                None,
                output[None, :, heads].contiguous(),
                logsumexp=_by_document(lse[heads], call, width),
                philox_seed=seed,
                philox_offset=offset,
                bias_requires_grad=False,
                **self._settings(states, call, scoring),
            )[:3]
            for heads, seed, offset, width in kept
        ]
        of_query, *repeated = (joined(list(runs), 2)[0] for runs in zip(*parts, strict=True))
        of_key, of_value = (one.unflatten(1, (states[1].shape[1], -1)) for one in repeated)
        if of_key.shape[2] == 1:
            return of_query, of_key[:, :, 0], of_value[:, :, 0]
        return of_query, of_key.sum(2), of_value.sum(2)

    def _head_runs(self, states: States) -> list[slice]:
        heads, size = states[0].shape[1], max(map(len, states)) * max(one.shape[2] for one in states)
        step = max(EFFICIENT_ELEMENTS // size, 1)
        return [slice(first, min(first + step, heads)) for first in range(0, heads, step)]

    def _inputs(self, states: States, heads: slice) -> list[Tensor]:
        query, *others = states
        if (group_size := query.shape[1] // others[0].shape[1]) > 1:
            kv_heads = torch.arange(heads.start, heads.stop, device=query.device) // group_size
            return [query[None, :, heads].contiguous(), *(one.index_select(1, kv_heads)[None] for one in others)]
        return [one[None, :, heads].contiguous() for one in states]

    def _settings(self, states: States, call: Call, scoring: Scoring) -> dict[str, Any]:
        documents = call.documents
        return {
            "cu_seqlens_q": documents.offsets if documents else None,
            "cu_seqlens_k": documents.key_offsets if documents else None,
            "max_seqlen_q": documents.longest if documents else len(states[0]),
            "max_seqlen_k": documents.longest_keys if documents else len(states[1]),
            "dropout_p": scoring.dropout,
            "custom_mask_type": int(call.causal),
            "scale": scoring.scale,
        }


class _Cpu:
    """One document."""

    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        output, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(_heads_first, one_head_size(*states)), 0.0, call.causal, scale=scoring.scale
        )
        return _tokens_first(output)[..., : states[2].shape[2]], lse[0], None

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States:
        inputs = map(_heads_first, one_head_size(upstream, *states, output))
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, lse[None], 0.0, call.causal, scale=scoring.scale
        )
        return own_head_sizes([_tokens_first(one) for one in gradients], states)


KERNELS: dict[str, Kernel] = {"cudnn": _Cudnn(), "flash": _Flash(), "efficient": _Efficient(), "cpu": _Cpu()}


def start_graph(*inputs: Tensor) -> Any:
    """A kernel's `inputs`, now requiring a gradient. If they were the graph's leaves, it would keep their memory."""
    return _Inputs.apply(torch.empty(0, device=inputs[0].device, requires_grad=True), *inputs)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(one.detach() for one in inputs)


def one_head_size(*states: Tensor) -> list[Tensor]:
    """For a kernel that wants values as wide as keys. Zeros change no score, and are cut from the output."""
    dim = max(one.shape[2] for one in states)
    return [one if one.shape[2] == dim else F.pad(one, (0, dim - one.shape[2])) for one in states]


def own_head_sizes(gradients: Sequence[Tensor], states: States) -> States:
    of_query, of_key, of_value = (wide[..., : own.shape[2]] for wide, own in zip(gradients, states, strict=True))
    return of_query, of_key, of_value


def _heads_first(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _tokens_first(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _by_token(lse: Tensor, call: Call) -> Tensor:
    """[documents, heads, padded length] -> [heads, queries]."""
    if call.documents is None:
        return lse[0, :, : call.queries.stop - call.queries.start]
    documents, offsets = call.documents.places
    return lse[documents, :, offsets].T


def _by_document(lse: Tensor, call: Call, width: int) -> Tensor:
    """The other way. An infinite log-sum-exp gives a padding row no weight."""
    if call.documents is None:
        return F.pad(lse, (0, width - lse.shape[1]), value=torch.inf).contiguous()[None]
    documents, offsets = call.documents.places
    padded = lse.new_full((len(call.documents.lengths), len(lse), width), torch.inf)
    padded[documents, :, offsets] = lse.T
    return padded
