"""Mamba2, and its hybrids with attention that differ from it in little else: Bamba and Granite 4."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import GraniteMoE
from seqshard.patches.layers.mamba2 import Mamba2Family


@register("mamba2")
class Mamba2(Mamba2Family):
    splits_at_jumps = False  # it reads no positions


@register("bamba")
class Bamba(Mamba2Family):
    def layer_output(self, state: Tensor) -> Any:
        return state, None

    def objection(self, config: Any) -> str | None:
        if (config.z_loss_coefficient or 0) > 0:
            return "Bamba adds a z-loss of all its logits, which the fused head lacks. Set z_loss_coefficient to 0."
        return None


@register("granitemoehybrid")
class GraniteHybrid(Mamba2Family, GraniteMoE):
    mamba2_class = "MambaLayer"
