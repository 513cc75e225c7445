"""Models that cut an image into tiles of one size, and differ mostly in how many tokens a tile becomes."""

from typing import Any

import torch
from transformers import PreTrainedModel

from seqshard.errors import BatchError
from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import ImageTextFamily
from seqshard.patches.vision.encoder import VisionEncoder
from seqshard.patches.vision.generic import Row, TileEncoder
from seqshard.patches.vision.padded import IdeficsEncoder


@register("internvl", "qianfan_ocr")
class InternVL(ImageTextFamily):
    """A video's frames are among its tiles."""

    def image_tokens(self, config: Any, patches: int) -> int:
        return int(patches * config.downsample_ratio**2)


@register("cohere2_vision")
class CommandVision(ImageTextFamily):
    def image_tokens(self, config: Any, patches: int) -> int:
        return patches // config.downsample_factor**2


@register("aya_vision")
class AyaVision(CommandVision):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().logit_scale


@register("idefics3", "smolvlm")
class Idefics3(ImageTextFamily):
    def image_tokens(self, config: Any, patches: int) -> int:
        return patches // config.scale_factor**2

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return (IdeficsEncoder(config, self.image_tokens),)


@register("idefics2")
class Idefics2(Idefics3):
    def image_tokens(self, config: Any, patches: int) -> int:
        return config.perceiver_config.resampler_n_latents


@register("got_ocr2")
class GotOCR2(ImageTextFamily):
    def image_tokens(self, config: Any, patches: int) -> int:
        return patches // 16  # two convolutions with a stride of 2


@register("deepseek_vl")
class DeepSeekVL(ImageTextFamily):
    pass


@register("janus")
class Janus(ImageTextFamily):
    """It learns to read images, and not to draw them."""

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return (_JanusEncoder(config, self.image_tokens),)


class _JanusEncoder(TileEncoder):
    parts = ("vision_model", "aligner")


@register("deepseek_vl_hybrid")
class DeepSeekVLHybrid(ImageTextFamily):
    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return (_HybridEncoder(config, self.image_tokens),)


class _HybridEncoder(TileEncoder):
    """A second encoder sees the image at a higher resolution."""

    arguments = ("pixel_values", "high_res_pixel_values")

    def example(self, size: int) -> Row:
        side = self.config.high_res_vision_config.image_size
        return super().example(size) | {"high_res_pixel_values": torch.ones(1, 3, side, side)}


@register("aria")
class Aria(ImageTextFamily):
    def image_tokens(self, config: Any, patches: int) -> int:
        return config.projector_patch_to_query_dict[patches]

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return (_AriaEncoder(config, self.image_tokens),)


class _AriaEncoder(TileEncoder):
    """Its projector has queries for a few sizes of tile."""

    arguments = ("pixel_values", "pixel_mask")
    optional = ("pixel_mask",)

    @property
    def tile(self) -> tuple[int, int, int]:
        side = round(min(self.config.projector_patch_to_query_dict) ** 0.5) * self.config.vision_config.patch_size
        return 3, side, side

    def check_size(self, shape: tuple[int, ...]) -> None:
        if self.patches(shape) not in self.config.projector_patch_to_query_dict:
            raise BatchError(f"Aria has no queries for tiles of {list(shape[-2:])}. Use this model's own processor.")
