"""Falcon-H1: Mamba2 beside attention in every layer, with μP multipliers throughout."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from seqshard.patches.families.base import register
from seqshard.patches.layers.mamba2 import Mamba2Family


@register("falcon_h1")
class FalconH1(Mamba2Family):
    def in_projection(self, mixer: Any, hidden: Tensor) -> Tensor:
        return mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector

    def gated(self, mixer: Any, scanned: Tensor, gate: Tensor) -> Tensor:
        return mixer.norm(scanned, gate) if mixer.mamba_rms_norm else scanned * F.silu(gate)

    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.model.lm_head_multiplier

    def layer_output(self, state: Tensor) -> Any:
        return (state,)
