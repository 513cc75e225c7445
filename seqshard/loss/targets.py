"""The rows that the fused head computes on one rank, and the targets of the batch that they serve.

As a rule a row is a token. In a prefix tree it is a token together with a target: the token before a fork has a row for
each branch, and a row serves every document that has that token and that target, at one temperature.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor

from seqshard.loss.labels import IGNORE_INDEX
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, TokenCounts, even_split, gather_rows, overlap, with_filler

_NO_ROW = -1


@dataclass(frozen=True, eq=False)
class Repeats:
    """Which row serves each of a rank's targets. All rows but a lone filler serve at least one."""

    rows: Tensor
    """[targets], ascending."""
    counts: Tensor
    """[rows]: how many targets each serves."""
    edges: np.ndarray
    """[rows + 1]: where each row's targets start."""

    def to(self, device: torch.device) -> "Repeats":
        return replace(self, rows=self.rows.to(device), counts=self.counts.to(device))


@dataclass(frozen=True, eq=False)
class Targets:
    """Of a batch that shares nothing."""

    layout: Layout
    ids: Tensor
    """[rows]: each one's target, or -100."""
    count: int
    """This rank's targets, as the loss counts them."""
    row_count: int
    """Its rows that have a target."""
    tokens: Tensor | slice
    """The real tokens of the batch that those rows serve. On the host."""
    repeats: Repeats | None = None

    def to(self, device: torch.device) -> "Targets":
        return replace(self, ids=self.ids.to(device), repeats=self.repeats and self.repeats.to(device))

    def rows_of(self, hidden: Tensor) -> Tensor:
        """[local tokens, hidden] -> [rows, hidden]."""
        return hidden

    def rows_from(self, layout: Layout, local: Tensor) -> Tensor:
        """As `rows_of`, for the [local tokens, ...] of another model, whose `layout` of this batch may differ."""
        (slots, counts), mesh, documents = self._all_slots(), layout.mesh, layout.documents
        computed = layout.places(torch.arange(len(documents.slots))) if layout.tree is None else layout.nodes
        places = slots.new_empty(prod(documents.shape)).index_copy_(0, documents.slots, computed)[slots]
        holders, takers = layout.counts.holders(places), counts.holders(torch.arange(len(slots)))
        is_held = holders == mesh.sp_rank
        rows = local.index_select(0, send_ahead(places[is_held] - layout.local_range.start, local.device))
        if not torch.equal(holders, takers):
            senders = holders[takers == mesh.sp_rank]
            sent, received = (ranks.bincount(minlength=mesh.sp_size).tolist() for ranks in (takers[is_held], senders))
            arrivals = send_ahead(senders.argsort(stable=True).argsort(), local.device)
            rows = all_to_all(rows, sent, received, mesh).index_select(0, arrivals)
        return with_filler(rows, 0)

    def _all_slots(self) -> tuple[Tensor, TokenCounts]:
        """Where the token of each row of all ranks sits in the flattened batch, and how many rows each rank has."""
        return self.layout.computed(self.layout.documents.slots), self.layout.counts

    def served(self, per_row: Tensor) -> Tensor:
        """[rows, ...] -> [`tokens`, ...]."""
        return per_row if self.repeats is None else per_row.index_select(0, self.repeats.rows)

    def at_rows(self, values: Tensor) -> Tensor:
        """[real tokens] on the host -> [rows] on the device. A row's tokens must agree, and a filler gets 1."""
        own = values[self.tokens]
        if self.repeats is not None:
            own = own[torch.from_numpy(self.repeats.edges[:-1])]
        return send_ahead(torch.cat([own, own.new_ones(len(self.ids) - len(own))]), self.ids.device)

    def gather(self, per_row: Tensor) -> Tensor:
        """[rows, ...] -> [batch, length, ...], as `Layout.gather`."""
        return self.layout.gather(per_row)


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedTargets(Targets):
    """Of a prefix tree. Its prompts have few targets and fill whole shards, so the rows are split anew over the ranks.

    A rank without a row has a filler.
    """

    _sources: Tensor
    """The local token of each row that this rank sends."""
    _sent: list[int]
    _received: list[int]
    _all: "TreeRows"

    @classmethod
    def cut(cls, rows: "TreeRows", layout: Layout) -> "SharedTargets":
        rank, device = layout.mesh.sp_rank, layout.device
        held = [range(*pair) for pair in pairwise(np.searchsorted(rows.nodes, [0, *accumulate(layout.counts.real)]))]
        split = [range(*pair) for pair in pairwise([0, *accumulate(even_split(len(rows.ids), len(held)))])]
        own, sent = split[rank], held[rank]
        tokens = np.flatnonzero((rows.of_tokens >= own.start) & (rows.of_tokens < own.stop))
        tokens = tokens[rows.of_tokens[tokens].argsort(kind="stable")]
        served = torch.from_numpy(rows.of_tokens[tokens] - own.start)
        counts = served.bincount()
        ids = torch.from_numpy(rows.ids[own.start : own.stop]) if own else torch.tensor([IGNORE_INDEX])
        return cls(
            layout,
            send_ahead(ids, device),
            count=len(served),
            row_count=len(own),
            tokens=torch.from_numpy(tokens),
            repeats=Repeats(send_ahead(served, device), send_ahead(counts, device), np.append(0, counts.cumsum(0))),
            _sources=send_ahead(
                torch.from_numpy(rows.nodes[sent.start : sent.stop] - layout.local_range.start), device
            ),
            _sent=[len(overlap(part, sent)) for part in split],
            _received=[len(overlap(own, part)) for part in held],
            _all=rows,
        )

    def rows_of(self, hidden: Tensor) -> Tensor:
        rows, mesh = hidden.index_select(0, self._sources.to(hidden.device)), self.layout.mesh
        return with_filler(all_to_all(rows, self._sent, self._received, mesh) if mesh.sp_size > 1 else rows, 0)

    def _all_slots(self) -> tuple[Tensor, TokenCounts]:
        layout, nodes = self.layout, torch.from_numpy(self._all.nodes)
        return layout.computed(layout.documents.slots)[nodes], TokenCounts(even_split(len(nodes), layout.mesh.sp_size))

    def gather(self, per_row: Tensor) -> Tensor:
        layout, of_tokens = self.layout, torch.from_numpy(self._all.of_tokens)
        counts, tokens = TokenCounts(even_split(len(self._all.ids), layout.mesh.sp_size)), of_tokens != _NO_ROW
        rows, slots = (send_ahead(values[tokens], per_row.device) for values in (of_tokens, layout.documents.slots))
        return layout.as_batch(gather_rows(per_row, counts, layout.mesh).index_select(0, rows), slots)


