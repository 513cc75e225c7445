"""The first Mamba's layers, with a forward of our own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.mixers.recurrent.conv import ShortConvolution
from seqshard.mixers.recurrent.selective_scan import SelectiveScan
from seqshard.patches.families.base import Family
from seqshard.patches.layers.mamba2 import check_activation, convolved, without_holes
from seqshard.patches.state import patch_of, stock_mixer_forward
from seqshard.patches.structure import is_packed


class MambaFamily(Family):
    mixers = (ShortConvolution, SelectiveScan)

    def in_projection(self, mixer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        """The convolution's input, and the gate."""
        return mixer.in_proj(hidden).squeeze(0).chunk(2, 1)

    def selection(self, mixer: Any, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[tokens, channels] -> the time step before its softplus, B and C, each [tokens, heads, width]."""
        parts = mixer.x_proj(value).split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], 1)
        low_rank, key, query = self.normed(mixer, *parts)
        projection = mixer.dt_proj
        if any(map(is_packed, projection.modules())):
            time_step = projection(low_rank).float()
        else:
            time_step = F.linear(low_rank, projection.weight).float() + projection.bias
        return time_step[:, None], key[:, None], query[:, None]

    def normed(self, mixer: Any, time_step: Tensor, key: Tensor, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return time_step, key, query

    def takes_holes(self) -> bool:
        return True

    def mixer_forward(self, module: Any) -> Callable[..., Any] | None:
        if not type(module).__name__.endswith("MambaMixer"):
            return super().mixer_forward(module)
        check_activation(module)
        adapted = getattr(getattr(module, "dt_proj", None), "base_layer", None)
        if adapted is not None and not is_packed(adapted):
            raise UnsupportedModelError(
                f"{type(module).__name__} reads the weight of its dt_proj and never calls it, so an adapter there "
                "would have no effect. Leave dt_proj out of the adapter's targets."
            )
        return mamba_forward

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        """A token updates the state, and reads it."""
        if self.mixer_forward(module) is not mamba_forward:
            return super().mixer_flops(module, lengths)
        return 2 * 2 * module.ssm_state_size * module.intermediate_size * float(lengths.sum())


def mamba_forward(mixer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, hidden] -> the same. Most of these layers hand their mixer only the mask."""
    mixing = kwargs.get(MIXING_ARGUMENT) or getattr(kwargs.get("attention_mask"), MIXING_ARGUMENT, None)
    if mixing is None:
        return stock_mixer_forward(mixer, hidden_states, *args, **kwargs)
    family = patch_of(mixer).family
    assert isinstance(family, MambaFamily)
    mixed, gate = family.in_projection(mixer, without_holes(hidden_states, mixing))
    value = convolved(mixer, mixed, mixing)
    time_step, key, query = family.selection(mixer, value)
    speeds = -mixer.A_log.float().exp().view(*time_step.shape[1:], -1)
    scanned = mixing.mix(SelectiveScan(), query, key, value.reshape_as(time_step), F.softplus(time_step), speeds)
    gated = (scanned.flatten(1) + value * mixer.D.float().flatten()) * F.silu(gate)
    return mixer.out_proj(gated[None].to(hidden_states.dtype))
