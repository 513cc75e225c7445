"""Which frames of a video are taken, and to what size a picture is scaled: the processor's rules, within a budget."""

import copy
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata, default_sample_indices_fn

from seqshard.errors import DataError
from seqshard.notices import say_once

DEFAULT_FPS = 2
"""For a processor that has no rate of its own and would take every frame."""
_ASSUMED_FPS = {"Qwen3OmniMoeProcessor": 1}
"""The rate by which a processor places frames in time, unless it is called with another."""
# Whether `size` bounds the pixels of all frames together. GLM counts an image as a pair of frames.
_SIZE_COVERS_ALL_FRAMES = {
    "Qwen2VLImageProcessor": False,
    "Qwen2VLVideoProcessor": False,
    "Qwen3VLVideoProcessor": True,
    "MiniMaxM3VLImageProcessor": False,
    **{f"{model}{kind}Processor": True for model in ("Glm4v", "Glm46V", "Glmga") for kind in ("Image", "Video")},
}
_OTHER_LIMITS = {
    "Glm5NextImageProcessor": "max_image_tokens",
    "Glm5NextVideoProcessor": "max_image_tokens",
    "Kimi_K25ImageProcessor": "max_patches",
    "Kimi_K25VideoProcessor": "max_patches",
    "MiniMaxM3VLVideoProcessor": "max_pixels",
    "MuseGlimmerImageProcessor": "max_image_tokens",
    "MuseGlimmerVideoProcessor": "max_video_frame_tokens",
}
_TOKENS_COVER_ALL_FRAMES = "Glm5NextVideoProcessor"
# Their `sample_frames` takes a rate and a limit together. Others take a rate or a fixed count.
_HAVE_MAX_FRAMES = {f"{model}VideoProcessor" for model in ("Qwen2VL", "Qwen3VL", "Glm4v", "Glmga", "Glm5Next")}
_COUNT_IS_A_LIMIT = {"SmolVLMVideoProcessor", "MuseGlimmerVideoProcessor"}
_IGNORES_RATE = "Glm46VVideoProcessor"


@dataclass(frozen=True)
class Budget:
    """The recipe's keys of these names. None leaves the choice to the processor."""

    image_pixels: int | None = None
    frame_pixels: int | None = None
    video_fps: float | None = None
    max_frames: int | None = None
    video_sound: bool = False


class Sizing:
    """Asks the processor for frame indices and patch grids, without giving it any pixels."""

    def __init__(self, processor: Any, budget: Budget) -> None:
        self._images = processor.image_processor
        self._videos: Any = getattr(processor, "video_processor", None)
        self._budget, self._default_fps = budget, _ASSUMED_FPS.get(_name(processor), DEFAULT_FPS)
        for key, value in vars(budget).items():
            part: Any = self._images if key == "image_pixels" else self._videos
            if value and part is None:
                raise DataError(f"vision.{key} is set, but a {_name(processor)} takes no video. Remove the key.")
            if value is None or not key.endswith("pixels"):
                continue
            if _name(part) not in (*_SIZE_COVERS_ALL_FRAMES, *_OTHER_LIMITS):
                raise DataError(
                    f"seqshard cannot apply vision.{key} to a {_name(part)}, which has no limit in pixels. Remove the "
                    "key, and set the size or the number of tiles in the processor's own config."
                )
            if value < (side := part.patch_size * part.merge_size) ** 2:
                raise DataError(
                    f"vision.{key} is {value}, but one token takes {side} × {side} pixels. Give width times height."
                )

    @property
    def fps(self) -> float:
        return self._budget.video_fps or self._videos.fps or self._default_fps

    def sample(self, frame_count: int, source_fps: float, fps: float | None) -> list[int]:
        """The frames to take from a video file."""
        sampler, most, name = copy.copy(self._videos), self._budget.max_frames, _name(self._videos)
        _set_counts(sampler, fps or self.fps, most, is_rate_given=bool(fps or self._budget.video_fps))
        fps, metadata = fps or self.fps, VideoMetadata(frame_count, source_fps, duration=frame_count / source_fps)
        if name not in _HAVE_MAX_FRAMES:  # these fail where that is no frame, or more than there are
            fps = min(max(fps, 1.01 * source_fps / frame_count), source_fps)
            sampler.num_frames = sampler.num_frames and min(sampler.num_frames, frame_count)
        if name == _IGNORES_RATE and self._budget.video_fps:
            chosen = default_sample_indices_fn(metadata, fps=fps)
        else:
            own = {"temporal_patch_size": sampler.temporal_patch_size} if name == "MuseGlimmerVideoProcessor" else {}
            chosen = sampler.sample_frames(metadata, fps=fps, **own)
        # Rounding can make Qwen2-VL's rule step one past the end.
        indices = [index for index in chosen.tolist() if index < frame_count]
        if most and len(indices) > most and name not in _HAVE_MAX_FRAMES:
            return [indices[at] for at in self.thin(len(indices))]
        return indices

    def rate(self, taken: int, seconds: float, fps: float | None) -> float:
        """Of `taken` frames. It is the one that was asked for, unless a limit or a fixed count has changed it."""
        fps = fps or self.fps
        is_rounded = abs(taken - fps * seconds) < getattr(self._videos, "temporal_patch_size", 1)
        return float(fps) if is_rounded else taken / seconds

    def thin(self, frame_count: int) -> list[int]:
        """The frames to take from a list that was sampled already."""
        count = min(frame_count, self._budget.max_frames or frame_count)
        indices = [round(step * (frame_count - 1) / (count - 1)) for step in range(count)]
        # As its own sampler does. `for_one_step` needs whole steps.
        return indices + indices[-1:] * (count % 2 and _name(self._videos) == _TOKENS_COVER_ALL_FRAMES)

    def image_options(self) -> dict[str, Any]:
        return _size_options(self._images, self._budget.image_pixels, _frames_in_step(self._images))

    def video_options(self, frame_count: int) -> dict[str, Any]:
        pixels = self._budget.frame_pixels
        frame_count += -frame_count % _frames_in_step(self._videos)
        return _size_options(self._videos, pixels, frame_count) | video_options(self._videos, own_cap=not pixels)

    def for_one_step(self, frame_count: int) -> tuple[Any, dict[str, Any]]:
        """A video processor and options that scale a few frames as among `frame_count`, unless it `scales_to_grid`."""
        part, options = copy.copy(self._videos), self.video_options(frame_count)
        for name in ("min_image_tokens", "max_image_tokens") if _name(part) == _TOKENS_COVER_ALL_FRAMES else ():
            setattr(part, name, Fraction(options.pop(name, getattr(part, name)) * 2, frame_count))
        return part, options

    def image_grid(self, height: int, width: int) -> tuple[int, int, int]:
        return _grid(self._images, (3, height, width), "image_grid_thw", self.image_options())

    def video_grid(self, frame_count: int, height: int, width: int) -> tuple[int, int, int]:
        return _grid(self._videos, (frame_count, 3, height, width), "video_grid_thw", self.video_options(frame_count))


