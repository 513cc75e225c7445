"""Latent attention (MLA) with an indexer, which is DeepSeek Sparse Attention (DSA).

It runs in the absorbed form: all heads attend to the latent itself, so that only the latent travels and is gathered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Mixing
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.mixer import IndexedAttention
from seqshard.mixers.sparse.selection import Selection
from seqshard.patches.layers.indexed import BY_POSITION, Arguments, IndexedFamily, rotate
from seqshard.patches.layers.up_projection import absorb, check_up_projection


class Queries(NamedTuple):
    """Each is [1, local tokens, ...]."""

    heads: Tensor
    """[..., heads, dim], before their rotation."""
    for_indexer: Tensor
    output_gate: Tensor | None = None
    """For each head or each of its values, before the sigmoid."""


class LatentFamily(IndexedFamily):
    """The defaults describe DeepSeek-V3.2's layer."""

    splits_at_jumps = BY_POSITION
    passes_choice = False
    """Whether a layer returns its choice, which the next one is given as `prev_topk_indices`."""
    index_rotates_last = False
    """Whether the indexer's rotary channels are the last of a head, and not the first."""

    def queries(self, attention: Any, hidden: Tensor, arguments: Arguments) -> Queries:
        low_rank = attention.q_a_layernorm(attention.q_a_proj(hidden))
        return Queries(attention.q_b_proj(low_rank).unflatten(2, (attention.num_heads, -1)), low_rank)

    def latents(self, attention: Any, hidden: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """The latent, and the rotary key before its rotation. Each is [1, local tokens, width]."""
        latent, rotary = attention.kv_a_proj_with_mqa(hidden).tensor_split([attention.kv_lora_rank], 2)
        return attention.kv_a_layernorm(latent), rotary

    def index_queries(self, indexer: Any, inputs: Tensor, arguments: Arguments) -> Tensor:
        """[1, local tokens, heads, dim], before their rotation."""
        return indexer.wq_b(inputs).unflatten(2, (-1, indexer.head_dim))

    def index_keys(self, indexer: Any, hidden: Tensor) -> Tensor:
        """[1, local tokens, width], before their rotation."""
        return indexer.k_norm(indexer.wk(hidden))

    def pool(self, indexer: Any) -> Callable[[Tensor], Tensor] | None:
        """As `Selection.pool`."""
        return None

    def rotary_dim(self, module: Any) -> int:
        """Of an attention module or its indexer."""
        return module.qk_rope_head_dim

    def sparsity(self, module: Any) -> tuple[IndexedAttention, int]:
        return IndexedAttention(), module.config.index_topk

    def pair_width(self, module: Any) -> int:
        """As the stock layer attends: the absorbed form's wider heads are not the model's work."""
        if self.is_indexer(module):
            return module.n_heads * module.head_dim
        return module.num_heads * (module.qk_head_dim + module.v_head_dim)

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        if self.is_indexed(module):
            check_up_projection(module.kv_b_proj)
        return super().mixer_forward(module)

    def layer_output(self, state: Tensor) -> Any:
        return (state, None) if self.passes_choice else state

    def may_start_stage(self, config: Any, layer: int) -> bool:
        return not self.passes_choice or config.indexer_types[layer] != "shared"

    def attend(self, attention: Any, hidden: Tensor, mixing: Mixing, arguments: Arguments) -> tuple[Any, ...]:
        queries, for_indexer, gate = self.queries(attention, hidden, arguments)
        selection = self._select(attention, hidden, for_indexer, arguments)
        plain, rotary = queries.tensor_split([attention.qk_nope_head_dim], 3)
        latent, rotary_key = self.latents(attention, hidden, arguments)
        rotary, rotary_key = self._rotate(attention, rotary, rotary_key[:, :, None], arguments)

        latent, matrix = absorb(attention.kv_b_proj, latent[0])
        to_keys, to_values = matrix.unflatten(0, (attention.num_heads, -1)).tensor_split([plain.shape[3]], 1)
        absorbed = _by_head(plain[0], to_keys)
        query = torch.cat([absorbed, rotary[0].to(absorbed.dtype)], 2)
        states = torch.cat([latent[:, None].to(query.dtype), rotary_key[0].to(query.dtype)], 2)
        del absorbed, plain, queries

        dropout = attention.attention_dropout if attention.training else 0.0
        scoring = Scoring(attention.scaling, sinks=getattr(attention, "sinks", None), dropout=dropout)
        mixed = mixing.mix(self.sparsity(attention)[0], query, states, slice(0, latent.shape[1]), selection, scoring)

        heads = _by_head(mixed, to_values.mT)
        if gate is not None:
            heads = heads * gate.reshape(*heads.shape[:2], -1).sigmoid()
        output = attention.o_proj(heads.flatten(1)[None])
        return (output, None, selection.chosen) if self.passes_choice else (output, None)

    def _select(self, attention: Any, hidden: Tensor, for_indexer: Tensor, arguments: Arguments) -> Selection:
        if (indexer := attention.indexer) is None:
            if (chosen := arguments["prev_topk_indices"]) is None:
                raise UnsupportedModelError(
                    f"Layer {attention.layer_idx} has no indexer, and the layer before it makes no choice that it "
                    'could take, so the stock model cannot run either. Make it "full" in config.indexer_types.'
                )
            return Selection(None, None, None, chosen)
        if (rotation := arguments["position_embeddings"]) is not None:  # its frequencies may be learned
            arguments = arguments | {"position_embeddings": [part.detach() for part in rotation]}
        # FSDP2 would copy a dict among the arguments, and cast its tensors.
        stage = partial(self._index, arguments)
        queries, weights, rows = indexer(hidden.detach(), for_indexer.detach(), seqshard_stage=stage)
        return Selection(Index(queries, weights, self.sparsity(indexer)[1]), rows, self.pool(indexer))

    def _index(self, arguments: Arguments, indexer: Any, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        """The stock indexer's positive scales are left out, as they change no order."""
        pair = [self.index_queries(indexer, inputs, arguments), self.index_keys(indexer, hidden)[:, :, None]]
        if width := self.rotary_dim(indexer):
            start = indexer.head_dim - width if self.index_rotates_last else 0
            before, rotary, after = zip(*(one.tensor_split([start, start + width], 3) for one in pair), strict=True)
            parts = zip(before, self._rotate(indexer, rotary[0], rotary[1], arguments), after, strict=True)
            pair = [torch.cat(part, 3) for part in parts]
        weights = indexer.weights_proj(as_input_of(indexer.weights_proj, hidden))
        return pair[0][0], weights[0], pair[1][0, :, 0]

    def _rotate(self, module: Any, query: Tensor, key: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """Each is [1, local tokens, heads, rotary dim]."""
        if not self.rotary_dim(module):
            return query, key
        return rotate(module, query, key, *arguments["position_embeddings"])


def as_input_of(layer: Any, states: Tensor) -> Tensor:
    """`from_pretrained` keeps some layers in fp32. A packed weight's dtype says nothing of its input's."""
    return states.to(layer.weight.dtype) if layer.weight.is_floating_point() else states


def _by_head(states: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] and [heads, inputs, outputs] -> [tokens, heads, outputs]."""
    return torch.bmm(states.transpose(0, 1), matrices).transpose(0, 1)
