"""LLaVA with its NeXT and OneVision forms, and Mistral 3. They take whichever decoder their config names."""

from typing import Any

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import ImageTextFamily
from seqshard.patches.vision.anyres import AnyResEncoder, FrameEncoder, OneVisionEncoder, OneVisionFrameEncoder
from seqshard.patches.vision.encoder import VisionEncoder
from seqshard.patches.vision.generic import TileEncoder
from seqshard.patches.vision.pixtral import PixtralEncoder

_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


@register("llava", "vipllava")
class LLaVA(ImageTextFamily):
    """Around an encoder that seqshard does not know, it trains on text only."""

    tile_encoders: tuple[type[TileEncoder], ...] = (TileEncoder,)

    def image_tokens(self, config: Any, patches: int) -> int:
        drops_first = getattr(config, "vision_feature_select_strategy", "default") == "default"
        return patches + _CLASS_TOKENS[config.vision_config.model_type] - drops_first

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        if config.vision_config.model_type in _CLASS_TOKENS:
            return tuple(encoder(config, self.image_tokens) for encoder in self.tile_encoders)
        return (
            (PixtralEncoder(config),)
            if (config.model_type, config.vision_config.model_type) == ("llava", "pixtral")
            else ()
        )


@register("llava_next")
class LLaVANext(LLaVA):
    tile_encoders = (AnyResEncoder,)


@register("llava_next_video")
class LLaVANextVideo(LLaVA):
    tile_encoders = (AnyResEncoder, FrameEncoder)


@register("llava_onevision")
class LLaVAOneVision(LLaVA):
    tile_encoders = (OneVisionEncoder, OneVisionFrameEncoder)


@register("lighton_ocr", "mistral3")
class Mistral3(ImageTextFamily):
    encoder_classes = (PixtralEncoder,)
