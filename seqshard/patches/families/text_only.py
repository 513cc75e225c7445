"""Multimodal models that are trained on text alone: the batch goes straight to the decoder, and media are refused."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from seqshard.patches.families.base import register
from seqshard.patches.families.dense import Cohere, Granite, SoftCapped
from seqshard.patches.families.moe import MoE, UnbalancedMoE
from seqshard.patches.families.qwen3_5 import Qwen35


@register(
    *("apertus1p5", "deepseek_ocr2", "emu3", "emu3_text_model", "fuyu", "molmo2", "molmo3", "moss_transcribe_diarize"),
    *("ovis2", "ovis2_5", "pp_chart2table", "step3p7", "unlimited_ocr", "video_llama_3", "video_llava"),
)
class TextOnly(UnbalancedMoE):
    """Their own head has none of the decoder's transforms of the logits, nor its load-balancing loss."""


@register("cosmos3_edge", "hunyuan_vl", "paddleocr_vl")
class LikeQwen2VL(TextOnly):
    splits_at_jumps = False


class HiddenDecoder(TextOnly):
    """The language model's `base_model_prefix` is wrong, so `get_decoder` gives that model with its head."""

    def decoder(self, model: PreTrainedModel) -> nn.Module:
        found = model.get_decoder()
        return getattr(found, "model", found)


@register("mllama", "mllama_text_model")
class Mllama(HiddenDecoder):
    idle = ("MllamaCrossAttentionDecoderLayer",)


@register("phi4_multimodal")
class Phi4Multimodal(TextOnly):
    idle = ("image_embed", "audio_embed")

    def split_obstacle(self, config: Any) -> str:
        return "Its decoder holds the encoders, which take both the token ids and their embeddings"


@register("ernie4_5_vl_moe")
class ErnieVL(MoE):
    splits_at_jumps = False
    idle = ("vision_moe",)
    token_wise = ("Ernie4_5_VLMoeMoeStatics",)


@register("cohere_compass", "cohere_compass_text")
class CohereCompass(Cohere):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return 1.0 if model.logit_scale is None else model.logit_scale


@register("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")
class AroundQwen35(Qwen35, TextOnly):
    pass


@register("granite4_vision", "granite_docling")
class AroundGranite(Granite, TextOnly):
    pass


@register("muse_spark")
class Muse(SoftCapped, TextOnly):
    token_wise = ("MuseSparkResidualGate",)

    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().output_multiplier
