"""Bytes as torch's allocator and autograd count them, which repeat from run to run as resident memory does not."""

import time
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks import ranks
from seqshard.parallel import devices

MIB = 2**20
_MARK = "end of a stage"
Mark = Callable[[], None]


class Stage(NamedTuple):
    """Bytes beyond those that were allocated before the work began."""

    peak: int
    end: int


def stages_of(work: Callable[[Mark], object]) -> list[Stage]:
    """`work` ends a stage by calling its argument, and the last one by returning."""
    # What seqshard keeps from call to call is part of its cost.
    devices._slots.clear()
    return _on_gpu(work) if ranks.ON_GPU else _on_cpu(work)


def peak_bytes(work: Callable[[], object]) -> int:
    return stages_of(lambda _: work())[0].peak


def _on_gpu(work: Callable[[Mark], object]) -> list[Stage]:
    stages, device = [], ranks.DEVICE
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)

    def mark() -> None:
        peak, end = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        stages.append(Stage(peak - before, end - before))
        torch.cuda.reset_peak_memory_stats(device)

    work(mark)
    mark()
    return stages


def _on_cpu(work: Callable[[Mark], object]) -> list[Stage]:
    def mark() -> None:
        with record_function(_MARK):
            pass

    def wait(exchange: dist.Work, *args: Any, stock: Any = dist.Work.wait, **kwargs: Any) -> bool:
        # The profiler misses what gloo's threads free. So let them drop their references while this one has its own.
        done = stock(exchange, *args, **kwargs)
        time.sleep(0.003)
        return done

    with (
        patch.object(dist.Work, "wait", wait),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        work(mark)
        mark()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() in ("[memory]", _MARK)]
    events.sort(key=lambda event: event.start_ns())
    stages, peak = [], 0
    totals = accumulate(0 if event.name() == _MARK else event.nbytes() for event in events)
    for event, total in zip(events, totals, strict=True):
        peak = max(peak, total)
        if event.name() == _MARK:
            stages.append(Stage(peak, total))
            peak = total
    return stages


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()


def saved_bytes(forward: Callable[[], object], weights: Iterable[Tensor]) -> int:
    """What autograd keeps for backward when `forward` returns. A storage counts once and whole, and weights do not."""
    alive: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def pack(tensor: Tensor) -> _Saved:
        alive.add(saved := _Saved(tensor))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
        graph = forward()
    sizes = {saved.tensor.untyped_storage().data_ptr(): saved.tensor.untyped_storage().nbytes() for saved in alive}
    del graph
    for weight in weights:
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
