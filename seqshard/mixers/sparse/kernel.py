"""Attention over a window of tokens and over compressed blocks, where all heads share keys that are also the values.

One tile of queries is scored at a time. Only the inputs are saved, and backward scores each tile again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse.tiles import Runs, Tile, Visibility
from seqshard.parallel.precision import accumulator_dtype, as_operand, wide_matmul
from seqshard.parallel.rng import draw_seed, dropout_factors

# Up to this many times the chosen blocks, scoring all and masking costs less than a copy of each query's own.
MASKED_UP_TO = 2
_ALIGNMENT = 8


def shared_key_attention(
    query: Tensor, tokens: Tensor, blocks: Tensor, chosen: Tensor | None, visibility: Visibility, scoring: Scoring
) -> Tensor:
    """[local tokens, heads, dim] -> the same. The keys are [tokens or blocks, dim]; `chosen` is `choose_blocks`'s."""
    return _SharedKeys.apply(query, tokens, blocks, scoring.sinks, chosen, visibility, scoring)


class _Keys:
    """One tile's keys, in parts: [1, keys, dim] that its queries share, and perhaps [queries, keys, dim] of their own.

    The shared part ends with keys of zeros. They align the matmuls, and the last is the sink, which has no value.
    """

    def __init__(
        self, tokens: Tensor, blocks: Tensor, chosen: Tensor | None, visibility: Visibility, tile: Tile
    ) -> None:
        self._visibility, self._window, self._blocks = visibility, tile.window, tile.blocks
        self._gathered = None
        chosen = chosen[tile.queries] if chosen is not None and tile.most_blocks > chosen.shape[1] else None
        masks, own = [visibility.token_mask(tile)], []
        if chosen is not None and tile.blocks.size > MASKED_UP_TO * chosen.shape[1]:
            self._blocks, self._gathered = Runs.between(0, 0), chosen.flatten()
            own = [
                (blocks.index_select(0, self._gathered).unflatten(0, chosen.shape), visibility.block_mask(tile, chosen))
            ]
        elif tile.blocks.size:
            masks.append(visibility.block_mask(tile, places := visibility.places(tile.blocks)))
            if chosen is not None:
                masks[1] |= torch.ones_like(masks[1]).scatter_(1, torch.searchsorted(places, chosen), False)

        shared = [*self._window.parts(tokens), *self._blocks.parts(blocks)]
        zeros = _ALIGNMENT - sum(map(len, shared)) % _ALIGNMENT
        shared.append(tokens.new_zeros(zeros, tokens.shape[1]))
        masks.append(masks[0].new_ones(len(masks[0]), zeros))
        self._parts, self._masks = zip(*own, (torch.cat(shared)[None], torch.cat(masks, 1)), strict=True)
        self._widths = [part.shape[1] for part in self._parts]

    def dot(self, states: Tensor) -> Tensor:
        """[queries, heads, dim] -> [queries, heads, keys]."""
        scores = [_times(states, part.mT) for part in self._parts]
        return torch.cat(scores, 2) if len(scores) > 1 else scores[0]

    def softmax(self, query: Tensor, sinks: Tensor, scale: float) -> Tensor:
        scores = self.dot(query)
        bias = torch.where(torch.cat(self._masks, 1)[:, None], -torch.inf, 0.0)
        torch.add(bias, scores, alpha=scale, out=scores)
        scores[..., -1] = sinks
        return scores.softmax(2)

    def weigh(self, weights: Tensor) -> Tensor:
        """[queries, heads, keys] -> [queries, heads, dim]."""
        first, *rest = map(_times, weights.split(self._widths, 2), self._parts)
        return first.add_(rest[0]) if rest else first

    def add_gradients(self, weights: Tensor, states: Tensor, tokens: Tensor, blocks: Tensor) -> None:
        """Add `weights`ᵀ · `states` to these gradients. They are [queries, any, keys] and [queries, any, dim]."""
        *own, shared = weights.split(self._widths, 2)
        if self._gathered is not None:
            blocks.index_add_(0, self._gathered, wide_matmul(own[0].mT, states).flatten(0, 1))
        gradient = wide_matmul(shared.flatten(0, 1).T[None], states.flatten(0, 1)[None])[0]
        for keys, target in ((self._window, tokens), (self._blocks, blocks)):
            part, gradient = gradient[: keys.size], gradient[keys.size :]
            if len(keys.slices) > 1:
                target.index_add_(0, self._visibility.places(keys), part)
            else:
                keys.of(target).add_(part)


def _times(states: Tensor, part: Tensor) -> Tensor:
    """[queries, heads, n] by [1 or queries, n, m]."""
    return wide_matmul(states.reshape(len(part), -1, states.shape[2]), part).view(*states.shape[:2], -1)


class _SharedKeys(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        tokens: Tensor,
        blocks: Tensor,
        sinks: Tensor,
        chosen: Tensor | None,
        visibility: Visibility,
        scoring: Scoring,
    ) -> Tensor:
        seed = draw_seed() if scoring.dropout else 0
        generator = torch.Generator(query.device).manual_seed(seed) if scoring.dropout else None
        ctx.save_for_backward(query, tokens, blocks, sinks, chosen)
        ctx.settings = (visibility, scoring, seed)
        output, tokens, blocks = torch.empty_like(query), as_operand(tokens), as_operand(blocks)
        with torch.autocast(query.device.type, enabled=False):
            for tile in visibility.tiles:
                keys = _Keys(tokens, blocks, chosen, visibility, tile)
                weights = keys.softmax(as_operand(query[tile.queries]), sinks, scoring.scale)
                if generator is not None:
                    weights *= dropout_factors(weights, scoring.dropout, generator)
                output[tile.queries] = keys.weigh(weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, tokens, blocks, sinks, chosen = ctx.saved_tensors
        visibility, scoring, seed = ctx.settings
        generator = torch.Generator(query.device).manual_seed(seed) if scoring.dropout else None
        query_gradient, dtype = torch.empty_like(query), accumulator_dtype(query.dtype)
        *key_gradients, sink_gradient = (part.new_zeros(part.shape, dtype=dtype) for part in (tokens, blocks, sinks))
        tokens, blocks = as_operand(tokens), as_operand(blocks)
        with torch.autocast(query.device.type, enabled=False):
            for tile in visibility.tiles:
                keys = _Keys(tokens, blocks, chosen, visibility, tile)
                queries, upstream = as_operand(query[tile.queries]), as_operand(output_gradient[tile.queries])
                weights = keys.softmax(queries, sinks, scoring.scale)
                kept = weights if generator is None else weights * dropout_factors(weights, scoring.dropout, generator)
                gradient = keys.dot(upstream).mul_(kept)
                gradient.addcmul_(weights, gradient.sum(2, keepdim=True), value=-1)
                sink_gradient += gradient[..., -1].sum(0)
                query_gradient[tile.queries] = keys.weigh(gradient.mul_(scoring.scale))
                # A key's gradients as a key and as a value come from one matmul, and so are scattered once.
                keys.add_gradients(torch.cat([gradient, kept], 1), torch.cat([queries, upstream], 1), *key_gradients)
        return query_gradient, *key_gradients, sink_gradient, None, None, None
