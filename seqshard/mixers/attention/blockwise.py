"""Attention one tile of scores at a time, for the soft caps, windows and dropout that no fused kernel has."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.holes import HOLE_SCORE, holes_among
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.blocks import Blocks, block_at
from seqshard.parallel.branches import Branches
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.rng import draw_seed, dropout_factors

# A CPU wants a tile in its cache; an accelerator wants few, large launches.
CPU_BLOCK = 256
ACCELERATOR_BLOCK = 2048
# A tile wider than the window is mostly masked, so a CPU's shrinks with the window, down to this.
SMALLEST_CPU_BLOCK = 32


def blockwise_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """Saves only the output and each row's log-sum-exp; backward computes the tiles again."""
    return _Blockwise.apply(query, key, value, scoring.sinks, spans, scoring)


class _TreeMask:
    """In depth-first order, a key is on a query's path if the query lies between it and the end of its descendants.

    Queries count from the first key here.
    """

    def __init__(self, branches: Branches, device: torch.device) -> None:
        self._branches, self._host = branches, np.stack([branches.token_ends, branches.token_depths])
        self._ends, self._depths = send_ahead(torch.from_numpy(self._host), device)

    def earlier_blocks(self, queries: range, window: int | None, block: int) -> list[slice]:
        """The parts of a path that lie close together share a block."""
        blocks: list[slice] = []
        for keys in self._branches.seen_before(queries, window):
            if blocks and blocks[-1].stop - keys.start <= block:
                blocks[-1] = slice(keys.start, blocks[-1].stop)
            else:
                blocks += [slice(max(stop - block, keys.start), stop) for stop in range(keys.stop, keys.start, -block)]
        return blocks

    def masked(self, queries: slice, keys: slice, window: int | None, index: Tensor) -> Tensor | None:
        """[queries, keys], or None if each query sees each key."""
        ends, depths = self._host
        too_far = window and depths[queries].max() - depths[keys].min() >= window
        if keys.stop <= queries.start and ends[keys].min() >= queries.stop and not too_far:
            return None
        rows = index[queries, None]
        masked = (rows < index[keys]) | (rows >= self._ends[keys])
        return masked | (self._depths[queries, None] - window >= self._depths[keys]) if too_far and window else masked


class _BothWays:
    """The keys that each query sees for being in its block of `Spans.blocks`. Queries count from the first key here."""

    def __init__(self, blocks: Blocks, is_whole: bool, index: Tensor) -> None:
        self._blocks, self._is_whole = blocks, is_whole
        edges = [[*(one.start for one in blocks), len(index)], [*(one.stop for one in blocks), len(index)]]
        table = send_ahead(torch.tensor(edges, device="cpu"), index.device)
        starts, self._stops = table[:, torch.bucketize(index, table[1], right=True)]
        self._starts = torch.where(starts <= index, starts if is_whole else index, self._stops)

    def keys(self, queries: slice) -> range:
        """All that any of them sees."""
        start = block_at(self._blocks, queries.start).start if self._is_whole else queries.start
        return range(start, block_at(self._blocks, queries.stop - 1).stop)

    def masked(self, queries: slice, keys: Tensor) -> Tensor:
        return (keys < self._starts[queries, None]) | (keys >= self._stops[queries, None])


