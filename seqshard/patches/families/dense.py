"""Dense decoders. They differ only in what they do to their logits."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from seqshard.patches.families.base import Family, register


@register(
    *("apertus", "apertus1p5_text", "arcee", "biogpt", "bitnet", "codegen", "ctrl", "cwm", "diffllama", "ernie4_5"),
    *("exaone", "exaone4", "gemma", "glm", "glm4", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "helium"),
    *("hunyuan_v1_dense", "internlm3", "iquestcoder", "jais2", "llama", "ministral", "ministral3", "mistral"),
    *("moshi", "olmo", "olmo2", "olmo3", "persimmon", "phi", "phi3", "qwen2", "qwen3", "seed_oss"),
    *("smollm3", "starcoder2", "youtu"),
)
class Dense(Family):
    """The head's output is the logits."""


@register("nemotron", "stablelm")
class OwnNorms(Family):
    token_wise = ("NemotronLayerNorm1P", "StableLmLayerNormPerHead")


@register("falcon")
class Falcon(Family):
    def layer_output(self, state: Tensor) -> Any:
        return state, None

    def objection(self, config: Any) -> str | None:
        if config.alibi:
            return (
                "Falcon's ALiBi is a dense mask, which seqshard cannot apply across shards. Train it without seqshard."
            )
        return None


@register("opt")
class OPT(Family):
    before_layers = ("project_in",)

    def hole_position(self, arguments: dict[str, Any]) -> int:
        return -1


@register("gemma2", "gemma3_text", "nanochat", "vaultgemma")
class SoftCapped(Family):
    def logit_softcap(self, model: PreTrainedModel) -> float | None:
        return model.config.get_text_config().final_logit_softcapping


@register("granite", "granite_swa", "minicpm3")
class Granite(Family):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return 1 / model.config.get_text_config().logits_scaling


@register("hyperclovax")
class HyperClovaX(Family):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().logits_scaling


@register("cohere", "cohere2")
class Cohere(Family):
    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.logit_scale
