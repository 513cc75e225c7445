"""Tiny random LFM, ZAYA and Qwen4 models, whose convolutions, n-grams and indexers act within a few dozen tokens."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import randomise, tiny
from tests.support.vision import tiny_vision_config

_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
_ZAYA = {
    "layer_types": ["hybrid_sliding", "hybrid"],
    "attention_bias": True,
    "cca_time0": 3,
    "cca_time1": 4,
    "num_experts": 3,
    "moe_intermediate_size": 16,
    "router_hidden_size": 8,
}
_QWEN4 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 2, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_compress_ratio": 3,
    "indexer_budget": 6,
    "indexer_head_dim": 16,
    "indexer_kv_heads": 1,
    # With few heads, ReLU would leave blocks tied at 0, among which the stock model chooses arbitrarily.
    "indexer_n_heads": 16,
}
_EXPERTS_AND_NGRAMS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 12,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 97,
    "make_ngram_vocab_size_divisible_by": 8,
}


def tiny_lfm():
    return tiny("lfm2", **_LFM)


def tiny_zaya():
    return tiny("zaya", **_ZAYA)


def tiny_qwen4(model_type="qwen4_moe_text", **overrides):
    """A type that reads images has the encoder, tokens and processor of qwen3_5."""
    settings = _QWEN4 | ({} if model_type in ("qwen4", "qwen4_text") else _EXPERTS_AND_NGRAMS) | overrides
    if model_type.endswith("_text"):
        return tiny(model_type, **settings)
    relative = tiny_vision_config("qwen3_5").to_dict()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    text = {name: value for name, value in relative["text_config"].items() if name in sizes or "_token_id" in name}
    encoder = {name: value for name, value in relative["vision_config"].items() if name != "model_type"}
    tokens = {name: value for name, value in relative.items() if name.endswith("_token_id")}
    config = AutoConfig.for_model(model_type, text_config=text | settings, vision_config=encoder, **tokens)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    return randomise(model).train()
