"""Dropout masks that differ from rank to rank, and that backward can draw again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.parallel.mesh import Mesh


def draw_seed() -> int:
    """From the global generator. Activation checkpointing restores that, and so draws the same seed again."""
    return int(torch.randint(2**62, (), device="cpu"))


def dropout_factors(like: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    keep = 1 - rate
    return torch.empty_like(like).bernoulli_(keep, generator=generator).div_(keep or 1)


@contextmanager
def rank_randomness(mesh: Mesh, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Give this rank a random stream of its own, seeded from the global one, on the mesh's device and on `devices`.

    Ranks are usually seeded alike so that they draw the same batches, and every shard would then get the
    same dropout mask. The global stream advances by one draw if the block used randomness, else not at all.
    At pp > 1 it always advances, because only some stages may have dropout.
    """
    if mesh.world_size == 1:
        yield
        return
    generators = [torch.default_generator]
    for device in {mesh.device, *devices}:
        if device.type != "cpu":
            generators.append(torch.get_device_module(device).default_generators[device.index])

    outside = [generator.get_state() for generator in generators]
    seed = draw_seed() + dist.get_rank()
    advanced = torch.default_generator.get_state()
    inside = [generator.manual_seed(seed).get_state() for generator in generators]
    try:
        yield
    finally:
        if mesh.pp_size > 1 or not all(map(torch.equal, (one.get_state() for one in generators), inside)):
            outside[0] = advanced
        for generator, state in zip(generators, outside, strict=True):
            generator.set_state(state)


# What a second run of a computation needs, to give the first run's results.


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
