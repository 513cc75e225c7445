"""A config for each causal and image-text architecture of the installed transformers, and its check."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from seqshard.recipe.schema import ModelSection
from seqshard.verification.compare import summary
from seqshard.verification.ranks import Ranks
from seqshard.verification.subject import Subject
from seqshard.verification.tiny import decoder_on_meta
from seqshard.verification.verdict import Verdict
from seqshard.verification.verify import check, expert_counts

MODEL_TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
SP = 3
EP = 2
"""Checked apart, at sp=2: few models have a number of experts that `SP` divides."""
PAGE = Path(__file__).parent.parent / "docs/support.md"

_HEAD = {"head_dim": 128}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}


def _layers(*kinds: str) -> dict[str, Any]:
    return {"num_hidden_layers": len(kinds), "layer_types": [f"{kind}_attention" for kind in kinds]}


_MINIMAX_M3 = {**_layers("full", "indexed"), "mlp_layer_types": ["dense", "sparse"]}
_QWEN4 = {**_layers("linear", "indexed"), "partial_rotary_factor": 0.25}
_QWEN4_MOE = {**_QWEN4, **_layers("linear", "linear", "indexed"), "ple_layer_ids": [2], "eos_token_id": 248044}
_QWEN4_EXP = {**_QWEN4_MOE, "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_QWEN4_EXP |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_SHARED_CHOICE = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "first_k_dense_replace": 1}
_GLM5_NEXT = {**_layers("linear", "indexed", "indexed"), "indexer_types": ["full", "full", "shared"]}
_GLM5_NEXT |= {"mlp_layer_types": ["dense", "sparse", "sparse"]}
_MISTRAL_LARGE4 = {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "full"]}
_MISTRAL_LARGE4 |= {"kv_source_layers": [0, 0, 0, 3]}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
_COMPASS = _layers("sliding", "full")
_COMPASS |= {"rope_parameters": {"sliding_attention": _COMPASS_ROPE, "full_attention": None}}
_DEEPSEEK_OCR2 = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse"]}
_APERTUS_CODES = {"codebook_size": 8}
_ERNIE_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [22, 22, 20]}
_GEMMA3N = {**_layers("sliding", "full", "sliding", "full"), "num_kv_shared_layers": 2}
_GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_STEP3 = {**_layers("full", "sliding"), "sliding_window": 512, "mlp_layer_types": ["dense", "sparse"]}
_SIGLIP = {"model_type": "siglip_vision_model"}
# Checkpoints set these. The class's defaults build no model that runs, or one that lacks a kind of layer.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "apertus1p5": {"vision_config": _APERTUS_CODES, "audio_config": _APERTUS_CODES}
    | {"image_token_offset": 280, "audio_token_offset": 288},
    "aya_vision": {"vision_config": _SIGLIP},
    "bailing_hybrid": {"layer_group_size": 3, "first_k_dense_replace": 1},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _DEEPSEEK_OCR2},
    "deepseek_v2": _EXPERTS,
    "deepseek_v32": {"first_k_dense_replace": 1},
    "dots1": _EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": _ERNIE_ROPE}},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "gemma3n_text": _GEMMA3N,
    "glm4_moe": _HEAD,
    "glm4v_moe": {"text_config": _HEAD},
    "glm5_next": {"text_config": _GLM5_NEXT},
    "glm_moe_dsa": _SHARED_CHOICE,
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {**_layers("linear", "full"), "num_key_value_heads": 8},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 8, "moe_topk": 2},
    "hunyuan_vl": {"text_config": _HEAD},
    "janus": {"vision_config": {"projection_dim": 4096}},
    "kimi_linear": _layers("linear", "linear", "full"),
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_vl": {"text_config": {"model_type": "lfm2", "full_attn_idxs": [1]}},
    "minimax_m3_vl": {"text_config": _MINIMAX_M3},
    "minimax_m3_vl_text": _MINIMAX_M3,
    "ministral": _HEAD,
    "mistral_large4": {"text_config": _MISTRAL_LARGE4},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}, "image_token_id": 18},
    "olmo_hybrid": _layers("linear", "full"),
    "ovis2": {"hidden_size": 4096, "vocab_size": 151936},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen3_omni_moe_thinker": {"text_config": _HEAD, "audio_config": {"output_dim": 2048}}
    | {"vision_start_token_id": 151652},
    "qwen4": {"text_config": _QWEN4},
    "qwen4_exp": {"text_config": _QWEN4_EXP},
    "qwen4_exp_text": _QWEN4_EXP,
    "qwen4_moe": {"text_config": _QWEN4_MOE},
    "qwen4_moe_text": _QWEN4_MOE,
    "qwen4_text": _QWEN4,
    "reformer": {"is_decoder": True},
    "step3p7": {"text_config": _STEP3},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
}
_EVEN_EXPERTS = {"flex_olmo": {"num_experts": 8}}
_EP_NOTE = re.compile(r"(?:^|; )(?:([\w ]+) with )?ep$")
_SCALE = re.compile(r"(_multiplier|_scale|logits_scaling|scaling_factor)$")
_SHARED_KEYS = {"shared keys": {"num_kv_shared_layers": 12}}
_BIDIRECTIONAL = {"bidirectional images": {"use_bidirectional_attention": "vision"}}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 4096}
_LONG_ROPE |= {"short_factor": [1.5] * 64, "long_factor": [4.0] * 64}
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "bailing_hybrid": {"an unbounded gate": {"kda_safe_gate": False}},
    "falcon": {"grouped queries": {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 2}},
    "falcon_h1": {
        "a gated norm": {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2}
        | {"ssm_multipliers": [0.7, 1.2, 0.8, 1.4, 0.6], "mlp_multipliers": [0.8, 1.3]}
    },
    "glm5_next_text": {"an unbounded gate": {"linear_lower_bound": None}},
    "gemma4": _BIDIRECTIONAL,
    "gemma4_unified": _BIDIRECTIONAL,
    "gemma4_text": {
        **_SHARED_KEYS,
        "experts": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    },
    "gemma4_unified_text": _SHARED_KEYS,
    "granitemoehybrid": {"RoPE and no experts": {"position_embedding_type": "rope", "num_local_experts": 0}},
    "lfm2": {"biases": {"conv_bias": True}},
    "lfm3": {"no gate or second norms": {"use_attention_gate": False, "use_sandwich_norm": False}},
    "minimax_m3_vl_text": {"two local blocks": {"index_local_blocks": 2}},
    "nemotron_h": {"latent experts": {"moe_latent_size": 32}},
    "olmo_hybrid": {"positive eigenvalues": {"linear_allow_neg_eigval": False}},
    "phimoe": {"LongRoPE": {"rope_parameters": _LONG_ROPE | {"short_mscale": 1.1, "long_mscale": 1.4}}},
    "qwen4_moe_text": {"4-grams": {"ngram_size": 4, "ple_layer_ids": [1, 2]}},
    "qwen4_text": {"biases and a sigmoid gate": {"attention_bias": True, "output_gate_type": "sigmoid"}},
    "stablelm": {"a norm for each head": {"qk_layernorm": True, "use_parallel_residual": True}},
    "zamba2": {"adapters and RoPE": {"use_shared_attention_adapter": True, "use_mem_rope": True}},
    "zaya": {
        "biases and longer convolutions": {"attention_bias": True, "cca_time0": 3, "cca_time1": 3}
        | {"num_hidden_layers": 2, "layer_types": ["hybrid", "hybrid_sliding"], "sliding_window": 5}
    },
}


def _verdict(model_type: str, config: PreTrainedConfig, ranks: Ranks) -> Verdict:
    return check(Subject(config, ModelSection(name=model_type), length=48), ranks)


def verdicts_of(model_type: str, ranks: Ranks) -> dict[str, Verdict]:
    """By variant. The first, "", is for the class's defaults, and others follow only if that is exact."""
    try:
        config = default_config(model_type)
    except Exception as error:
        return {"": Verdict("not checkable", f"The stock model cannot be built from this config ({summary(error)}).")}
    first = _verdict(model_type, config, ranks)
    others = variants(config) if first else {}
    return {"": first} | {name: _verdict(model_type, one, ranks) for name, one in others.items()}


