"""Exchanges with gradients that start at one point of the graph and end at a later one, with compute between.

Each function hands an empty tensor, the baton, to the next. So backward starts its exchanges in one order on all
ranks, even on a rank that had nothing to compute.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.parallel.routes import Flight, Route


class Relay:
    """Some tensors' routes, and their flights under way: in forward one way, and in backward the other."""

    def __init__(self, *routes: Route) -> None:
        self._routes = routes
        self._flights: list[dict[int, Flight]] = [{} for _ in routes]

    def deal(self, states: Sequence[Tensor], backwards: bool = False) -> None:
        """Start all rounds, in the order in which they will be needed."""
        rounds = range(len(self._routes[0].blocks))
        for index in reversed(rounds) if backwards else rounds:
            for route, flights, source in zip(self._routes, self._flights, states, strict=True):
                flights[index] = route.deal(index, source)

    def take(self, index: int) -> tuple[Tensor, ...]:
        return tuple(flights.pop(index).land() for flights in self._flights)

    def give_back(self, index: int, blocks: Sequence[Tensor]) -> None:
        for route, flights, block in zip(self._routes, self._flights, blocks, strict=True):
            flights[index] = route.give_back(index, block)

    def collect(self) -> tuple[Tensor, ...]:
        return tuple(route.collect(flights) for route, flights in zip(self._routes, self._flights, strict=True))


class Deal(torch.autograd.Function):
    """Several [local tokens, all heads, dim] -> the baton."""

    @staticmethod
    def forward(ctx: Any, relay: Relay, *states: Tensor) -> Tensor:
        ctx.relay = relay
        relay.deal(states)
        return states[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, baton: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.relay.collect()


class Take(torch.autograd.Function):
    """The baton -> the baton, and this rank's blocks of one round."""

    @staticmethod
    def forward(ctx: Any, relay: Relay, index: int, baton: Tensor) -> tuple[Tensor, ...]:
        ctx.relay, ctx.index = relay, index
        return baton.new_empty(0), *relay.take(index)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, baton: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.relay.give_back(ctx.index, gradients)
        return None, None, baton


class GiveBack(torch.autograd.Function):
    """The adjoint of `Take`."""

    @staticmethod
    def forward(ctx: Any, relay: Relay, index: int, baton: Tensor, *blocks: Tensor) -> Tensor:
        ctx.relay, ctx.index = relay, index
        relay.give_back(index, blocks)
        return baton.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, baton: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, baton, *ctx.relay.take(ctx.index)


class Collect(torch.autograd.Function):
    """The adjoint of `Deal`."""

    @staticmethod
    def forward(ctx: Any, relay: Relay, baton: Tensor) -> tuple[Tensor, ...]:
        ctx.relay = relay
        return relay.collect()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.relay.deal(gradients, backwards=True)
        return None, gradients[0].new_empty(0)
