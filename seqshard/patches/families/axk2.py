"""A.X-K2: DeepSeek-V3.2's attention, with an output gate that is projected together with the queries."""

from typing import Any

import torch
from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.deepseek_v32 import DeepSeekV32
from seqshard.patches.layers.indexed import Arguments
from seqshard.patches.layers.latent import Queries


@register("axk2")
class AXK2(DeepSeekV32):
    def queries(self, attention: Any, hidden: Tensor, arguments: Arguments) -> Queries:
        projected = attention.q_a_proj(hidden)
        low_rank = attention.q_a_layernorm(projected)
        both = attention.q_gate_proj(torch.cat([low_rank, projected], 2)).unflatten(2, (attention.num_heads, -1))
        heads, gate = both.tensor_split([attention.qk_head_dim], 3)
        return Queries(heads, low_rank, gate)