def ep_verdict_of(model_type: str, ranks: Ranks) -> Verdict | None:
    """The first that is not exact, of the defaults and the variants of the experts. None without experts."""
    config, verdict = _changed(default_config(model_type), _EVEN_EXPERTS.get(model_type, {})), None
    for one in (config, *(one for name, one in variants(config).items() if "experts" in name)):
        if expert_counts(one) and not (verdict := _verdict(model_type, one, ranks)):
            break
    return verdict


def status_of(verdicts: dict[str, Verdict]) -> str:
    return "mismatch" if any(one.status == "mismatch" for one in verdicts.values()) else verdicts[""].status


class Row(NamedTuple):
    """What the support table says of a model type. The heading is its family, or the reason why it is not exact."""

    status: str
    heading: str
    note: str

    @property
    def media(self) -> tuple[str, ...]:
        """Those that an exact type takes, and was checked with."""
        return tuple(re.findall(r"\b(?:image|video|audio)\b", self.heading.partition(" (")[2]))

    @property
    def ep_status(self) -> str | None:
        """None for a type without routed experts."""
        found = _EP_NOTE.search(self.note)
        return found and (found[1] or "exact")

    def with_ep(self, status: str | None) -> "Row":
        own = "ep" if status == "exact" else status and f"{status} with ep"
        return self._replace(note="; ".join(filter(None, [_EP_NOTE.sub("", self.note), own])))


