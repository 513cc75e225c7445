"""A rank's sparse attention: each query over its window of tokens, and over the keys of its chosen blocks.

A row of `tokens` [tokens, KV heads, width] or of `blocks` [blocks, keys of each, KV heads, width] holds a key and its
value, which may overlap. In plain torch, one tile of queries is scored at a time, and backward scores it again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse.fused import fused_kernels
from seqshard.mixers.sparse.tiles import Runs, Tile, Visibility
from seqshard.parallel.precision import accumulator_dtype, as_operand, wide_matmul
from seqshard.parallel.rng import dropout_factors

# Scoring all of a tile's blocks and masking costs less than a copy of each query's own, up to this many times the
# chosen ones, and so many more divided by the heads that share the copy.
MASKED_UP_TO, _COPY_IN_HEADS = 1, 16
# The most numbers in such copies at a time.
CPU_GATHERED = 2**21
ACCELERATOR_GATHERED = 2**28


@dataclass(frozen=True, eq=False)
class Call:
    visibility: Visibility
    chosen: Tensor | None
    """As `choose_blocks` gives it. With None, a query attends to all the blocks that it sees."""
    scoring: Scoring
    values: slice
    """A row's value. Its key is as many of its first channels as a query has."""
    seed: int = 0
    """Of the dropout."""


