"""`scripts/benchmark.py` as a stage. What it prints is Markdown, and goes straight into the report."""

import subprocess
import sys

from benchmarks.harness import results

from gpu_check import ROOT
from gpu_check.work import Work


def benchmark(work: Work, cases: list[str], tiny: str) -> None:
    arguments = [*cases, *(tiny.split() if work.is_rehearsal else ()), *(["--cpu"] if work.device == "cpu" else ())]
    output = work.folder / "figures.json"
    command = [sys.executable, ROOT / "scripts/benchmark.py", *arguments, "--output", output]
    with work.figures.open("a") as figures:
        status = subprocess.call(command, stdout=figures)
    if status:
        work.fail(f"`scripts/benchmark.py {' '.join(arguments)}` ended with status {status}.")
    elif any(record["machine"]["device"] != work.device for record in results.load(output).values()):
        work.fail("The benchmark found no GPU, and ran on the CPU.")
