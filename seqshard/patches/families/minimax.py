"""MiniMax-Text-01 and MiniMax-M1. Their lightning attention is Mamba2's recurrence, with fixed decays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.recurrent.state_space import StateSpace
from seqshard.patches.families.base import register
from seqshard.patches.families.moe import MoE
from seqshard.patches.layers.mamba2 import without_holes
from seqshard.patches.state import stock_mixer_forward


@register("minimax")
class MiniMax(MoE):
    mixers = (StateSpace,)

    def takes_holes(self) -> bool:
        return True

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        return lightning_forward if type(module).__name__.endswith("LightningAttention") else None

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        if self.mixer_forward(module) is None:
            return 0
        return 2 * 2 * module.num_attention_heads * module.head_dim**2 * float(lengths.sum())


def lightning_forward(mixer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(mixer, hidden_states, *args, **kwargs)
    mixed = without_holes(mixer.act_fn(mixer.qkv_proj(hidden_states)).squeeze(0), mixing)
    query, key, value = mixed.unflatten(1, (-1, 3, mixer.head_dim)).unbind(2)
    log_decay = -mixer.slope_rate.float().view(1, -1).expand(len(mixed), -1)
    heads = mixing.mix(StateSpace(), query, key, value, log_decay, torch.ones_like(log_decay))
    normed = mixer.norm(heads.to(mixed.dtype).reshape(1, len(mixed), -1))
    return mixer.out_proj(mixer.output_gate(hidden_states).sigmoid() * normed), None
