"""Mistral Large 4: queries scaled by position, and layers without rotation or a latent of their own."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import VisionFamily, register
from seqshard.patches.families.deepseek_v32 import GLM5
from seqshard.patches.families.dense import SoftCapped
from seqshard.patches.layers.indexed import Arguments
from seqshard.patches.layers.latent import Queries
from seqshard.patches.vision.pixtral import PixtralEncoder


@register("mistral_large4")
class MistralLarge4(VisionFamily, SoftCapped, GLM5):
    encoder_classes = (PixtralEncoder,)
    token_wise = ("MistralLarge4TextSoftmaxScaling",)

    def queries(self, attention: Any, hidden: Tensor, arguments: Arguments) -> Queries:
        heads = attention.q_proj(hidden).unflatten(2, (attention.num_heads, -1))
        return Queries(attention.softmax_scaling(heads, arguments["position_ids"], False), hidden)

    def index_queries(self, indexer: Any, inputs: Tensor, arguments: Arguments) -> Tensor:
        heads = super().index_queries(indexer, indexer.q_input_norm(inputs), arguments)
        return indexer.softmax_scaling(heads, arguments["position_ids"], False)

    def latents(self, attention: Any, hidden: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        # Kept by layer, because a recomputed layer must not find what a later one has stored.
        shared, source = arguments["shared_kv_states"], _source(attention.config, attention.layer_idx)
        latents = shared[source] if attention.is_kv_shared_layer else super().latents(attention, hidden, arguments)
        if attention.store_full_length_kv:
            shared.setdefault(source, latents)  # a recomputed one would hold its layer's graph until backward ends
        return latents

    def rotary_dim(self, module: Any) -> int:
        return module.qk_rope_head_dim if module.use_rope else 0

    def layers_share_keys(self, config: Any) -> bool:
        return any(config.kv_sharing_modes)

    def split_obstacle(self, config: Any) -> str:
        return "All its layers train the same rotary frequencies"


def _source(config: Any, layer: int) -> int:
    """The layer whose latent this one reads. The stock model takes the last that was stored with the same rotation."""
    sources, rotates = config.kv_source_layers, config.no_rope_layers
    stored = [one for one in range(layer) if one in sources[one + 1 :] and bool(rotates[one]) == bool(rotates[layer])]
    return layer if sources[layer] == layer else stored[-1]
