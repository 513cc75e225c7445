"""Gemma 4 and Gemma 3n, on text alone."""

from typing import Any

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import SoftCappedMoE


@register("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
class Gemma4(SoftCappedMoE):
    def layers_share_keys(self, config: Any) -> bool:
        return bool(getattr(config, "num_kv_shared_layers", 0))

    def split_obstacle(self, config: Any) -> str | None:
        if self.layers_share_keys(config):
            return "Its last layers use the keys and values of earlier ones"
        if getattr(config, "hidden_size_per_layer_input", 0):
            return "Each of its layers reads embeddings of its own"
        return None


@register("gemma3n_text")
class Gemma3n(Gemma4):
    token_wise = ("Gemma3nTextAltUp",)

    def is_never_packed(self, name: str) -> bool:
        return name.endswith("_coefs")  # AltUp clamps these weights
