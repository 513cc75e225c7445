"""What the ranks' summed loss is divided by."""

from seqshard.errors import BatchError


def loss_divisor(global_count: int, num_items_in_batch: float | None, items: str = "targets") -> float:
    """With no target anywhere the summed loss is 0, and dividing by 1 keeps it and its gradients 0."""
    if num_items_in_batch is None or not global_count:
        return max(global_count, 1)
    if not num_items_in_batch > 0:
        raise BatchError(
            f"num_items_in_batch is {num_items_in_batch:g}, but this forward alone has {global_count} {items}. "
            "Pass the count over all replicas and accumulation steps."
        )
    return num_items_in_batch


def balance_share(global_count: int, num_items_in_batch: float | None, accumulation_steps: int | None) -> float:
    """This forward's part in its step's mean balance loss. Without a count of forwards, their items weigh them."""
    if accumulation_steps is not None:
        return 1 / accumulation_steps
    if num_items_in_batch is None:
        return 1.0
    return global_count / loss_divisor(global_count, num_items_in_batch)
