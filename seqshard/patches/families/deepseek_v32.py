"""DeepSeek-V3.2, and GLM-5, whose layers may take an earlier layer's choice of keys."""

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.layers.latent import LatentFamily


@register("deepseek_v32")
class DeepSeekV32(LatentFamily, UnbalancedMoE):
    pass


@register("glm_moe_dsa")
class GLM5(DeepSeekV32):
    passes_choice = True
