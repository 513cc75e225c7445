"""An image, video or sound as a small record, which is all that a document holds of it."""

import base64
import json
import zlib
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.video_utils import VideoMetadata

from seqshard.data.formats.parts import Kind
from seqshard.data.vision.decoders import Footage
from seqshard.data.vision.media_files import File
from seqshard.unread import PIXEL_ARGUMENTS


@dataclass(frozen=True)
class Details:
    """What a processor needs to know of a medium, and what it makes of it, where a grid does not say that."""

    height: int = 0
    width: int = 0
    """Of an image, before scaling."""
    is_one_of_several: bool = False
    """Of an image, for LLaVA-OneVision, which tiles only a sample's single one."""
    shares_marker: bool = False
    """Of an image, for Idefics2: whether its opening marker is the closing one of the image before."""
    rate: float | None = None
    """The frames shown for each second of a video."""
    samples: int = 0
    padded_samples: int = 0
    """Of a sound or a video's track. Its last features depend on the silence after it."""
    tensors: str = field(default="", compare=False)
    """The processor's, `packed`."""


@dataclass(frozen=True)
class Medium:
    kind: Kind
    files: tuple[File, ...]
    """An image, a sound, a video file, or the frame images that are shown."""
    grid: tuple[int, int, int] = (0, 0, 0)
    """Patches in time, height and width, after scaling. Only for Qwen-VL's and GLM-4V's processors."""
    footage: Footage | None = None
    indices: tuple[int, ...] = ()
    """The frames of `footage` that are shown."""
    details: Details | None = None
    """For all other processors."""

    @property
    def is_one_of_several(self) -> bool:
        return self.details is not None and self.details.is_one_of_several

    @property
    def shares_marker(self) -> bool:
        return self.details is not None and self.details.shares_marker

    def metadata(self) -> VideoMetadata:
        """Timestamps come from this. It is new each time, because processors write to it."""
        assert self.footage is not None
        count, fps = self.footage.frame_count, self.footage.fps
        return VideoMetadata(count, fps, duration=count / fps, frames_indices=list(self.indices))

    def shown(self) -> tuple[Any, ...]:
        """What decides its pixels, wherever its files are."""
        shown = self.grid, self.indices, str(self.footage), [file.digest.hex() for file in self.files]
        return (*shown, astuple(self.details)[:-1]) if self.details else shown

    def to_json(self) -> list[Any]:
        files = [[file.name, str(file.path), file.digest.hex()] for file in self.files]
        values = [self.kind, files, self.grid, self.footage and astuple(self.footage), self.indices]
        return [*values, astuple(self.details)] if self.details else values

    @classmethod
    def from_json(cls, values: list[Any]) -> "Medium":
        kind, files, grid, footage, indices, *details = values
        files = tuple(File(name, Path(path), bytes.fromhex(digest)) for name, path, digest in files)
        footage = Footage(*footage) if footage else None
        return cls(kind, files, tuple(grid), footage, tuple(indices), Details(*details[0]) if details else None)


def packed(tensors: dict[str, Tensor]) -> str:
    """Of the `PIXEL_ARGUMENTS`, only the shape and type."""
    return json.dumps(
        {
            name: [values.shape, str(values.dtype).removeprefix("torch."), name in PIXEL_ARGUMENTS or _deflated(values)]
            for name, values in tensors.items()
        }
    )


def unpacked(text: str) -> dict[str, Tensor]:
    """The `PIXEL_ARGUMENTS` are meta tensors."""
    tensors = {}
    for name, (shape, dtype, values) in json.loads(text).items():
        blank = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
        tensors[name] = blank if name in PIXEL_ARGUMENTS else _inflated(values, blank)
    return tensors


def _deflated(values: Tensor) -> str:
    """Gemma 4's positions and Omni's masks have thousands of values, whose steps are nearly all alike."""
    numbers = values.movedim(-1, 0).flatten().numpy()
    steps = numbers.astype(np.float64) if values.is_floating_point() else np.diff(numbers.astype(np.int64), prepend=0)
    return base64.b64encode(zlib.compress(steps.tobytes())).decode()


def _inflated(text: str, like: Tensor) -> Tensor:
    steps = zlib.decompress(base64.b64decode(text))
    numbers = np.frombuffer(steps, np.float64) if like.is_floating_point() else np.frombuffer(steps, np.int64).cumsum()
    values = torch.tensor(numbers, dtype=like.dtype, device="cpu")
    return values.view(like.movedim(-1, 0).shape).movedim(0, -1).contiguous()
