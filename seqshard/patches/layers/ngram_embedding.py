"""Per-layer embeddings (PLE) of hashed n-grams, which Qwen4 gates, convolves and adds to its residual streams."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.recurrent.conv import ShortConvolution
from seqshard.mixers.recurrent.windows import NGrams
from seqshard.parallel.layout import Layout
from seqshard.patches.families.base import Family, Mixers
from seqshard.patches.layers.short_conv import check_takes_layout, convolve
from seqshard.patches.state import stock_mixer_forward


class NGramEmbeddingFamily(Family):
    mixers: Mixers = (NGrams, ShortConvolution)

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        name = type(module).__name__
        if not name.endswith(("PLELayer", "NGramEmbedding")):
            return super().mixer_forward(module)
        check_takes_layout(module)
        return ple_forward if name.endswith("PLELayer") else ngram_embedding_forward

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        super().check_inputs(config, arguments)
        if "inputs_embeds" in arguments and config.ple_layer_ids:
            raise BatchError(
                "This model looks up its n-gram embeddings by token id, which inputs_embeds does not have. "
                "Pass input_ids."
            )

    def shard_inputs(self, inputs: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        """With images the decoder is given embeddings, and the n-grams are still those of the placeholders' ids."""
        shards = super().shard_inputs(inputs, layout)
        return shards | {"ple_input_ids": shards["input_ids"]} if "input_ids" in shards else shards


def ngram_embedding_forward(embedding: Any, /, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens] -> [1, local tokens, width]."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(embedding, input_ids, *args, **kwargs)
    eos = embedding.eos_token_id
    newest_first = mixing.mix(NGrams(embedding.ngram_size, eos), input_ids.T.long() - eos).squeeze(1).flip(1)
    newest_first[:, 1:] *= (newest_first[:, 1:] != 0).cumprod(1)  # all before an earlier EOS reads as EOS, too
    _, *hashes = accumulate(((newest_first + eos) * embedding.layer_multipliers).unbind(1), torch.bitwise_xor)
    by_head = torch.stack(hashes, 1).repeat_interleave(embedding.heads_per_ngram, 1)
    rows = by_head % embedding.ngram_heads_vocab_sizes + embedding.ngram_heads_offsets
    table = embedding.ngram_embedding  # a device_map may leave it on the host, for its size
    return table(rows[None].to(table.weight.device)).to(rows.device).flatten(2)


def ple_forward(layer: Any, /, hidden_states: Tensor, input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, streams × hidden] -> the same."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(layer, hidden_states, input_ids, *args, **kwargs)
    embeds = layer.ple_embedding(input_ids, **{MIXING_ARGUMENT: mixing})
    products = layer.norm_key(layer.key_proj(embeds)) * layer.norm_query(hidden_states)
    scores = products.unflatten(2, (layer.hc_count, -1)).sum(3, keepdim=True) / layer.hidden_size**0.5
    gates = (scores.sign() * scores.abs().clamp_min(1e-6).sqrt()).sigmoid()
    values = (gates * layer.value_proj(embeds)[:, :, None]).flatten(2)
    return values + convolve(mixing, layer.conv1d, layer.norm_conv(values), "silu")
