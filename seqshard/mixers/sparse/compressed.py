"""Attention over a sliding window and compressed keys, across shards.

Queries stay on their rank. A halo exchange brings the tokens before the shard, and an all-to-all the compressed keys.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.indexer import Index, choose_blocks
from seqshard.mixers.sparse.kernel import shared_key_attention
from seqshard.notices import say_once
from seqshard.parallel.precision import matmul_dtype


@dataclass(frozen=True, eq=False)
class Compression:
    """A layer's compressor: its projection of each token, and its function from a block's tokens to a key."""

    rate: int
    rows: Tensor
    """[tokens, series, width]. A block pools the last series of its own tokens, and the first of the block before."""
    compress: Callable[[Tensor, Tensor], Tensor]
    """[blocks, span, width] and their numbers within the document -> [blocks, the key and then the index's key]."""
    index: Index | None
    """Without one, a query attends to all past blocks."""

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.rate, self.rows.shape[1])


def compressed_attention(
    query: Tensor, key: Tensor, compression: Compression | None, plan: BlockPlan, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """[local tokens, heads, dim] and [local tokens, dim] -> the output, and the blocks that this rank compressed."""
    if query.is_cuda:
        say_once(
            "Compressed attention runs in plain torch, a tile of queries at a time, which is slower than a fused "
            "kernel. seqshard has none for it, so there is nothing to install."
        )
    dtype, dim = matmul_dtype(query, key), key.shape[1]
    states = key if compression is None else torch.cat([key, compression.rows.flatten(1)], 1)
    if plan.halo.mesh.sp_size > 1:
        # Even an empty halo joins the graph, so that every rank takes part in backward's exchange.
        states = torch.cat([plan.halo.exchange(states), states])
    # A copy, or backward would keep the compressor's rows alive for the keys' sake.
    tokens = states[:, :dim].to(dtype).contiguous()

    own = blocks = tokens[:0].detach()
    chosen = None
    if compression is not None:
        members = states[:, dim:].reshape(-1, compression.rows.shape[2]).index_select(0, plan.members.flatten())
        members = members.to(compression.rows.dtype).unflatten(0, plan.members.shape)
        own = compression.compress(members, plan.numbers)[: plan.own_blocks].to(dtype)
        fetched = plan.fetch(own)
        blocks = fetched[:, :dim].contiguous()
        if (index := compression.index) is not None:
            chosen = choose_blocks(index, fetched[:, dim:], plan.visibility)
            # An adapter in the indexer has no effect on the gradient, but DDP waits for one: it gets zeros.
            for part in (index.queries, index.weights):
                blocks = blocks + part[:0].sum().to(dtype) if part.requires_grad else blocks
    return shared_key_attention(query.to(dtype), tokens, blocks, chosen, plan.visibility, scoring), own
