"""LLaVA-NeXT's and OneVision's encoders: an image's tiles are encoded, put side by side again, and cut to its shape."""

from collections.abc import Iterable
from math import ceil, isqrt, sqrt
from typing import Any

import torch
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import get_anyres_image_grid_shape, unpad_image

from seqshard.errors import BatchError
from seqshard.patches.vision.encoder import REMEDY, VIDEO, Item, Work
from seqshard.patches.vision.generic import Row, TileEncoder, cut, integers, real_tiles
from seqshard.unread import Values, read


class AnyResEncoder(TileEncoder):
    """An item is an image with all its tiles, of which the first shows all of it."""

    axes = 5
    noun = "image"
    unused: tuple[str, ...] = ()

    def columns(self, arguments: dict[str, Any]) -> dict[str, Values]:
        columns = super().columns(arguments)
        sizes = integers(arguments, "image_sizes")
        if sizes.shape[1:] != (2,) or (sizes < 1).any():
            raise BatchError(f"image_sizes must hold each image's height and width. {REMEDY}")
        return columns

    def grid(self, row: Row) -> tuple[int, int]:
        """Its tiles down and across."""
        size = row["image_sizes"][0].tolist()
        return get_anyres_image_grid_shape(size, self.config.image_grid_pinpoints, self.tile[1])

    def trimmed(self, row: Row) -> Row:
        (down, across), pixels = self.grid(row), row["pixel_values"]
        if 1 + down * across > pixels.shape[1]:
            raise BatchError(
                f"An image of {row['image_sizes'][0].tolist()} has {1 + down * across} tiles, but pixel_values holds "
                f"{pixels.shape[1]}. {REMEDY}"
            )
        return row | {"pixel_values": pixels.narrow(1, 0, 1 + down * across)}

    def work(self, row: Row) -> Work:
        (tokens, patches, pairs), tiles = super().work(row), row["pixel_values"].shape[1]
        if tiles == 1:
            return Work(tokens + 1, patches, pairs)
        whole = torch.empty(0, *(count * isqrt(patches) for count in self.grid(row)), device="cpu")
        _, height, width = unpad_image(whole, row["image_sizes"][0].tolist()).shape
        height, width = self.scaled(height, width, patches)
        return Work(tokens + height * (width + 1), tiles * patches, tiles * pairs)  # a newline ends each row

    def scaled(self, height: int, width: int, patches: int) -> tuple[int, int]:
        return height, width

    def example(self, size: int) -> Row:
        shapes = sorted(self.config.image_grid_pinpoints, key=lambda shape: shape[0] * shape[1])
        tokens = (size * self.config.vision_config.patch_size) ** 2
        height, width = next((shape for shape in shapes if shape[0] * shape[1] >= tokens), shapes[-1])
        tiles = 1 + (height // self.tile[1]) * (width // self.tile[2])
        return {"pixel_values": torch.ones(1, tiles, *self.tile), "image_sizes": torch.tensor([[height, width]])}


class OneVisionEncoder(AnyResEncoder):
    """The images of a sample that has several are not tiled, and many tiles are scaled down."""

    arguments = ("pixel_values", "image_sizes", "batch_num_images")
    unused = ("batch_num_images",)

    def columns(self, arguments: dict[str, Any]) -> dict[str, Values]:
        columns = super().columns(arguments)
        count = len(columns["pixel_values"])
        given = integers(arguments, "batch_num_images") if "batch_num_images" in arguments else torch.ones(count).long()
        if given.ndim != 1 or (given < 0).any() or int(given.sum()) != count:
            raise BatchError(f"batch_num_images is {given.tolist()}, but pixel_values has {count} images. {REMEDY}")
        return columns | {"is_tiled": (given == 1).repeat_interleave(given)}

    def grid(self, row: Row) -> tuple[int, int]:
        return super().grid(row) if row["is_tiled"] else (0, 0)

    def scaled(self, height: int, width: int, patches: int) -> tuple[int, int]:
        ratio = sqrt(height * width / (int(self.config.vision_aspect_ratio.removeprefix("anyres_max_")) * patches))
        return (int(height // ratio), int(width // ratio)) if ratio > 1.1 else (height, width)

    def features(self, host: Any, items: list[Item], like: Tensor) -> Any:
        """`batch_num_images` can say of a single image that it is not tiled only if that comes last."""
        order = sorted(range(len(items)), key=lambda at: not items[at].inputs["is_tiled"])
        inputs = self.inputs([items[at] for at in order], like)
        tiled = sum(bool(item.inputs["is_tiled"]) for item in items)
        del inputs["is_tiled"]
        counts = [1] * tiled + [max(len(items) - tiled, 2)]
        features = host.get_image_features(**inputs, batch_num_images=counts, return_dict=True).pooler_output
        return [part for _, part in sorted(zip(order, features, strict=True), key=lambda pair: pair[0])]


class FrameEncoder(TileEncoder):
    """LLaVA-NeXT-Video's frames, each of which is encoded and pooled alone."""

    kinds = (VIDEO,)
    noun = "frame"
    arguments: tuple[str, ...] = ("pixel_values_videos", "image_sizes_videos")
    unused = ("image_sizes_videos",)
    axes = 5

    def rows(self, columns: dict[str, Values]) -> Iterable[Row]:
        return real_tiles(columns)

    def work(self, row: Row) -> Work:
        _, patches, pairs = super().work({"pixel_values": row["pixel_values_videos"]})
        return Work(self.pooled(isqrt(patches)) ** 2, patches, pairs)

    def pooled(self, side: int) -> int:
        return side // self.config.spatial_pool_stride

    def example(self, size: int) -> Row:
        return {"pixel_values_videos": torch.ones(1, min(size, 2), *self.tile)}

    def features(self, host: Any, items: list[Item], like: Tensor) -> Any:
        """Each frame is given as a video."""
        return host.get_video_features(self.inputs(items, like)["pixel_values_videos"], return_dict=True).pooler_output


class OneVisionFrameEncoder(FrameEncoder):
    """A newline follows a video's last frame."""

    def rows(self, columns: dict[str, Values]) -> Iterable[Row]:
        for frames in map(real_tiles, cut(columns)):
            yield from (
                frame | {"newlines": torch.tensor([int(frame is frames[-1])], device="cpu")} for frame in frames
            )

    def work(self, row: Row) -> Work:
        work = super().work(row)
        return work._replace(tokens=work.tokens + int(row["newlines"]))

    def pooled(self, side: int) -> int:
        return ceil(side / 2)

    def features(self, host: Any, items: list[Item], like: Tensor) -> Any:
        frames, parts = super().features(host, items, like), list[Tensor]()
        for item, rows in zip(items, frames, strict=True):
            newlines = int(read(item.inputs["newlines"]))
            parts += [rows[: item.work.tokens - newlines], host.image_newline.to(rows).expand(newlines, -1)]
        return parts
