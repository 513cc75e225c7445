"""A parallel scan of a linear recurrence: from chunk to chunk, and across shards with no rank waiting for another's.

A chunk takes the state S to `decay · S + writesᵀ (values + reads · S)`. That is affine in S, so a full shard is too:
`transition · S + offset`. All ranks compute their affine maps at once, exchange them, and compose those before their
own. The gradient obeys the same recurrence from the other end, with reads and writes swapped.

The same trick saves kernel launches within a shard on a GPU. The shard is cut into segments of equally many chunks,
which run as one batch: once for their maps, and once from the states that those give.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.recurrent.halo import Halo


def scan_across_ranks(
    reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, halo: Halo, segments: int
) -> tuple[Tensor, Tensor]:
    """Each chunk's first state, and its `values + reads · S`. All are [chunks, heads..., rows, columns].

    The first chunks of all `segments` come first, then their second ones, and so on.
    A chunk in which a document starts must have a decay of 0, and no reads after or writes before that token.
    """
    operands = (operand.unflatten(0, (-1, segments)).flatten(1, -3) for operand in (reads, values, writes, decays))
    states, written = _Scan.apply(*operands, halo, segments)
    return states.view(*values.shape[:-2], *states.shape[2:]), written.view_as(values)


def compose_across_ranks(transition: Tensor | None, offset: Tensor, halo: Halo, backward: bool) -> Tensor:
    """The state at this shard's start, [heads, key dim, value dim], given the affine map of its last piece.

    With `backward`, the gradient at its end, given the map of its first piece. Only a shard that lies within one
    document needs a `transition`: in any other, the piece starts from 0.
    """
    heads, key_dim, _ = offset.shape
    if transition is None:
        transition = offset.new_zeros(heads, key_dim, key_dim)
    state = torch.zeros_like(offset)
    for other_map in halo.send_along_documents(torch.cat([transition, offset], 2), backward=backward):
        state = torch.baddbmm(other_map[..., key_dim:], other_map[..., :key_dim], state)
    return state


def lies_within_document(halo: Halo) -> bool:
    return bool(halo.ranks_before and halo.ranks_after) and len(halo.pieces.lengths) == 1


@dataclass(frozen=True, eq=False)
class Recurrence:
    reads: Tensor
    writes: Tensor
    decays: Tensor
    values: Tensor | None = None
    additions: Tensor | None = None
    """Added to the state after each chunk."""

    def step(
        self, chunk: int | slice, state: Tensor, written: Tensor | None = None, result: Tensor | None = None
    ) -> Tensor:
        if self.values is None:
            written = torch.bmm(self.reads[chunk], state, out=written)
        else:
            written = torch.baddbmm(self.values[chunk], self.reads[chunk], state, out=written)
        if self.additions is None:
            result = torch.mul(state, self.decays[chunk], out=result)
        else:
            result = torch.addcmul(self.additions[chunk], state, self.decays[chunk], out=result)
        return result.baddbmm_(self.writes[chunk].mT, written)

    def last_state(self, state: Tensor, chunks: Sequence[int]) -> Tensor:
        for chunk in chunks:
            state = self.step(chunk, state)
        return state

    def trace(self, state: Tensor, chunks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The state at the start of each chunk, and what it writes."""
        states = state.new_empty(len(chunks), *state.shape)
        written = state.new_empty(*self.reads.shape[:3], state.shape[2])
        states[chunks[0]] = state
        for chunk, following in zip(chunks, [*chunks[1:], None], strict=True):
            self.step(chunk, states[chunk], written[chunk], None if following is None else states[following])
        return states, written


def _first_states(
    recurrence: Recurrence, transitions: Tensor | None, halo: Halo, segments: int, backward: bool
) -> Tensor:
    """The state at the start of each segment: [segments × heads, key dim, value dim]."""
    assert recurrence.values is not None
    (count, heads, size, key_dim), lengths = recurrence.reads.shape, halo.pieces.lengths
    state = recurrence.reads.new_zeros(heads, key_dim, recurrence.values.shape[3])
    if segments > 1:
        assert transitions is not None
        offsets = recurrence.last_state(state, range(count)[:: -1 if backward else 1])
        return _across_segments(transitions.chunk(segments), offsets.chunk(segments), halo, backward)
    if halo.mesh.sp_size == 1:
        return state
    # Only the chunks of the piece that other ranks continue.
    if backward:
        outgoing = range((lengths[0] - 1) // size, -1, -1) if halo.ranks_before else ()
    else:
        outgoing = range(sum(lengths[:-1]) // size, count) if halo.ranks_after else ()
    return compose_across_ranks(transitions, recurrence.last_state(state, outgoing), halo, backward)


def _across_segments(transitions: Sequence[Tensor], offsets: Sequence[Tensor], halo: Halo, backward: bool) -> Tensor:
    order = -1 if backward else 1
    maps = list(zip(transitions, offsets, strict=True))[::order]
    states = [torch.zeros_like(offsets[0])]
    if halo.mesh.sp_size > 1:
        shard_transition, shard_offset = maps[0]
        for transition, offset in maps[1:]:
            shard_transition = transition @ shard_transition
            shard_offset = torch.baddbmm(offset, transition, shard_offset)
        states = [compose_across_ranks(shard_transition, shard_offset, halo, backward)]
    for transition, offset in maps[:-1]:
        states.append(torch.baddbmm(offset, transition, states[-1]))
    return torch.cat(states[::order])


class _Scan(torch.autograd.Function):
    """The operands are [chunks of a segment, segments × heads, rows, columns]."""

    @staticmethod
    def forward(
        ctx: Any, reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, halo: Halo, segments: int
    ) -> tuple[Tensor, Tensor]:
        count, heads, _, key_dim = reads.shape
        transitions = None
        if segments > 1 or lies_within_document(halo):
            identity = torch.eye(key_dim, dtype=reads.dtype, device=reads.device).expand(heads, -1, -1)
            transitions = Recurrence(reads, writes, decays).last_state(identity, range(count))
        recurrence = Recurrence(reads, writes, decays, values)
        first = _first_states(recurrence, transitions, halo, segments, False)
        states, written = recurrence.trace(first, range(count))
        ctx.save_for_backward(reads, writes, decays, transitions, states, written)
        ctx.halo, ctx.segments = halo, segments
        return states, written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, state_gradients: Tensor, written_gradients: Tensor) -> tuple[Tensor | None, ...]:
        reads, writes, decays, transitions, states, written = ctx.saved_tensors
        recurrence = Recurrence(writes, reads, decays, written_gradients, state_gradients)
        with torch.autocast(reads.device.type, enabled=False):
            transposed = None if transitions is None else transitions.mT
            last = _first_states(recurrence, transposed, ctx.halo, ctx.segments, True)
            after, value_gradients = recurrence.trace(last, range(len(reads))[::-1])
            return *operand_gradients(states, written, after, value_gradients), None, None


def operand_gradients(states: Tensor, written: Tensor, after: Tensor, value_gradients: Tensor) -> tuple[Tensor, ...]:
    """Of the reads, values, writes and decays. `after` is the gradient of the state that each chunk leaves."""
    decay_gradients = (after * states).sum((2, 3), keepdim=True)
    return value_gradients @ states.mT, value_gradients, written @ after.mT, decay_gradients
