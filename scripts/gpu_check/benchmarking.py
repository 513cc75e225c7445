"""`scripts/benchmark.py` as a stage. What it prints is Markdown, and goes straight into the report."""

import subprocess
import sys

from gpu_check import ROOT
from gpu_check.work import Work


def benchmark(work: Work, cases: list[str], tiny: str) -> None:
    arguments = [*cases, *(tiny.split() if work.is_rehearsal else ()), *(["--cpu"] if work.device == "cpu" else ())]
    with work.figures.open("a") as figures:
        status = subprocess.call([sys.executable, ROOT / "scripts/benchmark.py", *arguments], stdout=figures)
    if status:
        work.fail(f"`scripts/benchmark.py {' '.join(arguments)}` ended with status {status}.")
