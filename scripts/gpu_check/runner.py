"""Run stages one after another, each within its share of the time, and leave no process behind."""

import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu_check import ROOT
from gpu_check.report import Report
from gpu_check.work import FOLDER_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
_HEAD_START = 1.5
"""How much more a stage's estimate weighs than the later stages'."""


class Stage(NamedTuple):
    name: str
    summary: str
    estimate: float
    """In seconds."""
    command: list[str]


def run_stages(stages: list[Stage], folder: Path, deadline: float, report: Report) -> list[int | None]:
    """Gives the exit statuses, with None for a stage that ran out of time. What one leaves goes to the later ones."""
    if sys.platform == "linux":  # a rank whose launcher has died becomes our child, and not init's
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    statuses = []
    for index, stage in enumerate(stages):
        own, later = _HEAD_START * stage.estimate, sum(one.estimate for one in stages[index + 1 :])
        limit = max(deadline - time.monotonic(), 0) * own / (own + later)
        statuses.append(_run(stage, folder / stage.name, limit, report))
    return statuses


def _run(stage: Stage, folder: Path, limit: float, report: Report) -> int | None:
    folder.mkdir()
    report.start(stage.name, limit)
    variables = os.environ | {FOLDER_VARIABLE: str(folder), "PYTHONFAULTHANDLER": "1"}
    started, status, verdict = time.monotonic(), None, "interrupted"
    try:
        with (folder / "stage.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(stage.command, cwd=ROOT, env=variables, start_new_session=True, **streams)
        status = process.wait(limit)
        verdict = "passed" if status == 0 else f"failed (status {status})"
    except subprocess.TimeoutExpired:
        verdict = "timed out"
    finally:
        _end_descendants(with_stacks=status is None)
        report.finish(stage.name, verdict, time.monotonic() - started, folder)
    shutil.rmtree(folder, ignore_errors=True)
    return status


def _end_descendants(with_stacks: bool) -> None:
    """On SIGABRT, Python's fault handler prints where each thread is."""
    import psutil  # it may come from a wheel

    give_up = time.monotonic() + 5  # a process that waits in a hung driver may never end
    number = signal.SIGABRT if with_stacks else signal.SIGKILL
    while (alive := psutil.Process().children(recursive=True)) and time.monotonic() < give_up:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
                if number == signal.SIGABRT:
                    time.sleep(0.02)  # several may share a log
        psutil.wait_procs(alive, timeout=1)
        number = signal.SIGKILL
