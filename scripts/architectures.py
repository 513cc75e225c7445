"""A config for each causal and image-text architecture of the installed transformers."""

from copy import deepcopy
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from seqshard.verification.shrinking import on_meta

MODEL_TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)


_HEAD = {"head_dim": 128}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HALF_ROTATED = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_SIGLIP = {"model_type": "siglip_vision_model"}
# Checkpoints always set these, and the class's defaults build no model that runs.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": _SIGLIP},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": _EXPERTS,
    "glm4_moe": _HEAD,
    "glm4v_moe": {"text_config": _HEAD},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 8, "moe_topk": 2},
    "hunyuan_vl": {"text_config": _HEAD},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
}


def default_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **deepcopy(_COMPLETIONS.get(model_type, {})))
    rope = vars(config.get_text_config()).get("rope_parameters")
    if config.get_text_config() is config and "qwen3" not in model_type or rope is None or "mrope_section" in rope:
        return config
    # Checkpoints also say how many frequencies each axis of a multimodal position has.
    for module in on_meta(config).get_decoder().modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            share, rest = divmod(len(module.inv_freq), 3)
            rope["mrope_section"] = [share + rest, share, share]
    return config


def with_options_on(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """With the window and the soft caps that the class has, if its defaults leave any of them off."""
    text = (config := deepcopy(config)).get_text_config()
    before = text.to_dict()
    for name, value in {"sliding_window": 5, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 3.0}.items():
        if name in before and not before[name]:
            setattr(text, name, value)
    if "use_sliding_window" in before:
        text.use_sliding_window = True
    if "sliding_window" in before and set(before.get("layer_types") or ()) == {"full_attention"}:
        text.layer_types = ["sliding_attention", *text.layer_types[1:]]
    return None if text.to_dict() == before else config
