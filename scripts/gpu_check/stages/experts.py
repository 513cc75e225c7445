"""Expert parallelism on the real kernels and NCCL, beside FSDP2 alone."""

from gpu_check.benchmarking import benchmark
from gpu_check.work import Work

# Small, because the ranks share the GPU, and their exchanges go through the host.
_SIZES = "--layers 2 --hidden 512 --heads 4 --kv-heads 1 --mlp 512 --vocabulary 1024 --tokens 1024 --rounds 1"
_TINY = "--ranks 2 --layers 1 --hidden 32 --head-size 16 --mlp 16 --experts 8 --vocabulary 64 --tokens 32"


def run(work: Work) -> None:
    benchmark(work, ["experts", *_SIZES.split(), "--against", "none"], tiny=_TINY)
