"""Each attention kernel's speed."""

from gpu_check.benchmarking import benchmark
from gpu_check.work import Work


def run(work: Work) -> None:
    benchmark(work, ["attention"], tiny="--heads 4 --kv-heads 2 --head-size 16 --lengths 16 64 --rounds 1")
