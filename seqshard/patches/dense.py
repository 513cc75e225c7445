"""Dense decoders. They differ only in what they do to their logits."""

from transformers import PreTrainedModel

from seqshard.patches.family import Family, register


@register(
    "apertus",
    "arcee",
    "cwm",
    "ernie4_5",
    "exaone4",
    "gemma",
    "glm",
    "glm4",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "helium",
    "llama",
    "ministral",
    "ministral3",
    "mistral",
    "olmo",
    "olmo2",
    "olmo3",
    "opt",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "seed_oss",
    "smollm3",
    "starcoder2",
)
class Dense(Family):
    """The head's output is the logits."""

    before_layers = ("project_in",)  # OPT's


@register("gemma2", "gemma3_text", "vaultgemma")
class Gemma(Family):
    def logit_softcap(self, model: PreTrainedModel) -> float | None:
        return model.config.final_logit_softcapping


@register("gemma3")
class Gemma3WithVision(Family):
    """Gemma 3 from 4B up, on text alone. Unlike the text-only class, it never caps its logits."""


@register("granite")
class Granite(Family):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return 1 / model.config.logits_scaling


@register("cohere", "cohere2")
class Cohere(Family):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.logit_scale
