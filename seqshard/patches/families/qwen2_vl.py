"""Qwen2-VL and Qwen2.5-VL."""

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.vision_utils import get_vision_window_index

from seqshard.patches.families.base import VisionFamily, block_cost, register


@register("qwen2_vl")
class Qwen2VL(VisionFamily):
    """Its vision encoder's `hidden_size` is the width of its output, and `embed_dim` that of its blocks."""

    splits_at_jumps = False

    def frame_cost(self, encoder_config: PreTrainedConfig, patches: int) -> float:
        return block_cost(patches, encoder_config.embed_dim, keys=patches)


@register("qwen2_5_vl")
class Qwen25VL(VisionFamily):
    """A video's positions follow its frame rate, and most of the encoder's blocks attend within windows."""

    video_settings = ("second_per_grid_ts",)
    splits_at_jumps = False

    def frame_cost(self, encoder_config: PreTrainedConfig, patches: int) -> float:
        window = min((encoder_config.window_size // encoder_config.patch_size) ** 2, patches)
        full_share = len(encoder_config.fullatt_block_indexes) / encoder_config.depth
        return block_cost(patches, encoder_config.hidden_size, keys=window + full_share * (patches - window))

    def encoder_tables(self, encoder_config: PreTrainedConfig, grid: Tensor) -> dict[str, Tensor]:
        sizes = encoder_config.spatial_merge_size, encoder_config.window_size, encoder_config.patch_size
        order, offsets = get_vision_window_index(grid, *sizes)
        return {**super().encoder_tables(encoder_config, grid), "window_index": order, "cu_window_seqlens": offsets}
