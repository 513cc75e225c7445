"""What a backend of the fused head supplies: the step over a chunk's rows of logits."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """Logits are scaled, then soft-capped, then divided by the temperature."""

    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float | Tensor = 1.0
    """Or [rows, 1], on the logits' device. Whoever makes such a tensor checks its values."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not isinstance(value, Tensor) and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")

    def at(self, rows: Tensor | slice) -> "LogitTransform":
        return replace(self, temperature=self.temperature[rows]) if isinstance(self.temperature, Tensor) else self

    @property
    def is_identity(self) -> bool:
        return (
            self.softcap is None and not isinstance(self.temperature, Tensor) and self.logit_scale == self.temperature
        )

    @property
    def factor(self) -> float | Tensor:
        """Without a cap, the transform is `factor * logits`."""
        return self.logit_scale / self.temperature

    @property
    def cap(self) -> float | Tensor | None:
        """With a cap, the transform is `cap * tanh(factor * logits / cap)`."""
        return None if self.softcap is None else self.softcap / self.temperature


class RowStatistics(NamedTuple):
    """One entry for each row, in at least fp32."""

    log_probs: Tensor
    entropy: Tensor | None
    normaliser: Tensor | None
    """The log-sum-exp, in whatever form the backend's own gradient step reads it."""


class RowGradients(NamedTuple):
    """The loss's gradient with respect to each row's statistics."""

    log_probs: Tensor
    entropy: Tensor | None


class Backend(Protocol):
    """`logits` are [rows, vocabulary], contiguous and not yet transformed. Every row has a target."""

    def statistics(
        self, logits: Tensor, targets: Tensor, transform: LogitTransform, with_entropy: bool
    ) -> RowStatistics: ...

    def gradient_(
        self,
        logits: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        statistics: RowStatistics,
        upstream: RowGradients,
    ) -> None:
        """Overwrite `logits` with the loss's gradient with respect to them."""


class Logits(NamedTuple):
    values: Tensor
    """[rows, vocabulary], not yet transformed."""
    transform: LogitTransform


class DivergenceStep(Protocol):
    def __call__(self, student: Logits, teacher: Logits, beta: float, weights: Tensor | None) -> Tensor:
        """Each row's divergence. The student's rows may be the starts of longer ones, and both may be overwritten.

        With [rows] of `weights`, the student's are left holding the gradient of the weighted sum.
        """
