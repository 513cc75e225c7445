"""Several devices in one process: which one is current, and copies of a forward's tensors on each."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

import torch

DeviceLike = torch.device | str | int


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` this thread's current one for a while. The host has no index, and then nothing changes.

    Triton launches on the current device, wherever its tensors are, and a new thread starts on the first one.
    """
    return nullcontext() if device.index is None else torch.accelerator.device_index(device.index)


def resolved(device: DeviceLike) -> torch.device:
    """As a tensor there reports it: `0`, `"cuda:0"` and perhaps `"cuda"` are one device."""
    return torch.empty(0, device=device).device


def send_ahead(values: torch.Tensor, device: DeviceLike) -> torch.Tensor:
    """A host tensor on `device`. From memory that is not pinned, the host would wait for all the work queued there."""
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