def attention_forward(
    call: Call, query: Tensor, tokens: Tensor, blocks: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """[queries, heads, key dim] -> [queries, heads, value dim], and the log-sum-exp. One that sees nothing gives 0."""
    if kernels := _fused_kernels(call, query, tokens):
        return kernels.forward(query, tokens, blocks, sinks, *_fused_arguments(call))
    groups, dtype, drop = tokens.shape[1], accumulator_dtype(query.dtype), _Dropout(call, query.device)
    output = query.new_empty(*query.shape[:2], tokens[:0, :, call.values].shape[2])
    log_sum_exp = query.new_empty(*query.shape[:2], 1, dtype=dtype)
    lowest = torch.finfo(dtype).min
    sink = log_sum_exp.new_full((1,), -torch.inf) if sinks is None else sinks.to(dtype).view(groups, 1, -1, 1)
    with torch.autocast(query.device.type, enabled=False):
        for rows, parts in _Keys(call, query, tokens, blocks):
            queries = _by_group(query[rows], groups)
            scores = [part.scores(queries) for part in parts]
            top = sink.clamp_min(lowest).expand(*queries.shape[:3], 1)
            for own in scores:
                top = torch.maximum(top, own.amax(3, keepdim=True))
            total, weighted = (sink - top).exp_(), top.new_zeros(*top.shape[:3], output.shape[2])
            for part, own in zip(parts, scores, strict=True):
                total += own.sub_(top).exp_().sum(3, keepdim=True)
                weighted += _times(drop(own), part.rows[..., call.values])
            total.clamp_min_(1)  # which it reaches, unless the query sees nothing
            output[rows], log_sum_exp[rows] = _by_token(weighted.div_(total)), _by_token(total.log_().add_(top))
    return output, log_sum_exp.squeeze(2)


def attention_backward(
    call: Call,
    query: Tensor,
    tokens: Tensor,
    blocks: Tensor,
    sinks: Tensor | None,
    output: Tensor,
    log_sum_exp: Tensor,
    output_gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of the query, and in at least fp32 those of the tokens, the blocks and the sinks."""
    if kernels := _fused_kernels(call, query, tokens):
        arguments = *_fused_arguments(call), output, log_sum_exp, output_gradient
        return kernels.backward(query, tokens, blocks, sinks, *arguments)
    groups, dtype, drop = tokens.shape[1], log_sum_exp.dtype, _Dropout(call, query.device)
    keys, query_gradient = _Keys(call, query, tokens, blocks), torch.empty_like(query)
    gradients = [states.new_zeros(states.shape, dtype=dtype) for states in keys.states]
    means = torch.empty_like(log_sum_exp)
    with torch.autocast(query.device.type, enabled=False):
        for rows, parts in keys:
            # Of the gradients of a query's weights, under those weights.
            means[rows] = (output[rows].to(dtype) * output_gradient[rows]).sum(2)
            queries, upstream = (_by_group(states[rows], groups) for states in (query, output_gradient))
            mean, normaliser = (_by_group(numbers[rows, :, None], groups) for numbers in (means, log_sum_exp))
            total = mean.new_zeros(queries.shape)
            for part in parts:
                weights = part.scores(queries).sub_(normaliser).exp_()
                kept = drop(weights)
                gradient = _times(upstream, part.rows[..., call.values].mT).mul_(kept)
                gradient.addcmul_(weights, mean, value=-1)
                total += _times(gradient, part.rows[..., : query.shape[2]])
                part.add_gradients(gradient, queries * call.scoring.scale, kept, upstream, gradients[part.kind])
            query_gradient[rows] = _by_token(total.mul_(call.scoring.scale))
        sink_gradient = None if sinks is None else -((sinks.to(dtype) - log_sum_exp).exp() * means).sum(0)
    of_tokens, of_blocks = (gradient.permute(1, 2, 0, 3) for gradient in gradients)
    return query_gradient, of_tokens.squeeze(1), of_blocks, sink_gradient


def _fused_kernels(call: Call, query: Tensor, tokens: Tensor) -> Any:
    obstacle = "they have no dropout" if call.scoring.dropout else None
    return fused_kernels("triton_attention", query, tokens, call.values, obstacle=obstacle)


def _fused_arguments(call: Call) -> tuple[Any, ...]:
    return call.chosen, call.visibility.tokens, call.visibility.blocks, call.scoring.scale, call.values


class _Dropout:
    """Backward draws the same factors, in the same order."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self._rate = call.scoring.dropout
        self._generator = torch.Generator(device).manual_seed(call.seed) if self._rate else None

    def __call__(self, weights: Tensor) -> Tensor:
        return weights * dropout_factors(weights, self._rate, self._generator) if self._rate else weights


@dataclass(frozen=True, eq=False)
class _Part:
    """Keys that a tile's queries share. Their states are [KV heads, queries, heads of each, dim]."""

    call: Call
    kind: int
    """0 for tokens, and 1 for blocks."""
    rows: Tensor
    """[KV heads, keys, width]."""
    mask: Tensor
    """[queries, tokens or blocks]."""
    source: Any
    """Their `Runs`."""

    def scores(self, queries: Tensor) -> Tensor:
        scores = _times(queries, self.rows[..., : queries.shape[3]].mT)
        bias = torch.where(self.mask, -torch.inf, 0.0).to(scores.dtype)
        if (size := scores.shape[3] // bias.shape[1]) > 1:
            bias = bias.repeat_interleave(size, 1)
        return torch.add(bias[:, None], scores, alpha=self.call.scoring.scale, out=scores)

    def add_gradients(self, of_scores: Tensor, queries: Tensor, weights: Tensor, upstream: Tensor, to: Tensor) -> None:
        for left, right, channels in (
            (of_scores, queries, slice(queries.shape[3])),
            (weights, upstream, self.call.values),
        ):
            gradient = wide_matmul(left.flatten(1, 2).mT, right.flatten(1, 2)).unflatten(1, (self.source.size, -1))
            if len(self.source.slices) > 1:
                to[..., channels].index_add_(1, self.call.visibility.indices(self.source), gradient)
            else:
                self.source.of(to, 1)[..., channels].add_(gradient)


class _Gathered(_Part):
    """Each query's own copy: `rows` are [KV heads × queries, keys, width], and `source` has their places."""

    def add_gradients(self, of_scores: Tensor, queries: Tensor, weights: Tensor, upstream: Tensor, to: Tensor) -> None:
        """A row's gradients as a key and as a value come from one matmul, and so are scattered once."""
        heads = queries.shape[2]
        right = queries.new_zeros(*queries.shape[:2], 2 * heads, to.shape[3])
        right[:, :, :heads, : queries.shape[3]], right[:, :, heads:, self.call.values] = queries, upstream
        gradient = wide_matmul(torch.cat([of_scores, weights], 2).flatten(0, 1).mT, right.flatten(0, 1))
        to.flatten(0, 1).index_add_(0, self.source, gradient.view(-1, *to.shape[2:]))


class _Keys:
    """Yields the rows of some queries, and their keys in parts."""

    def __init__(self, call: Call, query: Tensor, tokens: Tensor, blocks: Tensor) -> None:
        self._call, self._heads = call, query.shape[1] // tokens.shape[1]
        self.states = [as_operand(rows.permute(2, 0, 1, 3)).contiguous() for rows in (tokens[:, None], blocks)]
        """Each is [KV heads, tokens or blocks, keys of each, width]."""

    def __iter__(self) -> Iterator[tuple[slice, list[_Part]]]:
        for tile in self._call.visibility.tiles:
            chosen = self._call.chosen
            if chosen is None or tile.most_blocks <= chosen.shape[1]:
                yield (
                    tile.queries,
                    self._shared(0, tile.queries, tile.window) + self._shared(1, tile.queries, tile.blocks),
                )
            elif tile.blocks.size <= (MASKED_UP_TO + _COPY_IN_HEADS / self._heads) * chosen.shape[1]:
                blocks = self._shared(1, tile.queries, tile.blocks, chosen[tile.queries])
                yield tile.queries, self._shared(0, tile.queries, tile.window) + blocks
            else:
                for rows in self._groups(tile, chosen.shape[1]):
                    yield rows, [*self._shared(0, rows, tile.window), self._gathered(chosen[rows])]

    def _groups(self, tile: Tile, budget: int) -> list[slice]:
        blocks, (start, stop) = self.states[1], (tile.queries.start, tile.queries.stop)
        limit = CPU_GATHERED if blocks.device.type == "cpu" else ACCELERATOR_GATHERED
        size = max(limit // (budget * blocks[:, 0].numel()), 1)
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]

    def _shared(self, kind: int, queries: slice, keys: Runs, chosen: Tensor | None = None) -> list[_Part]:
        if not keys.size:
            return []
        visibility = self._call.visibility
        indices = visibility.indices(keys)
        if chosen is None:
            mask = (visibility.tokens, visibility.blocks)[kind].mask(queries, indices)
        else:  # the first column takes the -1s
            is_one_run = len(keys.slices) == 1
            columns = (
                chosen - (keys.slices[0].start - 1) if is_one_run else torch.searchsorted(indices, chosen, right=True)
            )
            mask = chosen.new_ones(len(chosen), keys.size + 1, dtype=torch.bool)
            mask = mask.scatter_(1, columns.clamp_min(0).long(), False)[:, 1:]
        return [_Part(self._call, kind, keys.of(self.states[kind], 1).flatten(1, 2), mask, keys)]

    def _gathered(self, chosen: Tensor) -> _Part:
        groups, count, _, width = (blocks := self.states[1]).shape
        firsts = torch.arange(0, groups * count, count, device=chosen.device)
        places = (firsts[:, None] + chosen.clamp_min(0).flatten()).flatten()
        rows = blocks.flatten(0, 1).index_select(0, places).view(groups * len(chosen), -1, width)
        return _Gathered(self._call, 1, rows, chosen < 0, places)


def _by_group(states: Tensor, groups: int) -> Tensor:
    """[queries, heads, dim] -> [KV heads, queries, heads of each, dim]."""
    return as_operand(states.unflatten(1, (groups, -1)).transpose(0, 1)).contiguous()


def _by_token(states: Tensor) -> Tensor:
    return states.transpose(0, 1).flatten(1, 2)


def _times(states: Tensor, rows: Tensor) -> Tensor:
    """[KV heads, queries, heads of each, n] by [KV heads or KV heads × queries, n, m]."""
    return wide_matmul(states.reshape(len(rows), -1, states.shape[3]), rows).view(*states.shape[:3], -1)
