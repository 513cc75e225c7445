"""Mixtures of experts. Each token is routed alone, so only the balance loss needs other ranks."""

from transformers import PreTrainedModel

from seqshard.patches.family import Family, register


@register("gpt_oss", "mixtral", "qwen3_moe")
class MoE(Family):
    router = "TopKRouter"


@register("deepseek_v3")
class DeepSeekV3(Family):
    """It balances its experts by a bias outside the gradient, and the stock loss has no term for it."""

    router = "TopkRouter"

    def balance_coefficient(self, model: PreTrainedModel) -> float:
        return 0.0
