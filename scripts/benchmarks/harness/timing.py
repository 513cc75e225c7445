"""Timing in turns, and ratios within a round."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import ranks


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float] | Tensor) -> "Spread":
        listed = [float(value) for value in values]
        return cls(statistics.median(listed), min(listed), max(listed))

    def __str__(self) -> str:
        digits = 1 if self.median >= 100 else 2
        return f"{self.median:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def seconds(work: Callable[[], object]) -> float:
    """This rank's, from a start that all ranks share."""
    ranks.synchronize()
    ranks.barrier()
    start = time.perf_counter()
    work()
    ranks.synchronize()
    return time.perf_counter() - start


def take_turns(
    work: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[..., float] = seconds
) -> dict[str, Tensor]:
    """Seconds as [rounds, ranks], by name. Taking turns within each round lets a busy machine slow them all alike."""
    mine = [[clock(run) for run in work.values()] for _ in range(rounds)]
    return dict(zip(work, torch.tensor(ranks.gather(mine), dtype=torch.float64).permute(2, 1, 0), strict=True))


def step_seconds(times: Tensor, sharded: bool) -> Tensor:
    """[rounds]. A sharded step ends with its slowest rank; of any other, each rank ran all of it by itself."""
    return times.amax(1) if sharded else times.mean(1)


def milliseconds(times: Tensor) -> dict[str, Spread]:
    """A column for GPUs only: a CPU's times say more about the machine than about the code."""
    return {"ms": Spread.of(1e3 * times)} if ranks.ON_GPU else {}
