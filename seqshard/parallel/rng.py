"""Random state: dropout masks that differ from rank to rank, and what a recomputation needs to repeat a forward."""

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
    generators = _generators({mesh.device, *devices})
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


class RandomState:
    """A snapshot of the host's and one device's generators. Taking it needs no host sync."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generators = device, _generators([device])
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
    """Autocast as it is now, without its cache: a weight cast under no_grad would be found there with no gradient."""
    kind = device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def _generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The host's first."""
    own = (torch.get_device_module(one).default_generators[one.index] for one in devices if one.type != "cpu")
    return [torch.default_generator, *own]
