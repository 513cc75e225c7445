"""Qwen3.5 (dense, MoE and vision-language) and Qwen3-Next."""

from typing import Any

import torch
from torch import Tensor

from seqshard.patches.delta_net import DeltaNetFamily, Projections
from seqshard.patches.family import register
from seqshard.patches.vision import VisionFamily


@register("qwen3_5_text", "qwen3_5_moe_text")
class Qwen35(DeltaNetFamily):
    router = "TopKRouter"
    multimodal_positions = True

    def project(self, mixer: Any, hidden: Tensor) -> Projections:
        layers = (mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a)
        return Projections(*(layer(hidden) for layer in layers))


@register("qwen3_5", "qwen3_5_moe")
class Qwen35WithVision(Qwen35, VisionFamily):
    """Qwen3-VL's tower, without deepstack."""

    text_between_frames = True


@register("qwen3_next")
class Qwen3Next(DeltaNetFamily):
    """Two fused projections, each laid out key head by key head."""

    router = "TopKRouter"

    def project(self, mixer: Any, hidden: Tensor) -> Projections:
        parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(hidden), mixer.in_proj_ba(hidden))
        query, key, value, *gates = (part.flatten(2) for part in parts)
        return Projections(torch.cat([query, key, value], 2), *gates)
