"""Llama 4: chunked attention, and between those layers full attention without rotary positions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import ImageTextFamily
from seqshard.patches.families.text_only import HiddenDecoder
from seqshard.patches.layers.llama4 import experts_forward, moe_forward, tuned_attention_forward
from seqshard.patches.vision.encoder import Item, VisionEncoder
from seqshard.patches.vision.generic import TileEncoder

_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": moe_forward,
    "Llama4TextExperts": experts_forward,
    "SequentialLlama4TextExperts": experts_forward,
}


@register("llama4_text")
class Llama4(HiddenDecoder):
    def mask_chunk(self, attention: Any) -> int | None:
        is_chunked = attention.config.layer_types[attention.layer_idx] == "chunked_attention"
        return attention.config.attention_chunk_size if is_chunked else None

    def module_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        if vars(module).get("attn_temperature_tuning") and not module.use_rope:
            return tuned_attention_forward
        return _FORWARDS.get(type(module).__name__.removeprefix("FSDP"))

    def routing(self, layer: Any, result: Any) -> Any:
        scores, logits = result
        return logits, scores, scores.detach().topk(layer.feed_forward.top_k).indices


class _Llama4Encoder(TileEncoder):
    parts = ("vision_model", "multi_modal_projector")

    def features(self, host: Any, items: list[Item], like: Tensor) -> Tensor:
        """In transformers 5.17, `get_image_features` stops before the projector."""
        states = host.vision_model(**self.inputs(items, like), return_dict=True).last_hidden_state
        return host.multi_modal_projector(states)


@register("llama4")
class Llama4WithVision(ImageTextFamily, Llama4):
    def image_tokens(self, config: Any, patches: int) -> int:
        return int(patches * config.vision_config.pixel_shuffle_ratio**2)

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return (_Llama4Encoder(config, self.image_tokens),)
