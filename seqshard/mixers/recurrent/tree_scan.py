"""The scan of scan.py on a prefix tree. Each run starts a chunk, and all runs go from chunk to chunk as one batch.

As in a `PackedSequence`, the first chunks of all runs come first, then the second ones of those that have one, and so
on. The longest runs are in front, so each step works on a slice.
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.runs import Runs, ragged_range, run_edges
from seqshard.mixers.recurrent.scan import Recurrence, operand_gradients


@dataclass(frozen=True, eq=False)
class _Batch:
    """Some of the runs."""

    runs: Tensor
    chunks: Tensor
    sizes: list[int]
    """How many of them take each step."""


class TreeChunks:
    """Which chunk holds which of this rank's tokens."""

    def __init__(self, halo: Halo, largest: int, segments: int) -> None:
        """A chunk has at most `largest` tokens. With several `segments`, long runs are cut, for fewer steps."""
        lengths = np.diff(run_edges(halo))
        # Short runs would leave large chunks mostly empty, but a chunk's state costs as much as some tokens do.
        sizes = [max(largest // part, 1) for part in (1, 2, 4, 8)]
        self.size = min(sizes, key=lambda size: (-(-lengths // size)).sum() * (size + largest / 4))
        most_steps = -(-int(lengths.sum()) // (largest * segments))
        self.runs = runs = Runs(halo, most_steps * self.size if segments > 1 else None)

        counts = -(-runs.lengths // self.size)
        self.sizes = _step_sizes(counts)
        self.count = sum(self.sizes)
        first_chunks = np.array([0, *accumulate(self.sizes)])
        tokens, owners, steps = runs.tokens(np.full(len(counts), True))
        places = np.empty_like(tokens)
        places[tokens] = (first_chunks[steps // self.size] + owners) * self.size + steps % self.size
        self.places = runs.on_device(places)
        """[local tokens]: where each is in the chunks, laid end to end."""

        def batch(is_chosen: np.ndarray) -> _Batch:
            chosen, sizes = np.flatnonzero(is_chosen), _step_sizes(counts[is_chosen])
            steps, members = ragged_range(np.array(sizes, np.int64))
            return _Batch(runs.on_device(chosen), runs.on_device(first_chunks[steps] + chosen[members]), sizes)

        self.inner, self.continuing = batch(runs.is_inner), batch(~runs.is_root)
        self.between = batch(runs.is_inner & ~runs.is_root)


def _step_sizes(counts: np.ndarray) -> list[int]:
    return (len(counts) - np.bincount(counts).cumsum()[:-1]).tolist()


def scan_tree(
    reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, chunks: TreeChunks
) -> tuple[Tensor, Tensor]:
    """Each chunk's first state, and its `values + reads · S`. All are [chunks, heads..., rows, columns]."""
    states, written = _TreeScan.apply(*(operand.flatten(1, -3) for operand in (reads, values, writes, decays)), chunks)
    return states.view(*values.shape[:-2], *states.shape[2:]), written.view_as(values)


def _advance(
    operands: list[Tensor], state: Tensor, sizes: list[int], backward: bool, trace: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Takes each run's `state` through its chunks, in place. `trace` gets each chunk's first state and its writes."""
    recurrence = Recurrence(*(operand.flatten(0, 1) for operand in operands))
    steps = list(pairwise(edge * state.shape[1] for edge in [0, *accumulate(sizes)]))
    rows, (states, written) = state.flatten(0, 1), (part.flatten(0, 1) for part in trace) if trace else (None, None)
    for start, stop in steps[:: -1 if backward else 1]:
        chunks, live = slice(start, stop), rows[: stop - start]
        if states is not None:
            states[chunks] = live
        recurrence.step(chunks, live, None if written is None else written[chunks], live)
    return state


def _offsets(operands: list[Tensor], batch: _Batch, backward: bool) -> Tensor:
    """What these runs make of a state of 0."""
    reads, _, _, values, *_ = operands
    zeros = reads.new_zeros(len(batch.runs), reads.shape[1], reads.shape[3], values.shape[3])
    return _advance([operand[batch.chunks] for operand in operands], zeros, batch.sizes, backward)


def _trace(
    operands: list[Tensor], chunks: TreeChunks, given: _Batch, first: Tensor, backward: bool
) -> tuple[Tensor, Tensor]:
    """The `given` runs start from `first`, and the others from 0."""
    state = first.new_zeros(chunks.sizes[0], *first.shape[1:]).index_copy_(0, given.runs, first)
    trace = first.new_empty(chunks.count, *first.shape[1:]), first.new_empty(operands[3].shape)
    _advance(operands, state, chunks.sizes, backward, trace)
    return trace


class _TreeScan(torch.autograd.Function):
    """The operands are [chunks, heads, rows, columns]."""

    @staticmethod
    def forward(
        ctx: Any, reads: Tensor, values: Tensor, writes: Tensor, decays: Tensor, chunks: TreeChunks
    ) -> tuple[Tensor, Tensor]:
        (_, heads, _, key_dim), between = reads.shape, chunks.between
        operands = [reads, writes, decays, values]
        identity = torch.eye(key_dim, dtype=reads.dtype, device=reads.device).repeat(len(between.runs), heads, 1, 1)
        transitions = _advance([operand[between.chunks] for operand in operands[:3]], identity, between.sizes, False)
        first, factors = chunks.runs.first_states(transitions, _offsets(operands, chunks.inner, False))
        states, written = _trace(operands, chunks, chunks.continuing, first, False)
        ctx.save_for_backward(reads, writes, decays, states, written, *factors)
        ctx.chunks = chunks
        return states, written

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, state_gradients: Tensor, written_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (reads, writes, decays, states, written, *factors), chunks = ctx.saved_tensors, ctx.chunks
        operands = [writes, reads, decays, written_gradients, state_gradients]
        with torch.autocast(reads.device.type, enabled=False):
            last = chunks.runs.last_gradients(_offsets(operands, chunks.continuing, True), factors)
            after, value_gradients = _trace(operands, chunks, chunks.inner, last, True)
            return *operand_gradients(states, written, after, value_gradients), None
