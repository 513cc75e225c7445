"""One rank: `python -m benchmarks.worker JOBS FILE...` runs the jobs, and adds their figures to the files."""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from benchmarks import ranks
from benchmarks.cases import CASES, Job
from benchmarks.report import Report


def main(listing: Path, *files: Path) -> None:
    jobs = [Job(**fields) for fields in json.loads(listing.read_text())]
    if jobs[0].ranks:
        ranks.join(jobs[0].device, listing.with_name("store"))
    for job in jobs:
        report = Report(job, list(files))
        import_module(f"benchmarks.{CASES[job.name].module}").run(SimpleNamespace(**job.settings), report)
        ranks.barrier()
        report.finish()
        ranks.release_memory()
    ranks.leave()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
