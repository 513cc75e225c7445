"""Choose the compressed keys that each query attends to, by the scores of a small indexer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqshard.mixers.sparse.tiles import Visibility
from seqshard.parallel.precision import accumulator_dtype, as_operand, wide_matmul

# The most scores held at a time, before the sum over heads.
CPU_SCORES = 2**20
ACCELERATOR_SCORES = 2**26
# Rounding loses this in any score but 0, which a block gets if every head's ReLU cuts it off.
_TIE_BREAK = 2.0**-100


@dataclass(frozen=True, eq=False)
class Index:
    queries: Tensor
    """[tokens, heads, dim]."""
    weights: Tensor
    """[tokens, heads]."""
    budget: int
    """How many blocks a query keeps."""


def index_scores(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[batch, queries, heads, dim], [batch, queries, heads] and [batch, keys, dim] -> [batch, queries, keys]."""
    limit = CPU_SCORES if keys.device.type == "cpu" else ACCELERATOR_SCORES
    flat = as_operand(queries).flatten(1, 2)
    factors = weights.flatten(0, 1)[:, None].to(accumulator_dtype(keys.dtype))
    parts = [
        torch.bmm(factors, wide_matmul(flat, part.mT).relu_().view(len(factors), weights.shape[2], part.shape[1]))
        for part in keys.split(max(limit // weights.numel(), 1), 1)
    ]
    return torch.cat(parts, 2).view(*weights.shape[:2], keys.shape[1])


def best_blocks(scores: Tensor, mask: Tensor, budget: int) -> Tensor:
    """[..., blocks] -> the places of `budget` of them. Masked ones come last, and of equal zeros the earliest first."""
    places = torch.arange(scores.shape[-1], device=scores.device, dtype=scores.dtype)
    return scores.sub_(places, alpha=_TIE_BREAK).masked_fill_(mask, -torch.inf).topk(budget, sorted=False).indices


@torch.no_grad()
def choose_blocks(index: Index, keys: Tensor, visibility: Visibility) -> Tensor | None:
    """[local tokens, budget], set only for the tiles in which a query sees more than that. None if there is none."""
    tiles = [tile for tile in visibility.tiles if tile.most_blocks > index.budget]
    if not tiles:
        return None
    chosen = keys.new_zeros(len(index.queries), index.budget, dtype=torch.int32)
    keys = as_operand(keys).contiguous()
    with torch.autocast(keys.device.type, enabled=False):
        for tile in tiles:
            seen, places = tile.blocks.of(keys)[None], visibility.places(tile.blocks)
            scores = index_scores(index.queries[None, tile.queries], index.weights[None, tile.queries], seen)
            chosen[tile.queries] = places[best_blocks(scores[0], visibility.block_mask(tile, places), index.budget)]
    return chosen
