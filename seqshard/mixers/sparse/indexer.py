"""Choose the blocks that each query attends to, by the scores of a small indexer. A block may be one token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqshard.mixers.sparse.fused import fused_kernels
from seqshard.mixers.sparse.tiles import Visibility
from seqshard.parallel.precision import accumulator_dtype, as_operand, wide_matmul

# The most scores held at a time, before the sum over heads.
CPU_SCORES = 2**20
ACCELERATOR_SCORES = 2**26
LOWEST_SCORE = -3e38
"""For one that overflows, so that a block that a query sees always comes before one that it does not."""


@dataclass(frozen=True, eq=False)
class Index:
    queries: Tensor
    """[tokens, heads, dim]."""
    weights: Tensor
    """[tokens, heads]."""
    budget: int
    """How many blocks a query keeps."""
    rectified: bool = True
    """Whether each head's score passes a ReLU before the weighted sum."""


def index_scores(queries: Tensor, weights: Tensor, keys: Tensor, rectified: bool = True) -> Tensor:
    """[batch, queries, heads, dim], [batch, queries, heads] and [batch, keys, dim] -> [batch, queries, keys]."""
    limit = CPU_SCORES if keys.device.type == "cpu" else ACCELERATOR_SCORES
    flat = as_operand(queries).flatten(1, 2)
    factors = weights.flatten(0, 1)[:, None].to(accumulator_dtype(keys.dtype))

    def summed(part: Tensor) -> Tensor:
        scores = wide_matmul(flat, part.mT).view(len(factors), weights.shape[2], part.shape[1])
        return torch.bmm(factors, scores.relu_() if rectified else scores)

    parts = [summed(part) for part in keys.split(max(limit // weights.numel(), 1), 1)]
    return torch.cat(parts, 2).view(*weights.shape[:2], keys.shape[1])


def best_blocks(scores: Tensor, mask: Tensor, budget: int) -> Tensor:
    """[..., blocks] -> the places of `budget` of them. Masked ones come last, and of equal ones the earliest first.

    Blocks tie if every head's ReLU cuts them off, or if they have the same tokens and no position.
    """
    best, places = scores.clamp_min_(LOWEST_SCORE).masked_fill_(mask, -torch.inf).topk(budget, sorted=False)
    if not budget:
        return places
    cut_off = best.amin(-1, keepdim=True)
    is_level = best == cut_off
    counts = ((scores == cut_off).cumsum(-1, dtype=torch.int32), is_level.cumsum(-1, dtype=torch.int32))
    return torch.searchsorted(*counts).where(is_level, places)


@torch.no_grad()
def choose_blocks(index: Index, keys: Tensor, visibility: Visibility) -> Tensor | None:
    """[blocks, members, dim] -> int32 [queries, budget], with -1 for no block. None if no query sees more than that.

    A block scores as its best member does.
    """
    if visibility.most_blocks <= index.budget:
        return None
    if kernels := fused_kernels("triton_indexer", index.queries[:0].to(keys.dtype), keys):
        scorers = index.queries.to(keys.dtype), index.weights
        return kernels.choose_blocks(*scorers, keys, visibility.blocks, index.budget, index.rectified)
    chosen = keys.new_full((len(index.queries), index.budget), -1, dtype=torch.int32)
    keys = as_operand(keys).contiguous()
    with torch.autocast(keys.device.type, enabled=False):
        for tile in visibility.tiles:
            blocks = visibility.indices(tile.blocks)
            mask = visibility.blocks.mask(tile.queries, blocks)
            if tile.most_blocks > index.budget:
                queries, weights = index.queries[None, tile.queries], index.weights[None, tile.queries]
                scores = index_scores(queries, weights, tile.blocks.of(keys).flatten(0, 1)[None], index.rectified)[0]
                scores = scores.unflatten(1, (len(blocks), -1)).amax(2) if keys.shape[1] > 1 else scores
            else:
                scores = torch.zeros_like(mask, dtype=torch.float32)
            best = best_blocks(scores, mask, min(index.budget, len(blocks)))
            chosen[tile.queries, : best.shape[1]] = blocks[best].masked_fill_(mask.gather(1, best), -1)
    return chosen
