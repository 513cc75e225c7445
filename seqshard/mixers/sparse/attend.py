"""Attention over a window and chosen blocks, across shards. A query goes to the rank that its plan names, and back."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.kept import kept_attention
from seqshard.mixers.sparse.blocks import BlockPlan, Share
from seqshard.mixers.sparse.choice import budget_of
from seqshard.mixers.sparse.kernel import Call, attention_backward, attention_forward
from seqshard.parallel.rng import draw_seed


def attend(
    plan: BlockPlan,
    query: Tensor,
    states: Tensor,
    own_blocks: Tensor | None,
    choice: Tensor | None,
    values: slice,
    scoring: Scoring,
) -> Tensor:
    """[local tokens, heads, key dim] -> [local tokens, heads, value dim]. `states` are [local tokens, KV heads, width].

    `own_blocks` are compressed keys, [own blocks, 1, KV heads, width]. Without them a block is its tokens' `states`.
    Those are as many as the document's tokens on each rank, so backward fetches them again.
    """

    def run() -> Tensor:
        share = plan.attention(budget := budget_of(choice, plan.pattern))
        keys = (states, None) if own_blocks is None else (share.window.take(states), share.blocks.take(own_blocks))
        return _Attend.apply(query, *keys, scoring.sinks, None if budget is None else choice, share, values, scoring)

    return kept_attention(run, query.device if scoring.dropout else None)


def tied(states: Tensor, *unused: Tensor | None) -> Tensor:
    """An adapter in the indexer has no effect on the gradient, but DDP waits for one: it gets zeros."""
    zeros = [part[:0].sum().to(states.dtype) for part in unused if part is not None and part.requires_grad]
    return states + sum(zeros) if zeros else states


def _call(share: Share, choice: Tensor | None, scoring: Scoring, values: slice, seed: int) -> Call:
    return Call(share.visibility, None if choice is None else share.choices.unpacked(choice), scoring, values, seed)


def _keys(share: Share, tokens: Tensor, blocks: Tensor | None) -> tuple[Tensor, Tensor]:
    return share.past.fetch(tokens) if blocks is None else (tokens, blocks)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        tokens: Tensor,
        blocks: Tensor | None,
        sinks: Tensor | None,
        choice: Tensor | None,
        share: Share,
        values: slice,
        scoring: Scoring,
    ) -> Tensor:
        ctx.share, ctx.settings = share, (scoring, values, draw_seed() if scoring.dropout else 0)
        query, choice = share.queries.take(query), None if choice is None else share.queries.take(choice)
        keys = _keys(share, tokens, blocks)
        computed, log_sum_exp = attention_forward(_call(share, choice, *ctx.settings), query, *keys, sinks)
        output = share.queries.give_back(computed)
        # The layer's next step saves `output` too, so of what was computed only the other ranks' rows are added.
        ctx.save_for_backward(
            query, tokens, blocks, sinks, choice, output, share.queries.borrowed(computed), log_sum_exp
        )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, tokens, blocks, sinks, choice, output, borrowed, log_sum_exp = ctx.saved_tensors
        share: Share = ctx.share
        keys = _keys(share, tokens, blocks)
        results = share.queries.merge(output, borrowed), log_sum_exp, share.queries.take(output_gradient)
        call = _call(share, choice, *ctx.settings)
        of_query, of_tokens, of_blocks, of_sinks = attention_backward(call, query, *keys, sinks, *results)
        of_keys = (
            (share.past.gradient(of_tokens, of_blocks, tokens.dtype), None)
            if blocks is None
            else (of_tokens, of_blocks)
        )
        return share.queries.give_back(of_query), *of_keys, of_sinks, None, None, None, None
