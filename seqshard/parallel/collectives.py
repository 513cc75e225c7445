"""Differentiable collectives.

They, and the mixers around them, stay out of `torch.compile`. Graphs differ with each rank's documents, and a graph
drops a collective whose result it does not use, which would leave the other ranks waiting in theirs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.parallel.mesh import Mesh


@torch.compiler.disable
def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], mesh: Mesh) -> Tensor:
    """Send `sent[r]` rows to SP rank `r`, and take `received[r]` from it. Sizes may be uneven or zero."""
    return _AllToAll.apply(rows, list(sent), list(received), mesh)


def start_all_to_all(
    rows: Tensor, sent: list[int], received: list[int], mesh: Mesh, *, waits: bool = False
) -> tuple[Tensor, dist.Work | None]:
    """Without a gradient. The rows that it gives have arrived once the work has been waited for."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    mesh.traffic.bytes += rows.nbytes // max(len(rows), 1) * (len(rows) - sent[mesh.sp_rank])
    work = dist.all_to_all_single(result, rows.contiguous(), received, sent, group=mesh.sp_group, async_op=not waits)
    return result, work


def stack_of_ranks(local: Tensor, mesh: Mesh) -> Tensor:
    """[...] -> [SP ranks, ...], by one all-gather. Without a gradient."""
    stack = local.new_empty(mesh.sp_size, *local.shape, device=mesh.device)
    dist.all_gather(list(stack), local.to(mesh.device).contiguous(), group=mesh.sp_group)
    return stack.to(local.device)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], mesh: Mesh) -> Tensor:
        ctx.reversed_arguments = (received, sent, mesh)
        return start_all_to_all(rows, sent, received, mesh, waits=True)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reversed_arguments), None, None, None


@torch.compiler.disable
def sum_over_ranks(local: Tensor, mesh: Mesh) -> Tensor:
    """The sum over all SP and DP ranks, with a gradient that is right once those ranks are averaged."""
    return _SumOverRanks.apply(local, mesh) if mesh.stage_size > 1 else local


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Mesh) -> Tensor:
        ctx.ranks = mesh.stage_size
        # With a device_map `local` may be elsewhere, and NCCL has a communicator for each device.
        total = local.to(mesh.device, copy=True)
        dist.all_reduce(total, group=mesh.stage_group)
        return total.to(local.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # DDP, FSDP2 and ZeRO average over all ranks, but the parts of a sum must add up.
        return gradient * ctx.ranks, None
