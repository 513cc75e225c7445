"""A case's tables, targets and notes: printed by rank 0 as they come, and saved."""

import operator
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import machine, ranks, results
from benchmarks.harness.presets import CASES, Job
from benchmarks.harness.timing import Spread

Rows = dict[str, dict[str, Any]]
"""By the row's name, and then the column's."""
_RELATIONS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge, "over": operator.gt}


class Report:
    def __init__(self, job: Job, files: list[Path]) -> None:
        self.job, self._files, self._started = job, files, time.perf_counter()
        self.record: dict[str, Any] = {"status": "running", "settings": job.settings, "machine": machine.describe()}
        self.record |= {"tables": {}, "targets": [], "notes": [], "unmeasured": {}, "failures": []}
        self.record["machine"]["dtype"] = job.settings.get("dtype", self.record["machine"]["dtype"])
        self._say(f"\n## {job.name}: {CASES[job.name].summary}\n")
        self._say("{ranks} × {name}, {dtype}; ".format(**self.record["machine"]) + _listed(job.settings))

    def note(self, text: str) -> None:
        self.record["notes"].append(text)
        self._say(text)

    def progress(self, text: str) -> None:
        """Not saved, since a table follows. It is what remains of a run that is cut off."""
        self._say(f"  {time.perf_counter() - self._started:5.1f} s  {text}")

    def unmeasured(self, name: str, reason: str) -> None:
        self.record["unmeasured"][name] = reason
        self._say(f"Not measured: {name}. {reason}")

    def fail(self, text: str) -> None:
        """The case goes on, and the command exits with 1."""
        self.record["failures"].append(text)
        self._say(f"FAILED: {text}")

    def comparison(self, title: str, rows: Rows) -> None:
        """A table of contenders, in which those that could not run have a line too."""
        self.table(title, rows, [name for name in self.record["unmeasured"] if name not in rows])

    def table(self, title: str, rows: Rows, absent: Sequence[str] = ()) -> None:
        self.record["tables"][title] = {
            name: {column: _plain(value) for column, value in row.items()} for name, row in rows.items()
        }
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        lines = [[title, *columns], *([name, *(_text(row.get(at)) for at in columns)] for name, row in rows.items())]
        lines += [[name, "not measured", *[""] * (len(columns) - 1)] for name in absent if columns]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        self._say("\n" + "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines))

    def target(self, name: str, figure: float | Spread | None, relation: str, limit: float) -> None:
        """A spread is judged by its median. None stands for a figure that could not be measured."""
        value = figure.median if isinstance(figure, Spread) else figure
        verdict = "not measured" if value is None else "met" if _RELATIONS[relation](value, limit) else "missed"
        self.record["targets"].append(
            {"name": name, "figure": _plain(figure), "relation": relation, "limit": limit, "verdict": verdict}
            | {"as_targeted": self.job.as_targeted}
        )
        caveat = "" if self.job.as_targeted else " (it was set for other sizes or hardware)"
        self._say(f"Target: {name} is {_text(figure) or 'unknown'}; {relation} {limit:g}: {verdict}{caveat}")

    def finish(self) -> None:
        self.record["status"] = "failed" if self.record["failures"] else "passed"
        self.record["seconds"] = round(time.perf_counter() - self._started, 1)
        self._say(f"{self.job.name} took {self.record['seconds']} s.")

    def save(self) -> None:
        for path in self._files if ranks.RANK == 0 else ():
            results.save(path, self.job.name, self.record)

    def _say(self, text: str) -> None:
        if ranks.RANK == 0:
            print(text, flush=True)
        self.save()


def _listed(settings: dict[str, Any]) -> str:
    spelled = {name: " ".join(map(str, one)) if isinstance(one, list) else one for name, one in settings.items()}
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in spelled.items() if value is not None)


def _plain(value: Any) -> Any:
    return value._asdict() if isinstance(value, Spread) else value


def _text(value: Any) -> str:
    if isinstance(value, float):
        size = abs(value)
        return f"{value:.1e}" if 0 < size < 1e-3 else f"{value:.3f}" if size < 10 else f"{value:,.1f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
