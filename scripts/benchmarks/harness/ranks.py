"""This rank's device and core, and the way in which ranks share their figures."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")

ON_GPU = torch.cuda.is_available() and not os.environ.get("ACCELERATE_USE_CPU")
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
_on_host: list[Any] = []
"""Figures go through gloo, which needs no memory on a device that is full."""


def join(device: str, store: Path) -> None:
    if device != DEVICE.type:
        raise RuntimeError(f"The launcher found a {device} device, but this rank cannot use it. Run with --cpu.")
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    else:
        torch.set_num_threads(1)
        keep_to(own_core())
    backend, timeout = "nccl" if ON_GPU else "gloo", timedelta(minutes=30)
    dist.init_process_group(backend, init_method=store.as_uri(), rank=RANK, world_size=SIZE, timeout=timeout)
    if SIZE > 1:
        _on_host.append(dist.new_group(backend="gloo", timeout=timeout))


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def own_core() -> list[int]:
    return [CORES[RANK % len(CORES)]] if CORES else []


def keep_to(cores: list[int]) -> None:
    """All of this process's threads, those of the exchanges too."""
    for thread in os.listdir("/proc/self/task") if cores else ():
        with suppress(ProcessLookupError):  # it has ended since
            os.sched_setaffinity(int(thread), cores)


@contextmanager
def all_cores() -> Iterator[None]:
    """On a CPU, this rank has a thread and a core for each rank."""
    with ExitStack() as stack:
        if not ON_GPU:
            stack.callback(keep_to, own_core())
            stack.callback(torch.set_num_threads, 1)
            keep_to(CORES[:SIZE])
            torch.set_num_threads(SIZE)
        yield


def gather(value: Value) -> list[Value]:
    if SIZE == 1:
        return [value]
    values = [value] * SIZE
    dist.all_gather_object(values, value, _on_host[0])
    return values


def barrier() -> None:
    if SIZE > 1:
        dist.barrier(_on_host[0])


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def release_memory() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
