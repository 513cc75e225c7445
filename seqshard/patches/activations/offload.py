"""Move tensors to pinned host memory and back on a side stream. The host never waits: only streams wait for streams.

Device memory is allocated and freed on the stream that computes, and is freed only after that stream has been told to
wait for the copy. So the allocator can reuse it at once, however far the host is ahead of the device.
On a CPU the streams do nothing, and the copies are plain ones.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# A power of two, because torch rounds a pinned allocation up to one. One size serves all lengths.
BLOCK_BYTES = 2**25


class HostPool:
    """One device's blocks. All their copies are on one stream, which makes it safe to reuse a block without waiting."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, torch.get_device_module(device)
        self.stream = self.backend.Stream() if device.type == "cpu" else self.backend.Stream(device)
        self.free: list[Tensor] = []

    def copy(self, pairs: list[tuple[Tensor, Tensor]]) -> tuple[Any, Any]:
        """Each (target, source), after all that the current stream has queued. Gives that stream, and an event."""
        computing = self.backend.current_stream(self.device)
        self.stream.wait_stream(computing)
        with self.backend.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return computing, self.stream.record_event()


class _Lease:
    """A block, for as long as any tensor has bytes in it."""

    def __init__(self, pool: HostPool) -> None:
        try:
            self.block = pool.free.pop()
        except IndexError:
            self.block = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pool.device.type != "cpu")
        self.used, self._free = 0, pool.free

    def __del__(self) -> None:
        if hasattr(self, "block"):
            self._free.append(self.block)


class HostArena:
    """Lays one forward's tensors end to end across blocks, so that only the last block has room to spare."""

    def __init__(self, pool: HostPool) -> None:
        self.pool = pool
        self._last: _Lease | None = None

    def take(self, size: int) -> Iterator[tuple[_Lease, Tensor]]:
        while size:
            if self._last is None or self._last.used == len(self._last.block):
                self._last = _Lease(self.pool)
            piece = self._last.block[self._last.used : self._last.used + size]
            self._last.used += len(piece)
            size -= len(piece)
            yield self._last, piece


class Offloaded:
    """A tensor's entire storage, so that views of it travel once, and come back with their strides."""

    def __init__(self, tensor: Tensor) -> None:
        self._copying: tuple[Any, Any] | None = None
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._bytes: Tensor | None = tensor.detach().as_strided((length,), (1,), 0).view(torch.uint8)
        self.device, self._size = tensor.device, len(self._bytes)
        self._pieces: list[tuple[_Lease, Tensor]] = []
        self._pool: HostPool | None = None
        self._views = self._reads = 0

    def view(self, tensor: Tensor) -> "OffloadedView":
        self._views += 1
        return OffloadedView(self, tensor)

    def send(self, arena: HostArena) -> None:
        if self._pool is None:
            self._pool, self._pieces = arena.pool, list(arena.take(self._size))
            self._copying = self._pool.copy(self._pairs())

    def release(self) -> None:
        """Gives up the device's memory, once it has been sent."""
        self._await_copy()
        if self._pool is not None:
            self._bytes = None

    def fetch(self) -> None:
        if self._bytes is None:
            assert self._pool is not None
            self._bytes = torch.empty(self._size, dtype=torch.uint8, device=self.device)
            self._copying = self._pool.copy([pair[::-1] for pair in self._pairs()])

    def read(self) -> Tensor:
        self.fetch()
        self._await_copy()
        data, self._reads = self._bytes, self._reads + 1
        assert data is not None
        # Not left to the graph's end, which `retain_graph` puts off.
        if self._reads % self._views == 0:
            self.release()
        return data

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        assert self._bytes is not None
        pieces = [piece for _, piece in self._pieces]
        return list(zip(pieces, self._bytes.split([len(piece) for piece in pieces]), strict=True))

    def _await_copy(self) -> None:
        if self._copying is not None:
            (computing, done), self._copying = self._copying, None
            computing.wait_event(done)

    def __del__(self) -> None:
        """What was fetched and never read may still be arriving when its memory is given to another tensor."""
        self._await_copy()


class OffloadedView:
    def __init__(self, offloaded: Offloaded, tensor: Tensor) -> None:
        self._offloaded, self._dtype = offloaded, tensor.dtype
        self._geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def read(self) -> Tensor:
        return self._offloaded.read().view(self._dtype).as_strided(*self._geometry)
