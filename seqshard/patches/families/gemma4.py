"""Gemma 4 with images and video, and Gemma 3n on text alone."""

from typing import Any, Literal

from torch import Tensor

from seqshard.errors import BatchError
from seqshard.patches.families.base import VisionFamily, register
from seqshard.patches.families.moe import SoftCappedMoE
from seqshard.patches.vision.encoder import KINDS_ARGUMENT, PIXELS, VisionEncoder
from seqshard.patches.vision.padded import Gemma4Encoder, Gemma4FrameEncoder


@register("gemma4_text", "gemma4_unified_text")
class Gemma4(SoftCappedMoE):
    def layers_share_keys(self, config: Any) -> bool:
        return bool(getattr(config, "num_kv_shared_layers", 0))

    def split_obstacle(self, config: Any) -> str | None:
        if self.layers_share_keys(config):
            return "Its last layers use the keys and values of earlier ones"
        if getattr(config, "hidden_size_per_layer_input", 0):
            return "Each of its layers reads embeddings of its own"
        return None


@register("gemma4")
class Gemma4WithVision(VisionFamily, Gemma4):
    """In its sliding layers, the tokens of an image or frame may attend to each other both ways."""

    encoder_parts: tuple[str, ...] = ("vision_tower", "embed_vision")

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        if config.vision_config is None:
            return ()
        return Gemma4Encoder(config, self.encoder_parts), Gemma4FrameEncoder(config, self.encoder_parts)

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        has_pixels = not arguments.keys().isdisjoint(PIXELS.values())
        if has_pixels and "inputs_embeds" in arguments and getattr(config, "hidden_size_per_layer_input", None):
            raise BatchError("Each layer of this model embeds the ids. With images, pass input_ids, not inputs_embeds.")

    def embedded_ids(self, config: Any, ids: Tensor) -> Tensor:
        is_placeholder = (
            (ids == config.image_token_id) | (ids == config.video_token_id) | (ids == config.audio_token_id)
        )
        return ids.masked_fill(is_placeholder, config.text_config.pad_token_id)

    def inputs_from_ids(self, host: Any, ids: Tensor) -> dict[str, Any]:
        if not getattr(host.config.text_config, "hidden_size_per_layer_input", 0):
            return {}
        return {"per_layer_inputs": host.language_model.get_per_layer_inputs(ids, None)}

    def block_argument(self, config: Any) -> str | None:
        return KINDS_ARGUMENT if config.text_config.use_bidirectional_attention == "vision" else None

    def block_attention(self, attention: Any) -> Literal["in window", "whole"] | None:
        return "in window" if attention.is_sliding else None


@register("gemma4_unified")
class Gemma4Unified(Gemma4WithVision):
    """It embeds patches without an encoder, and all its layers attend within an image."""

    encoder_parts = ("embed_vision",)

    def block_attention(self, attention: Any) -> Literal["whole"]:
        return "whole"


@register("gemma3n_text")
class Gemma3n(Gemma4):
    token_wise = ("Gemma3nTextAltUp",)

    def is_never_packed(self, name: str) -> bool:
        return name.endswith("_coefs")  # AltUp clamps these weights
