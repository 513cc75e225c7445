"""Each attention kernel's speed."""

from gpu_check.benchmarking import benchmark
from gpu_check.work import Work


def run(work: Work) -> None:
    benchmark(work, ["attention"], tiny="--rounds 1")
