"""Layers of the delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA), whose decay differs by key channel.

The stock layers have no place to exchange state between shards, so they get a forward of our own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.recurrent.mixer import GatedDeltaNet, KimiDeltaAttention, PackedQKV
from seqshard.patches.families.base import Family, Mixers
from seqshard.patches.state import patch_of, stock_mixer_forward


class Projections(NamedTuple):
    """Each is [1, local tokens, ...]."""

    mixed: Tensor
    """The queries, the keys and the values, side by side, before the convolution."""
    output_gate: Tensor
    """Before its activation."""
    rate: Tensor
    """For each value head."""
    log_decay: Tensor
    """For each value head, or for each key channel of each."""


class DeltaNetFamily(Family):
    """The defaults describe Qwen3.5's layer."""

    mixers: Mixers = (GatedDeltaNet,)
    delta_rule: type[GatedDeltaNet] = GatedDeltaNet
    delta_layers: tuple[str, ...] = ("GatedDeltaNet",)
    """How the layer's class name ends."""

    def project(self, layer: Any, hidden: Tensor) -> Projections:
        rate, log_decay = layer.in_proj_b(hidden).sigmoid(), softplus_decay(layer, layer.in_proj_a(hidden))
        return Projections(layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), rate, log_decay)

    def head_shapes(self, layer: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        """The heads and the dim of the keys, and of the values."""
        return (layer.num_k_heads, layer.head_k_dim), (layer.num_v_heads, layer.head_v_dim)

    def output_modules(self, layer: Any) -> tuple[Any, Any]:
        """The gated norm of each head, and the projection after it."""
        return layer.norm, layer.out_proj

    def is_delta_layer(self, module: Any) -> bool:
        return type(module).__name__.endswith(self.delta_layers)

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        if not self.is_delta_layer(module):
            return super().mixer_forward(module)
        if module.activation not in ("silu", "swish"):
            raise UnsupportedModelError(
                f"{type(module).__name__} has hidden_act={module.activation!r} after its convolution, but "
                "seqshard's kernels for it have only silu. Train it without seqshard."
            )
        return delta_net_forward

    def takes_holes(self) -> bool:
        """A hybrid with a further kind of mixer must say so itself."""
        return all(issubclass(kind, GatedDeltaNet) for kind in self.mixers)

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        """A token reads each head's state with its key, updates it, and reads it with its query."""
        if not self.is_delta_layer(module):
            return super().mixer_flops(module, lengths)
        (_, key_dim), (heads, value_dim) = self.head_shapes(module)
        return 3 * 2 * heads * key_dim * value_dim * float(lengths.sum())


class KDAFamily(DeltaNetFamily):
    """The defaults describe Kimi Linear's layer."""

    mixers: Mixers = (KimiDeltaAttention,)
    delta_rule = KimiDeltaAttention
    delta_layers = ("DeltaAttention", "Glm5NextTextLinearAttention")
    token_wise: tuple[str, ...] = ("BailingHybridForgetGate", "Glm5NextTextForgetGate", "KimiLinearForgetGate")

    def project(self, layer: Any, hidden: Tensor) -> Projections:
        rate, log_decay = layer.b_proj(hidden).sigmoid(), layer.forget_gate(hidden)
        return Projections(separate_qkv(layer, hidden), self.output_gate(layer, hidden), rate, log_decay)

    def output_gate(self, layer: Any, hidden: Tensor) -> Tensor:
        return layer.g_b_proj(layer.g_a_proj(hidden))

    def head_shapes(self, layer: Any) -> tuple[tuple[int, int], tuple[int, int]]:
        return (layer.num_heads, layer.head_dim), (layer.num_heads, layer.head_dim)

    def output_modules(self, layer: Any) -> tuple[Any, Any]:
        return layer.o_norm, layer.o_proj


def separate_qkv(layer: Any, hidden: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], 2)


def softplus_decay(layer: Any, projected: Tensor) -> Tensor:
    return F.softplus(projected.float() + layer.dt_bias) * -layer.A_log.float().exp()


def delta_net_forward(layer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, hidden] -> the same. It reads no stock cache, so a shard has none that could be missing."""
    family = patch_of(layer).family
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(layer, hidden_states, *args, **kwargs)
    assert isinstance(family, DeltaNetFamily)
    if mixing.holes is not None:  # the stock mixer runs through them, on zeros
        hidden_states = hidden_states.masked_fill(mixing.holes.to(hidden_states.device)[:, None], 0)
    mixed, output_gate, rate, log_decay = (part.squeeze(0) for part in family.project(layer, hidden_states))
    keys, values = family.head_shapes(layer)
    qkv = PackedQKV(mixed, layer.conv1d.weight.squeeze(1), [keys, keys, values])
    del mixed  # so that the convolution can free it
    heads = mixing.mix(family.delta_rule(qkv.weight.shape[1]), log_decay, rate, qkv)

    norm, projection = family.output_modules(layer)
    gated = norm(heads.flatten(0, 1), output_gate.reshape(-1, heads.shape[2]))
    return projection(gated.view(1, len(heads), -1))
