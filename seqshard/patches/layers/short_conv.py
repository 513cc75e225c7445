"""Layers whose token mixer is a short convolution between two gates, as in LFM2."""

from collections.abc import Callable
from inspect import getfullargspec, unwrap
from typing import Any

from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.mixers.recurrent.conv import Activation, ShortConvolution
from seqshard.patches.families.base import Family
from seqshard.patches.state import stock_mixer_forward


class ShortConvFamily(Family):
    mixers = (ShortConvolution,)

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        if not type(module).__name__.endswith("ShortConv"):
            return super().mixer_forward(module)
        check_takes_layout(module)
        return short_conv_forward

    def takes_holes(self) -> bool:
        """A hybrid with a further kind of mixer must say so itself."""
        return self.mixers == (ShortConvolution,)


def check_takes_layout(module: nn.Module) -> None:
    if getfullargspec(unwrap(type(module).forward)).varkw is None:
        raise UnsupportedModelError(
            f"This version of transformers hands no keyword arguments on to {type(module).__name__}, so it cannot be "
            "given the batch's layout. Upgrade transformers."
        )


def convolve(mixing: Mixing, conv: Any, states: Tensor, activation: Activation = None) -> Tensor:
    """[1, local tokens, channels] -> the same, by the weights of a depthwise `nn.Conv1d`."""
    (taps,), (dilation,) = conv.kernel_size, conv.dilation
    mixer = ShortConvolution((taps - 1) * dilation + 1, activation, dilation)
    return mixing.mix(mixer, states.squeeze(0), conv.weight.squeeze(1), conv.bias)[None]


def short_conv_forward(layer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """[1, local tokens, hidden] -> the same."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(layer, hidden_states, *args, **kwargs)
    if mixing.holes is not None:  # the stock layer runs through them, on zeros
        hidden_states = hidden_states.masked_fill(mixing.holes.to(hidden_states.device)[:, None], 0)
    input_gate, output_gate, values = layer.in_proj(hidden_states).chunk(3, 2)
    return layer.out_proj(output_gate * convolve(mixing, layer.conv, input_gate * values))
