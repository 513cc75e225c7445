"""The KV cache for decoding. A prompt's keys and values are held once, however many samples read them.

A query scores its prompt's keys and its sample's own in separate matmuls. Few scores then share one softmax, which
saves kernel launches. Many are taken in parts, which are merged by their log-sum-exp.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.step import Grid, Step, Tensors, tokens_kept
from seqshard.mixers.store import Store
from seqshard.parallel.precision import as_operand, matmul_dtype, wide_matmul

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
        longest = max((step.prompt_keys(grid, self._window) for grid in step.grids), default=0)
        rows = max([step.rows, *(len(grid.lengths) * grid.samples for grid in step.grids)])
        scores = rows * query.shape[1:4].numel() * (longest + own[0].shape[2])
        with torch.autocast(query.device.type, enabled=False):
            if scoring.sinks is None and 2 * scores <= MOST_SCORES:  # the softmax makes a second copy
                return by_token(self._at_once(step, query, own, longest, scoring)).to(dtype)
            return merged(self.parts(step, query, own, scoring), scoring).to(dtype)

    def parts(self, step: Step, query: Tensor, own: list[Tensor], scoring: Scoring) -> list[Part]:
        """Attention over the rows' `own` keys and values, and then over each grid's prompts."""
        parts: list[Part] = [(slice(None), *softmax_part(query, own, self.own_mask(step), scoring))]
        for grid, pair in self._prompts(step):
            parts.append((grid.rows, *prompt_part(query, grid, pair, self.prompt_mask(step, grid), scoring)))
        return parts

    def _prompts(self, step: Step) -> Iterator[tuple[Grid, list[Tensor]]]:
        """The keys and values that the step reads of each grid."""
        for grid, *pair in zip(step.grids, *map(self._store.shared, _NAMES), strict=True):
            if count := step.prompt_keys(grid, self._window):
                yield grid, [states[:, :, -count:] for states in pair]

    def _at_once(self, step: Step, query: Tensor, own: list[Tensor], longest: int, scoring: Scoring) -> Tensor:
        """Each row's scores are those of its prompt, padded in front to the `longest`, and then its own."""
        prompts = list(self._prompts(step))
        scores = F.pad(_matmul(query, own[0].mT), (longest, 0))
        for grid, (keys, _) in prompts:
            scores[grid.rows, ..., longest - keys.shape[2] : longest] = _shared_matmul(query, grid, keys.mT)
        weights = _scaled(scores, self._full_mask(step, longest), scoring).softmax(4)
        weights = weights.to(as_operand(query[:0]).dtype)
        output = _matmul(weights[..., longest:], own[1])
        for grid, (_, values) in prompts:
            part = _shared_matmul(weights[..., longest - values.shape[2] : longest], grid, values)
            if isinstance(grid.rows, slice):
                output[grid.rows].add_(part)
            else:
                output[grid.rows] += part
        return output

    def _full_mask(self, step: Step, longest: int) -> Tensor:
        """[rows, width, keys], for `_at_once`."""
        if (key := (type(self), self._window, longest)) not in step.plans:
            shape = step.rows, step.width, longest + step.own_keys(self._window)
            step.plans[key] = mask = torch.ones(shape, dtype=torch.bool, device=step.device)
            own, unmasked = self.own_mask(step), mask.new_zeros(())
            mask[..., longest:] = unmasked if own is None else own
            for grid in step.grids:
                if not (count := step.prompt_keys(grid, self._window)):
                    continue
                if (part := self.prompt_mask(step, grid)) is not None:
                    cells = part.expand(-1, grid.samples * step.width, -1)
                    part = grid.collect(cells.unflatten(1, (-1, step.width)))
                mask[grid.rows, :, longest - count : longest] = unmasked if part is None else part
        return step.plans[key]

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


def by_token(output: Tensor) -> Tensor:
    """The inverse of `by_kv_head`."""
    return output.transpose(1, 2).flatten(2, 3).flatten(0, 1)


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
    return by_token(output)


def prompt_part(
    query: Tensor, grid: Grid, pair: list[Tensor], mask: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """`softmax_part` of the grid's rows over their prompts' keys, which all the samples of a prompt read at once."""
    part, lse = softmax_part(_by_prompt(query, grid), pair, mask, scoring)
    return _by_row(part, grid), _by_row(lse, grid)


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
    scores = _scaled(_matmul(query, pair[0].mT), mask, scoring)
    peak = scores.amax(4, keepdim=True)
    total = scores.sub_(peak).exp_().sum(4, keepdim=True)
    return _matmul(scores, pair[1]).div_(total), total.log_().add_(peak)


def _scaled(scores: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """In place, and masked."""
    if scoring.softcap:
        scores.mul_(scoring.scale / scoring.softcap).tanh_().mul_(scoring.softcap)
    else:
        scores.mul_(scoring.scale)
    # Finite, so that a query that sees none of these keys gives them a weight of 0, and not NaN.
    return scores if mask is None else scores.masked_fill_(mask[:, None, :, None], torch.finfo(scores.dtype).min / 2)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """[batch, KV heads, queries, GQA group, inner] by [batch, KV heads, inner, outer]."""
    return wide_matmul(left.flatten(2, 3).flatten(0, 1), right.flatten(0, 1)).view(*left.shape[:4], -1)


def _shared_matmul(left: Tensor, grid: Grid, right: Tensor) -> Tensor:
    """`_matmul` of the grid's rows, each by its prompt's part of `right`."""
    return _by_row(_matmul(_by_prompt(left, grid), right), grid)


def _by_prompt(values: Tensor, grid: Grid) -> Tensor:
    """[all rows, KV heads, width, ...] -> [prompts, KV heads, samples × width, ...]."""
    return grid.arrange(values).transpose(1, 2).flatten(2, 3)


def _by_row(values: Tensor, grid: Grid) -> Tensor:
    """The inverse of `_by_prompt`, for the grid's rows."""
    return grid.collect(values.unflatten(2, (grid.samples, -1)).transpose(1, 2))
