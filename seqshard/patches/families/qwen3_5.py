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
from seqshard.mixers.base import CACHE_ARGUMENT
from seqshard.mixers.recurrent.conv import silu_convolution
from seqshard.mixers.recurrent.delta_rule import gated_delta_rule
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.layout import Layout
from seqshard.patches.families.base import Family, VisionFamily, register
from seqshard.patches.state import patch_of, stock_mixer_forward

HALO_ARGUMENT = "seqshard_halo"


class Projections(NamedTuple):
    """Each is [1, local tokens, width], before any activation."""

    mixed: Tensor
    """The queries, the keys and the values, side by side."""
    output_gate: Tensor
    rate: Tensor
    decay: Tensor


class DeltaNetFamily(Family):
    mixers_use_cache = True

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

    def is_recurrent(self, module: Any) -> bool:
        return self.mixer_forward(module) is not None

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        """A token reads each head's state with its key, updates it, and reads it with its query."""
        if not self.is_recurrent(module):
            return 0
        return 3 * 2 * module.head_k_dim * module.value_dim * float(lengths.sum())

    def mixer_arguments(self, config: Any, layout: Layout) -> dict[str, Any]:
        return {HALO_ARGUMENT: Halo(layout, reach=config.linear_conv_kernel_dim - 1)}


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
    if (halo := kwargs.get(HALO_ARGUMENT)) is None:
        return stock_mixer_forward(mixer, hidden_states, *args, **kwargs)
    assert isinstance(patch.family, DeltaNetFamily)
    if halo.holes is not None:  # the stock mixer runs through them, on zeros
        hidden_states = hidden_states.masked_fill(halo.holes[:, None], 0)
    mixed, output_gate, rate, decay = (part.squeeze(0) for part in patch.family.project(mixer, hidden_states))
    cache = kwargs.get(CACHE_ARGUMENT)
    convolve, delta_rule = (cache.convolve, cache.delta_rule) if cache else (silu_convolution, gated_delta_rule)

    mixed = convolve(mixed, mixer.conv1d.weight.squeeze(1), halo)
    widths, dims = (mixer.key_dim, mixer.key_dim, mixer.value_dim), (*[mixer.head_k_dim] * 2, mixer.head_v_dim)
    query, key, value = (part.unflatten(1, (-1, dim)) for part, dim in zip(mixed.split(widths, 1), dims, strict=True))
    log_decay = F.softplus(decay.float() + mixer.dt_bias) * -mixer.A_log.float().exp()
    heads = delta_rule(query, key, value, log_decay, rate.sigmoid(), halo)

    gated = mixer.norm(heads.flatten(0, 1), output_gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(gated.view(1, -1, mixer.value_dim))
