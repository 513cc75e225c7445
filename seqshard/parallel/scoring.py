"""What a layer does to its attention scores."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Scoring:
    scale: float
    window: int | None = None
    """How many tokens a query sees, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads]: one more score in each softmax, which has no value."""
    dropout: float = 0.0