def scales_to_grid(part: Any) -> bool:
    """Whether it only scales a picture to the size of its grid, and neither crops nor pads it."""
    return _name(part) in _SIZE_COVERS_ALL_FRAMES


def sized_processor(processor: Any, budget: Budget, has_videos: bool) -> Any:
    """A copy to save with the model, which by default samples and scales as `Sizing` does. It shares the tokenizer."""
    sized, sizing = copy.copy(processor), Sizing(processor, budget)
    sized.image_processor = images = copy.copy(processor.image_processor)
    _set_size(images, budget.image_pixels, _frames_in_step(images))
    if getattr(processor, "video_processor", None) is None:
        return sized
    sized.video_processor = videos = copy.copy(processor.video_processor)
    fps, most, pixels, name = sizing.fps, budget.max_frames, budget.frame_pixels, _name(videos)
    if has_videos or most or budget.video_fps:
        videos.do_sample_frames = True
        _set_counts(videos, fps, most, is_rate_given=bool(budget.video_fps))
        if budget.video_fps or not videos.num_frames or name in _COUNT_IS_A_LIMIT:
            videos.fps = fps
    if pixels:
        frames = getattr(videos, "max_frames", None) or int(getattr(videos, "max_duration", 0) * fps)
        _set_size(videos, pixels, frames + -frames % videos.temporal_patch_size)
        _limit_each_frame(videos, pixels, frames)
    has_limit = name in _HAVE_MAX_FRAMES or (videos.num_frames and name != _IGNORES_RATE)
    is_omni = hasattr(processor, "audio_bos_token")
    unsaved = {
        "max_frames": (most and not has_limit, "sample the frames yourself"),
        "video_fps": (
            budget.video_fps and (is_omni or name == _IGNORES_RATE),
            f"call it with fps={fps}" if is_omni else "sample the frames yourself",
        ),
        "frame_pixels": (
            pixels and (is_omni or name == "MiniMaxM3VLVideoProcessor"),
            f"call it with videos_kwargs={_size_options(videos, pixels, 1)}",
        ),
        "video_sound": (budget.video_sound, "ask for a video's sound when you call it and the model"),
    }
    for key, (is_lost, way) in unsaved.items():
        if is_lost:
            say_once(f"A saved {_name(processor)} has no place for vision.{key}. To have what training had, {way}.")
    return sized


def _name(part: Any) -> str:
    return type(part).__name__


def _frames_in_step(part: Any) -> int:
    return getattr(part, "temporal_patch_size", None) or 1


def _set_counts(videos: Any, fps: float, most: int | None, is_rate_given: bool) -> None:
    if _name(videos) in _COUNT_IS_A_LIMIT:
        videos.num_frames = most or videos.num_frames or 2**31
    elif is_rate_given or (most and _name(videos) in _HAVE_MAX_FRAMES):
        videos.num_frames = None  # a fixed count would win over the rate
    elif most and videos.num_frames:
        videos.num_frames = min(videos.num_frames, most)
    if most and _name(videos) in _HAVE_MAX_FRAMES:
        # GLM's limit is in seconds.
        videos.max_frames, videos.max_duration = most, (most + 0.5) / fps


def _set_size(part: Any, pixels: int | None, frame_count: int) -> None:
    for name, value in _size_options(part, pixels, frame_count).items():
        setattr(part, name, SizeDict(**value) if name == "size" else value)


def _limit_each_frame(videos: Any, pixels: int, most_frames: int) -> None:
    """Where `size` bounds all frames together, a shorter video would get larger frames."""
    covers_all = _SIZE_COVERS_ALL_FRAMES.get(_name(videos), _name(videos) == _TOKENS_COVER_ALL_FRAMES)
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
    if limit := _OTHER_LIMITS.get(_name(part)):
        side = {"max_pixels": 1, "max_patches": part.patch_size}.get(limit, part.patch_size * part.merge_size)
        most = pixels // side**2 * (frame_count // 2 if _name(part) == _TOKENS_COVER_ALL_FRAMES else 1)
        least = limit.replace("max", "min")
        lowered = {least: min(getattr(part, least), most)} if hasattr(part, least) else {}
        return {"do_resize": True, limit: most, **lowered}
    most = pixels * (frame_count if _SIZE_COVERS_ALL_FRAMES[_name(part)] else 1)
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
