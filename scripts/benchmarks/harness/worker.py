"""One rank: `python -m benchmarks.harness.worker JOBS FILE...` runs the jobs, and adds their figures to the files."""

import json
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

from benchmarks.harness import ranks
from benchmarks.harness.presets import CASES, Job
from benchmarks.harness.report import Report


def main(listing: Path, *files: Path) -> None:
    jobs = [Job(**fields) for fields in json.loads(listing.read_text())]
    if jobs[0].ranks:
        ranks.join(jobs[0].device, listing.with_name("store"))
    for job in jobs:
        report = Report(job, list(files))
        resolve_name(f"benchmarks.cases.{CASES[job.name].function}")(SimpleNamespace(**job.settings), report)
        ranks.barrier()
        report.finish()
        ranks.release_memory()
    ranks.leave()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
