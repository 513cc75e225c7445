"""DeepSeek-V4: compressed attention, several residual streams, and experts chosen by token id.

Its compressors cut blocks by a token's place in the row, so its attention gets a forward of our own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models import deepseek_v4

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.sparse.compressed import Compression
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.mixer import CompressedAttention
from seqshard.parallel.documents import Documents
from seqshard.parallel.precision import accumulator_dtype, matmul_dtype
from seqshard.patches.families.base import Family, attended_pairs, register
from seqshard.patches.state import stock_mixer_forward

Rotation = tuple[Tensor, Tensor]


@register("deepseek_v4")
class DeepSeekV4(Family):
    # The stock load-balancing loss leaves the hash routers out.
    router = "TopKRouter"
    routing_biases = ("e_score_correction_bias",)
    # Our forward of the indexer reads the scorer's projection, and never calls the scorer.
    token_wise = ("DeepseekV4HashRouter", "DeepseekV4HyperConnection", "DeepseekV4HyperHead", "DeepseekV4IndexerScorer")
    mixers = (CompressedAttention,)

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        name = type(module).__name__
        if name.endswith("DeepseekV4Attention"):
            _check_grouped_projection(module)
            return attention_forward
        return compressor_forward if "DeepseekV4" in name and name.endswith(("Compressor", "Indexer")) else None

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        if self.takes_no_gradient(module):  # an indexer scores every block so far
            return 2 * module.num_heads * module.head_dim * attended_pairs(lengths, block=module.compress_rate)
        if not type(module).__name__.endswith("DeepseekV4Attention"):
            return 0
        pairs = attended_pairs(lengths, module.sliding_window)
        if (compressor := module.compressor) is not None:
            indexer = getattr(compressor, "indexer", None)
            pairs += attended_pairs(lengths, indexer and indexer.index_topk, compressor.compress_rate)
        return 4 * module.config.num_attention_heads * module.head_dim * pairs

    def decoder_arguments(self) -> dict[str, Any]:
        """The decoder takes a dict of masks as ready-made."""
        return {"attention_mask": {"sliding_attention": None}}

    def is_causal(self, documents: Documents) -> bool:
        """By position, a token whose position id is ahead of its offset in its document sees later blocks."""
        if not _by_position():
            return True
        firsts = documents.starts.nonzero()[:, 0][documents.starts.cumsum(0) - 1]
        return bool((documents.positions <= torch.arange(len(firsts)) - firsts).all())

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        if "inputs_embeds" in arguments and "hash_moe" in config.mlp_layer_types:
            raise BatchError(
                "This DeepSeek-V4 chooses the experts of its hash_moe layers by token id, which inputs_embeds does "
                "not have. Pass input_ids."
            )

    def takes_no_gradient(self, module: nn.Module) -> bool:
        """The indexer only chooses blocks."""
        return type(module).__name__.endswith("DeepseekV4Indexer")

    def streams(self, config: Any) -> tuple[int, ...]:
        return (config.hc_mult, config.hidden_size)


def _by_position() -> bool:
    """Before it had this mask, transformers told by the position ids which blocks are past."""
    return not hasattr(deepseek_v4.modeling_deepseek_v4, "create_compression_mask")


def _check_grouped_projection(attention: Any) -> None:
    """PEFT takes it for the `nn.Linear` that it derives from, and the shapes then clash in the middle of a forward."""
    layer = attention.o_a_proj
    # A wrapper of the weight itself has a `parameter_name`.
    if hasattr(layer, "lora_A") and not hasattr(layer, "parameter_name") and attention.config.o_groups > 1:
        raise UnsupportedModelError(
            "self_attn.o_a_proj has a LoRA adapter for a plain linear layer, but it projects each group of heads "
            'apart. Leave it out of target_modules, as exclude_modules=["o_a_proj"] does for "all-linear", or adapt '
            'it with target_parameters=["o_a_proj.weight"].'
        )


def attention_forward(attention: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """[1, local tokens, hidden] -> the same."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(attention, hidden_states, *args, **kwargs)
    _check_dtype(hidden_states, attention.q_a_proj.weight)
    cos, sin = rotation = kwargs["position_embeddings"][attention.rope_layer_type]
    latent = attention.q_a_norm(attention.q_a_proj(hidden_states))
    query = _rotated(attention.q_b_norm(attention.q_b_proj(latent).unflatten(2, (-1, attention.head_dim))), rotation)
    key = _rotated(attention.kv_norm(attention.kv_proj(hidden_states))[:, :, None], rotation)[:, 0]

    compression = None
    if (compressor := attention.compressor) is not None:
        rows, *scorers = compressor(hidden_states, latent, rotation, seqshard_stage=_project)
        index = Index(scorers[0], scorers[1], compressor.indexer.index_topk) if scorers else None
        compression = Compression(compressor.compress_rate, rows, partial(compressor, seqshard_stage=_compress), index)

    dropout = attention.attention_dropout if attention.training else 0.0
    scoring = Scoring(attention.scaling, attention.sliding_window, sinks=attention.sinks, dropout=dropout)
    mixer = CompressedAttention(attention.sliding_window, compression.blocking if compression else None, _by_position())
    heads = mixing.mix(mixer, query, key, compression, scoring)

    # The values are the rotated keys, so the output is turned back by its query's position.
    groups = _rotated(heads[None], (cos, -sin)).reshape(1, len(heads), attention.config.o_groups, -1)
    return attention.o_b_proj(attention.o_a_proj(groups).flatten(2)), None


