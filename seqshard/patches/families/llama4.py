"""Llama 4, on text alone: chunked attention, and between those layers full attention without rotary positions."""

from collections.abc import Callable
from typing import Any

from torch import nn

from seqshard.patches.families.base import register
from seqshard.patches.families.text_only import HiddenDecoder
from seqshard.patches.layers.llama4 import experts_forward, moe_forward, tuned_attention_forward

_FORWARDS: dict[str, Callable[..., Any]] = {
    "Llama4TextMoe": moe_forward,
    "Llama4TextExperts": experts_forward,
    "SequentialLlama4TextExperts": experts_forward,
}


@register("llama4", "llama4_text")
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
        return logits, scores, logits.detach().topk(layer.feed_forward.top_k).indices
