"""The cache of compressed attention for decoding. A prompt's compressed keys are held once for all its samples.

Each sample has its own window, the tokens that its next blocks will pool, and the blocks that it has finished.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.attention.kv_cache import prompt_part, softmax_part, stack_padded
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Grid, Step, Tensors, stack_starts, tokens_kept
from seqshard.mixers.sparse.blocks import Blocking
from seqshard.mixers.sparse.compressed import Compression
from seqshard.mixers.sparse.indexer import Index, best_blocks, index_scores
from seqshard.parallel.precision import accumulator_dtype, matmul_dtype

_MIN_SPARE_SLOTS = 8

Part = tuple[slice, Tensor, Tensor]
"""Rows, their attention over some of their keys, and its log-sum-exp."""


class BlockStep:
    """Which blocks a decoding step finishes, and which tokens and blocks each of its queries sees.

    The layers of one kind on one device share it. A mask is True where a key is masked out.
    """

    def __init__(self, step: Step, window: int, blocking: Blocking | None) -> None:
        self.rows, self.width, self.grids, self._device = step.rows, step.width, step.grids, step.places.device
        self._taken, self._masks = step.taken, dict[Grid, Tensor]()
        # [rows, width]: each token's number within its document.
        offsets = (torch.tensor(step.lengths) + torch.tensor(step.fed))[:, None] + torch.arange(step.width)
        self.longest = int(offsets.max()) + 1
        self.token_mask = None
        if step.width > 1 or offsets.min() < window - 1:
            back = torch.arange(step.width)[:, None] - torch.arange(1 - window, step.width)
            self.token_mask = ((back < 0) | (back > offsets[..., None].clamp(max=window - 1))).to(self._device)

        self.own_blocks = 0
        """The most that a row has finished since its prompt's state."""
        if blocking is not None:
            self._find_blocks(offsets, torch.tensor(step.lengths), blocking)

    def _find_blocks(self, offsets: Tensor, lengths: Tensor, blocking: Blocking) -> None:
        self._rate, self._prompt_blocks = blocking.rate, lengths // blocking.rate
        seen = (offsets + 1) // blocking.rate
        self._own_seen = seen - self._prompt_blocks[:, None]
        self.own_blocks, self.most_blocks = int(self._own_seen.max()), int(seen.max())
        self.longest_prompt_blocks = int(self._prompt_blocks.max())

        rows, places = ((offsets + 1) % blocking.rate == 0).nonzero(as_tuple=True)
        # With sharded weights each call of a module is a collective, so a step that finishes no block pools a filler.
        self.slots, numbers, last_tokens = None, torch.zeros(1, dtype=torch.long), torch.tensor([blocking.span - 1])
        if len(rows):
            self.slots = (rows.to(self._device), (self._own_seen[rows, places] - 1).to(self._device))
            numbers = seen[rows, places] - 1
            last_tokens = last_tokens + rows * (blocking.span - 1 + self.width) + places
        self.numbers, self.members = numbers.to(self._device), blocking.members(last_tokens, numbers).to(self._device)

    def before(self, latest: Tensor, reach: int) -> Tensor:
        """[rows, reach + the last step's width, ...] -> the `reach` tokens before this step's."""
        if min(self._taken) == max(self._taken):
            return latest.narrow(1, self._taken[0], reach)
        places = self._taken_on_device[:, None] + torch.arange(reach, device=self._device)
        return latest[torch.arange(self.rows, device=self._device)[:, None], places]

    @cached_property
    def _taken_on_device(self) -> Tensor:
        return torch.tensor(self._taken, device=self._device)

    def prompt_blocks(self, grid: Grid) -> int:
        return grid.lengths[0] // self._rate

    def padding(self, grid: Grid) -> Tensor | None:
        """[prompts, 1, the longest one's blocks]."""
        counts = [length // self._rate for length in grid.lengths]
        if counts[-1] < counts[0] and grid not in self._masks:
            back = torch.arange(counts[0], 0, -1, device=self._device)
            self._masks[grid] = back > torch.tensor(counts, device=self._device)[:, None, None]
        return self._masks.get(grid)

    @cached_property
    def own_block_mask(self) -> Tensor:
        """[rows, width, own blocks]."""
        return torch.arange(self.own_blocks, device=self._device) >= self._own_seen.to(self._device)[..., None]

    @cached_property
    def candidate_mask(self) -> Tensor:
        """[rows, width, the longest prompt's blocks and then own blocks]."""
        places = torch.arange(-self.longest_prompt_blocks, self.own_blocks, device=self._device)
        prompt_blocks, own_seen = self._prompt_blocks.to(self._device), self._own_seen.to(self._device)
        return (places < -prompt_blocks[:, None, None]) | (places >= own_seen[..., None])


class CompressedCache:
    """One layer's."""

    def __init__(
        self, starts: list[Tensors | None], prompts: list[list[Tensors]], window: int, blocking: Blocking | None
    ) -> None:
        self._starts, self._window, self._blocking = starts, window, blocking
        self._prompts: list[Tensor] = []
        """Each is [prompts, 1, blocks, width]."""
        if blocking is not None:
            self._prompts = [stack_padded([state["blocks"][None] for state in grid]) for grid in prompts]
        self._own: Tensors = {}
        """By the state's names, with the rows in front. The latest tokens include the last step's drafts."""

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        self._own = {name: states[rows] for name, states in self._own.items()}
        self._prompts = [
            blocks if len(kept) == len(blocks) else blocks[kept]
            for blocks, kept in zip(self._prompts, prompts, strict=False)
            if kept
        ]

    def state(self, fed: int) -> Tensors:
        def latest(name: str, window: int) -> Tensor:
            tokens = self._own[name][0]
            return tokens[len(tokens) - tokens_kept(self._step.longest, window) :]

        state = {"window": latest("window", self._window)}
        if self._blocking is not None:
            state["pending"] = latest("pending", self._blocking.span)
            own = self._own["blocks"][0, : self._step.own_blocks]
            state["blocks"] = torch.cat([*(blocks[0, 0] for blocks in self._prompts), own])
        return state

    def decode(
        self, step: Step, query: Tensor, key: Tensor, compression: Compression | None, scoring: Scoring
    ) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        if (kind := (BlockStep, self._window, self._blocking)) not in step.plans:
            step.plans[kind] = BlockStep(step, self._window, self._blocking)
        self._step: BlockStep = step.plans[kind]
        dtype = matmul_dtype(query, key)
        window = self._slide("window", key.to(dtype), self._window - 1)[:, None]
        if compression is not None:
            self._compress(compression, dtype)
        self._starts = []

        query = query.to(dtype).unflatten(0, (step.rows, 1, step.width))
        with torch.autocast(query.device.type, enabled=False):
            output, lse = softmax_part(query, [window] * 2, self._step.token_mask, scoring)
            if compression is not None and compression.index and self._step.most_blocks > compression.index.budget:
                parts = iter([self._part_of_chosen_blocks(query, compression.index, scoring)])
            else:
                parts = self._parts_of_all_blocks(query, scoring)
            for rows, part, part_lse in parts:
                output[rows].lerp_(part, (part_lse - lse[rows]).sigmoid_())
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
            assert scoring.sinks is not None
            output *= (lse - scoring.sinks[:, None]).sigmoid_()
        return output.flatten(0, 2).to(dtype)

    def _slide(self, name: str, new: Tensor, reach: int) -> Tensor:
        """[rows × width, ...] -> [rows, reach + width, ...], after each row's latest tokens or else zeros."""
        if name in self._own:
            earlier = self._step.before(self._own[name], reach)
        else:
            earlier = stack_starts(self._starts, name, new, reach, *new.shape[1:])
        self._own[name] = torch.cat([earlier, new.unflatten(0, (self._step.rows, -1))], 1)
        return self._own[name]

    def _compress(self, compression: Compression, dtype: torch.dtype) -> None:
        """Store the blocks that this step finishes, over any that rejected drafts had finished."""
        step = self._step
        pending = self._slide("pending", compression.rows, compression.blocking.span - 1)
        finished = compression.compress(pending.flatten(0, 2)[step.members], step.numbers).to(dtype)
        own = self._own.get("blocks", finished.new_zeros(step.rows, 0, finished.shape[1]))
        if step.own_blocks >= own.shape[1]:
            # Zeros, because a masked slot is still multiplied.
            own = F.pad(own, (0, 0, 0, step.own_blocks - own.shape[1] + max(step.own_blocks // 4, _MIN_SPARE_SLOTS)))
        if step.slots is not None:
            own[step.slots] = finished
        self._own["blocks"] = own

    def _parts_of_all_blocks(self, query: Tensor, scoring: Scoring) -> Iterator[Part]:
        step, dim = self._step, query.shape[-1]
        if step.own_blocks:
            own = self._own["blocks"][:, None, : step.own_blocks, :dim]
            yield slice(None), *softmax_part(query, [own] * 2, step.own_block_mask, scoring)
        for grid, blocks in zip(step.grids, self._prompts, strict=False):
            if count := step.prompt_blocks(grid):
                read = [blocks[:, :, -count:, :dim]] * 2
                yield grid.rows, *prompt_part(query, grid, read, step.padding(grid), scoring)

    def _part_of_chosen_blocks(self, query: Tensor, index: Index, scoring: Scoring) -> Part:
        """A row's candidates are its prompt's blocks, padded in front to the longest prompt's, and then its own."""
        step, dim = self._step, query.shape[-1]
        queries, weights = (part.unflatten(0, (step.rows, -1)) for part in (index.queries, index.weights))
        # One more slot than is in use, so that there is always one to gather from.
        own, edge = self._own["blocks"][:, : step.own_blocks + 1], step.longest_prompt_blocks
        shared = [
            (grid, blocks[:, 0, -count:], edge - count)
            for grid, blocks in zip(step.grids, self._prompts, strict=True)
            if (count := step.prompt_blocks(grid))
        ]
        scores = own.new_zeros(*step.candidate_mask.shape, dtype=accumulator_dtype(own.dtype))
        scores[..., edge:] = index_scores(queries, weights, own[:, :-1, dim:])
        for grid, blocks, start in shared:
            grid_queries, grid_weights = (grid.arrange(one).flatten(1, 2) for one in (queries, weights))
            part = index_scores(grid_queries, grid_weights, blocks[..., dim:])
            scores[grid.rows, :, start:edge] = grid.collect(part.unflatten(1, (-1, step.width)))
        chosen = best_blocks(scores, step.candidate_mask, index.budget)

        keys = _rows_at(own[..., :dim], chosen - edge)
        for grid, blocks, start in shared:
            part = grid.collect(_rows_at(blocks[..., :dim], grid.arrange(chosen) - start))
            keys[grid.rows] = torch.where(chosen[grid.rows, ..., None] < edge, part, keys[grid.rows])
        mask = step.candidate_mask.gather(2, chosen).flatten(0, 1)[:, None]
        results = softmax_part(query.flatten(0, 2)[:, None, None], [keys.flatten(0, 1)[:, None]] * 2, mask, scoring)
        part, lse = (result.view(*query.shape[:4], -1) for result in results)
        return slice(None), part, lse


def _rows_at(blocks: Tensor, places: Tensor) -> Tensor:
    """[batch, blocks, dim] at [batch, ...] -> [batch, ..., dim]. A place outside gives the nearest block."""
    batch = torch.arange(len(blocks), device=blocks.device).view(-1, *[1] * (places.ndim - 1))
    return blocks[batch, places.clamp(0, blocks.shape[1] - 1)]
