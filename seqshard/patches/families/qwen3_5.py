"""Qwen3.5 (dense, MoE and vision-language) and Qwen3-Next: hybrids of attention and Gated DeltaNet."""

from typing import Any

import torch
from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.families.qwen3_vl import Qwen3Encoder
from seqshard.patches.layers.delta_net import DeltaNetFamily, Projections, softplus_decay


@register("qwen3_5_text", "qwen3_5_moe_text")
class Qwen35(DeltaNetFamily):
    router = "TopKRouter"
    multimodal_positions = True


@register("qwen3_5", "qwen3_5_moe")
class Qwen35WithVision(Qwen35, GridFamily):
    """Qwen3-VL's vision encoder, without deepstack."""

    encoder_classes = (Qwen3Encoder,)


@register("qwen3_next")
class Qwen3Next(DeltaNetFamily):
    """Two fused projections, each laid out by KV head."""

    router = "TopKRouter"

    def project(self, layer: Any, hidden: Tensor) -> Projections:
        parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
        query, key, value, output_gate, rate, decay = (part.flatten(2) for part in parts)
        return Projections(torch.cat([query, key, value], 2), output_gate, rate.sigmoid(), softplus_decay(layer, decay))
