"""Dots 3 Note, on text alone: DeepSeek-V3.2's attention with scaled latents and a gate, between sliding layers."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.deepseek_v32 import DeepSeekV32
from seqshard.patches.layers.indexed import Arguments
from seqshard.patches.layers.latent import Queries


@register("dots3_note", "dots3_note_text")
class Dots3Note(DeepSeekV32):
    def queries(self, attention: Any, hidden: Tensor, arguments: Arguments) -> Queries:
        low_rank = attention.q_a_layernorm(attention.q_a_proj(hidden)) * attention.q_lora_scale
        heads = attention.q_b_proj(low_rank).unflatten(2, (attention.num_heads, -1))
        return Queries(heads, low_rank, attention.g_proj(hidden))

    def latents(self, attention: Any, hidden: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        latent, rotary = super().latents(attention, hidden, arguments)
        return latent * attention.kv_lora_scale, attention.k_rope_only_layernorm(rotary)
