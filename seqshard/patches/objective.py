"""A forward's `objective`: checked and cut within the roll call, and summed over the ranks after the head."""

import zlib
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.loss.labels import has_target
from seqshard.loss.local_objective import LocalObjective
from seqshard.loss.objectives import checked
from seqshard.loss.sequences import Sequences
from seqshard.parallel.collectives import sum_over_ranks
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.roll_call import RollCall, first_failure
from seqshard.patches.batch import Shard, checksum_of


def cut_objective(arguments: dict[str, Any], shard: Shard, roll: RollCall) -> LocalObjective | None:
    if "objective" not in arguments:
        return None
    layout, documents, mesh = shard.layout, shard.layout.documents, shard.layout.mesh
    objective = checked(arguments["objective"], documents.shape)
    # Each SP rank has the whole batch, so a sequence's length takes no collective.
    sequences = Sequences(
        documents.starts.cumsum(0) - 1, has_target(documents, arguments.get("labels"), arguments.get("shift_labels"))
    )
    tensors = {name: sequences.at_targets(name, documents.real(values)) for name, values in objective.tensors.items()}
    roll.sequences = sequences.count if mesh.sp_rank == 0 else 0
    roll.objective = 1 + zlib.crc32(repr(objective.settings()).encode())
    marks = [torch.tensor(len(tensors)), *(tensors[name] for name in sorted(tensors))]
    roll.checksum = checksum_of(marks, roll.checksum)
    assert shard.targets is not None
    sp_group = mesh.sp_group if mesh.sp_size > 1 else None
    return LocalObjective(objective, tensors, sequences, layout.local_range, shard.targets, sp_group)


def global_sums(local: LocalObjective, local_sum: Tensor, targets: int, mesh: Mesh) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss and the metrics of all ranks. The same collective tells if the function failed on one."""
    metrics = local.close()
    failed = metrics.new_full((1,), local.error is not None)
    sums = sum_over_ranks(torch.cat([local_sum.double()[None], failed, metrics]), mesh)
    failure = first_failure(local.error, mesh.stage_group) if mesh.stage_size > 1 and sums[1] else None
    if local.error is not None:
        raise local.error
    if failure is not None:
        raise BatchError("The objective failed on rank {}: {}".format(*failure))
    named = dict(zip(local.objective.metrics, sums.detach()[2:], strict=True))
    return sums[0].to(local_sum.dtype), {"targets": metrics.new_full((), targets), **named}
