"""Qwen3.5 (dense, MoE and vision-language) and Qwen3-Next: hybrids of attention and Gated DeltaNet.

The stock mixer has no place to exchange state between shards, so it gets a forward of our own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.recurrent.mixer import GatedDeltaNet, PackedQKV
from seqshard.patches.families.base import Family, VisionFamily, register
from seqshard.patches.state import patch_of, stock_mixer_forward


class Projections(NamedTuple):
    """Each is [1, local tokens, width], before any activation."""

    mixed: Tensor
    """The queries, the keys and the values, side by side."""
    output_gate: Tensor
    rate: Tensor
    decay: Tensor


class DeltaNetFamily(Family):
    mixers = (GatedDeltaNet,)

    def project(self, mixer: Any, hidden: Tensor) -> Projections:
        raise NotImplementedError

    def takes_holes(self) -> bool:
        return True

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        if not type(module).__name__.endswith("GatedDeltaNet"):
            return None
        if module.activation not in ("silu", "swish"):
            raise UnsupportedModelError(
                f"{type(module).__name__} has hidden_act={module.activation!r} after its convolution, but "
                "seqshard's kernels for it have only silu. Train it without seqshard."
            )
        return delta_net_forward

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        """A token reads each head's state with its key, updates it, and reads it with its query."""
        if self.mixer_forward(module) is None:
            return 0
        return 3 * 2 * module.head_k_dim * module.value_dim * float(lengths.sum())


@register("qwen3_5_text", "qwen3_5_moe_text")
class Qwen35(DeltaNetFamily):
    router = "TopKRouter"
    multimodal_positions = True

    def project(self, mixer: Any, hidden: Tensor) -> Projections:
        layers = (mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a)
        return Projections(*(layer(hidden) for layer in layers))


@register("qwen3_5", "qwen3_5_moe")
class Qwen35WithVision(Qwen35, VisionFamily):
    """Qwen3-VL's vision encoder, without deepstack."""

    text_between_frames = True


@register("qwen3_next")
class Qwen3Next(DeltaNetFamily):
    """Two fused projections, each laid out by KV head."""

    router = "TopKRouter"

    def project(self, mixer: Any, hidden: Tensor) -> Projections:
        parts = mixer.fix_query_key_value_ordering(mixer.in_proj_qkvz(hidden), mixer.in_proj_ba(hidden))
        query, key, value, *gates = (part.flatten(2) for part in parts)
        return Projections(torch.cat([query, key, value], 2), *gates)


def delta_net_forward(mixer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, hidden] -> the same. It reads no stock cache, so a shard has none that could be missing."""
    patch = patch_of(mixer)
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(mixer, hidden_states, *args, **kwargs)
    assert isinstance(patch.family, DeltaNetFamily)
    if mixing.holes is not None:  # the stock mixer runs through them, on zeros
        hidden_states = hidden_states.masked_fill(mixing.holes.to(hidden_states.device)[:, None], 0)
    mixed, output_gate, rate, decay = (part.squeeze(0) for part in patch.family.project(mixer, hidden_states))
    keys, values = (mixer.num_k_heads, mixer.head_k_dim), (mixer.num_v_heads, mixer.head_v_dim)
    qkv = PackedQKV(mixed, mixer.conv1d.weight.squeeze(1), [keys, keys, values])
    del mixed  # so that the convolution can free it
    log_decay = F.softplus(decay.float() + mixer.dt_bias) * -mixer.A_log.float().exp()
    heads = mixing.mix(GatedDeltaNet(qkv.weight.shape[1]), log_decay, rate.sigmoid(), qkv)

    gated = mixer.norm(heads.flatten(0, 1), output_gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(gated.view(1, -1, mixer.value_dim))
