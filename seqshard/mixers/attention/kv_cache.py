"""The KV cache for decoding. A prompt's keys and values are held once, however many samples read them.

A query attends separately to its prompt and to its sample's own tokens, and the two are merged by their log-sum-exp.
"""

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Grid, Step, Tensors, tokens_kept
from seqshard.parallel.precision import matmul_dtype, wide_matmul

_NAMES = ("keys", "values")
_MIN_SPARE_SLOTS = 32


class KVCache:
    """One layer's. Each pair is keys and values, [prompts or rows, KV heads, tokens, dim]."""

    def __init__(self, blocks: list[list[Tensors]], window: int | None) -> None:
        self._window = window
        self._prompts = [[stack_padded([state[name] for state in block]) for name in _NAMES] for block in blocks]
        self._own: list[Tensor] = []
        self._dropped = 0
        """The rows' own tokens that have left the window, and no longer have a slot."""

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        self._own = [states[rows] for states in self._own]
        self._prompts = [
            pair if len(kept) == len(pair[0]) else [states[kept] for states in pair]
            for pair, kept in zip(self._prompts, prompts, strict=True)
            if kept
        ]

    def state(self, fed: int) -> Tensors:
        tensors = {}
        for part, name in enumerate(_NAMES):
            own = self._own[part][0, :, : fed - self._dropped]
            joined = torch.cat([*(pair[part][0] for pair in self._prompts), own], 1)
            tensors[name] = joined[:, joined.shape[1] - tokens_kept(joined.shape[1], self._window) :].contiguous()
        return tensors

    def decode(self, step: Step, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        dtype, kv_heads, shape = matmul_dtype(query, key, value), key.shape[1], (step.rows, step.width)
        own = self._append([states.to(dtype).unflatten(0, shape) for states in (key, value)], step)
        # [rows, KV heads, width, GQA group, dim]
        query = query.to(dtype).unflatten(0, shape).unflatten(2, (kv_heads, -1)).transpose(1, 2)
        with torch.autocast(query.device.type, enabled=False):
            output, lse = softmax_part(query, own, self.own_mask(step), scoring)
            for grid, pair in zip(step.grids, self._prompts, strict=True):
                if count := step.prompt_keys(grid, self._window):
                    read, mask = [states[:, :, -count:] for states in pair], self.prompt_mask(step, grid)
                    part, part_lse = prompt_part(query, grid, read, mask, scoring)
                    output[grid.rows].lerp_(part, (part_lse - lse[grid.rows]).sigmoid_())
                    if scoring.sinks is not None:
                        lse[grid.rows] = torch.logaddexp(lse[grid.rows], part_lse)
            if scoring.sinks is not None:
                output *= (lse - scoring.sinks.view(kv_heads, 1, -1, 1)).sigmoid_()
        return output.transpose(1, 2).flatten(2, 3).flatten(0, 1).to(dtype)

    def own_mask(self, step: Step) -> Tensor | None:
        return step.own_mask(self._window)

    def prompt_mask(self, step: Step, grid: Grid) -> Tensor | None:
        return step.prompt_mask(grid, self._window)

    def _append(self, new: list[Tensor], step: Step) -> list[Tensor]:
        """Store [rows, width, KV heads, dim], over any rejected drafts, and give all that the step reads."""
        read = step.own_keys(self._window)
        if not self._own or read.stop - self._dropped > self._own[0].shape[2]:
            slots = len(read) + max(len(read) // 4, _MIN_SPARE_SLOTS)
            # Zeros, because a masked slot is still multiplied.
            larger = [states.new_zeros(step.rows, states.shape[2], slots, states.shape[3]) for states in new]
            for target, source in zip(larger, self._own, strict=False):
                still_read = source[:, :, read.start - self._dropped : step.most - self._dropped]
                target[:, :, : still_read.shape[2]] = still_read
            self._own, self._dropped = larger, read.start
        for target, states in zip(self._own, new, strict=True):
            states = states.transpose(1, 2)
            if step.fewest == step.most:
                target.narrow(2, step.most - self._dropped, step.width).copy_(states)
            else:
                target.scatter_(2, (step.places - self._dropped)[:, None, :, None].expand_as(states), states)
        return [states.narrow(2, read.start - self._dropped, len(read)) for states in self._own]


def stack_padded(states: list[Tensor]) -> Tensor:
    """Longest first. Padding goes in front, so that a window is one slice of them all."""
    if len(states) == 1:
        return states[0][None]
    stacked = states[0].new_zeros(len(states), *states[0].shape)
    for target, source in zip(stacked, states, strict=True):
        target[:, target.shape[1] - source.shape[1] :] = source
    return stacked


def prompt_part(
    query: Tensor, grid: Grid, pair: list[Tensor], mask: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """`softmax_part` of the grid's rows over their prompts' keys, which all the samples of a prompt read at once."""
    results = softmax_part(grid.arrange(query).transpose(1, 2).flatten(2, 3), pair, mask, scoring)
    part, lse = (grid.collect(one.unflatten(2, (-1, query.shape[2])).transpose(1, 2)) for one in results)
    return part, lse


def softmax_part(query: Tensor, pair: list[Tensor], mask: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """Attention over these keys alone, and its log-sum-exp.

    `query` and both results are [batch, KV heads, queries, GQA group, ...], and `mask` [batch, queries, keys].
    """
    keys, values = (states.flatten(0, 1) for states in pair)
    scores = wide_matmul(query.flatten(2, 3).flatten(0, 1), keys.mT).mul_(scoring.scale)
    if scoring.softcap:
        scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
    if mask is not None:
        # Finite, so that a query that sees none of these keys gives them a weight of 0, and not NaN.
        scores.view(*query.shape[:4], -1).masked_fill_(mask[:, None, :, None], torch.finfo(scores.dtype).min / 2)
    peak = scores.amax(2, keepdim=True)
    total = scores.sub_(peak).exp_().sum(2, keepdim=True)
    output = wide_matmul(scores, values).div_(total)
    return output.view(*query.shape[:4], -1), total.log_().add_(peak).view(*query.shape[:4], 1)
