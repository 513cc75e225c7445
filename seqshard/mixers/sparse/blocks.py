"""Which tokens make up each compression block, which rank compresses it, and which keys each query sees.

Blocks count from their document's start, and an unfinished one does not exist. A block belongs to the rank that holds
its last token. So in a prefix tree a shared block exists once, and one with a fork in it once for each branch that
finishes it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.sparse.tiles import Bounds, Visibility
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout


class Blocking(NamedTuple):
    rate: int
    """The tokens of a block."""
    series: int
    """How many blocks' tokens one compressed key pools: its own, and with 2 also the one before."""

    @property
    def span(self) -> int:
        return self.rate * self.series

    def members(
        self, last_tokens: Tensor, numbers: Tensor, before: Callable[[Tensor, Tensor], Tensor] = torch.sub
    ) -> Tensor:
        """[blocks] -> [blocks, span]: rows of a flattened [tokens, series]. `numbers` count within the document.

        A document's first block has none before it. Its last token fills those rows, which must get no weight.
        """
        back = torch.arange(self.span - 1, -1, -1, device=numbers.device)
        tokens = before(last_tokens[:, None], back * (back // self.rate <= numbers[:, None]))
        return tokens * self.series + back.flip(0) // self.rate


class BlockPlan:
    """Index tables for the layers of one kind on one device. They are built on the host, so no layer syncs.

    A rank's rows are its halo's tokens, each once however many branches reach it, and then its own.

    With `by_position`, position ids and not token counts say which blocks are past. In a prefix tree they may then lag
    behind the token counts, but not run ahead.
    """

    def __init__(self, layout: Layout, window: int, blocking: Blocking | None, *, by_position: bool = False) -> None:
        self._mesh, paths, device = layout.mesh, layout.spans.paths, layout.device
        self.halo = Halo(layout, max(window, blocking.span if blocking else 1) - 1)
        start, stop = layout.counts.edges[self._mesh.sp_rank : self._mesh.sp_rank + 2]
        tokens, depths = torch.arange(start, stop), torch.from_numpy(paths.token_depths[start:stop])
        held = torch.cat([torch.from_numpy(self.halo.remote_tokens), tokens])
        rows = torch.empty(stop, dtype=torch.long).index_copy_(0, held, torch.arange(len(held)))

        def row_before(tokens: Tensor, steps: Tensor) -> Tensor:
            return rows[torch.from_numpy(paths.before(tokens.numpy(), steps.numpy()))]

        block_bounds, fetched = [torch.zeros_like(tokens)] * 3, tokens[:0]
        if blocking is not None:
            block_bounds, fetched = self._plan_fetch(layout, blocking.rate, by_position)
            is_last = (depths + 1) % blocking.rate == 0
            last_tokens, numbers = tokens[is_last], depths[is_last] // blocking.rate
            self.own_blocks = len(last_tokens)
            members = blocking.members(last_tokens, numbers, row_before)
            if not self.own_blocks:  # the rank compresses a filler, so that every rank calls the same modules
                numbers, members = numbers.new_zeros(1), members.new_zeros(1, blocking.span)
            self.numbers, self.members = (send_ahead(table, device) for table in (numbers, members))

        bounds = Bounds(row_before(tokens, depths.clamp(max=window - 1)), rows[start:] + 1, *block_bounds)
        ends = None
        if layout.tree is not None:
            ends = [torch.from_numpy(paths.token_ends)[keys] + len(held) - stop for keys in (held, fetched)]
        self.visibility = Visibility(bounds, ends, window, device)

    def _plan_fetch(self, layout: Layout, rate: int, by_position: bool) -> tuple[list[Tensor], Tensor]:
        """The local queries' bounds among the blocks that this rank fetches, and those blocks' last tokens."""
        paths, edges, rank = layout.spans.paths, layout.counts.edges, self._mesh.sp_rank
        depths = torch.from_numpy(paths.token_depths)
        is_last = (depths + 1) % rate == 0
        last_tokens, finished = is_last.nonzero()[:, 0], F.pad(is_last.cumsum(0), (1, 0))
        firsts = (finished[:-1] * (depths == 0)).cummax(0).values
        counts, stops = (depths + 1) // rate, finished[1:]
        if by_position:
            counts = _past_by_position(layout) // rate
            latest = paths.before(np.arange(edges[-1]), ((depths + 1 - counts * rate) * (counts > 0)).numpy())
            stops = stops[torch.from_numpy(latest)].where(counts > 0, firsts)

        ends, owned = torch.from_numpy(paths.token_ends)[last_tokens], finished[edges].tolist()

        def wanted(by: int, start: int, stop: int) -> Tensor:
            """Of the blocks from `start` to `stop`, those on the paths of that rank's queries."""
            stop = min(stop, int(stops[edges[by] : edges[by + 1]].max()))
            return (ends[start:stop] > edges[by]).nonzero()[:, 0]

        sent = [wanted(by, *owned[rank : rank + 2]) for by in range(self._mesh.sp_size)]
        fetched, local = wanted(rank, 0, owned[-1]), slice(*edges[rank : rank + 2])
        self._sent, self._sent_counts = send_ahead(torch.cat(sent), layout.device), [len(part) for part in sent]
        self._received_counts = torch.searchsorted(fetched, finished[edges]).diff().tolist()
        bounds = [torch.searchsorted(fetched, bound[local]) for bound in (firsts, stops)]
        return [*bounds, counts[local]], last_tokens[fetched]

    def fetch(self, own: Tensor) -> Tensor:
        """[own blocks, ...] -> the blocks that this rank's queries see, each once. No others are sent."""
        if self._mesh.sp_size == 1:
            return own[: self._sent_counts[0]]
        return all_to_all(own.index_select(0, self._sent), self._sent_counts, self._received_counts, self._mesh)


def _past_by_position(layout: Layout) -> Tensor:
    """[tokens]: how many of its document's tokens each one's position id says that there are up to it."""
    paths = layout.spans.paths
    positions = F.pad(layout.computed(layout.documents.positions), (0, layout.counts.fillers))
    return torch.minimum(positions + 1, torch.from_numpy(np.add(paths.depths, paths.lengths).repeat(paths.lengths)))
