"""A short depthwise causal convolution, within each document, across shard edges and through forks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf
from seqshard.mixers.recurrent.fla import fla_convolution, runs_fla
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.step import Step, Tensors
from seqshard.mixers.store import Latest, Store
from seqshard.parallel.layout import Layout, Spans
from seqshard.parallel.precision import accumulator_dtype

Activation = Literal["silu"] | None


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
    activation: Activation
    dilation: int = 1

    def plan(self, layout: Layout) -> Halo:
        return Halo(layout, self.window - 1)

    def forward(self, halo: Halo, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        extended, pieces = halo.extend(states), halo.pieces_with_halo
        if self.dilation == 1 and runs_fla(states):
            return halo.own(fla_convolution(extended, weight, pieces, bias, self.activation))
        kernel = partial(_along_tokens, weight=weight, bias=bias, dilation=self.dilation)
        return self.activate(halo.own(slide_within(pieces, extended, self.window - 1, kernel)))

    def prefill(
        self, halo: Halo, route: RouteOf, states: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Prefilled:
        send = route(Extent(self.window))
        return self.forward(halo, states, weight, bias), {"convolution": send(states[send.rows])}

    def cache(self, store: Store) -> "ConvolutionCache":
        return ConvolutionCache(self, store)

    def activate(self, states: Tensor) -> Tensor:
        return F.silu(states) if self.activation == "silu" else states


class WindowCache:
    """Each row's latest inputs, as the state `name`."""

    def __init__(self, store: Store, name: str, window: int) -> None:
        self._name, self._window, self._latest = name, window, Latest(store, name, window)

    def state(self) -> Tensors:
        return {self._name: self._latest.state()}

    def slide(self, new: Tensor) -> Tensor:
        """[tokens, channels] -> [tokens, window, channels], with zeros before a document's start."""
        return self._latest.slide(new).unfold(1, self._window, 1).mT.flatten(0, 1)


class ConvolutionCache(WindowCache):
    def __init__(self, mixer: ShortConvolution, store: Store) -> None:
        super().__init__(store, "convolution", mixer.window)
        self._mixer = mixer

    def decode(self, step: Step, states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        taps = self.slide(states)[:, :: self._mixer.dilation]
        with torch.autocast(states.device.type, enabled=False):
            sums = (taps.to(accumulator_dtype(states.dtype)) * weight.T).sum(1)
            return self._mixer.activate((sums if bias is None else sums + bias).to(states.dtype))


def slide_within(pieces: Spans, states: Tensor, reach: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` gives a row for each run of `reach` + 1 rows. Zeros before each piece keep the one before out."""
    if (count := len(pieces.lengths)) == 1:
        return function(F.pad(states, (0, 0, reach, 0)))
    index = torch.arange(len(states), device=states.device)
    places = index + reach * torch.bucketize(index, pieces.offsets.long(), right=True)
    spread = states.new_zeros(len(states) + reach * count, states.shape[1]).index_put((places,), states)
    return function(spread).index_select(0, places - reach)


def _along_tokens(states: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    # Seen as a channels-last image of one column, [tokens, channels] needs no transposing. As one row, the weight's
    # gradient would take a CPU eight times as long.
    image = states.to(weight.dtype)[None, :, None].permute(0, 3, 1, 2)
    output = F.conv2d(image, weight[:, None, :, None], bias, dilation=(dilation, 1), groups=len(weight))
    return output.permute(0, 2, 3, 1).flatten(0, 2).to(states.dtype)
