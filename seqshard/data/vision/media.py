"""An image or video as a small record: checked and measured at load, and decoded again for each batch.

The model's own processor says which frames of a video are taken, and to what size a picture is scaled.
"""

import copy
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from seqshard.data.formats.parts import Kind, MediaPart
from seqshard.data.vision.decoders import Footage, Pixels, read_frames, read_image, scan_video
from seqshard.data.vision.media_files import File, Sources
from seqshard.errors import DataError, SampleError, reason
from seqshard.notices import say_once

MAX_SOURCE_PIXELS = 64_000_000
"""Where no recipe says."""
DEFAULT_FPS = 2
"""For Qwen2-VL's processor, which has no rate of its own and would take every frame."""
# Whether `size` bounds the pixels of all frames together. GLM counts an image as a pair of frames.
_SIZE_COVERS_ALL_FRAMES = {
    "Qwen2VLImageProcessor": False,
    "Qwen2VLVideoProcessor": False,
    "Qwen3VLVideoProcessor": True,
    "Glm4vImageProcessor": True,
    "Glm4vVideoProcessor": True,
}


@dataclass(frozen=True)
class Budget:
    """The recipe's keys of these names. None leaves the choice to the processor."""

    image_pixels: int | None = None
    frame_pixels: int | None = None
    video_fps: float | None = None
    max_frames: int | None = None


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

    def shown(self) -> tuple[Any, ...]:
        """What decides its pixels, wherever its files are."""
        return self.grid, self.indices, str(self.footage), [file.digest.hex() for file in self.files]

    def to_json(self) -> list[Any]:
        files = [[file.name, str(file.path), file.digest.hex()] for file in self.files]
        return [self.kind, files, self.grid, self.footage and astuple(self.footage), self.indices]

    @classmethod
    def from_json(cls, values: list[Any]) -> "Medium":
        kind, files, grid, footage, indices = values
        files = tuple(File(name, Path(path), bytes.fromhex(digest)) for name, path, digest in files)
        return cls(kind, files, tuple(grid), Footage(*footage) if footage else None, tuple(indices))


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
        options |= {"video_metadata": [medium.metadata()], **_video_options(part)}
        return dict(self.processor(videos=[torch.stack(frames)], **options))

    def _decode(self, medium: Medium) -> Iterator[Pixels]:
        for file in medium.files:
            file.check_unchanged()
        if medium.kind == "video" and len(medium.files) == 1:
            return read_frames(medium.files[0], medium.indices)
        return (read_image(file, self._max_pixels) for file in medium.files)


class Sizing:
    """Asks the processor for frame indices and patch grids, without giving it any pixels."""

    def __init__(self, processor: Any, budget: Budget) -> None:
        self._images, self._videos, self._budget = processor.image_processor, processor.video_processor, budget
        for key, value in vars(budget).items():
            part = self._images if key == "image_pixels" else self._videos
            if value is not None and type(part).__name__ not in _SIZE_COVERS_ALL_FRAMES:
                raise DataError(f"seqshard cannot apply vision.{key} to a {type(part).__name__}. Remove the key.")
            side = part.patch_size * part.merge_size
            if value is not None and key.endswith("pixels") and value < side**2:
                raise DataError(
                    f"vision.{key} is {value}, but one token takes {side} × {side} pixels. Give width times height."
                )

    @property
    def fps(self) -> float:
        return self._budget.video_fps or self._videos.fps or DEFAULT_FPS

    def sample(self, frame_count: int, source_fps: float, fps: float | None) -> list[int]:
        """The frames to take from a video file."""
        sampler, most = copy.copy(self._videos), self._budget.max_frames
        if fps or most or self._budget.video_fps:
            sampler.num_frames = None  # a fixed count would win over the rate
        fps = fps or self.fps
        if most:
            # GLM's limit is in seconds.
            sampler.max_frames, sampler.max_duration = most, (most + 0.5) / fps
        metadata = VideoMetadata(frame_count, source_fps, duration=frame_count / source_fps)
        # Rounding can make Qwen2-VL's rule step one past the end.
        return [index for index in sampler.sample_frames(metadata, fps=fps).tolist() if index < frame_count]

    def thin(self, frame_count: int) -> list[int]:
        """The frames to take from a list that was sampled already."""
        count = min(frame_count, self._budget.max_frames or frame_count)
        return [round(step * (frame_count - 1) / (count - 1)) for step in range(count)]

    def image_grid(self, height: int, width: int) -> tuple[int, int, int]:
        options = _size_options(self._images, self._budget.image_pixels, self._images.temporal_patch_size)
        return _grid(self._images, (3, height, width), "image_grid_thw", options)

    def video_grid(self, frame_count: int, height: int, width: int) -> tuple[int, int, int]:
        pixels = self._budget.frame_pixels
        if pixels:
            frame_count += -frame_count % self._videos.temporal_patch_size
        options = _size_options(self._videos, pixels, frame_count) | _video_options(self._videos, own_cap=not pixels)
        return _grid(self._videos, (frame_count, 3, height, width), "video_grid_thw", options)


