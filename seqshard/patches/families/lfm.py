"""LFM2 and LFM3: hybrids of attention and short convolutions."""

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


@register("lfm3_vl")
class LFM3VL(ImageTextFamily, LFM):
    encoder_classes = (PatchEncoder,)
