"""Check seqshard on one GPU, from the working tree, and write one report. See docs/performance.md.

It exits with 1 if a stage fails or runs out of time, and with 2 if it cannot start.
`scripts/gpu_check.sh wheels --help` says how to bring packages to a machine without network.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from importlib.util import cache_from_source, find_spec
from pathlib import Path

from gpu_check import ROOT, wheels
from gpu_check.report import Report
from gpu_check.runner import Stage, run_stages
from gpu_check.work import NO_GPU

STAGES = {
    "train": (130, "`seqshard train` of a 1B Llama at 64K tokens, and beside stock transformers at 16K"),
    "ranks": (75, "two ranks that share the GPU at sp=2, saved and resumed, against one rank"),
    "tests": (130, "the tests marked `gpu`"),
    "head": (50, "the `head` and `objective` benchmarks"),
    "attention": (60, "the `attention` benchmark"),
    "sparse": (45, "the Triton kernels of sparse attention beside plain torch, at 128K tokens"),
    "experts": (40, "the `experts` benchmark, on four ranks that share the GPU"),
}
"""Most telling first, each with the seconds that it is estimated to take on an H100."""
_MACHINE = 30, "the hardware and the libraries"
_SECONDS_TO_CLEAN_UP = 15
_SIMULATED = sys.executable, "-m", "tests.support.simulated_cuda", "--devices=1"


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:11}{summary}" for name, (_, summary) in STAGES.items())
    parser = argparse.ArgumentParser(
        "scripts/gpu_check.sh",
        description=__doc__,
        epilog=f"stages (all, if none is named):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument(
        "--report",
        type=Path,
        default=ROOT / "outputs/gpu-check.md",
        metavar="FILE",
        help="default: outputs/gpu-check.md",
    )
    parser.add_argument("--log", type=Path, metavar="FILE", help="also write everything that the stages print")
    parser.add_argument("--seconds", type=int, default=580, help="the limit for all stages together (%(default)s)")
    parser.add_argument("--wheels", type=Path, default=wheels.FOLDER, metavar="FOLDER", help="default: .wheels")
    parser.add_argument(
        "--rehearse",
        choices=["cpu", "simulated"],
        help="use tiny sizes, on the CPU or the tests' simulated CUDA device",
    )
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"There is no stage called {unknown[0]}. Choose from {', '.join(STAGES)}.")
    if options.seconds <= _SECONDS_TO_CLEAN_UP:
        parser.error(f"--seconds must be over {_SECONDS_TO_CLEAN_UP}, which are kept for cleaning up.")
    return options


def prepare_environment(folder: Path, site: Path, rehearsal: str | None) -> None:
    """What the stages inherit. All that they write, but for Triton's cache, goes to `folder`."""
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])
    os.environ.update(TMPDIR=str(folder), HF_DATASETS_CACHE=str(folder / "datasets"), HF_HUB_OFFLINE="1")
    # Ranks that share a GPU pose as hosts of their own. NCCL must not look for a fabric between them.
    os.environ.update(NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(PYTHONUNBUFFERED="1")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # uv installs without bytecode. If the folder is also read-only, every process would compile torch and transformers.
    sources = [spec.origin for name in ("torch", "transformers") if (spec := find_spec(name))]
    if not all(Path(cache_from_source(source)).exists() for source in sources):
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    # A shell may still have these from a run on the CPU.
    for name in ("ACCELERATE_USE_CPU", "TRITON_INTERPRET"):
        os.environ.pop(name, None)
    if rehearsal:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")


def main() -> int:
    started, options = time.monotonic(), parse_arguments()
    deadline = started + options.seconds - _SECONDS_TO_CLEAN_UP
    # As an exception, so that the stage at hand ends too, and is reported.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    def stage(name: str, estimate: int, summary: str) -> Stage:
        command = [sys.executable, "-m", "gpu_check.work", name, options.rehearse or "gpu"]
        return Stage(name, summary, estimate, [*_SIMULATED, *command] if options.rehearse == "simulated" else command)

    machine = stage("machine", *_MACHINE)
    stages = [stage(name, *STAGES[name]) for name in dict.fromkeys(options.stages or STAGES)]
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            notes = wheels.unpack(options.wheels, folder / "site")
            if options.rehearse:
                notes.insert(
                    0, f"**A rehearsal ({options.rehearse}) at tiny sizes. Its figures say nothing of a GPU.**"
                )
            report = Report(options.report, options.log, notes, {one.name: one.summary for one in [machine, *stages]})
        except (ValueError, OSError) as error:
            print(f"gpu_check: {error}", file=sys.stderr)
            return 2
        prepare_environment(folder, folder / "site", options.rehearse)
        try:
            if run_stages([machine], folder, (time.monotonic() + deadline) / 2, report) == [NO_GPU]:
                return 2
            run_stages(stages, folder, deadline, report)
        finally:
            verdict = f"Not passed: {', '.join(report.not_passed)}" if report.not_passed else "All passed"
            print(f"\n{report}\n{verdict}. This report is in {options.report}.", flush=True)
    return 1 if report.not_passed else 0


if __name__ == "__main__":
    sys.exit(main())
