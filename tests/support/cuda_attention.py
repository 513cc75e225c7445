"""torch's CUDA attention operators on the host, in fp64, with the layouts and the demands of the real ones.

Each backward works from the output and log-sum-exp that it is given, as the real one does. The demands are from torch's
source: `attention.cu`, `attention_backward.cu`, `flash_api.cpp`, `MHA.cpp` and `sdp_utils.cpp`.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)


@dataclass
class _Problem:
    """Tensors are [tokens, heads, dim], and a log-sum-exp is [heads, queries]."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    query_edges: list
    key_edges: list
    scale: float
    causal: bool
    from_last_key: bool
    window: int | None = None
    dropout: float = 0.0
    seed: int = 0
    softcap: float = 0.0

    def _documents(self):
        generator, group = torch.Generator().manual_seed(self.seed), self.query.shape[1] // self.key.shape[1]
        for rows, columns in zip(pairwise(self.query_edges), pairwise(self.key_edges), strict=True):
            rows, columns = slice(*rows), slice(*columns)
            key, value = (states[columns].double().repeat_interleave(group, 1) for states in (self.key, self.value))
            scores = torch.einsum("qhd,khd->hqk", self.query[rows].double(), key) * self.scale
            if self.softcap:
                scores = (scores / self.softcap).tanh() * self.softcap
            if self.causal:
                seen = torch.ones_like(scores[0], dtype=torch.bool)
                diagonal = scores.shape[2] - scores.shape[1] if self.from_last_key else 0
                seen = seen.tril(diagonal) if self.window is None else seen.tril(diagonal).triu(diagonal - self.window)
                scores = scores.masked_fill(~seen, -torch.inf)
            kept = 1.0
            if self.dropout:
                kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator) / (1 - self.dropout)
            yield rows, key, value, scores, kept

    def forward(self):
        parts = [
            (torch.einsum("hqk,khd->qhd", scores.softmax(2) * kept, value), scores.logsumexp(2))
            for _, _, value, scores, kept in self._documents()
        ]
        outputs, lses = zip(*parts, strict=True)
        return torch.cat(outputs).to(self.query.dtype).contiguous(), torch.cat(lses, 1).float()

    def backward(self, upstream, output, lse):
        assert upstream.dtype == output.dtype == self.query.dtype and lse.dtype == torch.float32
        assert upstream.shape == output.shape == (*self.query.shape[:2], self.value.shape[2])
        parts = []
        for rows, key, value, scores, kept in self._documents():
            weights, given = (scores - lse[:, rows, None]).exp(), upstream[rows].double()
            means = (given * output[rows]).sum(2).T[..., None]
            of_scores = weights * (torch.einsum("qhd,khd->hqk", given, value) * kept - means) * self.scale
            if self.softcap:
                of_scores *= 1 - (scores / self.softcap).square().clamp(max=1)
            of_key = torch.einsum("hqk,qhd->khd", of_scores, self.query[rows].double())
            of_value = torch.einsum("hqk,qhd->khd", weights * kept, given)
            grouped = (one.unflatten(1, (self.key.shape[1], -1)).sum(2) for one in (of_key, of_value))
            parts.append((torch.einsum("hqk,khd->qhd", of_scores, key), *grouped))
        return tuple(torch.cat(part).to(self.query.dtype).contiguous() for part in zip(*parts, strict=True))


def _check_states(dtypes, query, key, value):
    assert query.dtype == key.dtype == value.dtype and query.dtype in dtypes, f"no kernel for {query.dtype}"
    assert query.shape[2] == key.shape[2] and key.shape[:2] == value.shape[:2] and query.shape[1] % key.shape[1] == 0
    for states in (query, key, value):
        steps = [step for step, size in zip(states.stride()[:2], states.shape, strict=False) if size > 1]
        assert states.stride(2) == 1, "the last dimension must be contiguous"
        assert all(step % 8 == 0 for step in (states.shape[2], states.storage_offset(), *steps)), "misaligned address"


