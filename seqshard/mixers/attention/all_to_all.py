"""How one tensor travels between token shards and the ranks that attend, in rounds that do not block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.partition import Block
from seqshard.parallel.layout import Layout, overlap
from seqshard.parallel.precision import accumulator_dtype

NOTHING = Block(range(0), range(0))


class Flight(NamedTuple):
    """An all-to-all under way."""

    received: Tensor
    work: dist.Work | None

    def land(self) -> Tensor:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.work.wait()
        return self.received


class Route:
    """`rounds[i][r]` is the block that SP rank `r` holds from round `i` on.

    A rank gets one block in a round, so what arrives is that block, and a kernel's result leaves as it is. Only the
    side of the token shards copies: there, one rank's heads are not contiguous.
    """

    def __init__(self, rounds: Sequence[Sequence[Block]], heads: int, layout: Layout) -> None:
        self._group, rank = layout.mesh.sp_group, layout.mesh.sp_rank
        shards = [range(*edges) for edges in pairwise(layout.counts.edges)]
        self._shape = (len(shards[rank]), heads)
        self.blocks = [blocks[rank] for blocks in rounds]
        self._is_used = [any(block.heads for block in blocks) for blocks in rounds]
        self._local_parts = [[_part_in(shards[rank], block) for block in blocks] for blocks in rounds]
        self._shard_sizes = [[_size(part) for part in parts] for parts in self._local_parts]
        self._block_sizes = [[_size(_part_in(shard, block)) for shard in shards] for block in self.blocks]
        self._overlaps = sum(map(sum, self._shard_sizes)) > len(shards[rank]) * heads

    def deal(self, index: int, states: Tensor) -> Flight:
        """Start a round from [local tokens, all heads, dim]. It lands as this rank's block, [tokens, heads, dim]."""
        sent = states.new_empty(sum(self._shard_sizes[index]), states.shape[2])
        for message, place in self._pairs(index, sent, states):
            message.copy_(place)
        block = self.blocks[index]
        received = states.new_empty(len(block.tokens), len(block.heads), states.shape[2])
        return self._start(index, sent, self._shard_sizes[index], received, self._block_sizes[index])

    def give_back(self, index: int, block: Tensor) -> Flight:
        """The other way, for `collect`."""
        received = block.new_empty(sum(self._shard_sizes[index]), block.shape[2])
        return self._start(index, block.contiguous(), self._block_sizes[index], received, self._shard_sizes[index])

    def collect(self, flights: dict[int, Flight]) -> Tensor:
        """Takes each round's flight out, and gives [local tokens, all heads, dim]. Shared heads are summed."""
        like = flights[0].received
        shape, dtype = (*self._shape, like.shape[1]), like.dtype
        states = like.new_zeros(shape, dtype=accumulator_dtype(dtype)) if self._overlaps else like.new_empty(shape)
        for index in list(flights):
            for message, place in self._pairs(index, flights.pop(index).land(), states):
                (place.add_ if self._overlaps else place.copy_)(message)
        return states.to(dtype)

    def _pairs(self, index: int, messages: Tensor, states: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each rank's message, and its place among the local states."""
        pairs = []
        for message, part in zip(messages.split(self._shard_sizes[index]), self._local_parts[index], strict=True):
            if len(message):
                place = states[part.tokens.start : part.tokens.stop, part.heads.start : part.heads.stop]
                pairs.append((message.view(place.shape), place))
        return pairs

    def _start(self, index: int, sent: Tensor, sizes: list[int], received: Tensor, received_sizes: list[int]) -> Flight:
        if not self._is_used[index]:
            return Flight(received, None)
        dim = sent.shape[-1]
        work = dist.all_to_all_single(
            received.view(-1, dim), sent.view(-1, dim), received_sizes, sizes, group=self._group, async_op=True
        )
        return Flight(received, work)


def _part_in(shard: range, block: Block) -> Block:
    """With tokens counted from the shard's start."""
    return Block(block.heads, overlap(block.tokens, shard))


def _size(block: Block) -> int:
    return len(block.heads) * len(block.tokens)


# Exchanges with gradients that start at one point of the graph and end at a later one, with compute between.
#
# Each function hands an empty tensor, the baton, to the next. So backward starts its exchanges in one order on all
# ranks, even on a rank that had nothing to compute.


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
