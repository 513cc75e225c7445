"""Collectives with gradients, and the roll call that keeps a bad batch from hanging the other ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.mesh import Mesh


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], mesh: Mesh) -> Tensor:
    """Send `sent[r]` rows to SP rank `r`, and take `received[r]` from it. Sizes may be uneven or zero."""
    return _AllToAll.apply(rows, list(sent), list(received), mesh)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], mesh: Mesh) -> Tensor:
        ctx.way_back = (received, sent, mesh)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=mesh.sp_group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None


def sum_over_ranks(local: Tensor, mesh: Mesh) -> Tensor:
    """The sum over all SP and DP ranks, with a gradient that is right once those ranks are averaged."""
    return _SumOverRanks.apply(local, mesh) if mesh.world_size > 1 else local


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Mesh) -> Tensor:
        ctx.world_size = mesh.world_size
        total = local.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # DDP, FSDP2 and ZeRO average over all ranks, but the parts of a sum must add up.
        return gradient * ctx.world_size, None


def roll_call(mesh: Mesh, error: Exception | None, *, all_replicas: bool, checksum: int, count: int) -> int:
    """A forward's first collective, over all ranks or over this SP group. Returns the sum of `count`.

    Every rank raises if one has an `error`, or if the ranks of an SP group differ in `checksum`.
    """
    size = mesh.world_size if all_replicas else mesh.sp_size
    if size == 1:
        if error is not None:
            raise error
        return count
    group = None if all_replicas else mesh.sp_group
    answers = torch.empty(size * 3, dtype=torch.int64, device=mesh.device)
    answer = torch.tensor([error is not None, checksum, count], dtype=torch.int64, device=mesh.device)
    dist.all_gather(list(answers.split(3)), answer, group=group)
    failed, checksums, counts = answers.cpu().view(size, 3).unbind(1)

    if failed.any():
        rank, message = first_failure(error, group) or (None, None)
        raise error or BatchError(f"Rank {rank} was given a bad batch: {message}")
    by_replica = checksums.view(-1, mesh.sp_size)
    if (by_replica != by_replica[:, :1]).any():
        raise BatchError(
            "The ranks of one SP group were given different batches, so their shards are not one sequence. "
            "Split the data by mesh.dp_rank and mesh.dp_size, not by rank, or use seqshard.Trainer."
        )
    return int(counts.sum())


def first_failure(error: Exception | None, group: dist.ProcessGroup | None = None) -> tuple[int, str] | None:
    """The lowest rank of `group` that has an `error`, and its message, on every rank."""
    reports: list[tuple[int, str] | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, None if error is None else (dist.get_rank(), str(error)), group=group)
    return next((report for report in reports if report is not None), None)
