"""A state carried from chunk to chunk, and from shard to shard without the ranks waiting in a chain.

A chunk takes the state S to `decay · S + writesᵀ (values + reads · S)`. That is affine in S, so a whole shard is too:
`transition · S + offset`. All ranks work out their maps at once, exchange them, and compose those before their own.
The gradient obeys the same recurrence from the other end, with reads and writes swapped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.parallel.crossings import Crossings


def scan_across_ranks(
    reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, crossings: Crossings
) -> tuple[Tensor, Tensor]:
    """Each chunk's first state, and its `values + reads · S`. All are [chunks, heads..., rows, columns].

    A chunk in which a document starts must have a decay of 0, and no reads after or writes before that token.
    """
    operands = (operand.flatten(1, -3) for operand in (reads, values, writes, decays))
    states, written = _Scan.apply(*operands, crossings)
    return states.unflatten(1, values.shape[1:-2]), written.view_as(values)


@dataclass(frozen=True, eq=False)
class _Recurrence:
    reads: Tensor
    writes: Tensor
    decays: Tensor
    values: Tensor | None = None
    additions: Tensor | None = None
    """Added to the state after each chunk."""

    def step(self, chunk: int, state: Tensor, written: Tensor | None = None, result: Tensor | None = None) -> Tensor:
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
        """The state that each chunk meets, and what it writes."""
        states = state.new_empty(len(chunks), *state.shape)
        written = state.new_empty(*self.reads.shape[:3], state.shape[2])
        states[chunks[0]] = state
        for chunk, following in zip(chunks, [*chunks[1:], None], strict=True):
            self.step(chunk, states[chunk], written[chunk], None if following is None else states[following])
        return states, written


def _incoming_state(
    recurrence: _Recurrence, outgoing: Sequence[int], transition: Tensor | None, crossings: Crossings, backward: bool
) -> Tensor:
    """`outgoing` are the chunks of the piece that other ranks go on from. Only a shard within a document needs a
    `transition`: any other starts the piece from 0."""
    assert recurrence.values is not None
    (_, heads, _, key_dim), value_dim = recurrence.reads.shape, recurrence.values.shape[3]
    state = recurrence.reads.new_zeros(heads, key_dim, value_dim)
    if crossings.mesh.sp_size == 1:
        return state
    if transition is None:
        transition = state.new_zeros(heads, key_dim, key_dim)
    own_map = torch.cat([transition, recurrence.last_state(state, outgoing)], 2)
    for other_map in crossings.relay(own_map, backward=backward):
        state = torch.baddbmm(other_map[..., key_dim:], other_map[..., :key_dim], state)
    return state


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, crossings: Crossings
    ) -> tuple[Tensor, Tensor]:
        count, heads, size, key_dim = reads.shape
        chunks, lengths = range(count), crossings.pieces.lengths
        transition = None
        if crossings.ranks_before and crossings.ranks_after and len(lengths) == 1:
            identity = torch.eye(key_dim, dtype=reads.dtype, device=reads.device).expand(heads, -1, -1)
            transition = _Recurrence(reads, writes, decays).last_state(identity, chunks)
        recurrence = _Recurrence(reads, writes, decays, values)
        outgoing = chunks[sum(lengths[:-1]) // size :] if crossings.ranks_after else ()
        states, written = recurrence.trace(_incoming_state(recurrence, outgoing, transition, crossings, False), chunks)
        ctx.save_for_backward(reads, writes, decays, transition, states, written)
        ctx.crossings = crossings
        return states, written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, state_gradients: Tensor, written_gradients: Tensor) -> tuple[Tensor | None, ...]:
        reads, writes, decays, transition, states, written = ctx.saved_tensors
        crossings, (count, _, size, _) = ctx.crossings, reads.shape
        recurrence = _Recurrence(writes, reads, decays, written_gradients, state_gradients)
        outgoing = range((crossings.pieces.lengths[0] - 1) // size, -1, -1) if crossings.ranks_before else ()
        with torch.autocast(reads.device.type, enabled=False):
            transposed = None if transition is None else transition.mT
            last = _incoming_state(recurrence, outgoing, transposed, crossings, True)
            # `after` is the gradient of the state that each chunk leaves.
            after, value_gradients = recurrence.trace(last, range(count)[::-1])
            decay_gradients = (after * states).sum((2, 3), keepdim=True)
            return value_gradients @ states.mT, value_gradients, written @ after.mT, decay_gradients, None
