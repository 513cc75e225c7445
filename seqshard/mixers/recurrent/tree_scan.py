"""The scan of scan.py on a prefix tree. Each run starts a chunk, and all runs go from chunk to chunk as one batch.

As in a `PackedSequence`, the first chunks of all runs come first, then the second ones of those that have one, and so
on. The longest runs are in front, so each step works on a slice.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.runs import Runs, ragged_range, run_edges
from seqshard.mixers.recurrent.scan import Recurrence


@dataclass(frozen=True, eq=False)
class _Batch:
    """Some of the runs."""

    runs: Tensor
    chunks: Tensor
    sizes: list[int]
    """How many of them take each step."""

    def select(self, recurrence: Recurrence) -> Recurrence:
        return recurrence.map(lambda operand: operand[self.chunks])


class TreeScan:
    """Which chunk holds which of this rank's tokens, and the scan over those chunks."""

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

    def forward(self, recurrence: Recurrence) -> tuple[Tensor, Tensor, list[Tensor]]:
        reads, between = recurrence.reads, self.between
        identity = torch.eye(reads.shape[3], dtype=reads.dtype, device=reads.device)
        identity = identity.repeat(len(between.runs), reads.shape[1], 1, 1)
        transitions = _advance(between.select(replace(recurrence, values=None)), identity, between.sizes, False)
        first, factors = self.runs.first_states(transitions, _offsets(recurrence, self.inner, False))
        return *self._trace(recurrence, self.continuing, first, False), factors

    def backward(self, recurrence: Recurrence, factors: list[Tensor]) -> tuple[Tensor, Tensor]:
        last = self.runs.last_gradients(_offsets(recurrence, self.continuing, True), factors)
        return self._trace(recurrence, self.inner, last, True)

    def _trace(self, recurrence: Recurrence, given: _Batch, first: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
        """The `given` runs start from `first`, and the others from 0."""
        state = first.new_zeros(self.sizes[0], *first.shape[1:]).index_copy_(0, given.runs, first)
        written = first.new_empty(*recurrence.reads.shape[:3], first.shape[3])
        trace = first.new_empty(self.count, *first.shape[1:]), written
        _advance(recurrence, state, self.sizes, backward, trace)
        return trace


def _step_sizes(counts: np.ndarray) -> list[int]:
    return (len(counts) - np.bincount(counts).cumsum()[:-1]).tolist()


def _advance(
    recurrence: Recurrence, state: Tensor, sizes: list[int], backward: bool, trace: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Takes each run's `state` through its chunks, in place. `trace` gets each chunk's first state and its writes."""
    recurrence = recurrence.map(lambda operand: operand.flatten(0, 1))
    steps = list(pairwise(edge * state.shape[1] for edge in [0, *accumulate(sizes)]))
    rows, (states, written) = state.flatten(0, 1), (part.flatten(0, 1) for part in trace) if trace else (None, None)
    for start, stop in steps[:: -1 if backward else 1]:
        chunks, live = slice(start, stop), rows[: stop - start]
        if states is not None:
            states[chunks] = live
        recurrence.step(chunks, live, None if written is None else written[chunks], live)
    return state


def _offsets(recurrence: Recurrence, batch: _Batch, backward: bool) -> Tensor:
    """What these runs make of a state of 0."""
    reads, values = recurrence.reads, recurrence.values
    assert values is not None
    zeros = reads.new_zeros(len(batch.runs), reads.shape[1], reads.shape[3], values.shape[3])
    return _advance(batch.select(recurrence), zeros, batch.sizes, backward)
