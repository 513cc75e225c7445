"""Match a batch's images and videos with their placeholder tokens, and compute its multimodal positions."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.documents import Documents
from seqshard.parallel.precision import HALF_DTYPES
from seqshard.patches.families.base import IMAGE, TEXT, VIDEO, VisionFamily
from seqshard.patches.vision.pixels import PIXEL_ARGUMENTS, source_of

KINDS_ARGUMENT = "mm_token_type_ids"
_NOUNS = {IMAGE: "image", VIDEO: "video"}
_GRID_ARGUMENTS = {IMAGE: "image_grid_thw", VIDEO: "video_grid_thw"}
_REMEDY = (
    "Pass what the processor gave for each sample, joined in the samples' order, and never truncate within "
    "or before an image or video whose pixels you keep."
)


def media_arguments(family: VisionFamily) -> frozenset[str]:
    return frozenset((KINDS_ARGUMENT, *PIXEL_ARGUMENTS.values(), *_GRID_ARGUMENTS.values(), *family.video_settings))


@dataclass(frozen=True, eq=False)
class Frame:
    """What the encoder treats alone: an image, or the neighbouring frames of a video that share their patches."""

    height: int
    width: int
    patches: Tensor
    """[height × width, values of a patch]: a view of the batch's pixels, which may be on the host."""


@dataclass(frozen=True, eq=False)
class Media:
    """A batch's images and videos, every one of which has its placeholders."""

    kinds: Tensor
    """For each token: `TEXT`, `IMAGE` or `VIDEO`."""
    frames: list[Frame]
    """In the order of their placeholders."""
    by_document: dict[int, dict[str, Any]]
    """For each document that has any: its part of the grids and video settings, by their arguments' names."""


@dataclass(frozen=True, eq=False)
class _Item:
    """One image or video."""

    name: str
    frames: list[Frame]
    settings: dict[str, Any]


def values_in_patch(encoder_config: Any) -> int:
    """The values in one row of `pixel_values`."""
    return encoder_config.in_channels * encoder_config.temporal_patch_size * encoder_config.patch_size**2


def find_media(family: VisionFamily, config: Any, arguments: dict[str, Any], documents: Documents) -> Media:
    has_pixels = any(name in arguments for name in PIXEL_ARGUMENTS.values())
    if "inputs_embeds" in arguments and not has_pixels and documents.positions.ndim == 2:
        # The caller has put in the features, and computed the positions.
        return Media(torch.full_like(documents.slots, TEXT), [], {})
    if has_pixels and "input_ids" not in arguments and KINDS_ARGUMENT not in arguments:
        raise BatchError(f"inputs_embeds does not show where the images go. Pass the processor's {KINDS_ARGUMENT}.")
    kinds = _token_kinds(family, config, arguments, documents)
    if (kinds[documents.holes] != TEXT).any():
        raise BatchError("attention_mask hides some of an image's or a video's placeholders. Set it to 1 for them.")
    merged = config.vision_config.spatial_merge_size**2
    # What each run of placeholders should stand for, with the next one last.
    awaited = {kind: _runs_of(_items(family, config, arguments, kind), family, kind)[::-1] for kind in _NOUNS}

    frames: list[Frame] = []
    homes: dict[_Item, int] = {}
    for kind, start, length, document in _placeholder_runs(kinds, documents):
        row, column = divmod(int(documents.slots[start]), documents.shape[1])
        place = f"{length} {_NOUNS[kind]} placeholders at row {row}, column {column}"
        if not awaited[kind]:
            raise BatchError(f"There are {place}, but {PIXEL_ARGUMENTS[kind]} has nothing left for them. {_REMEDY}")
        item, part = awaited[kind].pop()
        if length != (wanted := sum(len(frame.patches) for frame in part) // merged):
            raise BatchError(f"There are {place}, but {item.name} gives {wanted} features there. {_REMEDY}")
        if homes.setdefault(item, document) != document:
            raise BatchError(f"The {place} continue {item.name} from an earlier document. {_REMEDY}")
        frames += part
    if unplaced := [runs[-1][0] for runs in awaited.values() if runs]:
        raise BatchError(f"The batch lacks placeholder tokens for {unplaced[0].name}. {_REMEDY}")

    by_document: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(list))
    for item, document in homes.items():
        for name, value in item.settings.items():
            by_document[document][name].append(value)
    return Media(kinds, frames, by_document)


def with_multimodal_positions(documents: Documents, media: Media, backbone: Any) -> Documents:
    """Each document gets the positions that the stock model would give it alone, unless the batch brought its own.

    Position ids with a single axis only shift those.
    """
    if documents.positions.ndim == 2:
        return documents
    positions, attended = documents.positions[:, None].repeat(1, 3), ~documents.is_hole
    offsets = documents.offsets(at_holes=0)
    edges = [0, *accumulate(documents.lengths)]
    for document, settings in media.by_document.items():
        span = slice(edges[document], edges[document + 1])
        kinds = media.kinds[None, span]
        grids = {name: torch.tensor(settings[name]) for name in _GRID_ARGUMENTS.values() if name in settings}
        # This reads only the shape of its token ids, and unlike the stock forward it keeps no `rope_deltas`.
        axes, _ = backbone.get_rope_index(
            input_ids=kinds, mm_token_type_ids=kinds, attention_mask=attended[None, span], **{**settings, **grids}
        )
        positions[span] += axes[:, 0].T - offsets[span, None]
    largest = int(positions.max()) if media.frames else documents.largest_position
    return replace(documents, positions=positions, largest_position=largest)


