"""What Trainer adds to its training logs, gathered between one log and the next."""

import time
from typing import Any

from torch import Tensor


class Throughput:
    """Real tokens per second of training steps, without the time spent evaluating and saving."""

    def __init__(self) -> None:
        self.tokens, self._seconds = 0, 0.0
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds += time.perf_counter() - self._started
        self._started = None

    def read(self) -> float:
        """The rate since the last reading."""
        rate = self.tokens / self._seconds if self._seconds else 0.0
        self.tokens, self._seconds = 0, 0.0
        return round(rate, 1)


class RouterLog:
    """A mixture of experts' two losses, each a mean over steps, and how evenly its experts were used."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._steps = 0

    def add(self, output: Any, accumulation_steps: int) -> None:
        """One forward's output, which already covers all ranks."""
        parts = {"load": output.expert_load, "language_loss": output.language_loss.detach()}
        if output.aux_loss is not None:
            parts["balance_loss"] = output.aux_loss.detach() / accumulation_steps
        for name, part in parts.items():
            self._sums[name] = self._sums.get(name, 0) + part

    def start_step(self) -> None:
        self._steps += 1

    def read(self) -> dict[str, float]:
        """A load is an expert's tokens over the mean of its layer, so 1 is even."""
        sums, steps, self._sums, self._steps = self._sums, max(self._steps, 1), {}, 0
        load = sums.pop("load", None)
        logs = {name: total.item() / steps for name, total in sums.items()}
        if load is not None and load.any():
            relative = load / load.double().mean(1, keepdim=True)
            logs |= {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}
        return logs
