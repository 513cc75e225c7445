"""Kimi Linear and Bailing's hybrid: KDA, with latent attention in every few layers, and DeepSeek-V3's experts."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.layers.delta_net import KDAFamily


@register("kimi_linear")
class KimiLinear(KDAFamily, UnbalancedMoE):
    pass


@register("bailing_hybrid")
class BailingHybrid(KimiLinear):
    """Its output gate has full rank."""

    def output_gate(self, layer: Any, hidden: Tensor) -> Tensor:
        return layer.g_proj(hidden)
