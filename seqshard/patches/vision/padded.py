"""Encoders whose processors pad a batch: with blank tiles, as Idefics does, or with patches, as Gemma 4 and LFM2 do."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.patches.vision.encoder import REMEDY, VIDEO, Item, Work, joined
from seqshard.patches.vision.generic import GenericEncoder, Row, TileEncoder, cut, integers, real_tiles
from seqshard.unread import Values


class IdeficsEncoder(TileEncoder):
    """Each sample has a row of tiles, which is filled up with tiles of zeros."""

    arguments = ("pixel_values", "pixel_attention_mask")
    optional = ("pixel_attention_mask",)
    axes = 5

    def rows(self, columns: dict[str, Values]) -> Iterable[Row]:
        pixels = columns["pixel_values"]
        if columns.get("pixel_attention_mask", pixels).shape[1:2] != pixels.shape[1:2]:
            raise BatchError(f"pixel_attention_mask needs a mask for each tile of pixel_values. {REMEDY}")
        return real_tiles(columns)

    def check_size(self, shape: tuple[int, ...]) -> None:
        """Its position embedding is spread over a tile of any size."""

    def example(self, size: int) -> Row:
        return {
            "pixel_values": torch.ones(1, 1, *self.tile),
            "pixel_attention_mask": torch.ones(1, 1, *self.tile[1:]).long(),
        }


class Gemma4Encoder(GenericEncoder):
    """An image's patches come with their positions, which are -1 for the padding after them."""

    arguments: tuple[str, ...] = ("pixel_values", "image_position_ids")
    axes = 3

    def __init__(self, config: Any, parts: tuple[str, ...]) -> None:
        super().__init__(config)
        self.parts, encoder = parts, config.vision_config
        # A model without an encoder has patches as large as a token.
        self._pooling = encoder.pooling_kernel_size if "vision_tower" in parts else 1
        self._values = 3 * (encoder.patch_size * encoder.pooling_kernel_size // self._pooling) ** 2

    @property
    def width(self) -> int:
        encoder = self.config.vision_config
        return encoder.hidden_size if "vision_tower" in self.parts else encoder.mm_embed_dim

    def trimmed(self, row: Row) -> Row:
        pixels, positions = row.values()
        if positions.shape != (*pixels.shape[:-1], 2) or pixels.shape[-1] != self._values:
            raise BatchError(f"{' and '.join(row)} do not fit together, or not this model. {REMEDY}")
        is_real = (positions != -1).all(-1).flatten()
        if not (count := int(is_real.sum())) or count % self._pooling**2 or not is_real[:count].all():
            raise BatchError(f"{self.arguments[1]} must have whole tokens' patches, and then only padding. {REMEDY}")
        return {
            "pixel_values": pixels.narrow(pixels.ndim - 2, 0, count),
            "image_position_ids": positions[..., :count, :],
        }

    def work(self, row: Row) -> Work:
        patches = row["pixel_values"].shape[-2]
        return Work(patches // self._pooling**2, patches, patches**2 if "vision_tower" in self.parts else 0)

    def example(self, size: int) -> Row:
        steps = torch.arange(size * self._pooling)
        positions = torch.cartesian_prod(steps, steps).flip(1)[None]
        return dict(zip(self.arguments, (torch.ones(*positions.shape[:2], self._values), positions), strict=False))

    def inputs(self, items: list[Item], like: Tensor) -> dict[str, Any]:
        return {name: joined(items, name, like.device, -name.endswith("ids")) for name in items[0].inputs}


class Gemma4FrameEncoder(Gemma4Encoder):
    """A frame is a smaller image. Frames get a call of their own, or they would be padded to an image's size."""

    kinds = (VIDEO,)
    noun = "frame"
    arguments = ("pixel_values_videos", "video_position_ids", "num_frames_per_video")
    unused = ("num_frames_per_video",)

    def columns(self, arguments: dict[str, Any]) -> dict[str, Values]:
        self.axes = 4 if getattr(arguments["pixel_values_videos"], "ndim", 3) == 4 else 3
        return super().columns(arguments)

    def rows(self, columns: dict[str, Values]) -> Iterable[Row]:
        """transformers 5.17 has an axis for the videos, along which a batch may fill one up with blank frames."""
        if self.axes == 3:
            return cut(columns)
        frames = (frame for video in cut(columns) for frame in cut(video, 1))
        return (frame for frame in frames if (frame["video_position_ids"] != -1).any())

    def inputs(self, items: list[Item], like: Tensor) -> dict[str, Any]:
        return {name: values.flatten(0, -3) for name, values in super().inputs(items, like).items()}


class NaFlexEncoder(GenericEncoder):
    """SigLIP 2's, as in LFM2-VL. `spatial_shapes` has each tile's patches down and across."""

    arguments = ("pixel_values", "spatial_shapes", "pixel_attention_mask")
    axes = 3

    def columns(self, arguments: dict[str, Any]) -> dict[str, Values]:
        columns = super().columns(arguments)
        shapes, factor = integers(arguments, "spatial_shapes"), self.config.downsample_factor
        if shapes.shape[1:] != (2,) or ((shapes < 1) | (shapes % factor != 0)).any():
            raise BatchError(
                f"spatial_shapes must hold each tile's height and width, in multiples of {factor}. {REMEDY}"
            )
        if (shapes.prod(1) > columns["pixel_values"].shape[1]).any():
            raise BatchError(f"spatial_shapes describes more patches than pixel_values holds. {REMEDY}")
        return columns

    def trimmed(self, row: Row) -> Row:
        count = int(row["spatial_shapes"].prod())
        return row | {name: row[name].narrow(1, 0, count) for name in ("pixel_values", "pixel_attention_mask")}

    def work(self, row: Row) -> Work:
        patches = row["pixel_values"].shape[1]
        return Work(patches // self.config.downsample_factor**2, patches, patches**2)

    def example(self, size: int) -> Row:
        encoder, side = self.config.vision_config, size * self.config.downsample_factor
        return {
            "pixel_values": torch.ones(1, side**2, encoder.num_channels * encoder.patch_size**2),
            "spatial_shapes": torch.tensor([[side, side]]),
            "pixel_attention_mask": torch.ones(1, side**2, dtype=torch.int32),
        }
