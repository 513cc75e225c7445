"""The media that a plan is made for: which kinds a run has, and the largest of each that its settings allow."""

import glob
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoProcessor, ProcessorMixin

from seqshard.errors import DataError, RecipeError, SampleError
from seqshard.patches.vision.encoder import AUDIO, IMAGE, NOUNS, Item, VisionEncoder
from seqshard.patches.vision.grid import PatchEncoder
from seqshard.plan.choices import PlanError
from seqshard.plan.fake_tensor import MemoryTracker
from seqshard.recipe.architecture import encoders_of, load_pretrained
from seqshard.recipe.media import run_media, searched_media
from seqshard.recipe.schema import Recipe

# The tokens along a medium's side where no processor tells. The first is the limit of Qwen's.
_GRID_SIDE, _OTHER_SIDE = 128, 32
# In pixels. A larger source is only scaled down further.
_IMAGE_SIDE, _FRAME_SIDE = 4096, 2048
_SOURCE_FPS, _SHORT_VIDEO, _LONG_VIDEO = 30, 8, 3600
"""The last two are in frames and in seconds."""


@dataclass(frozen=True)
class RowMedia:
    share: float = 0.0
    """Of the tokens that may be media."""
    kinds: tuple[str, ...] = ()
    """Those that a row may hold."""
    trained: tuple[str, ...] | None = None
    """As `freeze_and_adapt` takes them."""
    is_searched: bool = False
    """Whether the data has told the kinds."""

    @classmethod
    def of(cls, recipe: Recipe, config: Any, share: float | None) -> "RowMedia":
        """Without a `share`, rows are full of media unless the data is at hand and has none."""
        if not (encoders := encoders_of(config)):
            if share:
                raise PlanError(
                    f"--media-share is {share:g}, but seqshard trains a {config.model_type} model on text only. "
                    "Leave it out."
                )
            return cls()
        possible = tuple(kind for kinds in encoders for kind in kinds)
        if _is_at_hand(recipe):
            with suppress(DataError):  # what is wrong with the data is for training to say
                trained = run_media(recipe, config).kinds
                # Only the start of a stream is searched.
                found = trained if recipe.data.streaming else searched_media(recipe, config).kinds
                if found or not share:
                    return cls(1.0 if share is None else share, () if share == 0 else found, trained, is_searched=True)
        if share != 0:
            return cls(share or 1.0, possible)
        no_data = recipe.data.model_copy(update={"train": (), "eval": None})
        return cls(trained=run_media(recipe.model_copy(update={"data": no_data}), config).kinds)


def _is_at_hand(recipe: Recipe) -> bool:
    """A plan downloads no dataset, and may be made on another machine than the data's."""
    paths = [path.expanduser() for side in ("train", "eval") for path in recipe.data.paths(side)]
    return all(path.exists() or any(glob.iglob(str(path), recursive=True)) for path in paths)


class Largest(NamedTuple):
    """Of one kind of medium."""

    kind: int
    encoder: VisionEncoder
    item: Item
    tokens: int
    """Of the items that one rank encodes together: all tiles of an image, but one frame of a video."""
    is_guess: bool
    """Whether no processor has told its size."""


def largest_media(recipe: Recipe, config: Any, kinds: tuple[str, ...]) -> list[Largest]:
    """Gives those that the processor takes."""
    if not kinds:
        return []
    reader, found = _reader(recipe), []
    encoders = list(encoders_of(config).values())
    for encoder, kind in ((one, kind) for one in encoders for kind in one.kinds if NOUNS[kind] in kinds):
        if reader is None or kind == AUDIO:  # a sound is encoded in stretches, whose length is in the config
            items = _example(recipe, encoder, kind)
        else:
            items = _processed(recipe, reader, encoder, kind) if NOUNS[kind] in reader.kinds else []
        if items:
            item = max(items, key=lambda one: one.work.patches)
            tokens = sum(one.work.tokens for one in items)
            found.append(Largest(kind, encoder, item, tokens, is_guess=reader is None and kind != AUDIO))
    return found


def _example(recipe: Recipe, encoder: VisionEncoder, kind: int) -> list[Item]:
    if not isinstance(encoder, PatchEncoder):
        return encoder.items(encoder.example(_OTHER_SIDE))[:1]
    pixels = recipe.vision.image_pixels if kind == IMAGE else recipe.vision.frame_pixels
    token_side = encoder.merge * encoder.config.vision_config.patch_size
    side = _GRID_SIDE if pixels is None else isqrt(max(pixels // token_side**2 - 1, 0)) + 1
    with MemoryTracker():  # in which the pixels take no memory
        return encoder.items(encoder.example(side))


def _reader(recipe: Recipe) -> Any:
    """None without the vision extra or the processor's files, as a plan needs only the config."""
    try:
        from seqshard.data.vision.media import Budget, MediaReader

        processor = load_pretrained(AutoProcessor, recipe)
    except (ImportError, RecipeError):
        return None
    if not isinstance(processor, ProcessorMixin):
        return None
    keys = recipe.vision
    try:
        budget = Budget(keys.image_pixels, keys.frame_pixels, keys.video_fps, keys.max_frames)
        return MediaReader(processor, budget, keys.max_source_pixels)
    except DataError as error:
        raise PlanError(str(error)) from None


def _processed(recipe: Recipe, reader: Any, encoder: VisionEncoder, kind: int) -> list[Item]:
    """Those of a very large file's items that go to one rank together. No pixel of them is read."""
    from seqshard.data.vision.decoders import Footage
    from seqshard.data.vision.media_files import File
    from seqshard.data.vision.medium import Details, Medium
    from seqshard.data.vision.placeholders import placeholder_of
    from seqshard.data.vision.processing import has_grids
    from seqshard.data.vision.sizing import Sizing

    sizing, files = Sizing(reader.processor, reader.budget), (File(f"a large {NOUNS[kind]}", Path(), b""),)
    side = min(_IMAGE_SIDE if kind == IMAGE else _FRAME_SIDE, isqrt(recipe.vision.max_source_pixels))
    is_grid = has_grids(reader.processor)

    def items(medium: Medium) -> list[Item]:
        try:
            medium, _ = reader.expand(medium, placeholder_of(reader.processor, medium.kind))
        except SampleError as error:
            raise PlanError(f"The size of media cannot be planned: {error}. For text, pass --media-share 0.") from None
        return encoder.items(reader.features(medium, "the plan"))

    def video(frames: int) -> Medium:
        shown = Medium("video", files, footage=Footage(frames, sizing.fps, side, side), indices=tuple(range(frames)))
        if is_grid:
            return replace(shown, grid=sizing.video_grid(frames, side, side))
        return replace(shown, details=Details(rate=sizing.fps))

    if kind == IMAGE and is_grid:
        return items(Medium("image", files, sizing.image_grid(side, side)))
    if kind == IMAGE:
        return items(Medium("image", files, details=Details(side, side)))
    # A short video has the largest frames. But where all frames are one item, the longest video is the largest.
    first, *others = items(video(frames := len(sizing.thin(_SHORT_VIDEO))))
    most = frames if others else len(sizing.sample(_LONG_VIDEO * _SOURCE_FPS, _SOURCE_FPS, None))
    return [first] * -(-most // frames)
