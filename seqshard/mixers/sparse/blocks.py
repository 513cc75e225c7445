"""Which tokens make up each compression block, which rank compresses it, and which keys each query sees.

Blocks count from their document's start, and an unfinished one does not exist. A block belongs to the rank that holds
its last token. So in a prefix tree a shared block exists once, and one with a fork in it once for each branch that
finishes it.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.sparse.tiles import Bounds, Visibility
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.prefix_tree import NO_PARENT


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


class _Paths:
    """Where each token of all ranks stands in its documents. On the host."""

    def __init__(self, layout: Layout) -> None:
        self._layout, lengths = layout, torch.tensor(layout.spans.lengths)
        self._branches = torch.repeat_interleave(lengths)
        self._starts, self._parents = layout.spans.host_offsets.long(), torch.tensor(layout.parents)
        depths = torch.tensor(layout.depths)
        self.offsets = torch.arange(len(self._branches)) + (depths - self._starts[:-1])[self._branches]
        """[tokens]: how many of its documents' tokens come before each."""
        self._lengths = depths + lengths

    @cached_property
    def ends(self) -> Tensor:
        """[tokens]: the token after the last that descends from each."""
        starts, ends, path = self._starts.tolist(), np.empty(len(self.offsets), np.int64), list[range]()
        for start, stop, parent in zip(starts, [*starts[1:], 0], [*self._layout.parents, NO_PARENT], strict=True):
            while path and path[-1][-1] > parent:
                run = path.pop()
                ends[max(run.start, parent + 1) : run.stop] = start
                path += [range(run.start, parent + 1)] if run.start <= parent else []
            path.append(range(start, stop))
        return torch.from_numpy(ends)

    def before(self, tokens: Tensor, steps: Tensor) -> Tensor:
        """The tokens that many steps earlier on their paths."""
        while self._layout.tree is not None:
            branches = self._branches[tokens]
            beyond = steps - (tokens - self._starts[branches]) - 1
            if not (crosses := beyond >= 0).any():
                break
            tokens, steps = self._parents[branches].where(crosses, tokens), beyond.where(crosses, steps)
        return tokens - steps

    def past_by_position(self) -> Tensor:
        """[tokens]: how many of its document's tokens each one's position id says that there are up to it."""
        positions = F.pad(self._layout.computed(self._layout.documents.positions), (0, self._layout.counts.fillers))
        return torch.minimum(positions + 1, self._lengths[self._branches])


class BlockTables:
    """Index tables for the layers of one kind on one device. They are built on the host, so no layer syncs.

    A rank's rows are its halo's tokens, each once however many branches reach it, and then its own.
    """

    def __init__(self, plan: "BlockPlan", window: int, blocking: Blocking | None, device: torch.device) -> None:
        layout, paths, self._mesh = plan.layout, plan.paths, plan.layout.mesh
        self.halo = Halo(layout.to(device), max(window, blocking.span if blocking else 1) - 1)
        start, stop = layout.counts.edges[self._mesh.sp_rank : self._mesh.sp_rank + 2]
        tokens, offsets = torch.arange(start, stop), paths.offsets[start:stop]
        held = torch.cat([torch.from_numpy(self.halo.remote_tokens), tokens])
        rows = torch.empty(stop, dtype=torch.long).index_copy_(0, held, torch.arange(len(held)))

        def row_before(tokens: Tensor, steps: Tensor) -> Tensor:
            return rows[paths.before(tokens, steps)]

        block_bounds, fetched = [torch.zeros_like(tokens)] * 3, tokens[:0]
        if blocking is not None:
            block_bounds, fetched = self._plan_fetch(plan, blocking.rate, device)
            last_tokens = tokens[(offsets + 1) % blocking.rate == 0]
            self.own_blocks = len(last_tokens)
            numbers = paths.offsets[last_tokens] // blocking.rate
            members = blocking.members(last_tokens, numbers, row_before)
            if not self.own_blocks:  # the rank compresses a filler, so that every rank calls the same modules
                numbers, members = numbers.new_zeros(1), members.new_zeros(1, blocking.span)
            self.numbers, self.members = (send_ahead(table, device) for table in (numbers, members))

        bounds = Bounds(row_before(tokens, offsets.clamp(max=window - 1)), rows[start:] + 1, *block_bounds)
        ends = None if layout.tree is None else [paths.ends[keys] + len(held) - stop for keys in (held, fetched)]
        self.visibility = Visibility(bounds, ends, window, device)

    def _plan_fetch(self, plan: "BlockPlan", rate: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """The local queries' bounds among the blocks that this rank fetches, and those blocks' last tokens."""
        paths, edges, rank = plan.paths, plan.layout.counts.edges, self._mesh.sp_rank
        is_last = (paths.offsets + 1) % rate == 0
        last_tokens, finished = is_last.nonzero()[:, 0], F.pad(is_last.cumsum(0), (1, 0))
        firsts = (finished[:-1] * (paths.offsets == 0)).cummax(0).values
        counts, stops = (paths.offsets + 1) // rate, finished[1:]
        if plan.by_position:
            counts = paths.past_by_position() // rate
            latest = paths.before(torch.arange(edges[-1]), (paths.offsets + 1 - counts * rate) * (counts > 0))
            stops = stops[latest].where(counts > 0, firsts)

        ends, owned = paths.ends[last_tokens], finished[edges].tolist()

        def wanted(by: int, start: int, stop: int) -> Tensor:
            """Of the blocks from `start` to `stop`, those on the paths of that rank's queries."""
            stop = min(stop, int(stops[edges[by] : edges[by + 1]].max()))
            return (ends[start:stop] > edges[by]).nonzero()[:, 0]

        sent = [wanted(by, *owned[rank : rank + 2]) for by in range(self._mesh.sp_size)]
        fetched, local = wanted(rank, 0, owned[-1]), slice(*edges[rank : rank + 2])
        self._sent, self._sent_counts = send_ahead(torch.cat(sent), device), [len(part) for part in sent]
        self._received_counts = torch.searchsorted(fetched, finished[edges]).diff().tolist()
        bounds = [torch.searchsorted(fetched, bound[local]) for bound in (firsts, stops)]
        return [*bounds, counts[local]], last_tokens[fetched]

    def fetch(self, own: Tensor) -> Tensor:
        """[own blocks, ...] -> the blocks that this rank's queries see, each once. No others are sent."""
        if self._mesh.sp_size == 1:
            return own[: self._sent_counts[0]]
        return all_to_all(own.index_select(0, self._sent), self._sent_counts, self._received_counts, self._mesh)


class BlockPlan:
    """Made once for a forward. With `by_position`, position ids and not token counts say which blocks are past.

    In a prefix tree they may then lag behind the token counts, but not run ahead.
    """

    def __init__(self, layout: Layout, *, by_position: bool = False) -> None:
        self.layout, self.by_position = layout, by_position
        self._tables: dict[tuple[int, Blocking | None, torch.device], BlockTables] = {}

    @cached_property
    def paths(self) -> _Paths:
        return _Paths(self.layout)

    def to(self, *args: Any, **kwargs: Any) -> "BlockPlan":
        """One plan serves every device, because `tables` keeps each device's apart."""
        return self

    def tables(self, window: int, blocking: Blocking | None, device: torch.device) -> BlockTables:
        if (key := (window, blocking, device)) not in self._tables:
            self._tables[key] = BlockTables(self, *key)
        return self._tables[key]
