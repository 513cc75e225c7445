"""LFM2 and LFM3: hybrids of attention and short convolutions. Those that read images are trained on text alone."""

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.layers.short_conv import ShortConvFamily


@register("lfm2", "lfm2_moe", "lfm2_vl", "lfm3", "lfm3_vl")
class LFM(ShortConvFamily, UnbalancedMoE):
    pass
