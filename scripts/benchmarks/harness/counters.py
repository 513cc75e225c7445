"""Counts that repeat from run to run, as resident memory and time do not.

Bytes are as torch's allocator and autograd count them. Attention's work is from the kernel calls that really run,
whatever plan led to them.
"""

import math
import time
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import ranks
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
    """What autograd keeps for backward when `forward` returns. A storage counts once, in full. Weights do not."""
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


class SentBytes(TorchDispatchMode):
    """What this rank's collectives send, by their sizes, if each is as cheap as a ring. NaN after an unknown one."""

    bytes = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back as the operators on its local parts
            return NotImplemented
        if "c10d" in op.namespace:
            names = [argument.name for argument in op._schema.arguments]
            self.bytes += _sent_by(op._opname, dict(zip(names, args, strict=False)) | (kwargs or {}))
        return op(*args, **(kwargs or {}))


def _sent_by(collective: str, given: dict[str, Any]) -> float:
    if "process_group" in given:
        group = dist.ProcessGroup.unbox(given["process_group"])
    elif "group_name" in given:
        group = _resolve_process_group(given["group_name"])
    else:  # a wait
        return 0
    others = group.size() - 1
    match collective:
        case "_allgather_base_":
            return others * given["input_tensor"].nbytes
        case "all_gather_into_tensor":
            return others * given["input"].nbytes
        case "allgather_":
            return others * sum(one.nbytes for one in given["input_tensors"])
        case "_reduce_scatter_base_":
            return others * given["output_tensor"].nbytes
        case "allreduce_" | "broadcast_":
            passes = 2 if collective == "allreduce_" else 1
            return passes * others / group.size() * sum(one.nbytes for one in given["tensors"])
        case "alltoall_base_" | "all_to_all_single":
            rows = given["input_split_sizes"] or [1] * group.size()
            return given["input"].nbytes * (1 - rows[group.rank()] / max(sum(rows), 1))
        case "send":
            return sum(one.nbytes for one in given["tensors"])
        case "barrier" | "recv_":
            return 0
    return math.nan


def is_attention_kernel(op: Any) -> bool:
    return "attention" in op.name() or "attn" in op.name()


def count_pairs(forward: Callable[[], object]) -> int:
    """Query-key pairs times heads, on this rank. A pair that only a mask hides counts, since the kernel scores it."""
    with _PairCounter() as counter:
        forward()
    return counter.pairs


class _PairCounter(TorchDispatchMode):
    pairs = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_attention_kernel(op):
            names = [argument.name for argument in op._schema.arguments]
            self.pairs += _pairs_of(op.name(), args[0], args[1], dict(zip(names, args, strict=False)) | (kwargs or {}))
        return op(*args, **(kwargs or {}))


def count_flops(step: Callable[[], object]) -> tuple[int, int]:
    """Attention's and the other matmuls', on this rank. Batched matmuls are attention where no fused kernel has it."""
    with _FlopCounter() as counter:
        step()
    return counter.attention, counter.other


def pair_flops(head_size: int, backward: bool) -> int:
    """Two matmuls in forward and five in backward, which computes the scores again."""
    return 2 * head_size * (5 if backward else 2)


class _FlopCounter(TorchDispatchMode):
    attention = other = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op._schema.name.removeprefix("aten::").rstrip("_")
        if is_attention_kernel(op):
            names = [argument.name for argument in op._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            pairs = _pairs_of(op.name(), given["query"], given["key"], given)
            self.attention += pairs * pair_flops(given["query"].shape[-1], "backward" in name)
        elif name in ("bmm", "baddbmm"):
            self.attention += 2 * args[-2].numel() * args[-1].shape[-1]
        elif name in ("mm", "addmm"):
            self.other += 2 * args[-2].numel() * args[-1].shape[-1]
        return op(*args, **(kwargs or {}))


def _pairs_of(name: str, query: Any, key: Any, arguments: dict[str, Any]) -> int:
    causal = bool(arguments.get("is_causal") or arguments.get("causal") or arguments.get("window_size_right") == 0)
    if "_scaled_dot_product" in name:
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        from_end = name == "aten::_scaled_dot_product_flash_attention"
        return batch * heads * _pairs(queries, keys, causal, from_end)
    if query.dim() == 4:
        return len(query) * query.shape[2] * _pairs(query.shape[1], key.shape[1], causal, from_end=True)
    offsets = [value for argument, value in arguments.items() if argument.startswith(("cu_seq", "cum_seq"))]
    lengths = zip(*(bounds.diff().tolist() for bounds in offsets), strict=True)
    return query.shape[1] * sum(_pairs(queries, keys, causal, from_end=True) for queries, keys in lengths)


def _pairs(queries: int, keys: int, causal: bool, from_end: bool) -> int:
    """With unequal lengths, flash kernels on a GPU line up the last query and key, and the others the first."""
    if not causal:
        return queries * keys
    side = min(queries, keys)
    return side * (side + 1) // 2 + side * ((keys if from_end else queries) - side)
