"""Bring a sharded model's weights to rank 0's host, one at a time, as it asks for them.

Any sharding leaves a rank one range of a flattened weight. Each rank puts its range into a buffer of zeros, and the
sum of the buffers' bytes is the weight. So no device holds more than that buffer, and no new communicator is opened.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.errors import CheckpointError
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.patches.lazy_weights import meta_like

_BUFFER_BYTES = 2**24
_DONE = -1


@dataclass(frozen=True)
class Weights:
    """A state dict whose values are read one at a time."""

    layout: dict[str, Tensor]
    """As `state_dict(keep_vars=True)` on the meta device. Tied weights are one object."""
    read: Callable[[str], Tensor]
    """Gives the full value on the host, which nothing else will change."""

    @classmethod
    def of(cls, state: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype] | None = None) -> "Weights":
        """For a state dict that this process holds in full, on any devices."""
        empty = {id(one): meta_like(one, dtype=(dtypes or {}).get(name)) for name, one in state.items()}
        layout = {name: empty[id(one)] for name, one in state.items()}
        return cls(layout, lambda name: torch.empty_like(layout[name], device="cpu").copy_(state[name].detach()))

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in set(self.layout.values()))

    def only(self, is_kept: Callable[[str], bool]) -> "Weights":
        return replace(self, layout={name: one for name, one in self.layout.items() if is_kept(name)})

    def first_names(self) -> dict[str, str]:
        """For each name, the first one of the same weight."""
        firsts: dict[Tensor, str] = {}
        return {name: firsts.setdefault(one, name) for name, one in self.layout.items()}

    def state(self) -> dict[str, Tensor]:
        """All at once, for a few of them."""
        firsts = self.first_names()
        values = {name: self.read(name) for name in dict.fromkeys(firsts.values())}
        return {name: values[first] for name, first in firsts.items()}


class Shard(NamedTuple):
    """What this rank holds of a weight."""

    first_name: str
    """The weight's own, unless it is tied to an earlier one."""
    full: Tensor
    """On the meta device, in the dtype to save."""
    start: int
    values: Tensor
    """The elements from `start` on, in any shape and dtype."""


class Collector:
    """Every rank must make one, and call `run`."""

    def __init__(self, shards: Mapping[str, Shard], device: torch.device) -> None:
        self._device = device
        self._failure: Exception | None = None
        """Of a collective, after which the ranks are out of step."""
        own = [(name, one.first_name, one.start, one.values.numel()) for name, one in shards.items()]
        self._first_names: dict[str, str] = {}
        holders: dict[str, dict[tuple[int, int], int]] = {}
        for rank, ranges in enumerate(from_all_ranks(own)):
            for name, first, start, length in ranges:
                self._first_names[name] = first
                if name == first:  # of the ranks that hold the same range, the first one gives it
                    holders.setdefault(name, {}).setdefault((start, length), rank)
        listed = {name: shards[name].full for name, spans in holders.items() if min(spans.values()) == dist.get_rank()}
        weights = {name: full for theirs in from_all_ranks(listed) for name, full in theirs.items()}
        self._layout = {name: weights[first] for name, first in self._first_names.items()}
        for name, spans in holders.items():
            if sum(length for _, length in spans) != self._layout[name].numel():
                raise CheckpointError(f"The ranks' parts of {name} do not add up. Give every rank the same model.")
        largest = max((one.nbytes for one in weights.values()), default=0)
        self._buffer = torch.empty(min(largest, _BUFFER_BYTES), dtype=torch.uint8, device=device)
        self._names = [name for name, spans in holders.items() if any(spans.values())]
        """Those that rank 0 needs the others for."""
        self._shards = {
            name: one
            for name, one in shards.items()
            if name == one.first_name and holders[name][one.start, one.values.numel()] == dist.get_rank()
        }

    def run(self, job: Callable[[Weights], None]) -> None:
        """Rank 0 runs `job`, and the others serve its reads. If it fails, all raise."""
        error = None
        if dist.get_rank() == 0:
            try:
                job(Weights(self._layout, self._read))
            except Exception as raised:
                if self._failure is not None:
                    raise
                error = raised
        while (index := self._agree_on(_DONE)) != _DONE:
            self._sum(self._names[index], None)
        with raise_on_all_ranks(CheckpointError):
            if error is not None:
                raise error

    def _agree_on(self, index: int) -> int:
        """Gives rank 0's."""
        dist.broadcast(request := torch.tensor([index], device=self._device), 0)
        return int(request)

    def _read(self, name: str) -> Tensor:
        if self._failure is not None:
            raise self._failure
        full = torch.empty_like(self._layout[name := self._first_names[name]], device="cpu")
        if name not in self._names:
            return full.copy_(self._shards[name].values.detach().reshape(full.shape))
        try:
            self._agree_on(self._names.index(name))
            self._sum(name, full.view(-1))
        except Exception as error:
            self._failure = error
            raise
        return full

    def _sum(self, name: str, target: Tensor | None) -> None:
        like, shard = self._layout[name], self._shards.get(name)
        start, values = (0, like.new_empty(0)) if shard is None else (shard.start, shard.values.detach().reshape(-1))
        for first in range(0, like.numel(), step := _BUFFER_BYTES // like.itemsize):
            buffer = self._buffer[: min(step, like.numel() - first) * like.itemsize].zero_().view(like.dtype)
            low, high = max(first, start), min(first + len(buffer), start + len(values))
            if low < high:
                buffer[low - first : high - first].copy_(values[low - start : high - start])
            dist.reduce(buffer.view(torch.uint8), 0)
            if target is not None:
                target[first : first + len(buffer)].copy_(buffer)