def _edges(offsets, tokens, longest):
    assert offsets.dtype == torch.int32 and offsets.ndim == 1 and offsets.is_contiguous()
    assert len(offsets) <= 2**16, "a launch grid has 65,535 rows"
    edges = offsets.tolist()
    assert edges[0] == 0 and edges[-1] == tokens and all(0 < b - a <= longest for a, b in pairwise(edges))
    return edges


def _draw_seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.zeros((), dtype=torch.long)


def _flash(query, key, value, offsets, key_offsets, max_q, max_k, dropout, causal, seed, scale, left, right):
    _check_states(HALF, query, key, value)
    assert query.shape[2] == value.shape[2] <= 256
    assert max_q > 1 or query.shape[1] == key.shape[1], "the kernel would lay its results out for decoding"
    assert (left, right) == (None, None) or (causal and left >= 0 and right == 0)
    edges = _edges(offsets, len(query), max_q), _edges(key_offsets, len(key), max_k)
    return _Problem(query, key, value, *edges, scale, causal, True, left, dropout, int(seed))


def flash_forward(*args, scale, window_size_left=None, window_size_right=None):
    *arguments, return_debug_mask = args
    assert not return_debug_mask
    seed = _draw_seed(arguments[7])
    results = _flash(*arguments, seed, scale, window_size_left, window_size_right).forward()
    return *results, seed.repeat(2), torch.zeros((), dtype=torch.long), torch.zeros(0)


def flash_backward(upstream, *args, scale, window_size_left=None, window_size_right=None):
    query, key, value, output, lse, *settings, rng_state, _ = args
    assert lse.shape == (query.shape[1], len(query)) and lse.is_contiguous()
    problem = _flash(query, key, value, *settings, rng_state[0], scale, window_size_left, window_size_right)
    return problem.backward(upstream, output, lse)


class FlashAttnVarlen(torch.autograd.Function):
    """What flash-attn's packages have behind `flash_attn_varlen_func`, saving what they save. For host tensors."""

    @staticmethod
    def forward(ctx, query, key, value, named):
        ctx.named = {name: one for name, one in named.items() if not torch.is_tensor(one)}
        offsets = named["cu_seqlens_q"], named["cu_seqlens_k"]
        output, lse = FlashAttnVarlen.problem(ctx.named, query, key, value, *offsets).forward()
        ctx.save_for_backward(query, key, value, output, lse, *offsets)
        return output

    @staticmethod
    def backward(ctx, upstream):
        query, key, value, output, lse, *offsets = ctx.saved_tensors
        assert lse.is_contiguous()
        return *FlashAttnVarlen.problem(ctx.named, query, key, value, *offsets).backward(upstream, output, lse), None

    @staticmethod
    def problem(named, *tensors):
        window = named["window_size"] if named["window_size"][1] == 0 else (None, None)
        sizes = named["max_seqlen_q"], named["max_seqlen_k"]
        problem = _flash(*tensors, *sizes, 0.0, named["causal"], 0, named["softmax_scale"], *window)
        return replace(problem, softcap=named["softcap"])


def _efficient(query, key, value, bias, offsets, key_offsets, max_q, max_k, dropout, mask_type, seed, scale):
    assert len(query) == len(key) == len(value) == 1 and bias is None
    query, key, value = query[0], key[0], value[0]
    _check_states((*HALF, torch.float32), query, key, value)
    assert query.shape[1] == key.shape[1], "torch 2.11 wants a KV head for each query head"
    assert all(len(states) * states.stride(0) < 2**31 for states in (query, key, value)), "offsets have 32 bits"
    assert not dropout or torch.__version__ >= "2.14", "backward would draw another mask"
    edges = [0, len(query)], [0, len(key)]
    if offsets is not None:
        assert max_q <= len(query) and max_k <= len(key)
        edges = _edges(offsets, len(query), max_q), _edges(key_offsets, len(key), max_k)
    return _Problem(query, key, value, *edges, scale, mask_type > 0, mask_type == 2, None, dropout, int(seed))


