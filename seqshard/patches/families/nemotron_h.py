"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention without positions, an MLP, or experts."""

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.layers.mamba2 import Mamba2Family


@register("nemotron_h")
class NemotronH(Mamba2Family, UnbalancedMoE):
    pass
