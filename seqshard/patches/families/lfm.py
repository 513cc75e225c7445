"""LFM2 and LFM3: hybrids of attention and short convolutions."""

from typing import Any

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.families.multimodal import ImageTextFamily
from seqshard.patches.layers.short_conv import ShortConvFamily
from seqshard.patches.vision.grid import PatchEncoder
from seqshard.patches.vision.padded import NaFlexEncoder


@register("lfm2", "lfm2_moe", "lfm3")
class LFM(ShortConvFamily, UnbalancedMoE):
    pass


@register("lfm2_vl")
class LFM2VL(ImageTextFamily, LFM):
    encoder_classes = (NaFlexEncoder,)


class _LFM3Encoder(PatchEncoder):
    def objection(self, host: Any) -> str | None:
        if any(hasattr(weight, "ds_id") for weight in host.vision_tower.parameters()):
            return (
                "LFM3-VL's encoder calls a convolution for each image, and under ZeRO-3 each call is a collective, "
                "so ranks with different numbers of images would wait for each other. Use FSDP2 or ZeRO-2."
            )
        return None


@register("lfm3_vl")
class LFM3VL(ImageTextFamily, LFM):
    encoder_classes = (_LFM3Encoder,)