def _padded_shape(problem, max_q):
    longest = max_q if len(problem.query_edges) > 2 else len(problem.query)
    return len(problem.query_edges) - 1, problem.query.shape[1], -(-longest // 32) * 32


def efficient_forward(*args, scale):
    *arguments, compute_log_sumexp = args
    assert compute_log_sumexp
    seed = _draw_seed(arguments[8])
    problem = _efficient(*arguments, seed, scale)
    output, lse = problem.forward()
    padded = lse.new_full(_padded_shape(problem, arguments[6]), torch.nan)
    for row, (start, stop) in zip(padded, pairwise(problem.query_edges), strict=True):
        row[:, : stop - start] = lse[:, start:stop]
    return output[None], padded, seed, seed.clone(), *arguments[6:8]


def efficient_backward(upstream, query, key, value, bias, output, *args, scale):
    *lengths, padded, dropout, seed, _, mask_type, _ = args
    problem = _efficient(query, key, value, bias, *lengths, dropout, mask_type, seed, scale)
    assert output.is_contiguous() and padded.is_contiguous() and padded.shape == _padded_shape(problem, lengths[2])
    rows = zip(padded, pairwise(problem.query_edges), strict=True)
    lse = torch.cat([row[:, : stop - start] for row, (start, stop) in rows], 1)
    return *(gradient[None] for gradient in problem.backward(upstream[0], output[0], lse)), None


def _tokens_first(*states):
    assert all(len(one) == 1 for one in states)
    states = [one[0].transpose(0, 1) for one in states]
    assert all(one.is_contiguous() for one in states), "a cached plan may be for other strides"
    return states


def _cudnn(query, key, value, dropout, causal, scale):
    assert not dropout and _cudnn_takes(query, key, value)
    query, key, value = _tokens_first(query, key, value)
    _check_states(HALF, query, key, value)
    assert len(query) > 1 and (causal or len(key) % 128 == 0), "its backward can give NaN"
    return _Problem(query, key, value, [0, len(query)], [0, len(key)], scale, causal, False)


def cudnn_forward(query, key, value, bias, compute_log_sumexp, dropout=0.0, causal=False, *, scale):
    assert bias is None and compute_log_sumexp
    output, lse = _cudnn(query, key, value, dropout, causal, scale).forward()
    sizes, seeds = (query.shape[2], key.shape[2]), (_draw_seed(0), _draw_seed(0))
    return output.transpose(0, 1)[None], lse[None, :, :, None], None, None, *sizes, *seeds, None


def cudnn_backward(upstream, query, key, value, output, lse, seed, offset, *args, scale):
    *absent, max_q, max_k, dropout, causal = args
    assert absent == [None] * 3 and (max_q, max_k) == (query.shape[2], key.shape[2])
    assert seed.dtype == offset.dtype == torch.long and lse.shape == (*query.shape[:3], 1) and lse.is_contiguous()
    problem = _cudnn(query, key, value, dropout, causal, scale)
    gradients = problem.backward(*_tokens_first(upstream, output), lse[0, :, :, 0])
    return tuple(gradient.transpose(0, 1)[None] for gradient in gradients)


def _cudnn_takes(query, key, value):
    sizes = query.shape[3], value.shape[3]
    return query.dtype in HALF and key.shape[2] > 1 and (max(sizes) <= 128 or sizes in ((192, 128), (256, 256)))


def can_use_cudnn_attention(params, debug=False):
    """As torch 2.14 answers on Hopper and Blackwell."""
    return _cudnn_takes(params.query, params.key, params.value)


OPERATORS = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten._efficient_attention_forward.default: efficient_forward,
    aten._efficient_attention_backward.default: efficient_backward,
    aten._scaled_dot_product_cudnn_attention.default: cudnn_forward,
    aten._scaled_dot_product_cudnn_attention_backward.default: cudnn_backward,
}
