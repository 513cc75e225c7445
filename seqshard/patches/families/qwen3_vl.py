"""Qwen3-VL, dense and MoE."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import VisionFamily, register


@register("qwen3_vl", "qwen3_vl_moe")
class Qwen3VL(VisionFamily):
    """Features from inside the encoder (deepstack) are added to the placeholders after the first few layers."""

    router = "TopKRouter"
    text_between_frames = True

    def first_stage_layers(self, config: Any) -> int:
        return len(config.vision_config.deepstack_visual_indexes)

    def features(self, encoder_output: Any) -> list[Tensor]:
        return [encoder_output.pooler_output, *encoder_output.deepstack_features]

    def decoder_inputs(self, features: list[Tensor], places: Tensor, local_tokens: int) -> dict[str, Any]:
        mask = places.new_zeros(1, local_tokens).index_fill_(1, places, 1).bool()
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": features}
