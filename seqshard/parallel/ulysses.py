"""Ulysses attention: trade token shards for head shards, attend within each document, and trade back."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from seqshard.parallel.attention import attend
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.layout import Layout, even_split
from seqshard.parallel.precision import product_dtype
from seqshard.parallel.scoring import Scoring


@torch.compiler.disable
def ulysses_attention(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Causal attention over the whole sequence. Takes and gives [local tokens, all heads, dim]."""
    dtype = product_dtype(query, key, value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    rank, size = layout.mesh.sp_rank, layout.mesh.sp_size
    if size == 1:
        return attend(query, key, value, layout.spans, scoring)

    group_size = query.shape[1] // key.shape[1]
    query_heads = [range(*edges) for edges in pairwise([0, *accumulate(even_split(query.shape[1], size))])]
    key_heads = [_key_heads_for(heads, group_size) for heads in query_heads]
    deals = (
        _Deal(query_heads, query.shape[2]),
        _Deal(key_heads, key.shape[2]),
        _Deal(key_heads, value.shape[2]),
    )
    query, key, value = _TokensToHeads.apply(layout, deals, query, key, value)

    heads = query_heads[rank]
    if scoring.sinks is not None:
        scoring = replace(scoring, sinks=scoring.sinks[heads.start : heads.stop])
    if heads:
        key, value = (_align(states, heads, group_size) for states in (key, value))
        output = attend(query, key, value, layout.spans, scoring)
    else:
        # A rank without heads keeps its empty states in the graph, to take part in backward's exchanges.
        output = value + (query * key).sum() + (0 if scoring.sinks is None else scoring.sinks.sum().to(dtype))
    (output,) = _HeadsToTokens.apply(layout, (_Deal(query_heads, value.shape[2]),), output)
    return output


def _key_heads_for(query_heads: range, group_size: int) -> range:
    if not query_heads:
        return range(0)
    return range(query_heads[0] // group_size, query_heads[-1] // group_size + 1)


def _align(states: Tensor, query_heads: range, group_size: int) -> Tensor:
    """Kernels want as many query heads for each key head; repeat the key heads where the cut broke that."""
    owners = [head // group_size - query_heads[0] // group_size for head in query_heads]
    if len({owners.count(owner) for owner in owners}) == 1:
        return states
    by_head = states.unbind(1)
    return torch.stack([by_head[owner] for owner in owners], dim=1)


@dataclass(frozen=True)
class _Deal:
    """The heads of one tensor that each SP rank gets. Ranks may share a key head."""

    heads: list[range]
    dim: int

    def width(self, rank: int) -> int:
        return len(self.heads[rank]) * self.dim


def _message_sizes(layout: Layout, deals: tuple[_Deal, ...]) -> tuple[list[int], list[int]]:
    """The elements exchanged with each rank, on the side of token shards and on the side of head shards."""
    rank = layout.mesh.sp_rank
    widths = [sum(deal.width(other) for deal in deals) for other in range(layout.mesh.sp_size)]
    return (
        [layout.counts.held[rank] * width for width in widths],
        [count * widths[rank] for count in layout.counts.held],
    )


def _views(message: Tensor, tokens: int, deals: tuple[_Deal, ...], rank: int) -> tuple[Tensor, ...]:
    """A flat message of `rank`'s heads -> one [tokens, heads, dim] view for each tensor in it."""
    widths = [deal.width(rank) for deal in deals]
    parts = message.view(tokens, sum(widths)).split(widths, dim=1)
    return tuple(part.view(tokens, len(deal.heads[rank]), deal.dim) for part, deal in zip(parts, deals, strict=True))


class _TokensToHeads(torch.autograd.Function):
    """Several [local tokens, all heads, dim] -> [all tokens, local heads, dim], in one all-to-all."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, deals: tuple[_Deal, ...], *states: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = (layout, deals)
        token_side, head_side = _message_sizes(layout, deals)
        sent = states[0].new_empty(sum(token_side))
        for rank, message in enumerate(sent.split(token_side)):
            views = _views(message, len(states[0]), deals, rank)
            for view, source, deal in zip(views, states, deals, strict=True):
                view.copy_(source[:, deal.heads[rank].start : deal.heads[rank].stop])
        received = all_to_all(sent, token_side, head_side, layout.mesh)
        return _views(received, sum(layout.counts.held), deals, layout.mesh.sp_rank)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_HeadsToTokens.apply(*ctx.plan, *gradients)


class _HeadsToTokens(torch.autograd.Function):
    """The adjoint of `_TokensToHeads`: what several ranks hold of one head is summed."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, deals: tuple[_Deal, ...], *states: Tensor) -> tuple[Tensor, ...]:
        ctx.plan = (layout, deals)
        token_side, head_side = _message_sizes(layout, deals)
        sent = torch.cat([part.flatten(1) for part in states], dim=1) if len(states) > 1 else states[0]
        received = all_to_all(sent.reshape(-1), head_side, token_side, layout.mesh)
        tokens = layout.counts.held[layout.mesh.sp_rank]
        results = tuple(received.new_zeros(tokens, max(heads.stop for heads in deal.heads), deal.dim) for deal in deals)
        for rank, message in enumerate(received.split(token_side)):
            for view, result, deal in zip(_views(message, tokens, deals, rank), results, deals, strict=True):
                result[:, deal.heads[rank].start : deal.heads[rank].stop].add_(view)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_TokensToHeads.apply(*ctx.plan, *gradients)
