"""The fused head's two benchmarks."""

from gpu_check.benchmarking import benchmark
from gpu_check.work import Work


def run(work: Work) -> None:
    benchmark(work, ["head", "objective"], tiny="--tokens 16 --hidden 16 --vocabulary 64 --rounds 1")
