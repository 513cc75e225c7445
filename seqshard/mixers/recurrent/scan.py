"""A parallel scan of a linear recurrence: from chunk to chunk, and across shards with no rank waiting for another's.

A chunk takes the state S to `decay · S + writesᵀ (values + reads · S)`. That is affine in S, so a full shard is too:
`transition · S + offset`. All ranks compute their affine maps at once, exchange them, and compose those before their
own. The gradient obeys the same recurrence from the other end, with reads and writes swapped.

The same trick saves kernel launches within a shard on a GPU. The shard is cut into segments of equally many chunks,
which run as one batch: once for their maps, and once from the states that those give.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo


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
    """One for a state, or for each of its rows."""
    values: Tensor | None = None
    additions: Tensor | None = None
    """Added to the state after each chunk."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Recurrence":
        return replace(self, **{name: function(part) for name, part in vars(self).items() if part is not None})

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


@dataclass(frozen=True, eq=False)
class ShardScan:
    """The first chunks of all `segments` come first, then their second ones, and so on.

    A chunk in which a document starts must have a decay of 0, and no reads after or writes before that token.
    """

    halo: Halo
    segments: int

    def forward(self, recurrence: Recurrence) -> tuple[Tensor, Tensor, list[Tensor]]:
        recurrence, transitions = recurrence.map(self._side_by_side), None
        if self.segments > 1 or lies_within_document(self.halo):
            reads, linear = recurrence.reads, replace(recurrence, values=None)
            identity = torch.eye(reads.shape[3], dtype=reads.dtype, device=reads.device).expand(reads.shape[1], -1, -1)
            transitions = linear.last_state(identity, range(len(reads)))
        return *self._trace(recurrence, transitions, False), [] if transitions is None else [transitions]

    def backward(self, recurrence: Recurrence, factors: list[Tensor]) -> tuple[Tensor, Tensor]:
        return self._trace(recurrence.map(self._side_by_side), factors[0].mT if factors else None, True)

    def _side_by_side(self, operand: Tensor) -> Tensor:
        """[chunks, heads, ...] -> [chunks of a segment, segments × heads, ...]."""
        return operand.unflatten(0, (-1, self.segments)).flatten(1, 2)

    def _trace(self, recurrence: Recurrence, transitions: Tensor | None, backward: bool) -> tuple[Tensor, Tensor]:
        first = _first_states(recurrence, transitions, self.halo, self.segments, backward)
        trace = recurrence.trace(first, range(len(recurrence.reads))[:: -1 if backward else 1])
        states, written = (part.unflatten(1, (self.segments, -1)).flatten(0, 1) for part in trace)
        return states, written
