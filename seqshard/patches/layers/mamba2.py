"""Mamba2 layers. The stock mixer has no place to exchange state between shards, so it gets a forward of our own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.mixers.recurrent.conv import ShortConvolution
from seqshard.mixers.recurrent.state_space import StateSpace
from seqshard.patches.families.base import Family
from seqshard.patches.state import patch_of, stock_mixer_forward


class Mamba2Family(Family):
    mixers = (ShortConvolution, StateSpace)
    mamba2_class = "Mixer"
    """How the class name of the Mamba2 mixer ends."""

    def in_projection(self, mixer: Any, hidden: Tensor) -> Tensor:
        """The gate, the convolution's input and the time step, side by side."""
        return mixer.in_proj(hidden)

    def gated(self, mixer: Any, scanned: Tensor, gate: Tensor) -> Tensor:
        return mixer.norm(scanned, gate)

    def takes_holes(self) -> bool:
        return True

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        if not type(module).__name__.endswith(self.mamba2_class):
            return super().mixer_forward(module)
        check_activation(module)
        return mamba2_forward

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        """A token updates each head's state, and reads it."""
        if self.mixer_forward(module) is not mamba2_forward:
            return super().mixer_flops(module, lengths)
        return 2 * 2 * module.ssm_state_size * module.intermediate_size * float(lengths.sum())


def check_activation(mixer: Any) -> None:
    if mixer.activation not in ("silu", "swish"):
        raise UnsupportedModelError(
            f"{type(mixer).__name__} has {mixer.activation!r} after its convolution, but seqshard's kernels for it "
            "have only silu. Train it without seqshard."
        )


def without_holes(states: Tensor, mixing: Mixing) -> Tensor:
    """The stock mixers run through masked tokens, on zeros. `states` are [..., local tokens, width]."""
    return states if mixing.holes is None else states.masked_fill(mixing.holes.to(states.device)[:, None], 0)


def convolved(mixer: Any, states: Tensor, mixing: Mixing) -> Tensor:
    weight = mixer.conv1d.weight.squeeze(1)
    states = mixing.mix(ShortConvolution(weight.shape[1], "silu"), states, weight, mixer.conv1d.bias)
    return without_holes(states, mixing)


def mamba2_forward(mixer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, hidden] -> the same."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(mixer, hidden_states, *args, **kwargs)
    family = patch_of(mixer).family
    assert isinstance(family, Mamba2Family)
    width, heads, keys = mixer.intermediate_size, mixer.num_heads, mixer.n_groups * mixer.ssm_state_size
    projected = family.in_projection(mixer, without_holes(hidden_states, mixing)).squeeze(0)
    gate, mixed, time_step = projected.split([width, mixer.conv_dim, heads], 1)
    value, key, query = convolved(mixer, mixed, mixing).split([width, keys, keys], 1)
    query, key = (states.unflatten(1, (mixer.n_groups, -1)) for states in (query, key))
    value = value.unflatten(1, (heads, -1))

    # The stock mixer leaves the limits out when it decodes from a cache. A sample's log-probs must be the trainer's.
    rate = F.softplus(time_step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    scanned = mixing.mix(StateSpace(), query, key, value, rate * -mixer.A_log.float().exp(), rate)
    scanned = torch.addcmul(scanned, value, mixer.D[:, None].to(scanned.dtype))
    return mixer.out_proj(family.gated(mixer, scanned.reshape(1, -1, width), gate[None]).to(hidden_states.dtype))
