"""The tests marked `gpu`, several at a time: they spend most of it importing and compiling."""

import os
import re
from collections import Counter
from importlib.util import find_spec

import pytest

from gpu_check.report import fenced, telling_end
from gpu_check.work import Work

_WORKERS = 6
_FAILURES_SHOWN = 4
# Most others need a real compiler or real memory, or take minutes in Triton's interpreter.
_WHEN_SIMULATED = "another_stream or no_lever_makes_the_host_wait"


class Recorder:
    """A pytest plugin that keeps the figures up to date, so that they name the tests that hang."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.passed, self.failed, self._running = 0, dict[str, str](), set[str]()
        self._skipped, self._lacking = Counter[str](), dict[str, str]()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            missing = re.search(r"(?m)^E +ModuleNotFoundError: No module named '(\w+)'$", report.longreprtext)
            if missing and find_spec(missing[1]) is None:
                self._lacking[report.nodeid] = missing[1]
            else:
                self.failed[report.nodeid] = report.longreprtext
            self._write()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running.add(nodeid)
        self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed.setdefault(report.nodeid, report.longreprtext)
            # pytest's own account comes only at the end, which a stage that is killed never reaches.
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
        elif report.skipped:
            self._skipped[getattr(report, "wasxfail", None) or report.longrepr[2].removeprefix("Skipped: ")] += 1
        elif report.when == "call":
            self.passed += 1
        if report.when != "setup":
            self._running.discard(report.nodeid)
        self._write()

    def _write(self) -> None:
        parts = [f"{self.passed} passed, {len(self.failed)} failed, {self._skipped.total()} skipped."]
        parts += [_listed("Skipped", [f"{count}: {reason}" for reason, count in self._skipped.most_common()])]
        lacking = Counter(self._lacking.values())
        parts += [_listed("Files not collected", [f"{count} import {name}" for name, count in lacking.items()])]
        parts += [_listed("Failed", [f"`{name}`" for name in self.failed])]
        parts += [_listed("Still running", [f"`{name}`" for name in sorted(self._running)])]
        # The cases of one test mostly fail alike.
        firsts = {name.partition("[")[0]: name for name in reversed(self.failed)}
        for name in [name for name in self.failed if name in firsts.values()][:_FAILURES_SHOWN]:
            parts += [f"`{name}`:", fenced(telling_end(self.failed[name], 15))]
        (draft := self._work.figures.with_suffix(".draft")).write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")
        draft.replace(self._work.figures)


def _listed(title: str, items: list[str]) -> str:
    return f"{title}:\n\n" + "\n".join(f"- {item}" for item in items) if items else ""


def run(work: Work) -> None:
    # A machine's other plugins take seconds to load. Inductor would start a compiler for each core, in each rank.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", TORCHINDUCTOR_COMPILE_THREADS="2")
    workers = 1 if work.is_rehearsal else _WORKERS
    arguments = f"-m gpu -p xdist.plugin -p no:cacheprovider --numprocesses {workers} --maxschedchunk 1"
    arguments += " --continue-on-collection-errors --tb short --no-summary --quiet"
    chosen = ["-k", _WHEN_SIMULATED] if work.mode == "simulated" else []
    status = pytest.main([*arguments.split(), *chosen], [recorder := Recorder(work)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        work.fail(f"pytest ended with status {status}.")
    elif recorder.failed:
        work.fail(f"{len(recorder.failed)} of the tests.")
    elif not recorder.passed and work.device == "cuda":
        work.fail("No test ran.")
