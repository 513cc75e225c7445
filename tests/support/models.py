"""Tiny random models of the real classes."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.vision import VISION_TYPES, tiny_vision_config

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 67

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
_BY_TYPE = {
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
    if model_type in VISION_TYPES:
        return tiny_vision_config(model_type, **overrides)
    if model_type == "gemma3":
        text = tiny_config("gemma3_text", **overrides).to_dict()
        return AutoConfig.for_model(model_type, text_config=text, vision_config=_VISION)
    defaults = AutoConfig.for_model(model_type).to_dict()
    settings = {**_SIZES, **{name: value for name, value in _IF_PRESENT.items() if name in defaults}}
    settings |= {name: 0.0 for name in defaults if "drop" in name and isinstance(defaults[name], float)}
    if "layer_types" in defaults and "sliding_window" in defaults:
        settings["layer_types"] = ["sliding_attention", "full_attention"]
    return AutoConfig.for_model(model_type, **{**settings, **_BY_TYPE.get(model_type, {}), **overrides})


def tiny(model_type="llama", **overrides):
    """Its weights are large, or a leak between documents would hide under the tolerance."""
    auto_class = AutoModelForImageTextToText if model_type in VISION_TYPES else AutoModelForCausalLM
    model = auto_class.from_config(
        tiny_config(model_type, **overrides), attn_implementation="eager", dtype=torch.float32
    )
    return randomise(model).train()


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, **settings)
    return randomise(get_peft_model(model, config), only="lora_")


@torch.no_grad()
def randomise(model, only=""):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if only in name:
            noise = torch.randn(parameter.shape, generator=generator) * 0.15
            is_gain = parameter.ndim == 1 and bool((parameter == 1).all())
            parameter.copy_(noise + is_gain)
    return model
