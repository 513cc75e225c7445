"""Qwen4: Gated DeltaNet and sparse attention on several residual streams. Those with experts add n-gram embeddings."""

from typing import Any

from seqshard.patches.families.base import register
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.families.qwen3_vl import Qwen3Encoder
from seqshard.patches.layers.delta_net import DeltaNetFamily
from seqshard.patches.layers.ngram_embedding import NGramEmbeddingFamily
from seqshard.patches.layers.qsa import QSAFamily


@register("qwen4_text")
class Qwen4(DeltaNetFamily, QSAFamily):
    token_wise = ("Qwen4TextGatedResidual", "Qwen4MoeTextGatedResidual", "Qwen4ExpTextGatedResidual")
    multimodal_positions = True

    def streams(self, config: Any) -> tuple[int, ...]:
        return (config.hc_count * config.hidden_size,)


@register("qwen4_moe_text", "qwen4_exp_text")
class Qwen4MoE(Qwen4, NGramEmbeddingFamily):
    router = "TopKRouter"


@register("qwen4")
class Qwen4WithVision(Qwen4, GridFamily):
    """Qwen3.5's vision encoder."""

    encoder_classes = (Qwen3Encoder,)


@register("qwen4_moe", "qwen4_exp")
class Qwen4MoEWithVision(Qwen4MoE, Qwen4WithVision):
    pass
