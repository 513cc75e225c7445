"""Ulysses' two all-to-alls, cut into asynchronous rounds so that communication overlaps with attention.

    tokens to heads: [local tokens, all heads, dim] -> [all tokens, local heads, dim], a group of heads in each round
    heads to tokens: the reverse

Each direction has an autograd function that starts it and one that waits for it, and is the other's backward. They
pass an empty tensor, `dependency`, from one to the next. That chains them in the graph, so backward starts its
all-to-alls in the same order on all ranks, even on a rank that had nothing to compute.
"""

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


class StartTokensToHeads(torch.autograd.Function):
    """Starts all rounds, from several [local tokens, all heads, dim]. Gives the first `dependency`."""

    @staticmethod
    def forward(ctx: Any, exchange: "Exchange", *states: Tensor) -> Tensor:
        ctx.exchange = exchange
        exchange.start_tokens_to_heads(states)
        return states[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.exchange.wait_heads_to_tokens()


class WaitTokensToHeads(torch.autograd.Function):
    """Waits for round `index`. Gives the next `dependency`, and this rank's blocks: [tokens, local heads, dim]."""

    @staticmethod
    def forward(ctx: Any, exchange: "Exchange", index: int, dependency: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange, ctx.index = exchange, index
        return dependency.new_empty(0), *exchange.wait_tokens_to_heads(index)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.exchange.start_heads_to_tokens(ctx.index, gradients)
        return None, None, dependency


class StartHeadsToTokens(torch.autograd.Function):
    """Starts round `index`, from this rank's blocks. Gives the next `dependency`."""

    @staticmethod
    def forward(ctx: Any, exchange: "Exchange", index: int, dependency: Tensor, *blocks: Tensor) -> Tensor:
        ctx.exchange, ctx.index = exchange, index
        exchange.start_heads_to_tokens(index, blocks)
        return dependency.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, dependency, *ctx.exchange.wait_tokens_to_heads(ctx.index)


class WaitHeadsToTokens(torch.autograd.Function):
    """Waits for all rounds. Gives [local tokens, all heads, dim] for each tensor."""

    @staticmethod
    def forward(ctx: Any, exchange: "Exchange", dependency: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        return exchange.wait_heads_to_tokens()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.exchange.start_tokens_to_heads(gradients, last_round_first=True)
        return None, gradients[0].new_empty(0)


class Exchange:
    """The all-to-alls in flight for some tensors, one for each route: their values in forward, then their gradients."""

    def __init__(self, *routes: "Route") -> None:
        self._routes = routes
        self._pending: list[dict[int, _Pending]] = [{} for _ in routes]

    def start_tokens_to_heads(self, states: Sequence[Tensor], last_round_first: bool = False) -> None:
        """All rounds, in the order in which they will be needed."""
        rounds = range(len(self._routes[0].blocks))
        for index in reversed(rounds) if last_round_first else rounds:
            for route, pending, source in zip(self._routes, self._pending, states, strict=True):
                pending[index] = route.tokens_to_heads(index, source)

    def wait_tokens_to_heads(self, index: int) -> tuple[Tensor, ...]:
        return tuple(pending.pop(index).wait() for pending in self._pending)

    def start_heads_to_tokens(self, index: int, blocks: Sequence[Tensor]) -> None:
        for route, pending, block in zip(self._routes, self._pending, blocks, strict=True):
            pending[index] = route.heads_to_tokens(index, block)

    def wait_heads_to_tokens(self) -> tuple[Tensor, ...]:
        return tuple(route.assemble(pending) for route, pending in zip(self._routes, self._pending, strict=True))


class _Pending(NamedTuple):
    """An all-to-all that has been started."""

    received: Tensor
    work: dist.Work | None

    def wait(self) -> Tensor:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.work.wait()
        return self.received


class Route:
    """One tensor's split sizes. `rounds[i][r]` is the block that SP rank `r` gets in round `i`.

    A rank gets one block in a round, so the receive buffer is the kernel's input, and its output is the send buffer.
    Only the token-sharded side copies, because one rank's heads are not contiguous there.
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

    def tokens_to_heads(self, index: int, states: Tensor) -> _Pending:
        """Start one round: [local tokens, all heads, dim] -> this rank's block, [tokens, local heads, dim]."""
        sent = states.new_empty(sum(self._shard_sizes[index]), states.shape[2])
        for message, place in self._pairs(index, sent, states):
            message.copy_(place)
        block = self.blocks[index]
        received = states.new_empty(len(block.tokens), len(block.heads), states.shape[2])
        return self._start(index, sent, self._shard_sizes[index], received, self._block_sizes[index])

    def heads_to_tokens(self, index: int, block: Tensor) -> _Pending:
        """Start one round: this rank's block -> the flat messages that `assemble` takes."""
        received = block.new_empty(sum(self._shard_sizes[index]), block.shape[2])
        return self._start(index, block.contiguous(), self._block_sizes[index], received, self._shard_sizes[index])

    def assemble(self, pending: dict[int, _Pending]) -> Tensor:
        """Empties `pending` into [local tokens, all heads, dim]. A KV head that several ranks used is summed."""
        like = pending[0].received
        shape, dtype = (*self._shape, like.shape[1]), like.dtype
        states = like.new_zeros(shape, dtype=accumulator_dtype(dtype)) if self._overlaps else like.new_empty(shape)
        for index in list(pending):
            for message, place in self._pairs(index, pending.pop(index).wait(), states):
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

    def _start(
        self, index: int, sent: Tensor, sizes: list[int], received: Tensor, received_sizes: list[int]
    ) -> _Pending:
        if not self._is_used[index]:
            return _Pending(received, None)
        dim = sent.shape[-1]
        work = dist.all_to_all_single(
            received.view(-1, dim), sent.view(-1, dim), received_sizes, sizes, group=self._group, async_op=True
        )
        return _Pending(received, work)


def _part_in(shard: range, block: Block) -> Block:
    """With tokens counted from the shard's start."""
    return Block(block.heads, overlap(block.tokens, shard))


def _size(block: Block) -> int:
    return len(block.heads) * len(block.tokens)
