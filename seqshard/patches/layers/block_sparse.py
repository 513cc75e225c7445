"""Grouped-query attention in which each KV head chooses its own blocks, as in MiniMax Sparse Attention.

A block scores as its best token does, and a query's latest blocks are always chosen.
"""

from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Mixing
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.mixer import IndexedAttention
from seqshard.mixers.sparse.selection import Selection
from seqshard.patches.layers.indexed import Arguments, IndexedFamily, rotate


class BlockSparseFamily(IndexedFamily):
    """The defaults describe MiniMax-M3's layer."""

    def sparsity(self, module: Any) -> tuple[IndexedAttention, int]:
        config = module.config
        mixer = IndexedAttention(rate=config.index_block_size, local_blocks=config.index_local_blocks)
        return mixer, config.index_topk_blocks - config.index_local_blocks

    def pair_width(self, module: Any) -> int:
        if self.is_indexer(module):  # it has a key for each token of a block
            return module.num_heads * module.head_dim * module.block_size
        return 2 * module.config.num_attention_heads * module.head_dim

    def attend(self, attention: Any, hidden: Tensor, mixing: Mixing, arguments: Arguments) -> tuple[Tensor, None]:
        rotation, (mixer, budget), dim = arguments["position_embeddings"], self.sparsity(attention), attention.head_dim
        query, key = _project(attention, hidden, *rotation)
        states = torch.cat([key, attention.v_proj(hidden)[0].unflatten(1, (-1, dim))], 2)
        index_queries, index_keys = attention.indexer(hidden.detach(), *rotation, seqshard_stage=_project)
        weights = index_keys.new_ones(len(index_keys), 1)
        scoring = Scoring(attention.scaling, dropout=attention.attention_dropout if attention.training else 0.0)

        heads = []
        for head, group in enumerate(query.chunk(states.shape[1], 1)):
            index = Index(index_queries[:, head, None], weights, budget, rectified=False)
            selection = Selection(index, index_keys[:, 0], None)
            heads.append(mixing.mix(mixer, group, states[:, head, None], slice(dim, 2 * dim), selection, scoring))
        return attention.o_proj(torch.cat(heads, 1).flatten(1)[None]), None


def _project(module: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and the keys of an attention module or its indexer. Each is [local tokens, heads, dim]."""
    dim, layers = module.head_dim, ((module.q_proj, module.q_norm), (module.k_proj, module.k_norm))
    query, key = (norm(layer(hidden).unflatten(2, (-1, dim))) for layer, norm in layers)
    query, key = rotate(module, query, key, cos[..., :dim], sin[..., :dim])
    return query[0], key[0]