def listed_rows() -> dict[str, Row]:
    return {
        model_type: Row(section.partition("\n")[0].lower(), heading, note)
        for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]
        for heading, entries in re.findall(r"^- \*\*(.*):\*\* (.*)", section, re.MULTILINE)
        for model_type, note in re.findall(r"`([\w.-]+)`(?: \((.*?)\))?", entries)
    }


def default_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **deepcopy(_COMPLETIONS.get(model_type, {})))
    rope = vars(config.get_text_config()).get("rope_parameters")
    may_have_axes = config.get_text_config() is not config or model_type.startswith(("qwen3", "qwen4"))
    if not may_have_axes or rope is None or "mrope_section" in rope:
        return config
    # Checkpoints also say how many frequencies each axis of a multimodal position has.
    for module in decoder_on_meta(config).modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            share, rest = divmod(len(module.inv_freq), 3)
            rope["mrope_section"] = [share + rest, share, share]
    return config


def variants(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    """By name, the same architecture with what its class has and its defaults leave off."""
    settings = config.get_text_config().to_dict()
    changes = {
        "a window": _window(settings),
        "scales and caps": {name: 1.3 for name, value in settings.items() if _SCALE.search(name) and _is_one(value)}
        | {name: 3.0 for name, value in settings.items() if name.endswith("softcapping") and not value},
        **_VARIANTS.get(config.get_text_config().model_type, {}),
        **_VARIANTS.get(config.model_type, {}),
    }
    return {name: _changed(config, change) for name, change in changes.items() if change}


def _is_one(value: Any) -> bool:
    return value == 1 and not isinstance(value, bool)


def _window(settings: dict[str, Any]) -> dict[str, Any]:
    if "sliding_window" not in settings:
        return {}
    change = {"sliding_window": settings["sliding_window"] or 5, "use_sliding_window": True}
    if set(kinds := settings.get("layer_types") or ()) == {"full_attention"}:
        change["layer_types"] = ["sliding_attention", *kinds[1:]]
    return {name: value for name, value in change.items() if settings.get(name, value) != value}


def _changed(config: PreTrainedConfig, change: dict[str, Any]) -> PreTrainedConfig:
    (config := deepcopy(config)).get_text_config().update(change)
    return config