def compressor_forward(
    compressor: nn.Module, /, *args: Any, seqshard_stage: Callable[..., Any] | None = None, **kwargs: Any
) -> Any:
    """A compressor's or an indexer's. The exchange lies between their two stages, and each stage is a call of its own,
    because sharded weights are gathered only during their module's call.
    """
    if seqshard_stage is None:
        return stock_mixer_forward(compressor, *args, **kwargs)
    return seqshard_stage(compressor, *args)


def _check_dtype(hidden_states: Tensor, weight: Tensor) -> None:
    if weight.is_floating_point() and matmul_dtype(hidden_states) != matmul_dtype(weight):
        raise UnsupportedModelError(
            f"DeepSeek-V4's norms give {hidden_states.dtype}, but its projections are {weight.dtype}, so the stock "
            "model cannot run either. transformers 5.17 loads it so. Upgrade transformers, or use autocast "
            "(train.mixed_precision: bf16)."
        )


def _project(compressor: Any, hidden: Tensor, latent: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
    """`Compression.rows`, with an indexer's after the compressor's own, then that indexer's queries and weights."""
    rows = _values_and_gates(compressor, hidden)
    if (indexer := getattr(compressor, "indexer", None)) is None:
        return (rows,)
    index_rows, *scorers = indexer(hidden.detach(), latent.detach(), rotation, seqshard_stage=_project_index)
    return torch.cat([rows, index_rows], 2), *scorers


def _project_index(indexer: Any, hidden: Tensor, latent: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
    """The stock scorer's two positive scales are left out, as they change no order."""
    queries = _rotated(indexer.q_b_proj(latent).unflatten(2, (-1, indexer.head_dim)), rotation)
    return _values_and_gates(indexer, hidden), queries, indexer.scorer.weights_proj(hidden).squeeze(0)


def _values_and_gates(compressor: Any, hidden: Tensor) -> Tensor:
    parts = (layer(hidden).squeeze(0) for layer in (compressor.kv_proj, compressor.gate_proj))
    return torch.cat([part.unflatten(1, (-1, compressor.head_dim)) for part in parts], 2)


def _compress(compressor: Any, members: Tensor, numbers: Tensor) -> Tensor:
    """As `Compression.compress`."""
    dim, rate = compressor.head_dim, compressor.compress_rate
    values, gates, index_members = members.tensor_split([dim, 2 * dim], 2)
    bias = compressor.position_bias.unflatten(1, (-1, dim)).transpose(0, 1).flatten(0, 1)
    gates = gates.to(accumulator_dtype(gates.dtype)) + bias
    if len(bias) > rate:
        missing = (numbers[:, None] == 0) & (torch.arange(len(bias), device=numbers.device) < rate)
        gates = gates.masked_fill(missing[..., None], -torch.inf)
    pooled = compressor.kv_norm((gates.softmax(1) * values).sum(1).to(values.dtype)[None])
    rotation = compressor.rotary_emb(pooled, position_ids=numbers[None] * rate, layer_type="compress")
    keys = _rotated(pooled[:, :, None], rotation)[:, 0]
    if (indexer := getattr(compressor, "indexer", None)) is None:
        return keys
    return torch.cat([keys, indexer(index_members, numbers, seqshard_stage=_compress)], 1)


def _rotated(states: Tensor, rotation: Rotation) -> Tensor:
    """[1, tokens, heads, dim] -> [tokens, heads, dim]. Each transformers lays out its tables for its own function."""
    return deepseek_v4.modeling_deepseek_v4.apply_rotary_pos_emb(states, *rotation, unsqueeze_dim=2).squeeze(0)
