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
