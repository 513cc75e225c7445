"""Attention over a sliding window and compressed keys, across shards."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse.attend import attend, tied
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.selection import choose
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
    dtype, dim = matmul_dtype(query, key), key.shape[1]
    own, choice = key[:0].detach().to(dtype), None
    if compression is not None:
        pooling = plan.pooling
        own = compression.compress(pooling.members(compression.rows), pooling.numbers)[: pooling.own_blocks].to(dtype)
        if (index := compression.index) is not None:
            choice = choose(plan, index, lambda: own[:, None, dim:])
            own = tied(own, index.queries, index.weights)
    # A copy, or backward would keep the index's keys alive.
    blocks = own[:, None, None, :dim].contiguous()
    return attend(plan, query.to(dtype), key.to(dtype)[:, None], blocks, choice, slice(0, dim), scoring), own
