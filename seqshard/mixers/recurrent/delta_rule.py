"""The gated delta rule over the full sequence, from this rank's shard.

Each value head has a state S of [key dim, value dim], which starts every document at 0. With unit q and k, a token does

    S ← decay · S;   S ← S + rate · k (v − Sᵀk)ᵀ;   output = Sᵀq / √(key dim)

Gated DeltaNet has one decay for a head. KDA has one for each key channel, which is a row of S.
"""

from collections.abc import Callable
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.delta_chunks import Chunks, inverse_norm, solve_chunks, states_after
from seqshard.mixers.recurrent.fla import (
    fla_delta_rule,
    fla_delta_rule_on_tree,
    fla_delta_rule_with_states,
    fla_obstacle,
)
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.scan import ShardScan
from seqshard.mixers.recurrent.tree_scan import TreeScan
from seqshard.notices import say_once
from seqshard.parallel.precision import accumulator_dtype

CHUNK = 64
_FLA_MAX_DIM = 256
_FEWEST_CHUNKS_IN_SEGMENTS = 16

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo) -> Tensor:
    """States are [local tokens, heads, dim], and the gates [local tokens, value heads]. QK heads may be fewer.

    KDA's `log_decay` is [local tokens, value heads, key dim].
    """
    inputs = query, key, value, log_decay, rate
    if _takes_fla(key, value, log_decay):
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
    if _takes_fla(key, value, log_decay):
        output, last = fla_delta_rule_with_states(query, key, value, log_decay, rate, halo)
        return output, last[torch.bucketize(after, halo.pieces.offsets[1:].long(), right=True)]
    with torch.autocast(value.device.type, enabled=False):
        output, states_at = _torch_delta_rule((query, key, value, log_decay, rate), halo)
        return output.to(value.dtype), states_at(after)


def delta_rule_step_(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor
) -> Tensor:
    """One token of each of several sequences. Their `state`, [sequences, value heads, key dim, value dim], moves on."""
    with torch.autocast(value.device.type, enabled=False):
        query, key = (
            states.to(state.dtype).repeat_interleave(value.shape[1] // key.shape[1], 1)[:, :, None]
            for states in (query, key)
        )
        key = key * inverse_norm(key)
        state *= torch.atleast_3d(log_decay).to(state.dtype).exp()[..., None]
        state.addcmul_(key.mT, (value[:, :, None] - key @ state) * rate[..., None, None])
        return (query @ state * (inverse_norm(query) * key.shape[3] ** -0.5)).squeeze(2).to(value.dtype)


def _takes_fla(key: Tensor, value: Tensor, log_decay: Tensor) -> bool:
    obstacle = fla_obstacle(value)
    if key.shape[2] > _FLA_MAX_DIM:
        obstacle = f"flash-linear-attention takes keys up to {_FLA_MAX_DIM} wide, and these are {key.shape[2]}."
    if obstacle and value.is_cuda:
        name = "KDA" if log_decay.ndim == 3 else "Gated DeltaNet"
        say_once(f"{name} runs in plain torch, which is slower and takes more memory: {obstacle}")
    return obstacle is None


def _segments(states: Tensor) -> int:
    """With √chunks of them, a loop has √chunks steps. Their maps cost matmuls, and a CPU has no launches to save."""
    chunks = -(-len(states) // CHUNK)
    return 1 if states.is_cpu or chunks < _FEWEST_CHUNKS_IN_SEGMENTS else isqrt(chunks)


def _torch_delta_rule(inputs: _Inputs, halo: Halo) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The output, and what gives the states after some of the tokens."""
    query, key, value, log_decay, rate = inputs
    tokens, segments = len(key), _segments(value)

    def chunked(states: Tensor) -> Tensor:
        if missing := -tokens % (segments * CHUNK):
            states = F.pad(states, (0, 0, 0, 0, 0, missing))
        return states.unflatten(0, (segments, -1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous().flatten(0, 1)

    # A decay of 0 is a new document, so chunks need not line up with documents.
    log_decay = log_decay.index_fill(0, halo.pieces.offsets[1:-1].long(), -torch.inf)
    chunks = _chunks((query, key, value, log_decay, rate), chunked)
    output, states, errors = solve_chunks(chunks, ShardScan(halo, segments))
    per_segment = len(output) // segments

    def states_at(places: Tensor) -> Tensor:
        numbers = places // CHUNK % per_segment * segments + places // CHUNK // per_segment
        chosen = Chunks(*(part[numbers] for part in chunks))
        return states_after(chosen, states[numbers], errors[numbers], places % CHUNK)

    return output.unflatten(0, (-1, segments)).permute(1, 0, 3, 2, 4).flatten(0, 2)[:tokens], states_at


def _torch_delta_rule_on_tree(inputs: _Inputs, halo: Halo) -> Tensor:
    if TreeScan not in halo.pieces.calls:
        halo.pieces.calls[TreeScan] = TreeScan(halo, CHUNK, _segments(inputs[0]))
    scan = halo.pieces.calls[TreeScan]

    def chunked(states: Tensor) -> Tensor:
        states = states.new_zeros(scan.count * scan.size, *states.shape[1:]).index_put_((scan.places,), states)
        return states.unflatten(0, (-1, scan.size)).transpose(1, 2).contiguous()

    output, _, _ = solve_chunks(_chunks(inputs, chunked), scan)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, scan.places)


def _chunks(inputs: _Inputs, chunked: Callable[[Tensor], Tensor]) -> Chunks:
    """`chunked` takes [tokens, heads, dim] to [chunks, heads, chunk size, dim], in the scan's order."""
    query, key, value, log_decay, rate = inputs
    parts = torch.cat([query, key], 2), value, torch.atleast_3d(log_decay), rate[..., None]
    query_key, *others = (chunked(part).to(accumulator_dtype(value.dtype)) for part in parts)
    return Chunks(query_key.unflatten(3, (2, -1)), *others)
