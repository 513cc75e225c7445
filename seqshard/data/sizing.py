"""Ask a processor which frames of a video it takes, and to what size it scales a picture."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from seqshard.data.errors import DataError
from seqshard.notices import say_once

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


class Sizing:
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
        options = _size_options(self._videos, pixels, frame_count) | video_options(self._videos, own_cap=not pixels)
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


def video_options(video_processor: Any, own_cap: bool = False) -> dict[str, Any]:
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
