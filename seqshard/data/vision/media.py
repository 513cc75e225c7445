"""Check and measure images, videos and sounds at load, and describe their tensors for each batch.

The model's own processor gives a medium's tokens and tensors. All but their pixel values depend only on its size, so
the processor is given a blank of that size, and each rank later decodes only what it encodes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seqshard.data.digests import digest_of
from seqshard.data.formats.parts import KINDS, Kind, MediaPart
from seqshard.data.vision.decoders import Footage, read_image, read_sound, scan_video
from seqshard.data.vision.media_files import File, Sources
from seqshard.data.vision.medium import Details, Medium, packed, unpacked
from seqshard.data.vision.placeholders import Placeholders, placeholder_of
from seqshard.data.vision.processing import PARTS, Processing, Result, has_grids
from seqshard.data.vision.recordings import Call, FileRecording
from seqshard.data.vision.sizing import Budget, Sizing, scales_to_grid, sized_processor, video_options
from seqshard.errors import DataError, SampleError, reason
from seqshard.unread import PIXEL_ARGUMENTS, Values

__all__ = ["MAX_SOURCE_PIXELS", "Budget", "MediaReader", "Medium", "sized_processor"]

MAX_SOURCE_PIXELS = 64_000_000
"""Where no recipe says."""
IMAGE_COUNTS = "batch_num_images"
_WITH_AUDIO = {"Qwen2_5OmniProcessor", "Qwen3OmniMoeProcessor"}
_MOST_REMEMBERED = 1024
_UNSCALED = {"do_rescale": False, "do_normalize": False}
"""Neither changes a shape, and a meta tensor cannot be normalized."""


class MediaReader:
    def __init__(self, processor: Any, budget: Budget, max_source_pixels: int) -> None:
        self.processor = processor
        self._sizing, self._processing = Sizing(processor, budget), Processing(processor)
        self.budget, self._max_pixels = budget, max_source_pixels
        self._known: dict[tuple[Any, ...], Medium] = {}
        self._measured: dict[tuple[Medium, str], tuple[str, str]] = {}
        self._has_grids = has_grids(processor)
        self._parts = {kind: part for kind in KINDS if (part := getattr(processor, PARTS[kind], None)) is not None}
        trains_audio = type(processor).__name__ in _WITH_AUDIO
        self.kinds = [one for one in self._parts if placeholder_of(processor, one) and (one != "audio" or trains_audio)]
        """Those that the processor takes and seqshard trains on."""
        if budget.video_sound and not trains_audio:
            raise DataError(
                "vision.video_sound is set, but seqshard trains only Qwen2.5-Omni and Qwen3-Omni on audio. Remove it."
            )

    def settings(self) -> list[Any]:
        """All that decides how many tokens a file becomes."""
        configs = [(type(part).__name__, part.to_json_string()) for part in self._parts.values()]
        budget = astuple(self.budget)[: None if self.budget.video_sound else -1]
        settings = [type(self.processor).__name__, configs, budget, self._max_pixels]
        own = {name: one for name, one in vars(self.processor).items() if isinstance(one, str | int | float | dict)}
        return settings if self._has_grids else [*settings, own]

    def placeholders(self) -> Placeholders:
        if self._has_grids:
            return Placeholders.of_grids(self.processor, self.kinds)
        return Placeholders.probed(self.processor, self.kinds, self._probe.text)

    @property
    def token_types(self) -> str | None:
        """The argument in which the processor marks the tokens of media, if it does."""
        return "mm_token_type_ids" if self._has_grids else self._probe.token_types

    @property
    def opening(self) -> tuple[bool, str]:
        """Whether the processor has its tokenizer add a BOS, and the text that it puts before any other."""
        return (False, "") if self._has_grids else (self._probe.adds_special_tokens, self._probe.prefix)

    @cached_property
    def _probe(self) -> Result:
        return self._run(Medium("image", (), details=Details(224, 224)), str(placeholder_of(self.processor, "image")))

    @cached_property
    def _own_options(self) -> dict[Kind, dict[str, Any]]:
        frames = torch.zeros(2, 3, 8, 8, dtype=torch.uint8, device="cpu")
        blanks = {"image": Image.new("RGB", (8, 8)), "video": [frames], "audio": np.zeros(8, np.float32)}
        placeholders = {kind: str(placeholder_of(self.processor, kind)) for kind in self.kinds}
        return {kind: self._processing.options(kind, placeholders[kind], blanks[kind]) for kind in self.kinds}

    @cached_property
    def _identity(self) -> str:
        return digest_of(self.settings())

    def check_taken(self, kind: Kind) -> None:
        if kind in self.kinds:
            return
        has = {"video": "a video", "audio": "audio"}[kind]
        cause = f"the model's processor, a {type(self.processor).__name__}, takes none"
        if kind == "audio" and kind in self._parts:
            cause = "seqshard trains only Qwen2.5-Omni and Qwen3-Omni on audio"
        instead = "Put a transcript in its place" if kind == "audio" else "Give its frames as images"
        raise SampleError(f"it has {has}, but {cause}", remedy=f"{instead}, or see docs/models.md for another model.")

    def inspect(self, part: MediaPart, sources: Sources) -> Medium:
        """Decodes all of it, once however many samples show it."""
        if not isinstance(part.source, tuple):
            files = (sources.find(part.source, f"the {part.kind}"),)
            measure = {"image": self._image, "video": self._video_file, "audio": self._audio}[part.kind]
        else:
            if len(part.source) < 2:
                raise SampleError("a video has only one frame, and should be an image part")
            files = tuple(sources.find(frame, "the frame") for frame in part.source)  # type: ignore[assignment]
            measure = self._frame_list
        key = (part.kind, files, part.fps)
        if key not in self._known:
            with _rejecting(files[0]):
                self._known[key] = measure(files, part.fps)
        return self._known[key]

    def forget(self) -> None:
        """What `inspect` remembers would keep files that are only in memory from being freed."""
        self._known.clear()

    def _image(self, files: tuple[File, ...], fps: float | None) -> Medium:
        height, width, _ = read_image(files[0], self._max_pixels).shape
        if self._has_grids:
            return Medium("image", files, self._sizing.image_grid(height, width))
        return Medium("image", files, details=Details(height, width))

    def _audio(self, files: tuple[File, ...], fps: float | None) -> Medium:
        return Medium("audio", files, details=Details(samples=self._samples(files[0])))

    def _samples(self, file: File) -> int:
        extractor = self._parts["audio"]
        if (samples := len(read_sound(file, extractor.sampling_rate))) < extractor.n_fft:
            least, has = (f"{1000 * count / extractor.sampling_rate:.0f} ms" for count in (extractor.n_fft, samples))
            raise SampleError(f"{file.name} has {has} of sound, and the model's processor needs {least}")
        return samples

    def _video_file(self, files: tuple[File, ...], fps: float | None) -> Medium:
        footage = scan_video(files[0], self._max_pixels)
        if footage.frame_count < 2:
            raise SampleError(f"{files[0].name} has only one frame, and should be an image part")
        indices = self._sizing.sample(footage.frame_count, footage.fps, fps)
        return self._video(files, footage, indices, fps)

    def _frame_list(self, files: tuple[File, ...], fps: float | None) -> Medium:
        if self.budget.video_sound:
            raise SampleError("a video is a list of frames, and so has no sound track")
        shapes = [read_image(file, self._max_pixels).shape for file in files]
        for file, shape in zip(files, shapes, strict=True):
            if shape != shapes[0]:
                raise SampleError(f"{file.name} differs in size from the first frame of its video")
        indices = self._sizing.thin(len(files))
        footage = Footage(len(files), fps or self._sizing.fps, *shapes[0][:2])
        return self._video(tuple(files[index] for index in indices), footage, indices, fps)

    def _video(self, files: tuple[File, ...], footage: Footage, indices: list[int], fps: float | None) -> Medium:
        medium = Medium("video", files, footage=footage, indices=tuple(indices))
        if self._has_grids:
            return replace(medium, grid=self._sizing.video_grid(len(indices), footage.height, footage.width))
        if not indices:
            raise SampleError(f"{files[0].name} is too short for the model's processor to take a frame of it")
        rate = self._sizing.rate(len(indices), footage.frame_count / footage.fps, fps)
        samples = self._samples(files[0]) if self.budget.video_sound else 0
        return replace(medium, details=Details(rate=rate, samples=samples))

    def in_one_sample(self, media: Sequence[Medium]) -> list[Medium]:
        """These, as the processor treats each beside the others."""
        if self._has_grids:
            return list(media)
        are_several = IMAGE_COUNTS in self._probe.tensors and sum(one.kind == "image" for one in media) > 1
        longest = max((one.details.samples for one in media if one.details), default=0)

        def treated(medium: Medium) -> Medium:
            details = medium.details or Details()
            several, padded = are_several and medium.kind == "image", self._padded(details.samples, longest)
            return replace(medium, details=replace(details, is_one_of_several=several, padded_samples=padded))

        return list(map(treated, media))

    def _padded(self, samples: int, longest: int) -> int:
        """The least length at which a sound has the features that the processor gives, but for any cut."""
        if not samples:
            return 0
        extractor = self._parts["audio"]
        # No window that holds a sample reaches this far.
        enough = samples + 2 * extractor.n_fft
        enough += -enough % extractor.hop_length
        if type(self.processor).__name__ == "Qwen3OmniMoeProcessor":  # it pads to the longest
            return min(enough, longest)
        return min(enough, extractor.n_samples) if samples <= extractor.n_samples else enough

    def expand(self, medium: Medium, placeholder: str) -> tuple[Medium, str]:
        """`medium` with its tensors, and what the processor makes of the text for it: tokens, and any timestamps."""
        if medium.details is None:
            return medium, self._expand_grid(medium, placeholder)
        key = replace(medium, files=()), placeholder
        if (known := self._measured.get(key)) is None:
            with _rejecting(medium.files[0]):
                result = self._run(medium, placeholder)
            if len(self._measured) >= _MOST_REMEMBERED:
                self._measured.clear()
            known = self._measured[key] = packed(result.tensors), result.text
        return replace(medium, details=replace(medium.details, tensors=known[0])), known[1]

    def _expand_grid(self, medium: Medium, placeholder: str) -> str:
        grid = torch.tensor([medium.grid])
        if medium.kind == "image":
            images, videos = [self.processor.replace_image_token({"image_grid_thw": grid}, 0)], []
        else:
            inputs = {"video_grid_thw": grid, "video_metadata": [medium.metadata()]}
            images, videos = [], [self.processor.replace_video_token(inputs, 0)]
        (text,), _ = self.processor.get_text_with_replacements([placeholder], images, videos)
        return text

    def _run(self, medium: Medium, placeholder: str) -> Result:
        """The processor's result for a blank of the same size."""
        details = medium.details or Details()
        inputs: dict[str, Any] = {}
        if details.samples:
            inputs = {"audio": [np.zeros(details.samples, np.float32)], "audio_kwargs": self._audio_options(details)}
        if medium.kind == "audio":
            return self._processing.run([placeholder], **inputs)
        if medium.kind == "video":
            return self._run_video(medium, placeholder, inputs)
        blank, options = Image.new("RGB", (details.width, details.height)), self._sizing.image_options()
        if not details.is_one_of_several:
            return self._processing.run([placeholder], images=[blank], images_kwargs=options)
        both = self._processing.run([placeholder] * 2, images=[[blank] * 2], images_kwargs=options)
        return replace(both, tensors={name: values[:1] for name, values in both.tensors.items()})

    def _run_video(self, medium: Medium, placeholder: str, inputs: dict[str, Any]) -> Result:
        footage = medium.footage
        assert footage is not None and medium.details is not None
        options = self._sizing.video_options(len(medium.indices)) | _UNSCALED
        options |= {"video_metadata": [medium.metadata()], "input_data_format": "channels_first"}
        options["return_metadata"] = True  # Muse's processor needs it, and does not ask for it
        if "audio" in self.kinds:
            options["fps"] = medium.details.rate
            if hasattr(self.processor, "load_audio_from_video"):
                inputs |= {"load_audio_from_video": self.budget.video_sound, "audio_from_video_indices": [0]}
            else:  # transformers 5.17
                options["use_audio_in_video"] = self.budget.video_sound

        def run(device: str) -> Result:
            blank = torch.zeros(3, footage.height, footage.width, dtype=torch.uint8, device=device)
            frames = blank.expand(len(medium.indices), -1, -1, -1)
            result = self._processing.run([placeholder], videos=[[frames]], videos_kwargs=dict(options), **inputs)
            return replace(result, tensors=_as_scaled(result.tensors))

        # A meta tensor takes no memory, but some processors read their frames, or put positions on their device.
        with suppress(NotImplementedError, RuntimeError, TypeError):
            result = run("meta")
            if not any(values.is_meta for name, values in result.tensors.items() if name not in PIXEL_ARGUMENTS):
                return result
        return run("cpu")

    def _audio_options(self, details: Details) -> dict[str, Any]:
        return {"padding": "max_length", "max_length": details.padded_samples, "truncation": False}

    def features(self, medium: Medium, origin: str) -> dict[str, Values]:
        """The processor's tensors, under the names that the model takes. No file is read for them yet."""
        tensors = unpacked(medium.details.tensors) if medium.details else self._grid_tensors(medium)
        pictures = None if medium.kind == "audio" else self._picture_call(medium, tensors)
        sound = None
        if medium.details and medium.details.samples:
            sound = Call(self._parts["audio"], self._own_options["audio"] | self._audio_options(medium.details))
        key = digest_of(self._identity, medium.kind, medium.shown())
        return FileRecording(key, medium, origin, self._max_pixels, pictures, sound).unread(tensors)

    def _grid_tensors(self, medium: Medium) -> dict[str, Tensor]:
        part = self._parts[medium.kind]
        shape = (3, *(patches * part.patch_size for patches in medium.grid[1:]))
        options = _prescaled(part, medium.kind) | _UNSCALED
        if medium.kind == "video":
            shape, options["video_metadata"] = (len(medium.indices), *shape), [medium.metadata()]
        blank = torch.empty(shape, dtype=torch.uint8, device="meta")
        return _as_scaled(self.processor(**{f"{medium.kind}s": [blank]}, **options))

    def _picture_call(self, medium: Medium, tensors: dict[str, Tensor]) -> Call:
        part, is_video = self._parts[medium.kind], medium.kind == "video"
        own = {} if self._has_grids else self._own_options[medium.kind]
        if self._has_grids or (is_video and scales_to_grid(part)):
            _, rows, columns = tensors[f"{medium.kind}_grid_thw"][0].tolist()
            return Call(part, own | _prescaled(part, medium.kind), (rows * part.patch_size, columns * part.patch_size))
        if not is_video:
            return Call(part, own | self._sizing.image_options())
        part, options = self._sizing.for_one_step(len(medium.indices))
        return Call(part, own | options | {"input_data_format": "channels_first"})


def _prescaled(part: Any, kind: Kind) -> dict[str, Any]:
    options = {"do_resize": False, "input_data_format": "channels_first", "return_tensors": "pt"}
    return options | (video_options(part) if kind == "video" else {})


def _as_scaled(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the type that the pixels have without `_UNSCALED`."""
    return {name: one.to("meta", torch.float32) if "pixel_values" in name else one for name, one in tensors.items()}


@contextmanager
def _rejecting(file: File) -> Iterator[None]:
    try:
        yield
    except SampleError:
        raise
    except (ValueError, RuntimeError, ArithmeticError) as error:
        raise SampleError(f"the model's processor rejects {file.name} ({reason(error)})") from None
