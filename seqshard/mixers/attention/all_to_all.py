"""The all-to-alls around attention, cut into asynchronous rounds so that communication overlaps with attention.

    tokens to heads: [local tokens, all heads, dim] -> [some tokens, some heads, dim], a block in each round
    heads to tokens: the reverse

Each direction has an autograd function that starts it and one that waits for it, and is the other's backward. They
pass an empty tensor, `dependency`, from one to the next. That chains them in the graph, so backward starts its
all-to-alls in the same order on all ranks, even on a rank that had nothing to compute.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.partition import Block
from seqshard.parallel.collectives import start_all_to_all
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.ranges import common, count, merged, rows_of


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
    """Waits for round `index`. Gives the next `dependency`, and this rank's blocks: [tokens, heads, dim]."""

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
        rounds = range(len(self._routes[0].rounds))
        for index in reversed(rounds) if last_round_first else rounds:
            for route, pending, source in zip(self._routes, self._pending, states, strict=True):
                pending[index] = route.rounds[index].tokens_to_heads(source)

    def wait_tokens_to_heads(self, index: int) -> tuple[Tensor, ...]:
        arrivals = zip(self._routes, self._pending, strict=True)
        return tuple(route.rounds[index].block_from(pending.pop(index)) for route, pending in arrivals)

    def start_heads_to_tokens(self, index: int, blocks: Sequence[Tensor]) -> None:
        for route, pending, block in zip(self._routes, self._pending, blocks, strict=True):
            pending[index] = route.rounds[index].heads_to_tokens(block)

    def wait_heads_to_tokens(self) -> tuple[Tensor, ...]:
        return tuple(route.assemble(pending) for route, pending in zip(self._routes, self._pending, strict=True))


class _Pending(NamedTuple):
    """An all-to-all that has been started."""

    received: Tensor
    work: dist.Work | None
    own: Tensor | None
    """A block that is a slice of this rank's shard, and so does not travel."""

    def wait(self) -> Tensor:
        """On a GPU it is the current stream that waits, and not the host."""
        if self.work is not None:
            self.work.wait()
        return self.received


class Route:
    """One tensor's way. `rounds[i][r]` is the block that SP rank `r` gets in round `i`."""

    def __init__(self, rounds: Sequence[Sequence[Block]], heads: int, layout: Layout) -> None:
        self.rounds = [_Round(blocks, layout) for blocks in rounds]
        self._shape = (count(layout.shards[layout.mesh.sp_rank]), heads)
        self._overlaps = sum(one.local_rows for one in self.rounds) > self._shape[0] * heads
        # A kernel saves its inputs, and a view of a part of the shard would keep all of it.
        is_all_viewed = sum(one.own_rows for one in self.rounds) >= self._shape[0] * heads
        for one in self.rounds:
            one.copies_own = not is_all_viewed

    def assemble(self, pending: dict[int, _Pending]) -> Tensor:
        """Empties `pending` into [local tokens, all heads, dim]. A key that several pieces used is summed."""
        like = pending[0].received
        shape, dtype = (*self._shape, like.shape[1]), like.dtype
        states = like.new_zeros(shape, dtype=accumulator_dtype(dtype)) if self._overlaps else like.new_empty(shape)
        for index in list(pending):
            for message, place in self.rounds[index].returned(pending.pop(index), states):
                (place.add_ if self._overlaps else place.copy_)(message)
        return states.to(dtype)


