"""`Engine`: what samples for a trainer in place of the built-in `generate`, from its own copy of the weights."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from seqshard.rollout.decoding import Sample


@runtime_checkable
class Engine(Protocol):
    """Neither method may run a collective of the trainer's ranks. Either raises `EngineError` if it fails."""

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[Sample]]:
        """As `seqshard.rollout.generate`, without the model. It is called on each SP group's first rank alone, and
        from other threads if sampling overlaps training.
        """

    def update_weights(self, weights: Any, version: int) -> None:
        """On rank 0 alone. Calls of `generate` that begin after this must use these weights, or later ones."""
