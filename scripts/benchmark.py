"""Run seqshard and its peers in turn, check that they agree, and print ratios beside the targets.

It starts its own ranks: two on a CPU, in fp32 with a core and a thread each, or one for each GPU, in bf16.
It exits with 1 if results disagree or a case fails. A missed target is only printed.
"""

import argparse
import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import network, results
from benchmarks.harness.launch import launch
from benchmarks.harness.presets import CASES, DEFAULT_CASES, HELP, OPTIONS, flag_of, make_jobs


def make_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"{'*' * (name in DEFAULT_CASES):1} {name:15}{case.summary}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"cases (* runs if none is named):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--output", type=Path, metavar="FILE", help="add each case's figures to this JSON file")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw lengths; with no case, from --output's file")
    parser.add_argument("--ranks", type=int, help="of the cases that shard")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs unused")
    sizes = parser.add_argument_group("settings", "Each replaces the preset of every chosen case that has it.")
    for name, example in OPTIONS.items():
        takers = ", ".join(case for case in CASES if name in CASES[case].cpu)
        kind: dict[str, Any]
        if isinstance(example, bool):
            kind = {"action": "store_const", "const": True}
        elif isinstance(example, list):
            kind = {"type": type(example[0]), "nargs": "+", "metavar": "X"}
        else:
            kind = {"type": type(example), "metavar": "X"}
        sizes.add_argument(flag_of(name), help=f"{HELP.get(name, '')} ({takers})".strip(), **kind)
    return parser


def count_gpus() -> int:
    """From NVIDIA's driver, which answers seconds sooner than torch is imported."""
    if Path("/dev/kfd").exists() or "torch" in sys.modules:  # AMD's, or the tests' simulated device
        import torch

        return torch.cuda.device_count()
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def check_files(output: Path | None, plot: Path | None, names: list[str]) -> None:
    """Before anything is measured."""
    saved = {} if output is None else results.load(output)
    if plot is not None:
        from benchmarks.harness.plot import check

        check(plot)
        if "lengths" not in [*names, *saved]:
            raise ValueError("--plot draws the case lengths. Name it, or give --output a file that has its figures.")


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        parser.error("Under torchrun each process would start all ranks again. Run it with python, and give --ranks.")
    given = {name: value for name in OPTIONS if (value := getattr(options, name)) is not None}
    names = list(dict.fromkeys(options.cases)) or ([] if options.plot else DEFAULT_CASES)
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        jobs = make_jobs(names, given, 0 if options.cpu or not names else count_gpus(), options.ranks)
        check_files(options.output, options.plot, names)
        if loopbacks := {job.loopback for job in jobs} - {"shared"}:
            network.check(throttles="throttled" in loopbacks)
    except ValueError as error:
        parser.error(str(error))

    # As an exception, so that the ranks end too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    records = launch(jobs, options.output)
    if failed := [name for name, record in records.items() if record["status"] != "passed"]:
        print(f"\nFailed or disagreed: {', '.join(failed)}", file=sys.stderr)
    if options.plot:
        from benchmarks.harness.plot import draw

        try:
            draw(records.get("lengths") or results.load(options.output)["lengths"], options.plot)
        except ValueError as error:
            sys.exit(str(error))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
