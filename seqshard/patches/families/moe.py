"""Mixtures of experts. Each token is routed alone, so only the load-balancing loss needs other ranks."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.patches.families.base import Family, RouterSizes, register
from seqshard.patches.families.dense import Cohere, Granite, SoftCapped


@register("ernie4_5_moe", "flex_olmo", "flint", "gpt_oss", "laguna", "mellum", "minimax_m2", "mixtral", "qwen3_moe")
class MoE(Family):
    router = "Router"
    routing_biases: tuple[str, ...] = ("e_score_correction_bias", "expert_bias")
    token_wise: tuple[str, ...] = ("Ernie4_5_MoeStatics",)


@register(
    *("afmoe", "aria_text", "axk1", "deepseek_v2", "deepseek_v3", "dots1", "exaone_moe", "glm4_moe", "glm4_moe_lite"),
    *("hy_v3", "kolibri1", "mimo_v2_flash", "minicpm5_moe", "mistral4", "param2moe", "sarvam_mla"),
    *("sarvam_moe", "solar_open"),
)
class UnbalancedMoE(MoE):
    """The stock loss has no load-balancing term. Most of these balance their experts by a bias outside the gradient."""

    def balance_coefficient(self, model: PreTrainedModel) -> float:
        return 0.0


@register("longcat_flash")
class LongCat(UnbalancedMoE):
    def router_sizes(self, config: Any) -> RouterSizes:
        return super().router_sizes(config)._replace(empty=config.zero_expert_num or 0)


@register("ergo")
class Ergo(UnbalancedMoE):
    token_wise = ("ErgoLinearWithFP32Output", "ErgoResidualGate", "ErgoSharedExpert")

    def is_never_packed(self, name: str) -> bool:
        return name.endswith(".o_proj")  # a layer casts its states to that weight's dtype


@register("dbrx")
class DBRX(MoE):
    token_wise = ("DbrxExpertGLU", "DbrxFFN")

    def module_forward(self, module: nn.Module) -> None:
        if type(module).__name__ == "DbrxExperts" and hasattr(module.mlp, "parameter_name"):
            raise UnsupportedModelError(
                "PEFT cannot adapt DBRX's experts, even in the stock model, which reads their weights past the "
                "adapter. Take w1, v1 and w2 out of target_parameters."
            )

    def routing(self, layer: Any, result: Any) -> Any:
        return result, *layer.ffn.route_tokens_to_experts(result.detach())

    def router_sizes(self, config: Any) -> RouterSizes:
        return RouterSizes(config.ffn_config.moe_top_k, config.ffn_config.moe_num_experts)

    def choosers(self, layer: Any) -> list[tuple[nn.Module, str]]:
        return [(layer.ffn, "route_tokens_to_experts")]


@register("olmoe")
class OLMoE(MoE):
    def objection(self, config: Any) -> str | None:
        if getattr(config, "sliding_window", None):
            return "OLMoE applies config.sliding_window with flash attention only, and has no window. Set it to None."
        return None


@register("qwen2_moe")
class Qwen2MoE(MoE):
    def mask_window(self, attention: Any) -> int | None:
        return getattr(attention, "sliding_window", None)


@register("phimoe")
class PhiMoE(MoE):
    replay_obstacle = "In training its router samples the experts, and weights them by how it drew them"

    def mask_window(self, attention: Any) -> int | None:
        return attention.config.sliding_window


@register("granitemoe", "granitemoe_swa", "granitemoeshared")
class GraniteMoE(Granite, MoE):
    pass


@register("cohere2_moe")
class CohereMoE(Cohere, UnbalancedMoE):
    pass


@register("beam")
class SoftCappedMoE(SoftCapped, UnbalancedMoE):
    pass


@register("hunyuan_v1_moe")
class HunYuanMoE(UnbalancedMoE):
    router = "MoEV1Gate"
