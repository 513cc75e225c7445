"""The gated delta rule over the full sequence, from this rank's shard.

Each value head has a state S of [key dim, value dim], which starts every document at 0. With unit q and k, a token does

    S ← decay · S;   S ← S + rate · k (v − Sᵀk)ᵀ;   output = Sᵀq / √(key dim)
"""

from collections.abc import Callable
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.fla import fla_delta_rule, fla_delta_rule_with_states, fla_obstacle
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.scan import scan_across_ranks
from seqshard.notices import say_once
from seqshard.parallel.precision import accumulator_dtype

CHUNK = 64
_NORM_EPSILON = 1e-6
_FLA_MAX_DIM = 256
_FEWEST_CHUNKS_IN_SEGMENTS = 16


@torch.compiler.disable
def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo) -> Tensor:
    """States are [local tokens, heads, dim], and the gates [local tokens, value heads]. QK heads may be fewer."""
    if _takes_fla(key, value):
        return fla_delta_rule(query, key, value, log_decay, rate, halo)
    with torch.autocast(value.device.type, enabled=False):
        return _torch_delta_rule(query, key, value, log_decay, rate, halo)[0].to(value.dtype)


def delta_rule_with_states(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo, after: Tensor
) -> tuple[Tensor, Tensor]:
    """For a prefill, without gradients: the output, and the state after each of the local tokens `after`.

    Those tokens end documents. The states are [tokens, value heads, key dim, value dim], in fp32.
    """
    if _takes_fla(key, value):
        output, last = fla_delta_rule_with_states(query, key, value, log_decay, rate, halo)
        return output, last[torch.bucketize(after, halo.pieces.offsets[1:].long(), right=True)]
    with torch.autocast(value.device.type, enabled=False):
        output, states_after = _torch_delta_rule(query, key, value, log_decay, rate, halo)
        return output.to(value.dtype), states_after(after)


def delta_rule_step_(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor
) -> Tensor:
    """One token of each of several sequences. Their `state`, [sequences, value heads, key dim, value dim], moves on."""
    with torch.autocast(value.device.type, enabled=False):
        query, key = (
            states.to(state.dtype).repeat_interleave(value.shape[1] // key.shape[1], 1)[:, :, None]
            for states in (query, key)
        )
        key = key * _inverse_norm(key)
        state *= log_decay.exp()[..., None, None]
        state.addcmul_(key.mT, (value[:, :, None] - key @ state) * rate[..., None, None])
        return (query @ state * (_inverse_norm(query) * key.shape[3] ** -0.5)).squeeze(2).to(value.dtype)


def _takes_fla(key: Tensor, value: Tensor) -> bool:
    obstacle = fla_obstacle(value)
    if key.shape[2] > _FLA_MAX_DIM:
        obstacle = f"flash-linear-attention takes keys up to {_FLA_MAX_DIM} wide, and these are {key.shape[2]}."
    if obstacle and value.is_cuda:
        say_once(f"Gated DeltaNet runs in plain torch, which is slower and takes more memory: {obstacle}")
    return obstacle is None


def _segments(states: Tensor) -> int:
    """With √chunks of them, a loop has √chunks steps. Their maps cost matmuls, and a CPU has no launches to save."""
    chunks = -(-len(states) // CHUNK)
    return 1 if states.is_cpu or chunks < _FEWEST_CHUNKS_IN_SEGMENTS else isqrt(chunks)


def _torch_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Solves all chunks at once in terms of their first states, and leaves only those states to a loop."""
    tokens, qk_heads, dim = key.shape
    dtype, segments = accumulator_dtype(value.dtype), _segments(value)
    # A decay of 0 is a new document, so chunks need not line up with documents.
    log_decay = log_decay.index_fill(0, halo.pieces.offsets[1:-1].long(), -torch.inf)
    query, key, value, log_decay, rate = (
        _chunked(states.to(dtype), qk_heads, segments)
        for states in (query, key, value, log_decay[..., None], rate[..., None])
    )
    key = key * _inverse_norm(key)
    query_scale = _inverse_norm(query) * dim**-0.5

    # Summing each span by itself, where one could subtract running sums, keeps small decays exact and allows -inf.
    between = log_decay.expand(*log_decay.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-2).exp(), between[..., -1:, :].mT

    # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    identity = torch.eye(CHUNK, dtype=dtype, device=key.device)
    solver = torch.linalg.solve_triangular((key @ key.mT) * between * rate, identity, upper=False, unitriangular=True)
    solver = solver * rate.mT
    states, written = scan_across_ranks(
        reads=_by_group(solver * -from_start.mT, key),
        values=solver @ value,
        writes=key * to_end,
        decays=from_start[..., -1:, :],
        halo=halo,
        segments=segments,
    )
    output = ((query @ key.mT) * between) @ written + from_start * (query @ states)

    def states_after(places: Tensor) -> Tensor:
        numbers, rows, per_segment = places // CHUNK, places % CHUNK, len(key) // segments
        chunks = numbers % per_segment * segments + numbers // per_segment
        writes = key[chunks] * between[chunks, :, :, rows, :, None]
        return (from_start[chunks, :, :, rows, :, None] * states[chunks] + writes.mT @ written[chunks]).flatten(1, 2)

    output = (output * query_scale).unflatten(0, (-1, segments)).permute(1, 0, 4, 2, 3, 5)
    return output.flatten(0, 2).flatten(1, 2)[:tokens], states_after


def _chunked(states: Tensor, qk_heads: int, segments: int) -> Tensor:
    """[tokens, heads, dim] -> [chunks, QK heads, value heads of each, CHUNK, dim], with the chunks in the scan's order.

    Tokens of zeros leave a state alone.
    """
    if missing := -len(states) % (segments * CHUNK):
        states = F.pad(states, (0, 0, 0, 0, 0, missing))
    states = states.unflatten(1, (qk_heads, -1)).unflatten(0, (segments, -1, CHUNK))
    return states.permute(1, 0, 3, 4, 2, 5).contiguous().flatten(0, 1)


def _inverse_norm(states: Tensor) -> Tensor:
    return (states.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _by_group(left: Tensor, key: Tensor) -> Tensor:
    """`left @ key`, without a copy of the key for each of its value heads."""
    return (left.flatten(2, 3) @ key.squeeze(2)).unflatten(2, (-1, CHUNK))
