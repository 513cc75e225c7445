"""A simulated CUDA device. Values stay in host memory, Python sees `cuda:N`, and so the GPU branches run.

What CUDA, NCCL or Triton would refuse for its placement raises a `PlacementError`. `counted` gives the kernel launches,
host syncs and bytes copied. It cannot see a race between streams, a real kernel's own faults, time or memory.

Tests take the `cuda_ranks` fixture. Any other command runs on it under `python -m tests.support.simulated_cuda`.
"""

from tests.support.simulated_cuda.counts import Counts, counted
from tests.support.simulated_cuda.machine import INTERPRETER, Machine

__all__ = ["INTERPRETER", "Counts", "Machine", "counted", "install"]


def install(machine):
    """For the rest of this process's life. Triton must not have been imported without `INTERPRETER`."""
    from tests.support.simulated_cuda import autocast, dispatch, nccl, runtime, tensors, triton_launches

    runtime.install(machine)
    for part in (tensors, autocast, nccl, triton_launches, dispatch):
        part.install()
