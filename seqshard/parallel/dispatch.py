"""Expert parallelism's exchange: tokens go to the ranks that hold their experts, and the results come back.

A token goes to a rank once, with all its choices. That rank adds up its experts' weighted outputs, and returns one row.
transformers' own dispatch sends a row for each expert, which at top-8 on 4 ranks is 2.2 times as many.

It sends every row that a rank holds, a filler's too. Which of them count is the business of `RouterStats`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from seqshard.parallel.mesh import Mesh
from seqshard.parallel.precision import accumulator_dtype

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""States [tokens, hidden], chosen experts [tokens, top k] and their weights -> [tokens, hidden]."""


class Counts(NamedTuple):
    sent: list[int]
    """Rows, to each rank of the EP group."""
    received: list[int]
    pairs: int
    """Of a received row and one of this rank's experts."""


class _Copies(NamedTuple):
    """Rows that each copy one of a tensor's. A source may have any number of them."""

    sources: Tensor
    by_source: Tensor
    """The copies' places, sorted by their source."""
    starts: Tensor
    """Of each source's run in `by_source`."""


@torch.compiler.disable
def through_experts(
    states: Tensor,
    chosen: Tensor,
    weights: Tensor,
    run: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    experts_per_rank: int,
    mesh: Mesh,
) -> Tensor:
    """As `Experts`. Every rank of the EP group must make this call, and it costs one host sync.

    `run` gets the rows that have arrived, their choices by this rank's numbers (-1 for any other), their weights, and
    the number of pairs. A choice beyond the last expert stands for none.
    """
    owners = chosen.div(experts_per_rank, rounding_mode="floor")
    pairs = (owners == torch.arange(mesh.ep_size, device=chosen.device)[:, None, None]).sum(2)  # [ranks, tokens]
    is_sent = pairs > 0
    counts = exchange_counts(torch.stack([is_sent.sum(1), pairs.sum(1)], 1), mesh)
    tokens = is_sent.nonzero_static(size=sum(counts.sent))[:, 1].contiguous()
    copies = _Copies(tokens, tokens.argsort(stable=True), _starts(is_sent.sum(0)))

    # The experts' numbers travel beside the weights, in a dtype that holds them exactly.
    dtype = accumulator_dtype(weights.dtype)
    routing = torch.cat([weights.to(dtype), chosen.to(dtype)], 1)
    outgoing = _Spread.apply(states, copies), _Spread.apply(routing, copies)
    rows, routing = _Exchange.apply(counts.sent, counts.received, mesh, *outgoing)
    del outgoing
    own_weights, numbers = routing.chunk(2, 1)
    numbers = numbers.detach().long() - mesh.ep_rank * experts_per_rank
    numbers.masked_fill_((numbers < 0) | (numbers >= experts_per_rank), -1)

    results = run(rows, numbers, own_weights.to(weights.dtype), counts.pairs)
    (results,) = _Exchange.apply(counts.received, counts.sent, mesh, results)
    return _Sum.apply(results, copies)


def on_own_experts(experts: Experts, rows: Tensor, numbers: Tensor, weights: Tensor, pairs: int) -> Tensor:
    """What `run` is to compute. `experts` sees each pair as a token with one choice, so no work is spent on the -1s."""
    if not len(rows):
        # The experts must still get a gradient, of zero, and backward must still come to the exchange before this.
        filler = functional.pad(rows, (0, 0, 0, 1))
        return experts(filler, numbers.new_zeros(1, 1), functional.pad(weights[:, :1], (0, 0, 0, 1)))[:0].clone()
    is_own = numbers >= 0
    places = is_own.flatten().nonzero_static(size=pairs)[:, 0]
    in_order = torch.arange(len(places), device=rows.device)
    copies = _Copies(places.div(numbers.shape[1], rounding_mode="floor"), in_order, _starts(is_own.sum(1)))
    numbers, weights = (one.flatten().gather(0, places)[:, None] for one in (numbers, weights))
    return _Sum.apply(experts(_Spread.apply(rows, copies), numbers, weights), copies)


def pairs_by_tile(numbers: Tensor, rows: int) -> list[int]:
    """In each run of so many rows, with one host sync for them all."""
    pairs = (numbers >= 0).sum(1)
    return functional.pad(pairs, (0, -len(pairs) % rows)).view(-1, rows).sum(1).tolist()


def exchange_counts(outgoing: Tensor, mesh: Mesh) -> Counts:
    """From the rows and pairs that this rank has for each, [ranks, 2]."""
    dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=mesh.ep_group)
    sent, _, received, pairs = torch.cat([outgoing, incoming], 1).t().tolist()
    return Counts(sent, received, sum(pairs))


def exchange_rows(tensors: tuple[Tensor, ...], sent: list[int], received: list[int], mesh: Mesh) -> tuple[Tensor, ...]:
    results = tuple(rows.new_empty(sum(received), rows.shape[1]) for rows in tensors)
    for rows, result in zip(tensors, results, strict=True):
        mesh.traffic.expert_bytes += rows.shape[1] * rows.element_size() * (len(rows) - sent[mesh.ep_rank])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=mesh.ep_group)
    return results


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


class _Exchange(torch.autograd.Function):
    """One node for all the tensors, so that each rank's backward sends them in the same order."""

    @staticmethod
    def forward(ctx: Any, sent: list[int], received: list[int], mesh: Mesh, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.reversed_arguments = received, sent, mesh
        return exchange_rows(tensors, sent, received, mesh)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *exchange_rows(gradients, *ctx.reversed_arguments)


# Each of the two is the other's backward. Their indices stay on `ctx`, where checkpointing does not see them: it ends a
# layer's second run at the last saved tensor, and so can leave out the results' way back.


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: _Copies) -> Tensor:
        ctx.copies = copies
        return rows.index_select(0, copies.sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.copies), None


class _Sum(torch.autograd.Function):
    """Of each source's copies. Unlike `index_add`, it adds in fp32 and in a fixed order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, copies: _Copies) -> Tensor:
        ctx.copies = copies
        if not len(rows):
            return rows.new_zeros(len(copies.starts), rows.shape[1])
        return functional.embedding_bag(copies.by_source, rows.detach().contiguous(), copies.starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(gradient, ctx.copies), None
