"""From one rank's summed loss to the mean over all targets."""

from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.collectives import sum_over_ranks
from seqshard.parallel.mesh import Mesh


def loss_divisor(global_target_count: int, num_items_in_batch: float | None) -> float:
    """With no target anywhere the summed loss is 0, and dividing by 1 keeps it and its gradients 0."""
    if num_items_in_batch is None or not global_target_count:
        return max(global_target_count, 1)
    if not num_items_in_batch > 0:
        raise BatchError(
            f"num_items_in_batch is {num_items_in_batch:g}, but this forward alone has {global_target_count} "
            "targets. Pass the count over all replicas and accumulation steps."
        )
    return num_items_in_batch


def balance_share(global_target_count: int, num_items_in_batch: float | None, accumulation_steps: int | None) -> float:
    """This forward's part in its step's mean balance loss. Without a count of forwards, their targets weigh them."""
    if accumulation_steps is not None:
        return 1 / accumulation_steps
    if num_items_in_batch is None:
        return 1.0
    return global_target_count / loss_divisor(global_target_count, num_items_in_batch)


def global_mean(local_sum: Tensor, divisor: float, mesh: Mesh) -> Tensor:
    """Equal on every rank. A mean of the ranks' means would overweight those with few targets."""
    return sum_over_ranks(local_sum, mesh) / divisor
