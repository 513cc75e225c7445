"""Gated DeltaNet and KDA as `Mixer`s: a short convolution of the queries, keys and values, and then the delta rule."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf, Step, Tensors, stack_starts, tokens_kept
from seqshard.mixers.recurrent.conv import silu_convolution
from seqshard.mixers.recurrent.delta_rule import delta_rule_step_, delta_rule_with_states, gated_delta_rule
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype


@dataclass(eq=False)
class PackedQKV:
    states: Tensor
    """[tokens, channels]: the queries, the keys and the values, side by side."""
    weight: Tensor
    """The convolution's: [channels, window]."""
    shapes: list[tuple[int, int]]
    """The heads and the dim of each of the three."""

    def convolve_(self, convolution: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The result takes the place of `states`, so that they are freed before the delta rule's peak."""
        self.states = convolution(self.states, self.weight)
        parts = self.states.split([heads * dim for heads, dim in self.shapes], 1)
        query, key, value = (part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True))
        return query, key, value


class GatedDeltaNet(Mixer):
    kind = "gated_delta_net"
    axes: ClassVar = {"convolution": ("token", "channel"), "recurrent": ("head", "key_dim", "value_dim")}
    is_recurrent = True
    window: int

    def plan(self, layout: Layout) -> Halo:
        return Halo(layout, self.window - 1)

    def forward(self, halo: Halo, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Tensor:
        return gated_delta_rule(*qkv.convolve_(partial(silu_convolution, halo=halo)), log_decay, rate, halo)

    def prefill(self, halo: Halo, route: RouteOf, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Prefilled:
        # The state belongs to a document's last token, and so travels as a window of one earlier token does.
        send_inputs, send_state = route(Extent(self.window)), route(Extent(2))
        inputs = send_inputs(qkv.states[send_inputs.rows])
        query, key, value = qkv.convolve_(partial(silu_convolution, halo=halo))
        output, last = delta_rule_with_states(query, key, value, log_decay, rate, halo, send_state.rows)
        return output, {"convolution": inputs, "recurrent": [state[0] for state in send_state(last)]}

    def cache(self, starts: list[Tensors | None], blocks: list[list[Tensors]]) -> "RecurrentCache":
        return RecurrentCache(starts, self.window)


class KimiDeltaAttention(GatedDeltaNet):
    """Its `log_decay` is [tokens, heads, key dim]."""

    kind = "kimi_delta_attention"


class RecurrentCache:
    """Each row feeds one token in a step, which overwrites its state, so every row has its own copy."""

    def __init__(self, starts: list[Tensors | None], window: int) -> None:
        self._starts, self._window = starts, window
        self._tensors: Tensors = {}

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        self._tensors = {name: tensor[rows] for name, tensor in self._tensors.items()}

    def state(self, fed: int) -> Tensors:
        inputs = self._tensors["convolution"][0]
        inputs = inputs[len(inputs) - tokens_kept(fed, self._window) :]
        return {"convolution": inputs, "recurrent": self._tensors["recurrent"][0]}

    def decode(self, step: Step, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Tensor:
        query, key, value = qkv.convolve_(self._convolve)
        like = value[:0].to(accumulator_dtype(value.dtype))
        state = self._of_rows("recurrent", like, value.shape[1], key.shape[2], value.shape[2])
        self._starts = []
        return delta_rule_step_(state, query, key, value, log_decay, rate)

    def _convolve(self, states: Tensor, weight: Tensor) -> Tensor:
        earlier = self._of_rows("convolution", states, self._window - 1, states.shape[1])
        inputs = torch.cat([earlier, states[:, None]], 1)
        self._tensors["convolution"] = inputs[:, 1:]
        with torch.autocast(states.device.type, enabled=False):
            return F.silu((inputs.to(accumulator_dtype(states.dtype)) * weight.T).sum(1).to(states.dtype))

    def _of_rows(self, name: str, like: Tensor, *shape: int) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = stack_starts(self._starts, name, like, *shape)
        return self._tensors[name]
