"""The report, in Markdown. It is written anew whenever a stage starts or ends."""

import re
from datetime import UTC, datetime
from pathlib import Path

from gpu_check.work import FIGURES

_TAIL_LINES, _LINE_WIDTH, _INNERMOST_FRAMES = 30, 400, 8


class Report:
    def __init__(self, path: Path, log: Path | None, notes: list[str], summaries: dict[str, str]) -> None:
        self._path, self._log, self._notes, self._summaries = path, log, notes, summaries
        self._title = f"# seqshard's GPU check, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        self._rows = {name: {"Status": "not run", "Seconds": "", "Limit": ""} for name in summaries}
        self._sections: list[str] = []
        for file in filter(None, (path, log)):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("")

    @property
    def not_passed(self) -> list[str]:
        return [name for name, row in self._rows.items() if row["Status"] != "passed"]

    def start(self, name: str, limit: float) -> None:
        self._rows[name] |= {"Status": "running", "Limit": f"{limit:.0f}"}
        self._path.write_text(str(self), "utf-8")
        print(f"{name}: running for at most {limit:.0f} s", flush=True)

    def finish(self, name: str, verdict: str, seconds: float, folder: Path) -> None:
        """`folder` has the stage's figures and logs. The log of a command that has passed ends in `.passed`."""
        self._rows[name] |= {"Status": verdict, "Seconds": f"{seconds:.0f}"}
        parts = [f"## {name}: {self._summaries[name]}", re.sub(r"(?m)^## ", "### ", _read(folder / FIGURES)).strip()]
        for log in sorted(folder.glob("*.log")) if verdict != "passed" else ():
            if end := telling_end(_read(log)):
                parts.append(f"The end of {log.name}:\n\n{fenced(end)}")
        self._sections += filter(None, parts)
        self._path.write_text(str(self), "utf-8")
        if self._log is not None:
            with self._log.open("a", encoding="utf-8") as file:
                file.writelines(f"\n==> {name}: {log.name} <==\n{_read(log)}" for log in sorted(folder.glob("*.log*")))
        print(f"{name}: {verdict} after {seconds:.0f} s", flush=True)

    def __str__(self) -> str:
        return "\n\n".join([self._title, *self._notes, table("Stage", self._rows), *self._sections]) + "\n"


def table(title: str, rows: dict[str, dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [[title, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def fenced(text: str) -> str:
    return f"```\n{text}\n```"


def telling_end(log: str, count: int = _TAIL_LINES) -> str:
    """The last lines without progress bars and C++ frames, and of each aborted process where its main thread was."""
    dump = r"Fatal Python error: (.*)\n((?:(?:Current thread|Thread|Stack|  |Extension modules).*\n|\n)*)"
    dumps = []
    # The youngest process comes first, since its parents only wait. In a dump, the oldest thread comes last.
    for cause, threads in reversed(re.findall(dump, log)):
        frames = re.findall(r'  File "[^<].*', threads.rpartition("(most recent call first)")[2])
        dumps.append((f"{cause} in (innermost first):", *frames[:_INNERMOST_FRAMES]))
    stacks = [line for lines in dict.fromkeys(dumps) if lines[1:] for line in lines]
    noise = re.compile(r"^(\[rank\d+\]:)?[\s^~]*$|\d+%\|.*\](\x1b\[A|\s)*$|^\x1b\[A$|^frame #\d+")
    lines = [line for line in re.sub(dump, "", log).splitlines() if not noise.search(line)]
    return "\n".join(line[:_LINE_WIDTH] for line in [*lines[-count:], *stacks[: 2 * count]])


def _read(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.exists() else ""