def sized_processor(processor: Any, budget: Budget, has_videos: bool) -> Any:
    """A copy to save with the model, which by default samples and scales as `Sizing` does. It shares the tokenizer."""
    sized = copy.copy(processor)
    sized.image_processor = images = copy.copy(processor.image_processor)
    sized.video_processor = videos = copy.copy(processor.video_processor)
    _set_size(images, budget.image_pixels, images.temporal_patch_size)
    fps, most, pixels = Sizing(processor, budget).fps, budget.max_frames, budget.frame_pixels
    if has_videos or most or budget.video_fps:
        videos.do_sample_frames = True
        if most or budget.video_fps:
            videos.num_frames = None
        if budget.video_fps or not videos.num_frames:
            videos.fps = fps
    if most:
        videos.max_frames, videos.max_duration = most, (most + 0.5) / fps
    if pixels:
        frames = getattr(videos, "max_frames", None) or int(videos.max_duration * fps)
        _set_size(videos, pixels, frames + -frames % videos.temporal_patch_size)
        _limit_each_frame(videos, pixels, frames)
    return sized


def _set_size(part: Any, pixels: int | None, frame_count: int) -> None:
    if options := _size_options(part, pixels, frame_count):
        part.do_resize, part.size = True, SizeDict(**options["size"])


def _limit_each_frame(videos: Any, pixels: int, most_frames: int) -> None:
    """Where `size` bounds all frames together, a shorter video would get larger frames."""
    covers_all = _SIZE_COVERS_ALL_FRAMES[type(videos).__name__]
    if hasattr(videos, "cap_pixels_per_frame"):
        videos.cap_pixels_per_frame = covers_all
        if covers_all:
            videos.max_video_tokens, rest = divmod(pixels, token := (videos.patch_size * videos.merge_size) ** 2)
            if rest:
                say_once(
                    f"The saved processor limits a frame in tokens, so it may scale to {pixels - rest} pixels where "
                    f"training takes {pixels}. Make vision.frame_pixels a multiple of {token} to have the same."
                )
            # The cap is never below 1.05 times this.
            videos.size.shortest_edge = min(videos.size.shortest_edge, int(pixels / 1.05))
    elif covers_all:
        say_once(
            f"A {type(videos).__name__} has no limit for one frame, so the saved processor applies vision.frame_pixels "
            f"to a video of {most_frames} frames, and gives a shorter one larger frames than training does."
        )


def _video_options(video_processor: Any, own_cap: bool = False) -> dict[str, Any]:
    """For frames that are sampled already. Qwen's processors warn unless they are told whether to cap a frame."""
    options = {"do_sample_frames": False}
    if hasattr(video_processor, "cap_pixels_per_frame"):
        options["cap_pixels_per_frame"] = own_cap and bool(video_processor.cap_pixels_per_frame)
    return options


def _size_options(part: Any, pixels: int | None, frame_count: int) -> dict[str, Any]:
    if pixels is None:
        return {}
    most = pixels * (frame_count if _SIZE_COVERS_ALL_FRAMES[type(part).__name__] else 1)
    return {"do_resize": True, "size": {"shortest_edge": min(part.size["shortest_edge"], most), "longest_edge": most}}


def _grid(part: Any, shape: tuple[int, ...], name: str, options: dict[str, Any]) -> tuple[int, int, int]:
    """Patches in time, height and width. On a meta tensor the processor applies its rule and computes no pixel."""
    blank = torch.empty(shape, dtype=torch.uint8, device="meta")
    features = part(
        [blank],
        input_data_format="channels_first",
        do_rescale=False,
        do_normalize=False,
        return_tensors="pt",
        **options,
    )
    return tuple(features[name][0].tolist())
