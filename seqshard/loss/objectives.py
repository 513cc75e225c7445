"""A loss for each target, and the way in which those add up to one."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real

from torch import Tensor

from seqshard.errors import BatchError

AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean")

TokenFunction = Callable[..., Tensor | tuple[Tensor, Mapping[str, Tensor]]]


# Not a dataclass or a dict: DDP and FSDP2 rebuild those, and FSDP2 would round the tensors to its `param_dtype`.
class Objective:
    """`function(log_probs, entropy, **tensors)` gives the losses of some targets, each from its own entries alone.

    `tensors` are aligned with the log-probs, on any device, and read only where there is a target. `entropy` is None
    without `with_entropy`. With `metrics`, the function also returns a dict of those names, whose values get summed.

    Nothing is checked before the forward, where an error on one rank can be raised on all of them.
    """

    has_sequence_ratio = False
    """Whether the function also takes `sequence_log_ratio`: a sequence's mean of log-probs less `old_log_probs`."""

    def __init__(
        self,
        function: TokenFunction,
        tensors: Mapping[str, Tensor] | None = None,
        *,
        with_entropy: bool = False,
        aggregation: str = "token-mean",
        length_norm: float | None = None,
        metrics: Sequence[str] = (),
    ) -> None:
        self.function, self.tensors, self.with_entropy = function, {} if tensors is None else tensors, with_entropy
        self.aggregation, self.length_norm, self.metrics = aggregation, length_norm, metrics

    @property
    def is_mean_of_sequences(self) -> bool:
        return self.aggregation.startswith("seq-mean")

    def settings(self) -> tuple[object, ...]:
        """What must be the same on all ranks."""
        return self.aggregation, float(self.length_norm or 1), bool(self.with_entropy), tuple(self.metrics)

    def check(self) -> None:
        if self.aggregation not in AGGREGATIONS:
            raise BatchError(f"There is no aggregation {self.aggregation!r}. Choose one of {', '.join(AGGREGATIONS)}.")
        if self.aggregation == "seq-mean-token-sum-norm":
            if not isinstance(self.length_norm, Real) or not 0 < self.length_norm < math.inf:
                raise BatchError(
                    f"seq-mean-token-sum-norm divides by length_norm, which is {self.length_norm!r}. The padded length "
                    "cannot stand in, as it depends on the batch. Pass a constant above 0, such as the longest "
                    "response allowed."
                )
        elif self.length_norm is not None:
            raise BatchError(
                f"length_norm has no effect on {self.aggregation}. Leave it out, or choose seq-mean-token-sum-norm."
            )
        if not callable(self.function) or not isinstance(self.tensors, Mapping):
            raise BatchError("An Objective takes a function, then a dict of the tensors that it wants, by name.")
        if isinstance(self.metrics, str) or len({"targets", *self.metrics}) <= len(self.metrics):
            raise BatchError(f"metrics is {self.metrics!r}. Pass a list of different names, other than 'targets'.")


def dft_losses(log_probs: Tensor, entropy: None) -> Tensor:
    """Dynamic fine-tuning: each target's cross-entropy, weighted by its probability, which takes no gradient."""
    return -log_probs * log_probs.detach().exp()


def checked(objective: object, shape: Sequence[int]) -> Objective:
    """An objective with sound settings, and with constant tensors of the log-probs' `shape`."""
    if not isinstance(objective, Objective):
        raise BatchError(
            f"objective is a {type(objective).__name__}. Pass a seqshard.loss.PolicyObjective, or wrap your function "
            "in a seqshard.loss.Objective."
        )
    objective.check()
    for name, values in objective.tensors.items():
        if not isinstance(values, Tensor) or list(values.shape) != list(shape):
            found = f"has shape {list(values.shape)}" if isinstance(values, Tensor) else "is not a tensor"
            raise BatchError(
                f"The objective's {name} {found}, but the log-probs are {list(shape)}. Pass one value for each "
                "position, repeating a sequence's value over its tokens."
            )
        if values.requires_grad:
            raise BatchError(
                f"The objective's {name} requires a gradient, but only log-probs and entropy get one. "
                "Pass it detached, or build your loss from the log-probs."
            )
    return objective
