"""Decode a medium's parts when a rank asks for them, and give each to the processor's part for its kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from seqshard.data.vision.decoders import Pixels, read_frames, read_image, read_sound
from seqshard.data.vision.medium import Medium
from seqshard.errors import DataError, SampleError
from seqshard.unread import PIXEL_ARGUMENTS, Part, Recording, Unread, Values

SOUND = "input_features"


@dataclass(frozen=True)
class Call:
    """An image processor, video processor or feature extractor, with its options. It has no tokenizer."""

    part: Any
    options: dict[str, Any]
    size: tuple[int, int] | None = None
    """If set, pictures are scaled to this first, since the part would choose it by the number of all frames."""

    def __call__(self, inputs: Any) -> dict[str, Tensor]:
        # This may be within a forward.
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return {name: one for name, one in self.part(inputs, **self.options).items() if name in PIXEL_ARGUMENTS}

    def frame(self, pixels: Pixels) -> Tensor:
        frame = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
        if self.size is None:
            return frame
        size = SizeDict(height=self.size[0], width=self.size[1])
        return TorchvisionBackend.resize(self.part, frame, size, self.part.resample)


class FileRecording(Recording):
    """Its parts are an image or a video's steps in time, and after those a sound."""

    def __init__(
        self, key: str, medium: Medium, origin: str, max_pixels: int, pictures: Call | None, sound: Call | None
    ) -> None:
        super().__init__(key)
        self._medium, self._origin, self._max_pixels = medium, origin, max_pixels
        self._pictures, self._sound = pictures, sound
        self._steps, self._frames_in_step = int(pictures is not None), 1
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker takes a file descriptor for each tensor that it sends, and a video has hundreds."""
        steps = [index for index in self.decoded if index < self._steps]
        if len(steps) < 2:
            return vars(self)
        stacks = {name: torch.stack([self.decoded[at][name] for at in steps]) for name in self.decoded[steps[0]]}
        sound = {index: values for index, values in self.decoded.items() if index == self._steps}
        return vars(self) | {"decoded": sound, "stacked": (steps, stacks)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        steps, stacks = state.get("stacked", ((), {}))
        vars(self).update({name: value for name, value in state.items() if name != "stacked"})
        for at, index in enumerate(steps):
            self.decoded[index] = {name: stack[at] for name, stack in stacks.items()}

    def unread(self, tensors: dict[str, Tensor]) -> dict[str, Values]:
        """The processor's `tensors`, with its own parts in the place of the large ones."""
        frames, grid = len(self._medium.indices), tensors.get("video_grid_thw")
        if self._pictures and frames:
            self._steps = frames if grid is None else int(grid[:, 0].sum())
            self._frames_in_step = 1 if self._steps == frames else self._pictures.part.temporal_patch_size
        unread: dict[str, Values] = dict(tensors)
        for name in tensors.keys() & PIXEL_ARGUMENTS:
            shape = tensors[name].shape
            indices = [self._steps] if name == SOUND else range(self._steps)
            # Some processors give a video one row, with an axis for its frames.
            axis = int(shape[0] == 1 and len(indices) > 1)
            own = self._shapes[name] = (*shape[:axis], shape[axis] // len(indices), *shape[axis + 1 :])
            start = Part(self, 0, (0,) * len(shape), own)
            corners = (start.moved(axis, at * own[axis]).corner for at in range(len(indices)))
            parts = (Part(self, index, corner, own) for index, corner in zip(indices, corners, strict=True))
            unread[name] = Unread(name, shape, tensors[name].dtype, tuple(parts))
        return unread

    def decode(self, indices: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        try:
            for file in self._medium.files:
                file.check_unchanged()
            if steps := [index for index in indices if index < self._steps]:
                yield from self._video(steps) if self._medium.kind == "video" else [self._image()]
            if self._sound and self._steps in indices:
                yield self._sound([read_sound(self._medium.files[0], self._sound.part.sampling_rate)])
        except SampleError as error:
            raise DataError(f"{self._origin}: {error}. Leave the files as they are during a run.") from None

    def _image(self) -> dict[str, Tensor]:
        assert self._pictures is not None
        pixels = read_image(self._medium.files[0], self._max_pixels)
        if self._pictures.size:
            return self._pictures([self._pictures.frame(pixels)])
        if not self._medium.is_one_of_several:
            return self._pictures([Image.fromarray(pixels)])
        both = self._pictures([[Image.fromarray(pixels), Image.new("RGB", (8, 8))]])
        return {name: values[:1].clone() for name, values in both.items()}

    def _video(self, steps: list[int]) -> Iterator[dict[str, Tensor]]:
        """Each step is scaled as it is decoded: a long video is too large to hold at its own size."""
        assert self._pictures is not None
        medium, count = self._medium, self._frames_in_step
        # Processors fill the last step by repeating the last frame.
        places = [min(step * count + at, len(medium.indices) - 1) for step in steps for at in range(count)]
        if len(medium.files) == 1:
            pixels = read_frames(medium.files[0], [medium.indices[at] for at in places])
        else:
            pixels = (read_image(medium.files[at], self._max_pixels) for at in places)
        frames = map(self._pictures.frame, pixels)
        while step := list(islice(frames, count)):
            made = self._pictures([torch.stack(step)])
            # InternVL's processor moves the frames to the images.
            names = {name: name if name in made else f"{name}_videos" for name in self._shapes.keys() - {SOUND}}
            yield {name: made[own].reshape(self._shapes[name]) for name, own in names.items()}
