"""The rows that the fused head computes on one rank, and the targets of the batch that they serve.

As a rule a row is a token. In a prefix tree it is a token together with a target: the token before a fork has a row for
each branch, and a row serves every document that has that token and that target.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from seqshard.loss.labels import IGNORE_INDEX
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, TokenCounts, gather_rows
from seqshard.parallel.prefix_tree import PrefixTree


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

    def served(self, per_row: Tensor) -> Tensor:
        """[rows, ...] -> [`tokens`, ...]."""
        return per_row if self.repeats is None else per_row.index_select(0, self.repeats.rows)

    def gather(self, per_row: Tensor) -> Tensor:
        """[rows, ...] -> [batch, length, ...], as `Layout.gather`."""
        return self.layout.gather(per_row)


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedTargets(Targets):
    """Of a prefix tree. A rank without a target has one filler row."""

    _sources: Tensor
    """[rows]: each one's local token."""
    _all: "TreeRows"
    _row_counts: TokenCounts

    @classmethod
    def cut(cls, rows: "TreeRows", layout: Layout) -> "SharedTargets":
        rank, device = layout.mesh.sp_rank, layout.device
        edges = np.searchsorted(rows.nodes, np.cumsum([0, *layout.counts.real]))
        first, stop = edges[rank : rank + 2].tolist()
        target_edges = rows.edges[first : stop + 1]
        counts = torch.from_numpy(np.diff(target_edges))
        ids, sources = torch.tensor([IGNORE_INDEX]), torch.tensor([0])
        if stop > first:
            ids = torch.from_numpy(rows.ids[first:stop])
            sources = torch.from_numpy(rows.nodes[first:stop] - layout.local_range.start)
        served = send_ahead(torch.repeat_interleave(counts), device)
        return cls(
            layout,
            send_ahead(ids, device),
            count=len(served),
            row_count=stop - first,
            tokens=torch.from_numpy(rows.tokens[target_edges[0] : target_edges[-1]]),
            repeats=Repeats(served, send_ahead(counts, device), target_edges - target_edges[0]),
            _sources=send_ahead(sources, device),
            _all=rows,
            _row_counts=TokenCounts(tuple(np.diff(edges).tolist())),
        )

    def rows_of(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self._sources.to(hidden.device))

    def gather(self, per_row: Tensor) -> Tensor:
        counts, device = self._row_counts, per_row.device
        held = np.concatenate([edge + np.arange(count) for edge, count in zip(counts.edges, counts.real, strict=False)])
        rows = send_ahead(torch.from_numpy(held.repeat(np.diff(self._all.edges))), device)
        slots = send_ahead(self.layout.documents.slots[torch.from_numpy(self._all.tokens)], device)
        return self.layout.as_batch(gather_rows(per_row, counts, self.layout.mesh).index_select(0, rows), slots)


@dataclass(frozen=True, eq=False)
class TreeRows:
    """The rows of all ranks, in the order of their tokens. On the host."""

    nodes: np.ndarray
    """[rows]: each one's distinct token."""
    ids: np.ndarray
    """[rows]: each one's target."""
    tokens: np.ndarray
    """[targets]: the real tokens that have one, row by row."""
    edges: np.ndarray
    """[rows + 1]: where each row's `tokens` start."""

    @classmethod
    def of(cls, tree: PrefixTree, targets: Tensor) -> "TreeRows":
        """`targets` are those of the real tokens."""
        tokens = np.flatnonzero(targets.numpy() != IGNORE_INDEX)
        nodes, ids = tree.nodes.numpy()[tokens], targets.numpy()[tokens]
        keys = nodes * (ids.max(initial=0) + 1) + ids
        order = keys.argsort(kind="stable")  # a merge of the documents, each of which ascends
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return cls(nodes[order[firsts]], ids[order[firsts]], tokens[order], np.append(firsts, len(keys)))
