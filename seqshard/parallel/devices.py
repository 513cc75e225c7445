"""Devices within one process: the current one, copies of a forward's tensors on each, and their memory.

A model with a `device_map` runs its layers on several devices, and may run them from several threads.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from threading import Lock
from typing import Any, Self

import psutil
import torch
from torch import Tensor, nn

DeviceLike = torch.device | str | int
KEPT_BYTES = 2**26
"""The largest scratch buffer that outlives its use. What stays allocated adds to the peak of the layers' backward."""
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` this thread's current one for a while. The host has no index, and then nothing changes.

    Triton launches on the current device, wherever its tensors are, and a new thread starts on the first one.
    """
    return nullcontext() if device.index is None else torch.accelerator.device_index(device.index)


def resolved(device: DeviceLike) -> torch.device:
    """The device as its tensors report it: `0`, `"cuda:0"` and perhaps `"cuda"` are one device."""
    return torch.empty(0, device=device).device


def send_ahead(values: torch.Tensor, device: DeviceLike) -> torch.Tensor:
    """Copy a host tensor to `device` with no host sync. From unpinned memory, the host would wait for the stream."""
    if torch.device(device).type != "cuda" or not values.is_cpu:
        return values.to(device)
    return values.pin_memory().to(device, non_blocking=True)


class Movable:
    """Tensors that the layers of one forward share, and that never change. accelerate's hooks call `to`."""

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def _copy_to(self, device: torch.device) -> Self:
        raise NotImplementedError

    @cached_property
    def _copies(self) -> dict[torch.device, Any]:
        return {}

    def to(self, device: DeviceLike, non_blocking: bool = False) -> Self:
        """Itself, or its one copy on `device`. That copy always blocks, as its reader may be the host."""
        if (target := resolved(device)) == self.device:
            return self
        if target not in self._copies:
            self._copies[target] = self._copy_to(target)
        return self._copies[target]


def free_memory(device: torch.device) -> int:
    """The bytes that this rank could still allocate. On the host, a machine's ranks share what is free."""
    if device.type == "cpu":
        ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1
        return psutil.virtual_memory().available // int(ranks)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def use_expandable_segments(device: torch.device) -> None:
    """Turn on `expandable_segments` in CUDA's caching allocator.

    Fixed segments fragment when each batch has other sizes, and a long batch then fails with memory to spare.
    A user's own settings stand. So does the allocator of a process that has used it already, whose other code may
    need fixed segments, as for CUDA IPC or a memory pool.
    """
    if not any(map(os.environ.get, ALLOCATOR_VARIABLES)) and not torch.accelerator.memory_reserved(device):
        # torch reads the variables only once, and TrainingArguments may have started CUDA. No public call does this.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@contextmanager
def scratch(like: Tensor, *shape: int) -> Iterator[Tensor]:
    """As `like.new_empty(shape)`, from a reused buffer. It is valid only in this block, so autograd must not save it.

    While the device's slot is in use, the memory is fresh. Waiting could deadlock: the holder may be this thread, or
    may itself be waiting for autograd's thread of that device.
    """
    # Of threads that race to make a slot, `setdefault` gives all the same one.
    slot = (_slots.get(like.device) or _slots.setdefault(like.device, _Slot())) if _holds_data(like) else None
    if slot is None or not slot.lock.acquire(blocking=False):
        yield like.new_empty(shape)
        return
    try:
        size = math.prod(shape) * like.element_size()
        yield slot.grown_to(size, like.device)[:size].view(like.dtype).view(shape)
    finally:
        if slot.memory is not None and len(slot.memory) > KEPT_BYTES:
            slot.memory = None
        slot.lock.release()


def _holds_data(like: Tensor) -> bool:
    """A compiler's graph must not capture a slot, nor a slot keep a fake tensor."""
    return not torch.compiler.is_compiling() and type(like) in (Tensor, nn.Parameter) and not like.is_meta


class _Slot:
    """One device's scratch buffer, for whoever holds the lock."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.memory: Tensor | None = None
        self._stream: torch.Stream | None = None

    def grown_to(self, size: int, device: torch.device) -> Tensor:
        """At least `size` bytes."""
        # The lock orders only the hosts: the last user's kernels may still be queued on another stream.
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        if self.memory is None or len(self.memory) < size or stream != self._stream:
            self.memory = None  # first, so that the old and the new are never both held
            # Memory from inference mode could not be written to by a training step.
            with torch.inference_mode(False):
                self.memory, self._stream = torch.empty(size, dtype=torch.uint8, device=device), stream
        return self.memory


_slots: dict[torch.device, _Slot] = {}
if hasattr(os, "register_at_fork"):
    # A child has the locks, but not the threads that would release them.
    os.register_at_fork(after_in_child=_slots.clear)
