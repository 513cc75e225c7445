"""How token losses are aggregated: which sequence each target is in, and what the ranks' summed loss is divided by."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.loss.objectives import Objective
from seqshard.parallel.precision import accumulator_dtype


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


def item_count(objective: Objective | None, targets: int, sequences: int) -> int:
    """The count that the loss is a mean over."""
    return sequences if objective is not None and objective.is_mean_of_sequences else targets


def objective_divisor(objective: Objective, items: int, num_items_in_batch: float | None) -> float:
    if objective.aggregation != "token-sum":
        noun = "sequences" if objective.is_mean_of_sequences else "targets"
        return loss_divisor(items, num_items_in_batch, noun) * float(objective.length_norm or 1)
    if num_items_in_batch is not None:
        raise BatchError(
            "token-sum divides by nothing, so num_items_in_batch has no effect. Leave it out, or choose token-mean."
        )
    return 1


def aux_loss_fraction(global_count: int, num_items_in_batch: float | None, accumulation_steps: int | None) -> float:
    """This forward's weight in its step's mean load-balancing loss.

    Without `accumulation_steps`, the forwards are weighted by their targets or sequences.
    """
    if accumulation_steps is not None:
        return 1 / accumulation_steps
    if num_items_in_batch is None:
        return 1.0
    return global_count / loss_divisor(global_count, num_items_in_batch)


@dataclass(frozen=True, eq=False)
class Sequences:
    """All the tokens of one replica, on the host. A sequence is a document with a target."""

    documents: Tensor
    """[tokens]: each one's document, counted from 0."""
    has_target: Tensor
    """[tokens]."""

    @cached_property
    def lengths(self) -> Tensor:
        """[documents]: the targets of each."""
        count = int(self.documents.max()) + 1 if len(self.documents) else 0
        return self.documents[self.has_target].bincount(minlength=count)

    @property
    def count(self) -> int:
        return int(self.lengths.count_nonzero())

    def at_targets(self, name: str, values: Tensor) -> Tensor:
        """[tokens], in at least fp32 if they are floats, and 0 where there is no target."""
        values = values.masked_fill(~self.has_target, 0)
        if len(bad := values[~values.isfinite()]):
            raise BatchError(
                f"The objective's {name} holds {bad[0].item()} at a target, which would spoil every gradient. "
                "Pass finite values, or set the label of that target to -100."
            )
        return values.to(accumulator_dtype(values.dtype)) if values.is_floating_point() else values

    def token_mean_weights(self) -> tuple[Tensor, float]:
        """[tokens] of weights, and a scale: each weight over the scale is 1 / the length of its token's sequence.

        The head takes its gradient in the logits' dtype, before any loss scaling. In fp16, 1 / length would underflow.
        """
        lengths = self.lengths[self.lengths > 0].tolist() or [1]
        scale = math.sqrt(min(lengths) * max(lengths))
        return (scale / self.lengths.clamp(min=1).to(torch.float64))[self.documents], scale
