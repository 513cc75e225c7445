"""Lara Mini: Qwen3.5's Gated DeltaNet, with sliding and full attention, and experts."""

from seqshard.patches.families.base import register
from seqshard.patches.layers.delta_net import DeltaNetFamily


@register("lara_mini")
class LaraMini(DeltaNetFamily):
    router = "TopKRouter"
