"""Scans of `S ← decay · S + offset` with one decay for each head: within a shard, and across shards and forks.

Seen as a matrix of one row, such a state has a 1 × 1 transition, so the delta rule's maps and exchanges serve it too.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.runs import Runs, ragged_range
from seqshard.mixers.recurrent.scan import compose_across_ranks, lies_within_document
from seqshard.parallel.devices import send_ahead


class Links:
    """Which of this rank's runs of tokens leave a state to others, and which start from one.

    Without a tree a run is a piece. The last then counts as inner and the first as continuing, even where a document
    ends at the shard's edge, so that all ranks have the same graph.
    """

    def __init__(self, halo: Halo) -> None:
        self.halo, self.runs = halo, Runs(halo) if halo.is_tree else None
        self.is_needed = halo.is_tree or halo.mesh.sp_size > 1
        if self.runs is None:
            inner, continuing = np.array([-1]), np.array([0])
            between_in_inner = between_in_continuing = np.arange(int(lies_within_document(halo)))
        else:
            is_inner, is_root = self.runs.is_inner, self.runs.is_root
            inner, continuing = np.flatnonzero(is_inner), np.flatnonzero(~is_root)
            between_in_inner, between_in_continuing = map(np.flatnonzero, (~is_root[inner], is_inner[continuing]))
        self.inner, self.continuing = self.on_device(inner), self.on_device(continuing)
        self.between_in_inner = self.on_device(between_in_inner)
        self.between_in_continuing = self.on_device(between_in_continuing)

    def on_device(self, table: np.ndarray) -> Tensor:
        return send_ahead(torch.from_numpy(table), self.halo.device)

    def first_states(self, decays: Tensor, offsets: Tensor) -> Tensor:
        """The state before each continuing run, from each inner run's decay, [runs, heads], and its state from 0."""
        first = _FirstStates.apply(decays[..., None, None], offsets.flatten(2)[:, :, None], self)
        return first.reshape(len(first), *offsets.shape[1:])


class _FirstStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decays: Tensor, offsets: Tensor, links: Links) -> Tensor:
        transitions = decays[links.between_in_inner]
        with torch.autocast(offsets.device.type, enabled=False):
            if links.runs is None:
                first, factors = _along_document(transitions, offsets, links.halo, False), [transitions]
            else:
                first, factors = links.runs.first_states(transitions, offsets)
        ctx.save_for_backward(first, *factors)
        ctx.links = links
        return first

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (first, *factors), links = ctx.saved_tensors, ctx.links
        with torch.autocast(first.device.type, enabled=False):
            if links.runs is None:
                last = _along_document(factors[0], gradients, links.halo, True)
            else:
                last = links.runs.last_gradients(gradients, factors)
        of_between = (last[links.between_in_inner] * first[links.between_in_continuing]).sum(3, keepdim=True)
        return last.new_zeros(*last.shape[:3], 1).index_copy_(0, links.between_in_inner, of_between), last, None


def _along_document(transitions: Tensor, offsets: Tensor, halo: Halo, backward: bool) -> Tensor:
    return compose_across_ranks(transitions[0] if len(transitions) else None, offsets[0], halo, backward)[None]


class Chunks:
    """This rank's tokens in chunks of equal size, filled up with tokens of zeros, which leave a state alone.

    In a tree each run starts a chunk. Without one the shard is a single run, in which a decay of 0 starts a document.
    """

    def __init__(self, links: Links, largest: int) -> None:
        self.links, self.tokens, runs = links, sum(links.halo.pieces.lengths), links.runs
        lengths = np.array([self.tokens]) if runs is None else runs.lengths
        # Short runs would leave large chunks mostly empty, but a chunk's state costs as much as some tokens do.
        sizes = [max(largest // part, 1) for part in (1, 2, 4, 8)]
        self.size = min(sizes, key=lambda size: (-(-lengths // size)).sum() * (size + largest / 2))
        counts = -(-lengths // self.size)
        self.count, self.run_count, firsts = int(counts.sum()), len(counts), counts.cumsum() - counts
        self._firsts, self._lasts = links.on_device(firsts), links.on_device(firsts + counts - 1)
        self._runs = links.on_device(ragged_range(counts)[0])
        self._places = None
        if runs is not None:
            tokens, owners, steps = runs.tokens(np.full(len(counts), True))
            self._places = links.on_device((firsts[owners] * self.size + steps)[tokens.argsort()])

    def restarting(self, log_decay: Tensor) -> Tensor:
        if self._places is not None or len(self.links.halo.pieces.lengths) == 1:
            return log_decay
        return log_decay.index_fill(0, self.links.halo.pieces.offsets[1:-1].long(), -torch.inf)

    def split(self, states: Tensor) -> Tensor:
        """[local tokens, ...] -> [chunks, size, ...]."""
        if self._places is not None:
            states = states.new_zeros(self.count * self.size, *states.shape[1:]).index_put_((self._places,), states)
        elif missing := -self.tokens % self.size:
            states = torch.cat([states, states.new_zeros(missing, *states.shape[1:])])
        return states.unflatten(0, (self.count, self.size))

    def join(self, states: Tensor) -> Tensor:
        states = states.flatten(0, 1)
        if self._places is not None:
            return states.index_select(0, self._places)
        return states if len(states) == self.tokens else states[: self.tokens]

    def first_states(self, decays: Tensor, offsets: Tensor) -> Tensor:
        """The state before each chunk, from its decay, [chunks, heads], and its state from 0, [chunks, heads, ...]."""
        links, shape, within = self.links, offsets.shape, decays.index_fill(0, self._firsts, 0)
        after = accumulate(within[..., None], offsets.flatten(2))
        before = after.roll(1, 0).index_fill_(0, self._firsts, 0)
        if not links.is_needed:
            return before.view(shape)
        # The decay since the run's start obeys the same recurrence, from the first chunk's own.
        opening = torch.zeros_like(decays).index_copy(0, self._firsts, decays[self._firsts])
        carried = accumulate(within[..., None], opening[..., None])
        lasts = self._lasts[links.inner]
        first = links.first_states(carried[lasts, :, 0], after.index_select(0, lasts))
        if links.runs is not None:
            first = first.new_zeros(self.run_count, *first.shape[1:]).index_copy(0, links.continuing, first)[self._runs]
        return before.addcmul_(carried.roll(1, 0).index_fill_(0, self._firsts, 1), first).view(shape)


def accumulate(decays: Tensor, offsets: Tensor) -> Tensor:
    """The state after each step, from 0. `decays` are [steps, ..., 1], and `offsets` [steps, ..., columns]."""
    return _Accumulate.apply(decays, offsets)


class _Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decays: Tensor, offsets: Tensor) -> Tensor:
        states = _accumulate_(decays, offsets.clone())
        ctx.save_for_backward(decays, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, Tensor]:
        decays, states = ctx.saved_tensors
        totals = _accumulate_(decays.flip(0).roll(1, 0), gradients.flip(0)).flip(0)
        of_decays = (totals[1:] * states[:-1]).sum(-1, keepdim=True)
        return torch.cat([torch.zeros_like(decays[:1]), of_decays]), totals


def _accumulate_(decays: Tensor, states: Tensor) -> Tensor:
    """Pairs of steps are a scan of half the length, so the launches grow with log(steps), and the work with steps."""
    if len(states) > 1:
        states[1::2].addcmul_(decays[1::2], states[:-1:2])
        _accumulate_(decays[1::2] * decays[:-1:2], states[1::2])
        states[2::2].addcmul_(decays[2::2], states[1:-1:2])
    return states
