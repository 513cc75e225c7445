"""Zamba: Mamba with several heads, and one attention block that many layers share. Zamba2 has Mamba2 in its place."""

from typing import Any

import torch
from torch import Tensor

from seqshard.patches.families.base import Family, register
from seqshard.patches.layers.mamba import MambaFamily
from seqshard.patches.layers.mamba2 import Mamba2Family


class SharedBlocks(Family):
    def split_obstacle(self, config: Any) -> str | None:
        return "Its shared attention blocks read the token embeddings as well"


@register("zamba")
class Zamba(MambaFamily, SharedBlocks):
    def in_projection(self, mixer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        return mixer.in_proj(hidden).squeeze(0).unflatten(1, (-1, 2)).unbind(2)

    def selection(self, mixer: Any, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = torch.einsum("thc,hoc->tho", value.unflatten(1, (mixer.n_mamba_heads, -1)), mixer.x_proj_weight)
        low_rank, key, query = parts.split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], 2)
        return torch.einsum("thr,hcr->thc", low_rank, mixer.dt_proj_weight).float() + mixer.dt_proj_bias, key, query


@register("zamba2")
class Zamba2(Mamba2Family, SharedBlocks):
    pass
