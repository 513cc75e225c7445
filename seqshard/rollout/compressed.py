"""Compressed attention while decoding. A prompt's compressed keys are held once, however many samples read them.

Each sample has its own window, the tokens that its next blocks will pool, and the blocks that it has finished.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.parallel.blocks import Blocking
from seqshard.parallel.compression import Compression
from seqshard.parallel.precision import accumulator_dtype, product_dtype
from seqshard.parallel.scoring import Scoring
from seqshard.parallel.selection import Index, best_blocks, index_scores
from seqshard.rollout.attention import prompt_part, softmax_part, stack_padded
from seqshard.rollout.block_step import BlockStep
from seqshard.rollout.state import COMPRESSED, LayerState

_LEAST_ROOM = 8

Part = tuple[slice, Tensor, Tensor]
"""Rows, their attention over some of their keys, and the log of its softmax's sum."""


class CompressedMemory:
    """One layer's. `starts` has each row's prompt's state, and `prompts` the same states once each, by grid."""

    def __init__(
        self, starts: list[LayerState | None], prompts: list[list[LayerState]], window: int, blocking: Blocking | None
    ) -> None:
        self._starts, self._window, self._blocking = starts, window, blocking
        self._prompts: list[Tensor] = []
        """Each is [prompts, 1, blocks, width]."""
        if blocking is not None:
            self._prompts = [stack_padded([state.tensors["blocks"][None] for state in grid]) for grid in prompts]
        self._own: dict[str, Tensor] = {}
        """By the state's names, with the rows in front. The latest tokens include the last step's drafts."""

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        """Of each grid, only these prompts have rows left."""
        self._own = {name: states[rows] for name, states in self._own.items()}
        self._prompts = [
            blocks if len(kept) == len(blocks) else blocks[kept]
            for blocks, kept in zip(self._prompts, prompts, strict=False)
            if kept
        ]

    def state(self, fed: int) -> LayerState:
        """Of a lone row, with its prompt."""
        state = LayerState(COMPRESSED, self._window, {}, self._blocking)
        lengths = state.lengths(self._step.longest)
        for name, axis in (("window", "token"), ("pending", "pending_token")):
            if name in self._own:
                latest = self._own[name][0]
                state.tensors[name] = latest[len(latest) - lengths[axis] :]
        if self._blocking is not None:
            own = self._own["blocks"][0, : self._step.own_blocks]
            state.tensors["blocks"] = torch.cat([*(blocks[0, 0] for blocks in self._prompts), own])
        return state

    def attend(
        self, query: Tensor, key: Tensor, compression: Compression | None, scoring: Scoring, step: BlockStep
    ) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        self._step, dtype = step, product_dtype(query, key)
        window = self._slide("window", key.to(dtype), self._window - 1)[:, None]
        if compression is not None:
            self._compress(compression, dtype)
        self._starts = []

        query = query.to(dtype).unflatten(0, (step.rows, 1, step.width))
        with torch.autocast(query.device.type, enabled=False):
            output, normaliser = softmax_part(query, [window] * 2, step.hidden_tokens, scoring)
            if compression is not None and compression.index and step.most_blocks > compression.index.budget:
                parts = iter([self._chosen_part(query, compression.index, scoring)])
            else:
                parts = self._whole_parts(query, scoring)
            for rows, part, part_normaliser in parts:
                output[rows].lerp_(part, (part_normaliser - normaliser[rows]).sigmoid_())
                normaliser[rows] = torch.logaddexp(normaliser[rows], part_normaliser)
            assert scoring.sinks is not None
            output *= (normaliser - scoring.sinks[:, None]).sigmoid_()
        return output.flatten(0, 2).to(dtype)

    def _slide(self, name: str, new: Tensor, reach: int) -> Tensor:
        """[rows × width, ...] -> [rows, reach + width, ...], after each row's latest tokens or else zeros."""
        if name in self._own:
            earlier = self._step.before(self._own[name], reach)
        else:
            earlier = new.new_zeros(len(self._starts), reach, *new.shape[1:])
            for target, start in zip(earlier, self._starts, strict=True):
                if start is not None:
                    target[reach - len(start.tensors[name]) :] = start.tensors[name]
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
            own = F.pad(own, (0, 0, 0, step.own_blocks - own.shape[1] + max(step.own_blocks // 4, _LEAST_ROOM)))
        if step.slots is not None:
            own[step.slots] = finished
        self._own["blocks"] = own

    def _whole_parts(self, query: Tensor, scoring: Scoring) -> Iterator[Part]:
        step, dim = self._step, query.shape[-1]
        if step.own_blocks:
            own = self._own["blocks"][:, None, : step.own_blocks, :dim]
            yield slice(None), *softmax_part(query, [own] * 2, step.hidden_own_blocks, scoring)
        for grid, blocks in zip(step.grids, self._prompts, strict=False):
            if count := step.prompt_blocks(grid):
                read = [blocks[:, :, -count:, :dim]] * 2
                yield grid.rows, *prompt_part(query, grid, read, step.padding(grid), scoring)

    def _chosen_part(self, query: Tensor, index: Index, scoring: Scoring) -> Part:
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
        scores = own.new_zeros(*step.hidden_candidates.shape, dtype=accumulator_dtype(own.dtype))
        scores[..., edge:] = index_scores(queries, weights, own[:, :-1, dim:])
        for grid, blocks, start in shared:
            grid_queries, grid_weights = (grid.arrange(one).flatten(1, 2) for one in (queries, weights))
            part = index_scores(grid_queries, grid_weights, blocks[..., dim:])
            scores[grid.rows, :, start:edge] = grid.collect(part.unflatten(1, (-1, step.width)))
        chosen = best_blocks(scores, step.hidden_candidates, index.budget)

        keys = _rows_at(own[..., :dim], chosen - edge)
        for grid, blocks, start in shared:
            part = grid.collect(_rows_at(blocks[..., :dim], grid.arrange(chosen) - start))
            keys[grid.rows] = torch.where(chosen[grid.rows, ..., None] < edge, part, keys[grid.rows])
        hidden = step.hidden_candidates.gather(2, chosen).flatten(0, 1)[:, None]
        results = softmax_part(query.flatten(0, 2)[:, None, None], [keys.flatten(0, 1)[:, None]] * 2, hidden, scoring)
        part, normaliser = (result.view(*query.shape[:4], -1) for result in results)
        return slice(None), part, normaliser


def _rows_at(blocks: Tensor, places: Tensor) -> Tensor:
    """[batch, blocks, dim] at [batch, ...] -> [batch, ..., dim]. A place outside gives the nearest block."""
    batch = torch.arange(len(blocks), device=blocks.device).view(-1, *[1] * (places.ndim - 1))
    return blocks[batch, places.clamp(0, blocks.shape[1] - 1)]