class _Tiles:
    """Cuts one call into tiles, and gives the same scores and dropout in forward and backward.

    A block of queries is [KV heads, queries × group, dim], so one matmul serves a KV head's GQA group.
    Slices of queries count from the first query, and slices of keys from the first key.
    """

    def __init__(self, query: Tensor, key: Tensor, spans: Spans, scoring: Scoring, seed: int) -> None:
        self.scoring = scoring
        self.tokens, self.kv_heads, self.past_keys = len(query), key.shape[1], spans.past_keys
        self.group_size = query.shape[1] // self.kv_heads
        self.dtype = accumulator_dtype(query.dtype)
        cpu_block = min(max(scoring.window or CPU_BLOCK, SMALLEST_CPU_BLOCK), CPU_BLOCK)
        self.block = cpu_block if query.device.type == "cpu" else ACCELERATOR_BLOCK
        self.generator = torch.Generator(query.device).manual_seed(seed) if scoring.dropout else None

        self.index = torch.arange(len(key), device=query.device)
        self.last_keys = self.index[self.past_keys : self.past_keys + self.tokens]
        offsets = spans.key_offsets.long()
        documents = torch.bucketize(self.last_keys, offsets, right=True) - 1
        self.first_keys = offsets[documents]
        if not scoring.causal:
            self.last_keys = offsets[documents + 1] - 1
        if scoring.window:
            self.first_keys = torch.maximum(self.first_keys, self.last_keys - scoring.window + 1)
        self.host_offsets = spans.host_offsets.tolist()
        if spans.branches and _TreeMask not in spans.calls:
            spans.calls[_TreeMask] = _TreeMask(spans.branches, query.device)
        self.tree: _TreeMask | None = spans.calls.get(_TreeMask)
        if scoring.blocks and (_BothWays, scoring.blocks) not in spans.calls:
            spans.calls[_BothWays, scoring.blocks] = _BothWays(spans.blocks, scoring.blocks == "whole", self.index)
        self.both_ways: _BothWays | None = spans.calls.get((_BothWays, scoring.blocks))
        self.capped_holes = holes_among(key) if scoring.has_holes and scoring.softcap else None

    def _first_key(self, token: int) -> int:
        """`first_keys[token]`, without waiting for the device. It never falls as `token` rises."""
        start = self.host_offsets[bisect_right(self.host_offsets, token) - 1]
        start = start + self.past_keys if start else 0
        return max(start, token + self.past_keys - self.scoring.window + 1) if self.scoring.window else start

    def _as_keys(self, queries: slice) -> slice:
        return slice(queries.start + self.past_keys, queries.stop + self.past_keys)

    def query_blocks(self) -> Iterator[slice]:
        for start in range(0, self.tokens, self.block):
            yield slice(start, min(start + self.block, self.tokens))

    def key_blocks(self, queries: slice) -> Iterator[slice]:
        """The diagonal block comes first, so every row has a finite score from then on."""
        yield (own := self._as_keys(queries))
        near = self.both_ways.keys(own) if self.both_ways else range(own.start, own.stop)
        for start in range(own.stop, near.stop, self.block):
            yield slice(start, min(start + self.block, near.stop))
        if self.tree:
            reach = self.scoring.window and max(self.scoring.window, own.start - near.start + 1)
            yield from self.tree.earlier_blocks(range(own.start, own.stop), reach, self.block)
            return
        first = min(self._first_key(queries.start), near.start)
        for stop in range(queries.start + self.past_keys, first, -self.block):
            yield slice(max(stop - self.block, first), stop)
        if not self.scoring.causal:
            end = self.host_offsets[bisect_right(self.host_offsets, queries.stop - 1)] + self.past_keys
            for start in range(queries.stop + self.past_keys, end, self.block):
                yield slice(start, min(start + self.block, end))

    def grouped(self, states: Tensor) -> Tensor:
        """[queries, heads, dim] -> [KV heads, queries × group, dim]."""
        return states.unflatten(1, (self.kv_heads, -1)).transpose(0, 1).flatten(1, 2).to(self.dtype)

    def ungrouped(self, states: Tensor) -> Tensor:
        return states.unflatten(1, (-1, self.group_size)).transpose(0, 1).flatten(1, 2)

    def by_head(self, states: Tensor) -> Tensor:
        """[keys, KV heads, dim] -> [KV heads, keys, dim]."""
        return states.transpose(0, 1).to(self.dtype)

    def scores(self, query_block: Tensor, key_block: Tensor) -> Tensor:
        scores = (query_block @ key_block.mT).mul_(self.scoring.scale)
        cap = self.scoring.softcap
        return scores.div_(cap).tanh_().mul_(cap) if cap else scores

    def mask_(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        if self.capped_holes is not None:
            scores.masked_fill_(self.capped_holes[keys], HOLE_SCORE)
        masked, own = None, self._as_keys(queries)
        if self.both_ways and keys.start >= own.stop:
            masked = self.both_ways.masked(own, self.index[keys])
        elif self.tree:
            masked = self.tree.masked(own, keys, self.scoring.window, self.index)
        elif keys.start >= own.start or keys.start < self._first_key(queries.stop - 1):
            columns = self.index[keys]
            masked = (columns > self.last_keys[queries, None]) | (columns < self.first_keys[queries, None])
        if masked is not None:
            if self.both_ways and keys.start < own.stop:
                masked &= self.both_ways.masked(own, self.index[keys])
            scores.unflatten(1, (-1, self.group_size)).masked_fill_(masked[:, None], -torch.inf)
        return scores


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Spans,
        scoring: Scoring,
    ) -> Tensor:
        seed = draw_seed() if scoring.dropout else 0
        tiles = _Tiles(query, key, spans, scoring, seed)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        log_sum_exp = query.new_full((*query.shape[:2], 1), -torch.inf, dtype=tiles.dtype)
        if sinks is not None:
            log_sum_exp[:] = sinks[:, None]

        with torch.autocast(query.device.type, enabled=False):
            for queries in tiles.query_blocks():
                query_block = tiles.grouped(query[queries])
                # A sink is the first score of its row: the peak so far, with a weight of 1 and no value.
                peak = tiles.grouped(log_sum_exp[queries])
                total = torch.ones_like(peak)
                weighted = peak.new_zeros(*peak.shape[:2], value.shape[2])
                for keys in tiles.key_blocks(queries):
                    scores = tiles.mask_(tiles.scores(query_block, tiles.by_head(key[keys])), queries, keys)
                    new_peak = torch.maximum(peak, scores.amax(2, keepdim=True))
                    weights, decay = scores.sub_(new_peak).exp_(), (peak - new_peak).exp_()
                    peak, total = new_peak, total * decay + weights.sum(2, keepdim=True)
                    if scoring.dropout:
                        weights *= dropout_factors(weights, scoring.dropout, tiles.generator)
                    weighted.mul_(decay).baddbmm_(weights, tiles.by_head(value[keys]))
                output[queries] = tiles.ungrouped(weighted / total)
                log_sum_exp[queries] = tiles.ungrouped(peak + total.log())

        ctx.save_for_backward(query, key, value, sinks, output, log_sum_exp)
        ctx.settings = (spans, scoring, seed)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sum_exp = ctx.saved_tensors
        tiles = _Tiles(query, key, *ctx.settings)
        scoring = tiles.scoring
        query_gradient = torch.empty_like(query)
        key_gradient = torch.zeros_like(key, dtype=tiles.dtype)
        value_gradient = torch.zeros_like(value, dtype=tiles.dtype)
        # Softmax's backward subtracts each row's weighted mean gradient, which is output · its gradient.
        row_means = torch.empty_like(log_sum_exp)

        with torch.autocast(query.device.type, enabled=False):
            for queries in tiles.query_blocks():
                query_block, upstream = tiles.grouped(query[queries]), tiles.grouped(output_gradient[queries])
                normaliser = tiles.grouped(log_sum_exp[queries])
                mean = (upstream * tiles.grouped(output[queries])).sum(2, keepdim=True)
                block_gradient = torch.zeros_like(query_block)
                for keys in tiles.key_blocks(queries):
                    key_block = tiles.by_head(key[keys])
                    scores = tiles.scores(query_block, key_block)
                    cap_derivative = 1 - (scores / scoring.softcap).square_() if scoring.softcap else None
                    weights = tiles.mask_(scores, queries, keys).sub_(normaliser).exp_()
                    kept, gradient = weights, upstream @ tiles.by_head(value[keys]).mT
                    if scoring.dropout:
                        factors = dropout_factors(weights, scoring.dropout, tiles.generator)
                        kept, gradient = weights * factors, gradient.mul_(factors)
                    gradient.sub_(mean).mul_(weights)
                    if cap_derivative is not None:
                        gradient *= cap_derivative
                    value_gradient[keys].add_((kept.mT @ upstream).transpose(0, 1))
                    key_gradient[keys].add_((gradient.mT @ query_block).transpose(0, 1), alpha=scoring.scale)
                    block_gradient.baddbmm_(gradient, key_block, alpha=scoring.scale)
                query_gradient[queries] = tiles.ungrouped(block_gradient)
                row_means[queries] = tiles.ungrouped(mean)

        sink_gradient = None
        if sinks is not None:
            sink_gradient = -((sinks[:, None] - log_sum_exp).exp() * row_means).sum((0, 2))
        return query_gradient, key_gradient, value_gradient, sink_gradient, None, None
