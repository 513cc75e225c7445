"""The gated delta rule over the full sequence, from this rank's shard.

Each value head has a state S of [key dim, value dim], which starts every document at 0. With unit q and k, a token does

    S ← decay · S;   S ← S + rate · k (v − Sᵀk)ᵀ;   output = Sᵀq / √(key dim)
"""

from collections.abc import Callable
from functools import partial
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.fla import (
    fla_delta_rule,
    fla_delta_rule_on_tree,
    fla_delta_rule_with_states,
    fla_obstacle,
)
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.scan import scan_across_ranks
from seqshard.mixers.recurrent.tree_scan import TreeChunks, scan_tree
from seqshard.notices import say_once
from seqshard.parallel.precision import accumulator_dtype

CHUNK = 64
_NORM_EPSILON = 1e-6
_FLA_MAX_DIM = 256
_FEWEST_CHUNKS_IN_SEGMENTS = 16

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo) -> Tensor:
    """States are [local tokens, heads, dim], and the gates [local tokens, value heads]. QK heads may be fewer."""
    inputs = query, key, value, log_decay, rate
    if _takes_fla(key, value):
        return (fla_delta_rule_on_tree if halo.is_tree else fla_delta_rule)(*inputs, halo)
    with torch.autocast(value.device.type, enabled=False):
        output = _torch_delta_rule_on_tree(inputs, halo) if halo.is_tree else _torch_delta_rule(inputs, halo)[0]
        return output.to(value.dtype)


def delta_rule_with_states(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo, after: Tensor
) -> tuple[Tensor, Tensor]:
    """For a prefill, without gradients: the output, and the state after each of the local tokens `after`.

    Those tokens end documents. The states are [tokens, value heads, key dim, value dim], in fp32.
    """
    assert not halo.is_tree
    if _takes_fla(key, value):
        output, last = fla_delta_rule_with_states(query, key, value, log_decay, rate, halo)
        return output, last[torch.bucketize(after, halo.pieces.offsets[1:].long(), right=True)]
    with torch.autocast(value.device.type, enabled=False):
        output, states_after = _torch_delta_rule((query, key, value, log_decay, rate), halo)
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


def _torch_delta_rule(inputs: _Inputs, halo: Halo) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    query, key, value, log_decay, rate = inputs
    (tokens, qk_heads, _), segments = key.shape, _segments(value)

    def chunked(states: Tensor) -> Tensor:
        if missing := -tokens % (segments * CHUNK):
            states = F.pad(states, (0, 0, 0, 0, 0, missing))
        states = states.unflatten(1, (qk_heads, -1)).unflatten(0, (segments, -1, CHUNK))
        return states.permute(1, 0, 3, 4, 2, 5).contiguous().flatten(0, 1)

    # A decay of 0 is a new document, so chunks need not line up with documents.
    log_decay = log_decay.index_fill(0, halo.pieces.offsets[1:-1].long(), -torch.inf)
    scan = partial(scan_across_ranks, halo=halo, segments=segments)
    output, states_in_chunks = _solve_chunks((query, key, value, log_decay, rate), chunked, scan)
    per_segment = len(output) // segments

    def states_after(places: Tensor) -> Tensor:
        numbers = places // CHUNK
        return states_in_chunks(numbers % per_segment * segments + numbers // per_segment, places % CHUNK)

    output = output.unflatten(0, (-1, segments)).permute(1, 0, 4, 2, 3, 5)
    return output.flatten(0, 2).flatten(1, 2)[:tokens], states_after


def _torch_delta_rule_on_tree(inputs: _Inputs, halo: Halo) -> Tensor:
    _, key, value, *_ = inputs
    if TreeChunks not in halo.pieces.calls:
        halo.pieces.calls[TreeChunks] = TreeChunks(halo, CHUNK, _segments(value))
    chunks = halo.pieces.calls[TreeChunks]

    def chunked(states: Tensor) -> Tensor:
        states = states.new_zeros(chunks.count * chunks.size, *states.shape[1:]).index_put_((chunks.places,), states)
        states = states.unflatten(1, (key.shape[1], -1)).unflatten(0, (-1, chunks.size))
        return states.permute(0, 2, 3, 1, 4).contiguous()

    output, _ = _solve_chunks(inputs, chunked, partial(scan_tree, chunks=chunks))
    return output.permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1, 2).index_select(0, chunks.places)


def _solve_chunks(
    inputs: _Inputs, chunked: Callable[[Tensor], Tensor], scan: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """Solves all chunks at once in terms of their first states, and leaves only those states to the `scan`.

    `chunked` takes [tokens, heads, dim] to [chunks, QK heads, value heads of each, chunk size, dim], with the chunks in
    the scan's order. It fills them up with tokens of zeros, which leave a state alone. The output has that form too.
    """
    query, key, value, log_decay, rate = inputs
    dtype = accumulator_dtype(value.dtype)
    query, key, value, log_decay, rate = (
        chunked(states.to(dtype)) for states in (query, key, value, log_decay[..., None], rate[..., None])
    )
    size, dim = key.shape[3:]
    key = key * _inverse_norm(key)
    query_scale = _inverse_norm(query) * dim**-0.5

    # Summing each span by itself, where one could subtract running sums, keeps small decays exact and allows -inf.
    between = log_decay.expand(*log_decay.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    from_start, to_end = log_decay.cumsum(-2).exp(), between[..., -1:, :].mT

    # What a token writes depends on what the chunk's earlier tokens wrote: a triangular system.
    identity = torch.eye(size, dtype=dtype, device=key.device)
    solver = torch.linalg.solve_triangular((key @ key.mT) * between * rate, identity, upper=False, unitriangular=True)
    solver = solver * rate.mT
    states, written = scan(
        reads=_by_group(solver * -from_start.mT, key),
        values=solver @ value,
        writes=key * to_end,
        decays=from_start[..., -1:, :],
    )
    output = ((query @ key.mT) * between) @ written + from_start * (query @ states)

    def states_after(chunks: Tensor, rows: Tensor) -> Tensor:
        writes = key[chunks] * between[chunks, :, :, rows, :, None]
        return (from_start[chunks, :, :, rows, :, None] * states[chunks] + writes.mT @ written[chunks]).flatten(1, 2)

    return output * query_scale, states_after


def _inverse_norm(states: Tensor) -> Tensor:
    return (states.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _by_group(left: Tensor, key: Tensor) -> Tensor:
    """`left @ key`, without a copy of the key for each of its value heads."""
    return (left.flatten(2, 3) @ key.squeeze(2)).unflatten(2, left.shape[2:4])
