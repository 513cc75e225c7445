"""A short depthwise causal convolution, within each document, across shard edges and through forks."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf, Step, Tensors, stack_starts, tokens_kept
from seqshard.mixers.recurrent.fla import fla_convolution, runs_fla
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.layout import Layout, Spans
from seqshard.parallel.precision import accumulator_dtype


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    """It takes `states` [tokens, channels], a `weight` [channels, taps] with the token's own tap last, and any `bias`.

    The taps are `dilation` tokens apart, so `window` is (taps - 1) × dilation + 1. A mixer that starts with a
    convolution runs this one on its own halo, and keeps the state as a part of its own.
    """

    kind = "short_convolution"
    axes: ClassVar = {"convolution": ("token", "channel")}
    is_recurrent = True
    window: int
    activation: Literal["silu"] | None
    dilation: int = 1

    def plan(self, layout: Layout) -> Halo:
        return Halo(layout, self.window - 1)

    def forward(self, halo: Halo, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        extended, pieces = halo.extend(states), halo.pieces_with_halo
        if self.dilation == 1 and runs_fla(states):
            return halo.own(fla_convolution(extended, weight, pieces, bias, self.activation))
        return self.activate(halo.own(_torch_convolution(extended, weight, bias, self.dilation, pieces)))

    def prefill(
        self, halo: Halo, route: RouteOf, states: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Prefilled:
        send = route(Extent(self.window))
        return self.forward(halo, states, weight, bias), {"convolution": send(states[send.rows])}

    def cache(self, starts: list[Tensors | None], blocks: list[list[Tensors]]) -> "ConvolutionCache":
        return ConvolutionCache(self, starts)

    def activate(self, states: Tensor) -> Tensor:
        return F.silu(states) if self.activation == "silu" else states


class ConvolutionCache:
    """Each row's latest inputs. A row feeds one token in a step, and has its own copy."""

    def __init__(self, mixer: ShortConvolution, starts: list[Tensors | None]) -> None:
        self._mixer, self._starts = mixer, starts
        self._inputs: Tensor

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        self._inputs = self._inputs[rows]

    def state(self, fed: int) -> Tensors:
        inputs = self._inputs[0]
        return {"convolution": inputs[len(inputs) - tokens_kept(fed, self._mixer.window) :]}

    def decode(self, step: Step, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._starts:
            self._inputs = stack_starts(self._starts, "convolution", states, self._mixer.window - 1, states.shape[1])
            self._starts = []
        inputs = torch.cat([self._inputs, states[:, None]], 1)
        self._inputs = inputs[:, 1:]
        with torch.autocast(states.device.type, enabled=False):
            sums = (inputs[:, :: self._mixer.dilation].to(accumulator_dtype(states.dtype)) * weight.T).sum(1)
            return self._mixer.activate((sums if bias is None else sums + bias).to(states.dtype))


def silu_convolution(states: Tensor, weight: Tensor, halo: Halo) -> Tensor:
    return ShortConvolution(weight.shape[1], "silu").forward(halo, states, weight)


def _torch_convolution(states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, pieces: Spans) -> Tensor:
    """Zeros before each piece keep it from reading the one before."""
    reach, count = (weight.shape[1] - 1) * dilation, len(pieces.lengths)
    if count == 1:
        return _along_tokens(F.pad(states, (0, 0, reach, 0)), weight, bias, dilation)
    index = torch.arange(len(states), device=states.device)
    places = index + reach * torch.bucketize(index, pieces.offsets.long(), right=True)
    spread = states.new_zeros(len(states) + reach * count, states.shape[1]).index_put((places,), states)
    return _along_tokens(spread, weight, bias, dilation).index_select(0, places - reach)


def _along_tokens(states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    # Seen as a channels-last image of one row, [tokens, channels] needs no transposing.
    image = states.to(weight.dtype)[None, None].permute(0, 3, 1, 2)
    output = F.conv2d(image, weight[:, None, None], bias, dilation=(1, dilation), groups=len(weight))
    return output.permute(0, 2, 3, 1).flatten(0, 2).to(states.dtype)
