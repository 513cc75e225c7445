"""`Engine`: what samples for a trainer in place of the built-in `generate`, from its own copy of the weights."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from seqshard.rollout.decoding import Sample

Result = TypeVar("Result")


@dataclass(frozen=True)
class Adapter:
    save: Callable[[Path], None]
    """Writes PEFT's two files into a folder."""
    rank: int = 0
    has_fused_experts: bool = False
    obstacle: str | None = None
    """Why it is more than LoRA matrices on the unchanged base model's layers, as in "has use_dora"."""


@dataclass(frozen=True)
class PolicyWeights:
    """Iterating gives the (name, tensor) pairs of the model's checkpoint on the host, with any adapter merged in.

    Each is collected from the ranks as it is asked for, so read them within `update_weights`, and on its thread.
    """

    read: Callable[[], Iterator[tuple[str, Tensor]]]
    adapter: Adapter | None
    device: torch.device
    """Rank 0's."""
    output_dir: Path
    """The run's, for any files."""

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self.read()


@runtime_checkable
class Engine(Protocol):
    """Neither method may run a collective of the trainer's ranks. Either raises `EngineError` if it fails."""

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[Sample]]:
        """As `seqshard.rollout.generate`, without the model. It is called on each SP group's first rank alone, and
        from other threads if sampling overlaps training.
        """

    def update_weights(self, weights: PolicyWeights, version: int) -> Any:
        """On rank 0 alone. Calls of `generate` that begin after this must use these weights, or later ones."""


def in_background(job: Callable[[], Result]) -> Future[Result]:
    """An executor's threads would keep a failed run from exiting for as long as an engine hangs."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="seqshard rollout", daemon=True).start()
    return future
