"""Multimodal models that are trained on text alone: the batch goes straight to the decoder, and media are refused."""

from transformers import PreTrainedModel

from seqshard.patches.families.base import register
from seqshard.patches.families.dense import Granite, HyperClovaX, SoftCapped
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.families.qwen3_5 import Qwen35


@register(
    *("aria", "cohere2_vision", "cosmos3_omni", "deepseek_vl", "deepseek_vl_hybrid", "exaone4_5"),
    *("fuyu", "gemma3", "got_ocr2", "idefics2", "idefics3", "internvl", "janus"),
    *("kimi_k25", "lighton_ocr", "llava", "llava_next", "llava_next_video", "llava_onevision", "llava_onevision1_5"),
    *("mistral3", "moss_transcribe_diarize", "ovis2", "ovis2_5", "pp_chart2table"),
    *("qianfan_ocr", "smolvlm", "unlimited_ocr", "video_llama_3", "video_llava", "vipllava"),
)
class TextOnly(UnbalancedMoE):
    """Their own head has none of the decoder's transforms of the logits, nor its load-balancing loss."""


@register("cosmos3_edge", "glm46v", "glm_ocr", "glmga", "paddleocr_vl")
class LikeQwen2VL(TextOnly):
    splits_at_jumps = False


@register("minicpm_ocr", "minicpmv4_6", "minicpmv4_7")
class AroundQwen35(Qwen35, TextOnly):
    pass


@register("granite_docling")
class AroundGranite(Granite, TextOnly):
    pass


@register("hyperclovax_vision_v2")
class AroundHyperClovaX(HyperClovaX, TextOnly):
    pass


@register("aya_vision")
class AyaVision(TextOnly):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().logit_scale


@register("muse_glimmer", "muse_spark")
class Muse(SoftCapped, TextOnly):
    token_wise = ("MuseSparkResidualGate",)

    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().output_multiplier
