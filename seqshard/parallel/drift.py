"""Detect that replicated weights differ between ranks, from a few values that are sent with each batch sync."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from seqshard.parallel.devices import send_ahead

WEIGHTS = 8
"""Sampled in one forward. The next forward takes others."""
_VALUES = 8
WORDS = WEIGHTS + WEIGHTS * _VALUES
"""A sample's size in int64: each weight's key, then the values in fp64."""
TOLERANCE = 1e-5
"""Relative. An optimizer whose kernels round differently on each rank stays below it."""
# Primes, so that a walk reaches every module, and each forward's walk starts elsewhere.
_STRIDE, _START_STRIDE = 1_000_003, 15_485_863


@dataclass(frozen=True)
class WeightSample:
    names: dict[int, str]
    """By key. Ranks that should hold the same values have the same key."""
    values: list[Tensor]

    @classmethod
    def of(cls, modules: Mapping[str, nn.Module], sync_count: int) -> "WeightSample":
        """Of the trained weights. Ranks that agree on `sync_count` pick the same ones."""
        names, values = {}, []
        for name, shard, local in islice(_trained_weights(modules, sync_count), WEIGHTS):
            names[zlib.crc32(repr((name, shard)).encode()) + 1] = name
            start = sync_count * _START_STRIDE % (len(local) - _VALUES + 1)
            values.append(local[start : start + _VALUES])
        return cls(names, values)

    def write(self, words: Tensor) -> None:
        """Fills in the values, on the device, so that the host does not wait for them."""
        if self.values:
            values = torch.cat([send_ahead(part, words.device) for part in self.values])
            words[WEIGHTS:].view(torch.float64)[: len(values)] = values


def _trained_weights(
    modules: Mapping[str, nn.Module], sync_count: int
) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
    """Each one's name, which of its shards this rank holds, and those values, flat."""
    names = list(modules)
    for step in range(len(names)):
        prefix = names[(sync_count * _START_STRIDE + step * _STRIDE) % len(names)]
        for name, weight in modules[prefix]._parameters.items():
            # What ZeRO-3 and FSDP1 leave in a parameter differs by rank, and does not say which part it is.
            if weight is None or not weight.requires_grad or vars(weight).keys() & {"ds_id", "_fsdp_flattened"}:
                continue
            local: Tensor = weight.detach()
            shard: tuple[int, ...] = ()
            if isinstance(local, DTensor):
                places = zip(local.device_mesh.get_coordinate() or (), local.placements, strict=False)
                shard, local = tuple(at for at, placement in places if not placement.is_replicate()), local.to_local()
            is_plain = not local.is_meta and not hasattr(local, "__tensor_flatten__")  # unlike torchao's weights
            if is_plain and local.is_contiguous() and local.numel() >= _VALUES:
                yield f"{prefix}.{name}".lstrip("."), shard, local.view(-1)


def first_drift(samples: Tensor) -> tuple[int, int, int] | None:
    """From all ranks' [ranks, WORDS] on the host: two ranks that differ in a weight, and its key."""
    words = samples.numpy()
    keys = words[:, :WEIGHTS].flatten()
    if not keys.any():  # no rank has sampled a weight
        return None
    values = words[:, WEIGHTS:].copy().view(np.float64).reshape(len(keys), _VALUES)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    firsts = firsts[groups]
    with np.errstate(invalid="ignore"):  # a bias may be -inf
        gaps, sizes = (np.linalg.norm(part, axis=1) for part in (values - values[firsts], values))
    for index in np.flatnonzero(gaps > TOLERANCE * sizes)[:1].tolist():
        return int(firsts[index]) // WEIGHTS, index // WEIGHTS, int(keys[index])
    return None