@dataclass(frozen=True, eq=False)
class TreeRows:
    """The rows of all ranks, in the order of their tokens. On the host."""

    nodes: np.ndarray
    """[rows]: each one's distinct token."""
    ids: np.ndarray
    """[rows]: each one's target."""
    of_tokens: np.ndarray
    """[real tokens]: the row that serves each, if it has a target."""

    @classmethod
    def of_kinds(cls, distinct: Tensor, sources: Tensor, real_targets: Tensor, kinds: Tensor) -> "TreeRows":
        """As `of`, but tokens share a row only if they are also equal in `kinds`, which is [real tokens]."""
        span = int(real_targets.max().clamp(min=0)) + 1
        pairs = kinds.unique(return_inverse=True)[1] * span + real_targets.clamp(min=0)
        pairs, numbers = pairs.unique(return_inverse=True)  # small numbers, which `of` multiplies again
        rows = cls.of(distinct, sources, numbers.masked_fill(real_targets == IGNORE_INDEX, IGNORE_INDEX))
        return replace(rows, ids=pairs.numpy()[rows.ids] % span)

    @classmethod
    def of(cls, distinct: Tensor, sources: Tensor, real_targets: Tensor) -> "TreeRows":
        """From a tree's `nodes` and `sources`. Most tokens have their source's target, so only others are sorted."""
        nodes, targets = distinct.numpy(), real_targets.numpy()
        usual, has_target = targets[sources.numpy()], targets != IGNORE_INDEX
        others = np.flatnonzero(has_target & (targets != usual[nodes]))
        span = targets.max() + 1
        pairs, pair_of = np.unique(nodes[others] * span + targets[others], return_inverse=True)
        other_nodes, other_ids = np.divmod(pairs, span)

        counts = (usual != IGNORE_INDEX).astype(np.int32)
        np.add.at(counts, other_nodes, 1)
        # A token's other rows come first, and its usual one last.
        lasts = counts.cumsum(dtype=np.int32) - 1
        numbers = np.arange(len(pairs)) - np.searchsorted(other_nodes, other_nodes)
        other_rows = lasts[other_nodes] + 1 - counts[other_nodes] + numbers
        ids, of_tokens = usual.repeat(counts), np.where(has_target, lasts[nodes], _NO_ROW)
        ids[other_rows], of_tokens[others] = other_ids, other_rows[pair_of]
        return cls(np.arange(len(counts)).repeat(counts), ids, of_tokens)
