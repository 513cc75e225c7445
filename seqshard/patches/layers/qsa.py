"""Qwen Sparse Attention (QSA): gated GQA over the blocks that an indexer chooses, and the query's unfinished block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Mixing
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.mixer import IndexedAttention
from seqshard.mixers.sparse.selection import Selection
from seqshard.parallel.precision import accumulator_dtype
from seqshard.patches.layers.indexed import IndexedFamily


class QSAFamily(IndexedFamily):
    def sparsity(self, module: Any) -> tuple[IndexedAttention, int]:
        indexer = getattr(module, "indexer", module)
        rate = indexer.compress_ratio
        return IndexedAttention(rate=rate, has_tail=True), indexer.token_budget // rate

    def pair_width(self, module: Any) -> int:
        if self.is_indexer(module):
            return module.index_n_heads * module.index_head_dim
        return 2 * module.config.num_attention_heads * module.head_dim

    def decoder_arguments(self) -> dict[str, Any]:
        arguments = super().decoder_arguments()
        arguments["attention_mask"]["qwen_sparse_attention"] = None  # transformers 5.17's name for these layers
        return arguments

    def attend(self, attention: Any, hidden: Tensor, mixing: Mixing, arguments: dict[str, Any]) -> tuple[Tensor, None]:
        cos, sin = (table.squeeze(0) for table in arguments["position_embeddings"])
        dim, (mixer, budget) = attention.head_dim, self.sparsity(attention)
        query, gate = attention.q_proj(hidden).unflatten(2, (-1, 2 * dim)).chunk(2, 3)
        key, value = (layer(hidden).unflatten(2, (-1, dim)) for layer in (attention.k_proj, attention.v_proj))
        query, key = _rotated(attention.q_norm(query), cos, sin), _rotated(attention.k_norm(key), cos, sin)
        states = torch.cat([key, value.squeeze(0)], 2)

        queries, rows = attention.indexer(hidden.detach(), cos, sin, seqshard_stage=_project)
        index = Index(queries, queries.new_ones(queries.shape[:2]), budget)
        selection = Selection(index, rows, partial(attention.indexer, seqshard_stage=_pool))
        scoring = Scoring(attention.scaling, dropout=attention.attention_dropout if attention.training else 0.0)
        heads = mixing.mix(mixer, query, states, slice(dim, 2 * dim), selection, scoring)
        return attention.o_proj((heads * gate.sigmoid()).flatten(2)), None


def _project(indexer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The queries, and each token's key beside its rotation. The scores' scale is left out, as it changes no order."""
    heads = indexer.index_qk_proj(hidden).unflatten(2, (-1, indexer.index_head_dim))
    queries = _rotated(indexer.q_layernorm(heads[:, :, :-1]), cos, sin)
    return queries, torch.cat([heads[0, :, -1].to(queries.dtype), cos.to(queries.dtype), sin.to(queries.dtype)], 1)


def _pool(indexer: Any, rows: Tensor) -> Tensor:
    """A block's key is the mean of its tokens' keys, at the position of the first."""
    keys, rotations = rows.tensor_split([indexer.index_head_dim], 2)
    means = keys.mean(1, dtype=accumulator_dtype(keys.dtype)).to(keys.dtype)
    return _rotated(indexer.k_layernorm(means[None, :, None]), *rotations[:, 0].chunk(2, 1)).squeeze(1)


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[1, tokens, heads, dim] -> [tokens, heads, dim], in the same dtype. The tables cover only the first channels."""
    turned, rest = states.squeeze(0).tensor_split([cos.shape[1]], 2)
    first, second = turned.chunk(2, 2)
    turned = turned * cos[:, None] + torch.cat([-second, first], 2) * sin[:, None]
    return torch.cat([turned.to(states.dtype), rest], 2)
