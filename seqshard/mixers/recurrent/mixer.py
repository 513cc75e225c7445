"""Gated DeltaNet and KDA as `Mixer`s: a short convolution of the queries, keys and values, and then the delta rule."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf
from seqshard.mixers.recurrent.conv import ConvolutionCache, ShortConvolution
from seqshard.mixers.recurrent.delta_rule import delta_rule_step_, delta_rule_with_states, gated_delta_rule
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.step import Step, Tensors
from seqshard.mixers.store import Store, token_by_token
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype


@dataclass(eq=False)
class PackedQKV:
    states: Tensor
    """[tokens, channels]: the queries, the keys and the values, side by side.

    The convolution's output takes their place, so that they are freed before the delta rule's peak.
    """
    weight: Tensor
    """The convolution's: [channels, window]."""
    shapes: list[tuple[int, int]]
    """The heads and the dim of each of the three."""

    def split(self) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.states.split([heads * dim for heads, dim in self.shapes], 1)
        query, key, value = (part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True))
        return query, key, value


class GatedDeltaNet(Mixer):
    kind = "gated_delta_net"
    axes: ClassVar = {"convolution": ("token", "channel"), "recurrent": ("head", "key_dim", "value_dim")}
    is_recurrent = True
    window: int

    @property
    def convolution(self) -> ShortConvolution:
        return ShortConvolution(self.window, "silu")

    def plan(self, layout: Layout) -> Halo:
        return self.convolution.plan(layout)

    def forward(self, halo: Halo, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Tensor:
        qkv.states = self.convolution.forward(halo, qkv.states, qkv.weight)
        return gated_delta_rule(*qkv.split(), log_decay, rate, halo)

    def prefill(self, halo: Halo, route: RouteOf, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Prefilled:
        qkv.states, kept = self.convolution.prefill(halo, route, qkv.states, qkv.weight)
        # The state belongs to a document's last token, and so travels as a window of one earlier token does.
        send = route(Extent(2))
        output, last = delta_rule_with_states(*qkv.split(), log_decay, rate, halo, send.rows)
        return output, {**kept, "recurrent": [state[0] for state in send(last)]}

    def cache(self, store: Store) -> "RecurrentCache":
        return RecurrentCache(self.convolution.cache(store), store)


class KimiDeltaAttention(GatedDeltaNet):
    """Its `log_decay` is [tokens, heads, key dim]."""

    kind = "kimi_delta_attention"


class RecurrentCache:
    """A token overwrites its row's state, so every row has its own copy."""

    def __init__(self, convolution: ConvolutionCache, store: Store) -> None:
        self._convolution, self._store = convolution, store

    def state(self) -> Tensors:
        return {**self._convolution.state(), "recurrent": self._store.last("recurrent")[0]}

    def decode(self, step: Step, log_decay: Tensor, rate: Tensor, qkv: PackedQKV) -> Tensor:
        qkv.states = self._convolution.decode(step, qkv.states, qkv.weight)
        query, key, value = qkv.split()
        like = value[:0].to(accumulator_dtype(value.dtype))
        states = self._store.own("recurrent", like, value.shape[1], key.shape[2], value.shape[2])
        return token_by_token(step, partial(delta_rule_step_, states), query, key, value, log_decay, rate)
