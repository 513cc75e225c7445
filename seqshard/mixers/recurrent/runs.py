"""A recurrence on a prefix tree: the state from which each run of tokens starts, with no rank waiting for another's.

A run is the tokens between forks and shard edges. It takes the state S to `transition · S + offset`. Each rank composes
the maps of its own runs from where their path enters the shard, by pointer jumping, so in log(depth) batched steps. One
all-to-all brings it the earlier ranks' maps of the paths that lead to it, and those give the states. The gradient takes
the same steps in reverse, and adds up where the state forked.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.prefix_tree import NO_PARENT


class _Step(NamedTuple):
    """These rows of a table of maps each take in an earlier one."""

    rows: Tensor
    earlier: Tensor


class Runs:
    """This rank's runs, the longest first. An inner run has others that continue it, here or on a later rank.

    The table of maps has those of other ranks' runs that arrive here, and then those of this rank's inner runs.
    """

    def __init__(self, halo: Halo, longest: int | None = None) -> None:
        """Runs of more than `longest` tokens are cut."""
        self.mesh, self.device = halo.mesh, halo.device
        start, stop = halo.edges[self.mesh.sp_rank : self.mesh.sp_rank + 2]
        cuts = run_edges(halo)
        if longest:
            cuts = np.concatenate([*(np.arange(*run, longest) for run in pairwise(cuts)), [stop]])
        order = np.argsort(-np.diff(cuts), kind="stable")
        firsts, self.lengths = cuts[order], np.diff(cuts)[order]
        pieces = halo.starts.searchsorted(firsts, "right") - 1
        parents = np.where(halo.starts[pieces] == firsts, halo.parents[pieces], firsts - 1)
        lasts = firsts + self.lengths - 1

        self.starts = firsts - start
        self.is_root = parents == NO_PARENT
        self.is_inner = np.isin(lasts, np.concatenate([parents, halo.parents]))
        self._plan(halo, lasts[self.is_inner], parents)

    def _plan(self, halo: Halo, inner: np.ndarray, parents: np.ndarray) -> None:
        """A map goes by its run's last token."""
        rank, edges = self.mesh.sp_rank, halo.edges
        entries = _Entries(halo)
        wanted = [entries.leading_to(other) for other in range(self.mesh.sp_size)]
        sent = [tokens[slice(*tokens.searchsorted(edges[rank : rank + 2]))] for tokens in wanted]
        self._sent_counts = [len(tokens) for tokens in sent]
        self._received_counts = np.diff(wanted[rank].searchsorted(edges)).tolist()
        self._arrived = len(wanted[rank])

        table = np.concatenate([wanted[rank], inner])
        self._size = len(table)
        row_of = {token: row for row, token in enumerate(table.tolist())} | {NO_PARENT: NO_PARENT}

        def rows(tokens: np.ndarray) -> np.ndarray:
            return np.array([row_of[token] for token in tokens.tolist()], np.int64)

        self._sent = self.on_device(rows(np.concatenate(sent)))
        self._parents = self.on_device(rows(parents[~self.is_root]))
        self._with_transition = self.on_device(self._arrived + np.flatnonzero(~self.is_root[self.is_inner]))

        self._within: list[_Step] = []
        earlier = np.concatenate([np.full(self._arrived, NO_PARENT), rows(parents[self.is_inner])])
        while len(jumping := np.flatnonzero(earlier >= self._arrived)):
            self._within.append(_Step(self.on_device(jumping), self.on_device(earlier[jumping])))
            earlier[jumping] = earlier[earlier[jumping]]

        self._across: list[_Step] = []
        earlier = rows(entries.of(table))
        is_state = earlier == NO_PARENT
        while len(ready := np.flatnonzero(~is_state & is_state[earlier])):
            self._across.append(_Step(self.on_device(ready), self.on_device(earlier[ready])))
            is_state[ready] = True

    def on_device(self, table: np.ndarray) -> Tensor:
        return send_ahead(torch.from_numpy(table), self.device)

    def tokens(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the `chosen` runs end to end: each token's place in the shard, its run, and how far into that it is."""
        runs, steps = ragged_range(self.lengths[chosen])
        return self.starts[chosen][runs] + steps, runs, steps

    def first_states(self, transitions: Tensor, offsets: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The state before each run that is no root, and the factors that `last_gradients` needs.

        `offsets` are of the inner runs, and `transitions` of those among them that are no root. All are [runs, heads,
        key dim, columns].
        """
        _, heads, key_dim, value_dim = offsets.shape
        maps = offsets.new_zeros(self._size, heads, key_dim, key_dim + value_dim)
        linear, states = maps[..., :key_dim], maps[..., key_dim:]
        linear[self._with_transition], states[self._arrived :] = transitions, offsets
        factors = []
        for rows, earlier in self._within:
            factors.append(linear[rows])
            composed = factors[-1] @ maps[earlier]
            composed[..., key_dim:] += states[rows]
            maps[rows] = composed
        if self.mesh.sp_size > 1:
            maps[: self._arrived] = all_to_all(maps[self._sent], self._sent_counts, self._received_counts, self.mesh)
        for rows, earlier in self._across:
            factors.append(linear[rows])
            states.index_add_(0, rows, factors[-1] @ states[earlier])
        return states[self._parents], factors

    def last_gradients(self, gradients: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """The gradient of the state after each inner run. `gradients` are of `first_states`, from each run alone."""
        total = gradients.new_zeros(self._size, *gradients.shape[1:]).index_add_(0, self._parents, gradients)

        def take_back(steps: list[_Step], factors: Sequence[Tensor]) -> None:
            for (rows, earlier), factor in zip(steps[::-1], factors[::-1], strict=True):
                total.index_add_(0, earlier, factor.mT @ total[rows])

        take_back(self._across, factors[len(self._within) :])
        if self.mesh.sp_size > 1:
            returned = all_to_all(total[: self._arrived], self._received_counts, self._sent_counts, self.mesh)
            total.index_add_(0, self._sent, returned)
        take_back(self._within, factors[: len(self._within)])
        return total[self._arrived :]


class _Entries:
    """Where paths enter shards. A token's entry is its last ancestor on an earlier rank, or `NO_PARENT`."""

    def __init__(self, halo: Halo) -> None:
        self._starts = halo.starts
        self._first_pieces = halo.starts.searchsorted(halo.edges)
        shard_starts = np.repeat(halo.edges[:-1], np.diff(self._first_pieces))
        self._of_pieces = halo.parents.copy()
        while (is_local := self._of_pieces >= shard_starts).any():
            self._of_pieces[is_local] = self.of(self._of_pieces[is_local])

    def of(self, tokens: np.ndarray) -> np.ndarray:
        return self._of_pieces[self._starts.searchsorted(tokens, "right") - 1]

    def leading_to(self, rank: int) -> np.ndarray:
        """The entries of this rank's tokens, their entries, and so on. In order."""
        found = entries = np.setdiff1d(self._of_pieces[slice(*self._first_pieces[rank : rank + 2])], NO_PARENT)
        while len(entries := np.setdiff1d(self.of(entries), NO_PARENT)):
            found = np.union1d(found, entries)
        return found


def run_edges(halo: Halo) -> np.ndarray:
    """Where this rank's runs start among the computed tokens, and where the last one ends."""
    start, stop = halo.edges[halo.mesh.sp_rank : halo.mesh.sp_rank + 2]
    return np.unique(np.concatenate([halo.starts, halo.parents + 1, [stop]]).clip(start, stop))


def ragged_range(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `range(count)` of all the counts end to end: whose each number is, and the number."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
