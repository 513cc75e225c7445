"""Encoders that take flat patches with their `grid_thw`, and among them Qwen's scheme, with three-axis positions."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from seqshard.errors import BatchError
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.precision import HALF_DTYPES
from seqshard.patches.vision.encoder import (
    IMAGE,
    NOUNS,
    PIXELS,
    REMEDY,
    VIDEO,
    Item,
    Origin,
    Run,
    Shown,
    Work,
    joined,
    pixels_of,
)
from seqshard.patches.vision.encoder_attention import encoder_arguments
from seqshard.patches.vision.generic import GenericEncoder, Row
from seqshard.unread import Values

GRIDS = {IMAGE: "image_grid_thw", VIDEO: "video_grid_thw"}


class PatchEncoder(GenericEncoder):
    """A video's frames go through the images' encoder. Neighbouring ones that share their patches count as one."""

    kinds: tuple[int, ...] = (IMAGE, VIDEO)
    arguments: tuple[str, ...] = (PIXELS[IMAGE], PIXELS[VIDEO], *GRIDS.values())
    is_varlen = casts_pixels = True
    keeps_frames_apart = True
    """If not, an item is all frames of a row of the grid."""
    video_settings: tuple[str, ...] = ()
    """Those of `arguments` that hold one number for each video, and that its positions depend on."""

    @property
    def merge(self) -> int:
        """The patches along a token's side."""
        return self.config.vision_config.spatial_merge_size

    @property
    def patch_shape(self) -> tuple[int, ...]:
        """Of one row of `pixel_values`."""
        encoder = self.config.vision_config
        return (
            getattr(encoder, "in_channels", 3) * getattr(encoder, "temporal_patch_size", 1) * encoder.patch_size**2,
        )

    def work(self, row: Row) -> Work:
        patches = len(row["pixel_values"])
        return Work(patches // self.merge**2, patches, patches**2)

    def example(self, size: int) -> Row:
        side = size * self.merge
        return {
            "pixel_values": torch.ones(side**2, *self.patch_shape),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }

    def items(self, arguments: dict[str, Any]) -> list[Item]:
        return [item for kind in GRIDS if kind in self.kinds for item in self._items(arguments, kind)]

    def _items(self, arguments: dict[str, Any], kind: int) -> list[Item]:
        grids = _grids(GRIDS[kind], arguments.get(GRIDS[kind]), self.merge)
        counts = list(map(prod, grids))
        pixels, settings = self._patches(arguments, kind, sum(counts)), {GRIDS[kind]: grids}
        for name in self.video_settings if kind == VIDEO else ():
            if name in arguments:
                settings[name] = _one_for_each_video(name, arguments[name], len(grids))
        items = []
        for index, ((frames, *size), patches) in enumerate(zip(grids, pixels.split(counts), strict=True)):
            own = {name: values[index] for name, values in settings.items()}
            origin = Origin(f"{NOUNS[kind]} {index} of {GRIDS[kind]}", own)
            grid = torch.tensor([[1 if self.keeps_frames_apart else frames, *size]], device="cpu")
            rows = [{"pixel_values": part, "image_grid_thw": grid} for part in patches.split(int(grid.prod()))]
            work = self.work(rows[0])
            items += [Item(kind, origin, row, work) for row in rows]
        return items

    def _patches(self, arguments: dict[str, Any], kind: int, count: int) -> Values:
        name, shape = PIXELS[kind], self.patch_shape
        pixels = pixels_of(arguments, name) if name in arguments else torch.empty(0)
        if prod(pixels.shape) != count * prod(shape) or (count and pixels.shape[-len(shape) :] != shape):
            found = f"has shape {list(pixels.shape)}" if name in arguments else "is missing"
            raise BatchError(
                f"{name} {found}, but {GRIDS[kind]} describes {count} patches of {prod(shape)} values. "
                "Pass both, from this model's own processor."
            )
        return pixels.reshape(-1, *shape) if isinstance(pixels, Tensor) else pixels


class GridEncoder(PatchEncoder):
    """Qwen's scheme. The host works out the tables that the encoder would on its device, and the positions."""

    parts: tuple[str, ...] = ("visual",)
    text_between_frames = False
    """Whether each frame of a video is its own run of placeholders, with a timestamp between the runs."""

    def tables(self, grid: Tensor) -> dict[str, Tensor]:
        """What the encoder would work out on its device, row by row of `grid`, by its keyword arguments' names."""
        return {"position_ids": get_vision_position_ids(grid, self.merge), "cu_seqlens": get_vision_cu_seqlens(grid)}

    def encoding(self, encoder: Any) -> AbstractContextManager[Any]:
        """Around the encoder's call, in which a row of `grid_thw` stands for a run of frames of one size."""
        return nullcontext()

    def encode(self, host: Any, items: list[Item], like: Tensor) -> list[Tensor]:
        encoder, device = host.visual, like.device
        # transformers loops over the grid's rows, so frames of one size share a row, as those of a video do.
        runs = groupby(joined(items, "image_grid_thw", torch.device("cpu"))[:, 1:].tolist())
        grid = torch.tensor([[len(list(run)), *size] for size, run in runs], device="cpu")
        arguments = encoder_arguments(self.tables(grid), device)
        patches = joined(items, "pixel_values", device)
        hook = partial(require_gradient, any(weight.requires_grad for weight in encoder.blocks.parameters()))
        with encoder.patch_embed.register_forward_hook(hook), self.encoding(encoder):
            output = encoder(patches, grid_thw=send_ahead(grid, device), **arguments, return_dict=True)
        return [output.pooler_output, *(output.get("deepstack_features") or ())]

    def unreached(self, host: Any) -> list[nn.Module]:
        return []

    def check_placeholders(self, items: list[Item], runs: list[Run]) -> None:
        """`get_rope_index` takes each run for one image, video or frame."""
        awaited = {kind: self._runs_of([item for item in items if item.kind == kind])[::-1] for kind in GRIDS}
        for kind, length, place in runs:
            if not awaited[kind]:
                raise BatchError(f"There are {place}, but {PIXELS[kind]} has nothing left for them. {REMEDY}")
            origin, wanted = awaited[kind].pop()
            if length != wanted:
                raise BatchError(f"There are {place}, but {origin.name} gives {wanted} features there. {REMEDY}")

    def _runs_of(self, items: list[Item]) -> list[tuple[Origin, int]]:
        if self.text_between_frames:
            return [(item.origin, item.work.tokens) for item in items]
        by_origin = groupby(items, lambda item: item.origin)
        return [(origin, sum(item.work.tokens for item in own)) for origin, own in by_origin]

    def positions(self, host: Any, document: Shown) -> Tensor:
        _, kinds, attended, settings = document
        grids = {name: torch.tensor(settings[name]) for name in GRIDS.values() if name in settings}
        # This reads only the shape of its token ids, and unlike the stock forward it keeps no `rope_deltas`.
        axes, _ = host.get_rope_index(
            input_ids=kinds, mm_token_type_ids=kinds, attention_mask=attended, **{**settings, **grids}
        )
        return axes[:, 0].T


def require_gradient(wanted: bool, module: nn.Module, args: Any, embeds: Tensor) -> Tensor:
    """Reentrant checkpointing gives a block gradients only if its input requires one, and a frozen one needs none."""
    return embeds.detach().requires_grad_(wanted) if embeds.is_leaf else embeds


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
        raise BatchError(f"{name} must hold one number of at least 0 for each of the {count} videos. {REMEDY}")
    if numbers.dtype in HALF_DTYPES:
        warnings.warn(
            f"{name} is {numbers.dtype}, which may have rounded it and so moved a video's positions. FSDP's mixed "
            "precision casts a forward's tensors; pass it as a list.",
            stacklevel=1,
        )
        return numbers.float()
    # As given, because the stock model rounds positions down from them in their own precision.
    return values
