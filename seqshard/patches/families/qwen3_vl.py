"""Qwen3-VL, dense and MoE."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.vision.grid import GridEncoder


class Qwen3Encoder(GridEncoder):
    """Any features from inside it (deepstack) are added to the placeholders after the decoder's first few layers."""

    text_between_frames = True

    def decoder_inputs(self, features: list[Tensor], places: Tensor, local_tokens: int) -> dict[str, Any]:
        if not features:
            return {}
        mask = places.new_zeros(1, local_tokens).index_fill_(1, places, 1).bool()
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": features}


@register("qwen3_vl", "qwen3_vl_moe")
class Qwen3VL(GridFamily):
    encoder_classes: tuple[type[Qwen3Encoder], ...] = (Qwen3Encoder,)
    router = "TopKRouter"

    def first_stage_layers(self, config: Any) -> int:
        return len(config.vision_config.deepstack_visual_indexes)


class _CosmosEncoder(Qwen3Encoder):
    needs_pixels = False


@register("cosmos3_omni")
class Cosmos3(UnbalancedMoE, Qwen3VL):
    encoder_classes = (_CosmosEncoder,)
