"""The KV cache for decoding. A prompt's keys and values are held once, however many samples read them.

A query attends separately to its prompt and to its sample's own tokens, and the two are merged by their log-sum-exp.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.step import Grid, Step, Tensors, tokens_kept
from seqshard.mixers.store import Store
from seqshard.parallel.precision import matmul_dtype, wide_matmul

_NAMES = ("keys", "values")
MOST_SCORES = 2**25
"""That are held at once, in fp32. Those of many samples and a million keys would outweigh the KV cache."""

Part = tuple[slice | Tensor, Tensor, Tensor]
"""Rows, their attention over some of their keys, and its log-sum-exp."""


class KVCache:
    """One layer's. Each pair is keys and values, [prompts or rows, KV heads, tokens, dim]."""

    def __init__(self, store: Store, window: int | None) -> None:
        self._store, self._window = store, window

    def state(self) -> Tensors:
        step, tensors = self._store.step, {}
        fed = step.most + step.width
        for name in _NAMES:
            in_order = self._store.last(name)[0, :, : step.own_keys(self._window)].roll(-fed, 1)
            both = torch.cat([*(stack[0] for stack in self._store.shared(name)), in_order], 1)
            kept = tokens_kept(step.lengths[0] + fed, self._window)
            tensors[name] = both[:, both.shape[1] - kept :].contiguous()
        return tensors

    def decode(self, step: Step, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        dtype = matmul_dtype(query, key, value)
        own = self.append(step, key.to(dtype), value.to(dtype))
        query = by_kv_head(query.to(dtype), step, key.shape[1])
        with torch.autocast(query.device.type, enabled=False):
            return merged(self.parts(step, query, own, scoring), scoring).to(dtype)

    def parts(self, step: Step, query: Tensor, own: list[Tensor], scoring: Scoring) -> list[Part]:
        """Attention over the rows' `own` keys and values, and then over each grid's prompts."""
        parts: list[Part] = [(slice(None), *softmax_part(query, own, self.own_mask(step), scoring))]
        for grid, *pair in zip(step.grids, *map(self._store.shared, _NAMES), strict=True):
            if count := step.prompt_keys(grid, self._window):
                read = [states[:, :, -count:] for states in pair]
                parts.append((grid.rows, *prompt_part(query, grid, read, self.prompt_mask(step, grid), scoring)))
        return parts

    def own_mask(self, step: Step) -> Tensor | None:
        return step.own_mask(self._window)

    def prompt_mask(self, step: Step, grid: Grid) -> Tensor | None:
        return step.prompt_mask(grid, self._window)

    def append(self, step: Step, *new: Tensor) -> list[Tensor]:
        """Store [rows × width, KV heads, dim], over any rejected drafts, and give all that the step reads."""
        count, ring, pair = step.own_keys(self._window), step.ring(self._window), []
        for name, states in zip(_NAMES, new, strict=True):
            own = self._store.growing(name, states, states.shape[1], count, states.shape[2], axis=1, limit=ring)
            states = states.unflatten(0, (step.rows, -1)).transpose(1, 2)
            pair.append(own.scatter_(2, step.columns(self._window)[:, None, :, None].expand_as(states), states))
        return pair


def by_kv_head(query: Tensor, step: Step, kv_heads: int) -> Tensor:
    """[rows × width, heads, dim] -> [rows, KV heads, width, GQA group, dim]."""
    return query.reshape(step.rows, step.width, kv_heads, -1, query.shape[2]).transpose(1, 2)


def joined(parts: Iterable[Part], with_lse: bool = True) -> tuple[Tensor, Tensor]:
    """The attention over all the parts' keys, and its log-sum-exp. They overwrite the first, which has all the rows."""
    (_, output, lse), *others = parts
    for number, (rows, part, part_lse) in enumerate(others, 1):
        before = lse[rows]
        blend = output[rows].lerp_(part, (part_lse - before).sigmoid_())
        if isinstance(rows, Tensor):
            output[rows] = blend
        if number < len(others) or with_lse:
            lse[rows] = torch.logaddexp(before, part_lse)
    return output, lse


def merged(parts: Iterable[Part], scoring: Scoring) -> Tensor:
    """`joined`, with any sinks, as [rows × width, heads, dim]."""
    output, lse = joined(parts, with_lse=scoring.sinks is not None)
    if scoring.sinks is not None:
        output *= (lse - scoring.sinks.view(output.shape[1], 1, -1, 1)).sigmoid_()
    return output.transpose(1, 2).flatten(2, 3).flatten(0, 1)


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
    count, size = pair[0].shape[2], max(MOST_SCORES // max(query.shape[:4].numel(), 1), 1)
    if count <= size:
        return _softmax_chunk(query, pair, mask, scoring)

    def part(keys: slice) -> Part:
        chunk = [states[:, :, keys] for states in pair], None if mask is None else mask[..., keys]
        return slice(None), *_softmax_chunk(query, *chunk, scoring)

    result = part(slice(size))
    for start in range(size, count, size):
        joined([result, part(slice(start, start + size))])
    return result[1:]


def _softmax_chunk(query: Tensor, pair: list[Tensor], mask: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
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
