"""Means whose names depend on the data: rewards for each data source, and what reward functions log themselves.

Replicas meet different names, so each keeps its own sums until they are read.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.state import shadowed
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.shared import Means
from seqshard.trainer.metrics import Mean

_MOST_SOURCES = 100
# What the trainer adds to a log beside its means.
_TAKEN = re.compile(r"loss|grad_norm|learning_rate|epoch|step|runtime|mfu|tokens_per_second|(eval|train)_.*")


@dataclass(frozen=True)
class Verdict:
    """All that the rewards have said of one response."""

    source: str | None
    reward: float | None
    """None in a method without rewards."""
    rewards: dict[str, float]
    """Unweighted, and NaN where one does not apply."""
    details: dict[str, dict[str, Any]]
    """The further keys of each function's dict result."""
    extra: dict[str, Any]
    """From `log_extra`."""

    def numbers(self) -> Iterator[tuple[str, float]]:
        """By the names of their metrics."""
        for name, details in self.details.items():
            for key, value in details.items():
                value = value.item() if getattr(value, "shape", None) == () else value
                if isinstance(value, int | float) and abs(value) < 1e300:
                    yield f"reward_{name}_{_as_label(key)}", float(value)


def source_of(response: Response) -> str | None:
    """The column that verl's data has, or else the entry of `data.train`."""
    source = response.prompt.fields.get("data_source")
    is_given = isinstance(source, str | Integral) and source != ""
    return str(source) if is_given else response.prompt.source or None


class RewardMeans(Means):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh)
        self._own: dict[tuple[str, str], Mean] = {}
        """Each is under its metric and its source, which is empty for all."""

    def add_verdicts(self, verdicts: Iterable[Verdict], logged: Iterable[tuple[str, float]]) -> None:
        """On an SP group's first rank."""
        values = [(name, "", value) for name, value in logged]
        for verdict in verdicts:
            numbers = list(verdict.numbers())
            values += [(name, "", value) for name, value in numbers]
            if verdict.source is not None and verdict.reward is not None:
                several = verdict.rewards if len(verdict.rewards) > 1 else {}
                numbers += [("reward", verdict.reward), *((f"reward_{name}", one) for name, one in several.items())]
                values += [(name, _as_label(verdict.source), value) for name, value in numbers]
        for name, source, value in values:
            if math.isfinite(value):
                _add(self._own, (name, source), Mean(value, 1))

    @contextmanager
    def apart(self) -> Iterator[None]:
        with super().apart(), shadowed(self, "_own", {}):
            yield

    def take(self) -> dict[str, Mean]:
        taken, means, own, self._own = set(self._sums), super().take(), self._own, {}
        sums: dict[tuple[str, str], Mean] = {}
        for theirs in from_all_ranks(own):
            for key, mean in theirs.items():
                _add(sums, key, mean)
        if len({source for _, source in sums} - {""}) > _MOST_SOURCES:
            say_once(f"A log with more than {_MOST_SOURCES} data sources has no rewards for each.")
            sums = {(name, source): mean for (name, source), mean in sums.items() if not source}
        for (metric, source), mean in sorted(sums.items()):
            name = f"{metric}_of_{source}" if source else metric
            means[f"logged_{name}" if name in taken or _TAKEN.fullmatch(name) else name] = mean
        return means


def _add(sums: dict[tuple[str, str], Mean], key: tuple[str, str], mean: Mean) -> None:
    total, items = sums.get(key, (0.0, 0))
    sums[key] = Mean(total + mean.total, items + mean.items)


def _as_label(name: str) -> str:
    """To a tracker a slash is a folder, and MLflow refuses long names."""
    return re.sub(r"[^\w.-]", "_", name[:80])
