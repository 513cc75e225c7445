"""Mamba, and the models that put a norm on its time step, B and C: Falcon Mamba, and Jamba with attention."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.moe import MoE
from seqshard.patches.layers.mamba import MambaFamily


@register("mamba")
class Mamba(MambaFamily):
    splits_at_jumps = False  # it reads no positions


class NormedMamba(MambaFamily):
    def normed(self, mixer: Any, time_step: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mixer.dt_layernorm(time_step), mixer.b_layernorm(key), mixer.c_layernorm(query)


@register("falcon_mamba")
class FalconMamba(NormedMamba, Mamba):
    pass


@register("jamba")
class Jamba(NormedMamba, MoE):
    mask_kinds = ("full_attention", "linear_attention")
