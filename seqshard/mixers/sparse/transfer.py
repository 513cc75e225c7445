"""One all-to-all that gives each rank any rows of a tensor that is sharded by rows: queries, tokens or blocks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype

Wanted = Callable[[int, int, int], np.ndarray]
"""A rank, a start and a stop -> the rows between those that the rank wants, ascending."""


def among(rows: Sequence[np.ndarray]) -> Wanted:
    """`rows` has all that each rank wants."""
    return lambda rank, start, stop: rows[rank][slice(*rows[rank].searchsorted([start, stop]))]


class Transfer:
    """`edges` are where each rank's own rows start. Unless it `crosses`, on which all ranks agree, nothing is sent."""

    def __init__(self, layout: Layout, edges: Sequence[int], wanted: Wanted, *, crosses: bool) -> None:
        self._mesh, self.crosses, rank = layout.mesh, crosses, layout.mesh.sp_rank
        start, stop = edges[rank : rank + 2]
        self.rows = wanted(rank, 0, edges[-1])
        """Those that this rank gets, ascending."""
        cuts = self.rows.searchsorted(edges).tolist()
        self._own_count, self._parts = (
            stop - start,
            [cuts[rank], cuts[rank + 1] - cuts[rank], cuts[-1] - cuts[rank + 1]],
        )
        self._kept = None
        if self._parts[1] < self._own_count:
            self._kept = on_device(self.rows[cuts[rank] : cuts[rank + 1]] - start, layout)
        if crosses:
            sent = [self.rows[:0] if by == rank else wanted(by, start, stop) for by in range(self._mesh.sp_size)]
            self._sent, self._sent_counts = on_device(np.concatenate(sent) - start, layout), list(map(len, sent))
            self._received_counts = [(by != rank) * (end - begin) for by, (begin, end) in enumerate(pairwise(cuts))]

    def take(self, own: Tensor) -> Tensor:
        """[own rows, ...] -> [`rows`, ...]. What arrives joins the graph even if empty, for backward's exchange."""
        if not self.crosses:
            return self._kept_of(own)
        arrived = all_to_all(own.index_select(0, self._sent), self._sent_counts, self._received_counts, self._mesh)
        return self.merge(own, arrived)

    def merge(self, own: Tensor, borrowed: Tensor) -> Tensor:
        """As `take`, with the other ranks' rows at hand."""
        if not self.crosses:
            return self._kept_of(own)
        earlier, later = borrowed.split(self._parts[::2])
        return torch.cat([earlier, self._kept_of(own), later])

    def borrowed(self, taken: Tensor) -> Tensor:
        """[`rows`, ...] -> a copy of those that other ranks own."""
        return torch.cat(taken.split(self._parts)[::2])

    def give_back(self, taken: Tensor) -> Tensor:
        """[`rows`, ...] -> [own rows, ...], where at most one rank has each. One that none has is zeros."""
        if not self.crosses and self._kept is None:
            return taken
        own = self._spread(taken, taken.dtype)
        return own.index_copy_(0, self._sent, self._returned(taken)) if self.crosses else own

    def sum_back(self, gradients: Tensor, dtype: torch.dtype) -> Tensor:
        """`take`'s backward. The gradients travel as `dtype`, and are summed in at least fp32."""
        own = self._spread(gradients, accumulator_dtype(dtype))
        if self.crosses:
            own.index_add_(0, self._sent, self._returned(gradients, dtype).to(own.dtype))
        return own.to(dtype)

    def _kept_of(self, own: Tensor) -> Tensor:
        return own if self._kept is None else own.index_select(0, self._kept)

    def _spread(self, taken: Tensor, dtype: torch.dtype) -> Tensor:
        kept = taken.split(self._parts)[1].to(dtype, copy=self._kept is None)
        if self._kept is None:
            return kept
        return kept.new_zeros(self._own_count, *kept.shape[1:]).index_copy_(0, self._kept, kept)

    def _returned(self, taken: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return all_to_all(self.borrowed(taken).to(dtype), self._received_counts, self._sent_counts, self._mesh)


def on_device(table: np.ndarray, layout: Layout) -> Tensor:
    return send_ahead(torch.from_numpy(table), layout.device)
