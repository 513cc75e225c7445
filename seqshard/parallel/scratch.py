"""Memory that is reused from call to call: one slot for each device."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch
from torch import Tensor, nn

# What stays allocated adds to the peak of the layers' backward. More than this goes back to torch's allocator.
KEPT_BYTES = 2**26


class _Slot:
    """One device's memory, for whoever holds the lock."""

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


@contextmanager
def scratch(like: Tensor, *shape: int) -> Iterator[Tensor]:
    """As `like.new_empty(shape)`, but only for this block. Nothing may keep it, and so autograd must not see it.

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
