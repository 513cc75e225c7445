"""An image or video as a small record: checked and measured at load, and decoded again for each batch."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from seqshard.data.errors import SampleError, reason
from seqshard.data.images import Pixels, read_image
from seqshard.data.parts import Kind, MediaPart
from seqshard.data.sizing import Budget, Sizing, video_options
from seqshard.data.sources import File, Sources
from seqshard.data.videos import Footage, read_frames, scan_video


@dataclass(frozen=True)
class Medium:
    kind: Kind
    files: tuple[File, ...]
    """An image, a video file, or the frame images that are shown."""
    grid: tuple[int, int, int]
    """Patches in time, height and width, after scaling."""
    footage: Footage | None = None
    indices: tuple[int, ...] = ()
    """The frames of `footage` that are shown."""

    def metadata(self) -> VideoMetadata:
        """Timestamps come from this. It is new each time, because processors write to it."""
        assert self.footage is not None
        return VideoMetadata(self.footage.frame_count, self.footage.fps, frames_indices=list(self.indices))

    def to_json(self) -> list[Any]:
        files = [[file.name, str(file.path), file.digest.hex()] for file in self.files]
        return [self.kind, files, self.grid, self.footage and astuple(self.footage), self.indices]

    @classmethod
    def from_json(cls, values: list[Any]) -> "Medium":
        kind, files, grid, footage, indices = values
        files = tuple(File(name, Path(path), bytes.fromhex(digest)) for name, path, digest in files)
        return cls(kind, files, tuple(grid), Footage(*footage) if footage else None, tuple(indices))


MAX_SOURCE_PIXELS = 64_000_000
"""Where no recipe says."""


class MediaReader:
    def __init__(self, processor: Any, budget: Budget, max_source_pixels: int) -> None:
        self.processor = processor
        self._sizing = Sizing(processor, budget)
        self.budget, self._max_pixels = budget, max_source_pixels
        self._known: dict[tuple[Any, ...], Medium] = {}

    def settings(self) -> list[Any]:
        """All that decides how many tokens a file becomes."""
        parts = self.processor.image_processor, self.processor.video_processor
        configs = [(type(part).__name__, part.to_json_string()) for part in parts]
        return [type(self.processor).__name__, configs, astuple(self.budget), self._max_pixels]

    def inspect(self, part: MediaPart, sources: Sources) -> Medium:
        """Decodes all of it, once however many samples show it."""
        if not isinstance(part.source, tuple):
            files = (sources.find(part.source, f"the {part.kind}"),)
            measure = self._image if part.kind == "image" else self._video_file
        else:
            if len(part.source) < 2:
                raise SampleError("a video has only one frame, and should be an image part")
            files = tuple(sources.find(frame, "the frame") for frame in part.source)  # type: ignore[assignment]
            measure = self._frame_list
        key = (part.kind, files, part.fps)
        if key not in self._known:
            try:
                self._known[key] = measure(files, part.fps)
            except SampleError:
                raise
            except (ValueError, RuntimeError) as error:
                raise SampleError(f"the model's processor rejects {files[0].name} ({reason(error)})") from None
        return self._known[key]

    def forget(self) -> None:
        """What `inspect` remembers would keep files that are only in memory from being freed."""
        self._known.clear()

    def _image(self, files: tuple[File, ...], fps: float | None) -> Medium:
        height, width, _ = read_image(files[0], self._max_pixels).shape
        return Medium("image", files, self._sizing.image_grid(height, width))

    def _video_file(self, files: tuple[File, ...], fps: float | None) -> Medium:
        footage = scan_video(files[0], self._max_pixels)
        if footage.frame_count < 2:
            raise SampleError(f"{files[0].name} has only one frame, and should be an image part")
        indices = self._sizing.sample(footage.frame_count, footage.fps, fps)
        return self._video(files, footage, indices)

    def _frame_list(self, files: tuple[File, ...], fps: float | None) -> Medium:
        shapes = [read_image(file, self._max_pixels).shape for file in files]
        for file, shape in zip(files, shapes, strict=True):
            if shape != shapes[0]:
                raise SampleError(f"{file.name} differs in size from the first frame of its video")
        indices = self._sizing.thin(len(files))
        footage = Footage(len(files), fps or self._sizing.fps, *shapes[0][:2])
        return self._video(tuple(files[index] for index in indices), footage, indices)

    def _video(self, files: tuple[File, ...], footage: Footage, indices: list[int]) -> Medium:
        grid = self._sizing.video_grid(len(indices), footage.height, footage.width)
        return Medium("video", files, grid, footage, tuple(indices))

    def expand(self, medium: Medium, placeholder: str) -> str:
        """What the processor makes of the text that stands for `medium`: its tokens, and any timestamps."""
        grid = torch.tensor([medium.grid])
        if medium.kind == "image":
            images, videos = [self.processor.replace_image_token({"image_grid_thw": grid}, 0)], []
        else:
            inputs = {"video_grid_thw": grid, "video_metadata": [medium.metadata()]}
            images, videos = [], [self.processor.replace_video_token(inputs, 0)]
        (text,), _ = self.processor.get_text_with_replacements([placeholder], images, videos)
        return text

    def features(self, medium: Medium) -> dict[str, Tensor]:
        """The processor's pixel values and grid, under the names that the model takes."""
        part = getattr(self.processor, f"{medium.kind}_processor")
        size = SizeDict(height=medium.grid[1] * part.patch_size, width=medium.grid[2] * part.patch_size)
        # Each frame is scaled as it is decoded, as the processor would scale them all: a long video is too
        # large to hold at its own size.
        frames = [
            TorchvisionBackend.resize(part, torch.from_numpy(pixels).permute(2, 0, 1).contiguous(), size, part.resample)
            for pixels in self._decode(medium)
        ]
        options = {"do_resize": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        if medium.kind == "image":
            return dict(self.processor(images=frames, **options))
        options |= {"video_metadata": [medium.metadata()], **video_options(part)}
        return dict(self.processor(videos=[torch.stack(frames)], **options))

    def _decode(self, medium: Medium) -> Iterator[Pixels]:
        for file in medium.files:
            file.check_unchanged()
        if medium.kind == "video" and len(medium.files) == 1:
            return read_frames(medium.files[0], medium.indices)
        return (read_image(file, self._max_pixels) for file in medium.files)