def _token_kinds(family: VisionFamily, config: Any, arguments: dict[str, Any], documents: Documents) -> Tensor:
    by_id = None
    if "input_ids" in arguments:
        by_id = family.token_kinds(config, documents.real(arguments["input_ids"]), documents.starts)
    if KINDS_ARGUMENT in arguments:
        kinds = documents.real(arguments[KINDS_ARGUMENT]).long()
        # A placeholder that is marked as text is text: a model may well have written one.
        fits = (kinds == TEXT) | ((kinds == IMAGE) | (kinds == VIDEO) if by_id is None else kinds == by_id)
        if not fits.all():
            raise BatchError(
                f"{KINDS_ARGUMENT} marks a token as {int(kinds[~fits][0])} that is no such placeholder (1 is an "
                "image's, 2 a video's). Pad and pack it along with input_ids, or leave it out."
            )
        return kinds
    return torch.full_like(documents.slots, TEXT) if by_id is None else by_id


def _placeholder_runs(kinds: Tensor, documents: Documents) -> list[list[int]]:
    """The kind, first token, length and document of each."""
    opens = documents.starts.clone()
    opens[1:] |= kinds.diff() != 0
    starts = opens.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(kinds)]))
    runs = torch.stack([kinds[starts], starts, lengths, documents.starts.cumsum(0)[starts] - 1], 1)
    return runs[runs[:, 0] != TEXT].tolist()


def _runs_of(items: list[_Item], family: VisionFamily, kind: int) -> list[tuple[_Item, list[Frame]]]:
    if kind == VIDEO and family.text_between_frames:
        return [(item, [frame]) for item in items for frame in item.frames]
    return [(item, item.frames) for item in items]


def _items(family: VisionFamily, config: Any, arguments: dict[str, Any], kind: int) -> list[_Item]:
    grid_name, pixel_name = _GRID_ARGUMENTS[kind], PIXEL_ARGUMENTS[kind]
    grids = _grids(grid_name, arguments.get(grid_name), config.vision_config.spatial_merge_size)
    counts, size = [t * h * w for t, h, w in grids], values_in_patch(config.vision_config)
    pixels = source_of(arguments.get(pixel_name, torch.empty(0)))
    if not isinstance(pixels, Tensor) or not pixels.is_floating_point():
        raise BatchError(f'{pixel_name} is not a floating-point tensor. Call the processor with return_tensors="pt".')
    if pixels.numel() != sum(counts) * size or (grids and pixels.shape[-1] != size):
        found = f"has shape {list(pixels.shape)}" if pixel_name in arguments else "is missing"
        raise BatchError(
            f"{pixel_name} {found}, but {grid_name} describes {sum(counts)} patches of {size} values. "
            "Pass both, from this model's own processor."
        )

    settings = {grid_name: grids}
    for name in family.video_settings if kind == VIDEO else ():
        if name in arguments:
            settings[name] = _one_for_each_video(name, arguments[name], len(grids))
    return [
        _Item(
            name=f"{_NOUNS[kind]} {index} of {grid_name}",
            frames=[Frame(h, w, part) for part in patches.split(h * w)],
            settings={name: values[index] for name, values in settings.items()},
        )
        for index, ((_, h, w), patches) in enumerate(zip(grids, pixels.reshape(-1, size).split(counts), strict=True))
    ]


def _grids(name: str, given: Any, merge: int) -> list[list[int]]:
    if given is None or (isinstance(given, Tensor) and not given.numel()):
        return []
    if isinstance(given, Tensor) and given.shape[1:] == (3,) and not given.is_floating_point():
        grids = given.tolist()
        if all(min(t, h, w) > 0 and h % merge == w % merge == 0 for t, h, w in grids):
            return grids
    raise BatchError(
        f"{name} must be an integer tensor [count, 3] of frames, height and width, the last two multiples of "
        f"{merge}. Join the processor's grids with torch.cat."
    )


def _one_for_each_video(name: str, given: Any, count: int) -> Any:
    values = given.cpu() if isinstance(given, Tensor) else given
    numbers = torch.as_tensor(values)
    if numbers.shape != (count,) or not (numbers.isfinite() & (numbers >= 0)).all():
        raise BatchError(f"{name} must hold one number of at least 0 for each of the {count} videos. {_REMEDY}")
    if numbers.dtype in HALF_DTYPES:
        warnings.warn(
            f"{name} is {numbers.dtype}, which may have rounded it and so moved a video's positions. FSDP's mixed "
            "precision casts a forward's tensors; pass it as a list.",
            stacklevel=1,
        )
        return numbers.float()
    # As given, because the stock model rounds positions down from them in their own precision.
    return values
