"""What a second run of a computation needs, to give the first run's results."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """That of the host and of one device, as it is now. Reading it does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generators = device, [torch.default_generator]
        if device.type != "cpu":
            self._generators.append(torch.get_device_module(device).default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        outside = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            outside.restore()


def current_autocast(device: torch.device) -> torch.autocast:
    """Without the cache, where a weight that was cast under no_grad would be found again, with no gradient."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)
