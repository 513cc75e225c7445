"""A processor's tensor whose files have not been decoded yet, so that a rank decodes only what it encodes."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

PIXEL_ARGUMENTS = frozenset(
    (
        *("pixel_values", "pixel_values_videos", "high_res_pixel_values", "input_features"),
        *("pixel_attention_mask", "pixel_mask"),
    )
)
"""A processor's large tensors. A batch is parsed by their shapes and by the values of its other tensors."""


class Recording(ABC):
    """One image, video or sound in one batch. Its parts can be decoded alone: a video has one for each frame or two."""

    def __init__(self, key: str) -> None:
        self.key = key
        """Equal keys mean equal values, on every rank and wherever the files are."""
        self.decoded: dict[int, dict[str, Tensor]] = {}

    @abstractmethod
    def decode(self, indices: Sequence[int]) -> Iterable[dict[str, Tensor]]:
        """For each of these ascending parts, its own of the `PIXEL_ARGUMENTS`. A fault is a `DataError`."""


@dataclass(frozen=True, eq=False)
class Part:
    recording: Recording
    index: int
    corner: tuple[int, ...]
    """Where it starts in the tensor, on each axis. In a slice, that may be before the tensor's own start."""
    shape: tuple[int, ...]

    def moved(self, axis: int, steps: int) -> "Part":
        return replace(self, corner=(*self.corner[:axis], self.corner[axis] + steps, *self.corner[axis + 1 :]))


@dataclass(frozen=True, eq=False)
class Unread:
    """Its parts, with zeros around them. It is cut as a tensor is."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    parts: tuple[Part, ...]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal keys mean equal values."""
        return tuple(self.shape), str(self.dtype), *((one.recording.key, one.index, one.corner) for one in self.parts)

    def to(self, dtype: torch.dtype) -> "Unread":
        return replace(self, dtype=dtype)

    def narrow(self, dim: int, start: int, length: int) -> "Unread":
        return self.split([start, length, self.shape[dim] - start - length], dim)[1]

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple["Unread", ...]:
        if isinstance(sizes, int):
            sizes = [min(sizes, self.shape[dim] - start) for start in range(0, self.shape[dim], sizes)]
        edges, held = [0, *accumulate(sizes)], defaultdict[int, list[Part]](list)
        for part in self.parts:
            start = part.corner[dim]
            for at in range(max(bisect_right(edges, start) - 1, 0), bisect_left(edges, start + part.shape[dim])):
                held[at].append(part.moved(dim, -edges[at]))
        shapes = (torch.Size((*self.shape[:dim], size, *self.shape[dim + 1 :])) for size in sizes)
        return tuple(replace(self, shape=shape, parts=tuple(held[at])) for at, shape in enumerate(shapes))

    def read(self) -> Tensor:
        """It may be a view of what a recording holds."""
        decode([self])
        whole = None
        for part in self.parts:
            spans = [(max(at, 0), min(at + size, end), at) for at, size, end in zip(*self._box(part), strict=True)]
            values = part.recording.decoded[part.index][self.name]
            values = values[tuple(slice(start - at, stop - at) for start, stop, at in spans)]
            if values.shape == self.shape:
                return values.to(self.dtype)
            whole = torch.zeros(self.shape, dtype=self.dtype, device="cpu") if whole is None else whole
            whole[tuple(slice(start, stop) for start, stop, _ in spans)] = values
        return torch.zeros(self.shape, dtype=self.dtype, device="cpu") if whole is None else whole

    def _box(self, part: Part) -> tuple[Sequence[int], ...]:
        return part.corner, part.shape, self.shape


Values = Tensor | Unread


def decode(some: Iterable[Values]) -> None:
    """In one pass over each file, however many of its frames these need."""
    wanted = defaultdict[Recording, set[int]](set)
    for part in (part for values in some if isinstance(values, Unread) for part in values.parts):
        if part.index not in part.recording.decoded:
            wanted[part.recording].add(part.index)
    for recording, indices in wanted.items():
        recording.decoded.update(zip(sorted(indices), recording.decode(sorted(indices)), strict=True))


def read(values: Values) -> Tensor:
    return values.read() if isinstance(values, Unread) else values


def concatenate(some: Sequence[Values], fill: int = 0) -> Values:
    """Along the first axis. The others are padded at their ends to the largest, as processors pad a batch."""
    sizes = [max(sizes) for sizes in zip(*(one.shape[1:] for one in some), strict=True)]
    starts = [0, *accumulate(map(len, some))]
    unread = [one for one in some if isinstance(one, Unread)]
    if len(unread) == len(some):
        parts = (part.moved(0, start) for one, start in zip(unread, starts, strict=False) for part in one.parts)
        return replace(unread[0], shape=torch.Size((starts[-1], *sizes)), parts=tuple(parts))
    decode(some)
    return torch.cat([_padded(read(one), sizes, fill) for one in some])


def _padded(values: Tensor, sizes: Sequence[int], fill: int) -> Tensor:
    margins = [side for has, size in zip(values.shape[:0:-1], sizes[::-1], strict=True) for side in (0, size - has)]
    return torch.nn.functional.pad(values, margins, value=fill) if any(margins) else values
