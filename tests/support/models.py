"""Tiny random models of the real classes."""

import copy
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.vision import ALL_VISION_TYPES, tiny_vision_config

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 67
# The model types that `tiny` builds. The others are shrunk and checked by `seqshard verify`.
CORE_TYPES = (
    *("apertus", "arcee", "cohere", "cohere2", "cwm", "deepseek_v3", "deepseek_v4", "ernie4_5", "exaone4", "gemma"),
    *("gemma2", "gemma3", "gemma3_text", "glm", "glm4", "glm4v", "glm4v_moe", "gpt2", "gpt_bigcode", "gpt_neox"),
    *("gpt_oss", "granite", "helium", "llama", "ministral", "ministral3", "mistral", "mixtral", "olmo", "olmo2"),
    *("olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_5_vl", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "seed_oss"),
    *("smollm3", "starcoder2", "vaultgemma"),
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Set where the class has them, to values at which a mistake shows.
_IF_PRESENT = {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "sliding_window": 5,
    "use_sliding_window": True,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "query_pre_attn_scalar": 5,
    "logit_scale": 0.6,
    "logits_scaling": 1.7,
    "embedding_multiplier": 1.3,
    "residual_multiplier": 0.8,
    "attention_multiplier": 0.4,
    "word_embed_proj_dim": 32,
    "ffn_dim": 40,
}
# The reference follows the config's flag, so every comparison of these models includes the load-balancing loss.
_ROUTING = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.7}
_QWEN_EXPERTS = {**_ROUTING, "num_experts": 6, "moe_intermediate_size": 16}
_GROUPED_EXPERTS = {
    **_ROUTING,
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_DELTA_NET_WITH_EXPERTS = {**_DELTA_NET, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 16}
_THREE_AXES = {
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 2, 2]},
}
MOE_TYPES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "qwen3_vl_moe", "glm4v_moe")
HYBRID_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen3_5", "qwen3_5_moe")
SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
# With every expert and block chosen, rounding flips no choice. A flip is a far larger error, in either model by chance.
V4_WITHOUT_CHOICES = {"num_hidden_layers": 2, "layer_types": [HEAVY, SPARSE], "n_routed_experts": 2, "index_topk": 64}
_BY_TYPE = {
    "deepseek_v3": {
        **_GROUPED_EXPERTS,
        "num_key_value_heads": 6,
        "q_lora_rank": 16,
        "kv_lora_rank": 12,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
    },
    "deepseek_v4": {
        **_ROUTING,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, SPARSE, HEAVY, SPARSE],
        "mlp_layer_types": ["hash_moe", "moe", "hash_moe", "moe"],
        "compress_rates": {SPARSE: 2, HEAVY: 6},
        "n_routed_experts": 6,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.5,
        "rope_theta": 20.0,
        "compress_rope_theta": 50.0,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 12,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 3,
        "index_topk": 2,
        "index_head_dim": 8,
        # With few heads, ReLU would leave blocks tied at 0, among which the stock model chooses arbitrarily.
        "index_n_heads": 16,
    },
    "glm4v_moe": _GROUPED_EXPERTS,
    "gpt_oss": {**_ROUTING, "num_local_experts": 6, "max_position_embeddings": 131072},
    "mixtral": {**_ROUTING, "num_local_experts": 6},
    "qwen3_5": _DELTA_NET,
    "qwen3_5_moe": _DELTA_NET_WITH_EXPERTS,
    "qwen3_5_moe_text": {**_DELTA_NET_WITH_EXPERTS, **_THREE_AXES},
    "qwen3_5_text": {**_DELTA_NET, **_THREE_AXES},
    "qwen3_moe": {**_QWEN_EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_next": _DELTA_NET_WITH_EXPERTS,
    "qwen3_vl_moe": _QWEN_EXPERTS,
    "glm": {"partial_rotary_factor": 0.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 16.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.3,
        }
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def tiny_config(model_type, **overrides):
    overrides = copy.deepcopy({**_BY_TYPE.get(model_type, {}), **overrides})
    if model_type in ALL_VISION_TYPES:
        return tiny_vision_config(model_type, **overrides)
    if model_type == "gemma3":
        text = tiny_config("gemma3_text", **overrides).to_dict()
        return AutoConfig.for_model(model_type, text_config=text, vision_config=_VISION, mm_tokens_per_image=4)
    defaults = AutoConfig.for_model(model_type).to_dict()
    settings = {**_SIZES, **{name: value for name, value in _IF_PRESENT.items() if name in defaults}}
    settings |= {name: 0.0 for name in defaults if "drop" in name and isinstance(defaults[name], float)}
    if "layer_types" in defaults and "sliding_window" in defaults:
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    return AutoConfig.for_model(model_type, **{**settings, **overrides})


def auto_class(model_type):
    return AutoModelForImageTextToText if model_type in ALL_VISION_TYPES else AutoModelForCausalLM


def tiny(model_type="llama", **overrides):
    """Its weights are large, or a leak between documents would hide under the tolerance."""
    model = auto_class(model_type).from_config(
        tiny_config(model_type, **overrides), attn_implementation="eager", dtype=torch.float32
    )
    return randomise(model).train()


model_of = cache(tiny)


def with_lora(model, task_type="CAUSAL_LM", **settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type=task_type, r=4, lora_alpha=12, **settings)
    return randomise(get_peft_model(model, config), only="lora_")


@torch.no_grad()
def randomise(model, only=""):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if only in name:
            noise = torch.randn(parameter.shape, generator=generator) * 0.15
            is_gain = parameter.ndim == 1 and bool((parameter == 1).all())
            parameter.copy_(noise + is_gain)
            if name.endswith("A_log"):
                # Some heads must remember for hundreds of tokens, or a state lost at a shard's edge would not show.
                parameter += torch.linspace(-6, 1, len(parameter))
    for name, buffer in model.named_buffers():
        if only in name and name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.15)
        if only in name and name.endswith("tid2eid"):
            experts = model.get_submodule(name.removesuffix(".tid2eid")).num_experts
            buffer.copy_(torch.rand(len(buffer), experts, generator=generator).topk(buffer.shape[1]).indices)
    return model
