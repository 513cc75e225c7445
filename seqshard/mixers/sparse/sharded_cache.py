"""Sparse attention's cache with each prompt's blocks striped over the SP group, whose ranks all run the same samples.

An indexer's scores are gathered, so that every rank chooses among all blocks. Each then attends to the chosen ones that
it holds, and the softmaxes are merged. The samples' own blocks are replicated.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.attention.kv_cache import Part, prompt_part
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.sharded_cache import over_all_ranks, stripe_padding
from seqshard.mixers.sparse.cache import Blocks, Pair
from seqshard.mixers.step import Grid
from seqshard.mixers.store import Store
from seqshard.parallel.collectives import stack_of_ranks
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.mesh import Mesh


class StripedBlocks(Blocks):
    """SP rank `r` has a prompt's blocks `r`, `r + sp`, and so on."""

    def __init__(self, mesh: Mesh, store: Store, name: str) -> None:
        super().__init__(store, name)
        self._mesh = mesh

    def state(self) -> Tensor:
        first = (self._mesh.sp_rank - self._step.longest_prompt_blocks) % self._mesh.sp_size
        own = self._own_in_use[0, :-1][first :: self._mesh.sp_size]
        return torch.cat([*(blocks[0] for blocks in self._store.shared(self._name)), own])

    def _shared(self) -> Iterator[tuple[Grid, Tensor]]:
        """A rank that has no block of a grid's prompts gets a masked one, to join the collectives."""
        for grid, blocks in zip(self._step.grids, self._store.shared(self._name), strict=True):
            if self._step.prompt_blocks(grid):
                held, _ = stripe_padding(self._store.step, grid, self._mesh, self._step.rate)
                yield (
                    grid,
                    blocks[:, -held:] if blocks.shape[1] else blocks.new_zeros(len(blocks), 1, *blocks.shape[2:]),
                )

    def _prompt_part(self, query: Tensor, grid: Grid, pair: list[Tensor], scoring: Scoring) -> tuple[Tensor, Tensor]:
        _, padding = stripe_padding(self._store.step, grid, self._mesh, self._step.rate)
        return over_all_ranks(torch.cat(prompt_part(query, grid, pair, padding, scoring), -1), self._mesh)

    def _of_all_blocks(self, grid: Grid, scores: Tensor) -> Tensor:
        size, count, step = self._mesh.sp_size, self._step.prompt_blocks(grid), self._store.step
        most = -(-count // size)
        stripes = stack_of_ranks(F.pad(scores, (most - scores.shape[2], 0)), self._mesh).permute(1, 2, 0, 3).flatten(2)
        if (key := (StripedBlocks, grid, self._step.rate)) not in step.plans:
            lengths = send_ahead(torch.tensor(grid.lengths)[:, None, None] // self._step.rate, step.device)
            numbers = (torch.arange(-count, 0, device=step.device) + lengths).clamp_(min=0)  # padding is masked
            step.plans[key] = (numbers % size + 1) * most + _stripe_places(numbers, lengths, size)
        return stripes.gather(2, step.plans[key].expand(-1, scores.shape[1], -1))

    def part_of_some(
        self, query: Tensor, places: Tensor, mask: Tensor, pair: Pair, scoring: Scoring, channels: slice = slice(None)
    ) -> Part:
        size, lengths, is_own = self._mesh.sp_size, self._step.rows_prompt_blocks, places >= 0
        numbers = places + lengths
        local = places.where(is_own, _stripe_places(numbers, lengths, size))
        mask = mask | (numbers % size != self._mesh.sp_rank)
        rows, *part = super().part_of_some(query, local, mask, pair, scoring, channels)
        return rows, *over_all_ranks(torch.cat(part, -1), self._mesh)


def _stripe_places(numbers: Tensor, lengths: Tensor, size: int) -> Tensor:
    """Of these blocks in their stripes, counted back from each stripe's end, in prompts of `lengths` blocks."""
    return (-1 - (lengths - 1 - numbers) // size).clamp_(max=-1)