class _Round:
    """One all-to-all, or none if all ranks have their blocks already.

    Where shards are contiguous, the receive buffer is the kernel's input, and its output is the send buffer. Only the
    token-sharded side copies, because a block's heads are not contiguous there.
    """

    def __init__(self, blocks: Sequence[Block], layout: Layout) -> None:
        self._mesh, rank, shards = layout.mesh, layout.mesh.sp_rank, layout.shards
        self._block = block = blocks[rank]
        is_at_home = [common(one.tokens, shard) == one.tokens for one, shard in zip(blocks, shards, strict=True)]
        self.travels = not all(is_at_home)
        # For each rank, the parts of this rank's shard that are in its block.
        distinct = {one.tokens for one in blocks}
        local = {tokens: merged(rows_of(common(tokens, shards[rank]), shards[rank])) for tokens in distinct}
        places = [[(_slice(rows), _slice(one.heads)) for rows in local[one.tokens]] for one in blocks]
        self._shard_sizes = [len(one.heads) * count(local[one.tokens]) for one in blocks]
        self.local_rows = sum(self._shard_sizes)
        arriving = [common(block.tokens, shard) for shard in shards]
        self._own = None
        if is_at_home[rank] and len(places[rank]) == 1:
            self._own, places[rank], self._shard_sizes[rank], arriving[rank] = places[rank][0], [], 0, ()
        self.own_rows, self.copies_own = 0 if self._own is None else block.rows, False
        self._places = [place for some in places for place in some]
        self._block_sizes = [len(block.heads) * count(tokens) for tokens in arriving]

        # Messages arrive by rank, which on zigzag shards is not the order of their tokens.
        by_rank = [tokens for some in arriving for tokens in some]
        in_order = sorted(by_rank, key=lambda tokens: tokens.start)
        self._sorting, self._unsorting = _reordering(by_rank, in_order), _reordering(in_order, by_rank)

    def tokens_to_heads(self, states: Tensor) -> _Pending:
        """Starts to make this rank's block from [local tokens, all heads, dim]."""
        sent = states.new_empty(sum(self._shard_sizes), states.shape[2])
        for message, place in self._pairs(sent, states):
            message.copy_(place)
        own = None if self._own is None else states[self._own].detach().to(states.dtype, copy=self.copies_own)
        return self._start(sent, self._shard_sizes, self._block_sizes, own)

    def block_from(self, pending: _Pending) -> Tensor:
        """[tokens, heads, dim]."""
        received = pending.wait()
        if pending.own is not None:
            return pending.own
        shape = (count(self._block.tokens), len(self._block.heads), received.shape[1])
        return _reordered(received.view(shape), self._sorting)

    def heads_to_tokens(self, block: Tensor) -> _Pending:
        """Starts the way back, which `returned` ends."""
        if self._own is not None:
            return self._start(block.new_empty(0, block.shape[2]), self._block_sizes, self._shard_sizes, block)
        sent = _reordered(block, self._unsorting).contiguous().flatten(0, 1)
        return self._start(sent, self._block_sizes, self._shard_sizes, None)

    def returned(self, pending: _Pending, states: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = self._pairs(pending.wait(), states)
        return pairs if pending.own is None else [*pairs, (pending.own, states[self._own])]

    def _pairs(self, messages: Tensor, states: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each part of the messages, and its place among the local states."""
        places = [states[place] for place in self._places]
        parts = messages.split([place.shape[0] * place.shape[1] for place in places]) if places else ()
        return [(part.view(place.shape), place) for part, place in zip(parts, places, strict=True)]

    def _start(self, sent: Tensor, sizes: list[int], received_sizes: list[int], own: Tensor | None) -> _Pending:
        if not self.travels:
            return _Pending(sent, None, own)
        return _Pending(*start_all_to_all(sent, sizes, received_sizes, self._mesh), own)


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _reordering(present: list[range], wanted: list[range]) -> list[slice]:
    """The slices of a tensor of the `present` tokens that give the `wanted` order, unless it has that order."""
    if present == wanted:
        return []
    firsts = dict(zip(present, accumulate(map(len, present), initial=0), strict=False))
    return [slice(firsts[tokens], firsts[tokens] + len(tokens)) for tokens in wanted]


def _reordered(block: Tensor, slices: list[slice]) -> Tensor:
    return torch.cat([block[rows] for rows in slices]) if slices else block
