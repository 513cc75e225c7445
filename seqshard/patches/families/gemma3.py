"""Gemma 3 with its encoder. The tokens of an image attend to each other both ways, as far as `token_type_ids` say."""

from typing import Any, Literal

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import ImageTextFamily


@register("gemma3")
class Gemma3(ImageTextFamily):
    def image_tokens(self, config: Any, patches: int) -> int:
        return config.mm_tokens_per_image

    def block_argument(self, config: Any) -> str:
        return "token_type_ids"

    def block_attention(self, attention: Any) -> Literal["in window"]:
        return "in window"
