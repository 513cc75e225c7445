"""Qwen2-VL and Qwen2.5-VL."""

from torch import Tensor
from transformers.vision_utils import get_vision_window_index

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.vision.encoder import Work
from seqshard.patches.vision.generic import Row
from seqshard.patches.vision.grid import GridEncoder


class Qwen2Encoder(GridEncoder):
    @property
    def width(self) -> int:
        """Its `hidden_size` is the width of its output."""
        return self.config.vision_config.embed_dim


@register("qwen2_vl")
class Qwen2VL(GridFamily):
    encoder_classes = (Qwen2Encoder,)
    splits_at_jumps = False


class Qwen25Encoder(GridEncoder):
    """A video's positions follow its frame rate, and most of the blocks attend within windows."""

    video_settings: tuple[str, ...] = ("second_per_grid_ts",)
    arguments = (*GridEncoder.arguments, *video_settings)

    def work(self, row: Row) -> Work:
        encoder, (tokens, patches, _) = self.config.vision_config, super().work(row)
        window = min((encoder.window_size // encoder.patch_size) ** 2, patches)
        full_share = len(encoder.fullatt_block_indexes) / encoder.depth
        return Work(tokens, patches, patches * (window + full_share * (patches - window)))

    def tables(self, grid: Tensor) -> dict[str, Tensor]:
        encoder = self.config.vision_config
        order, offsets = get_vision_window_index(grid, self.merge, encoder.window_size, encoder.patch_size)
        return {**super().tables(grid), "window_index": order, "cu_window_seqlens": offsets}


@register("qwen2_5_vl")
class Qwen25VL(GridFamily):
    encoder_classes = (Qwen25Encoder,)
    splits_at_jumps = False
