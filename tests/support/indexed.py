"""Tiny models whose attention has an indexer."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import VOCABULARY, randomise, tiny

_LATENT = {
    **{"q_lora_rank": 16, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10},
    **{"num_attention_heads": 3, "num_key_value_heads": 3, "index_head_dim": 8, "index_topk": 4},
    # With few heads, ReLU would leave keys tied at 0, among which the stock model chooses arbitrarily.
    "index_n_heads": 24,
}


def glm5(*indexer_types, **overrides):
    kinds = list(indexer_types or ("full", "shared"))
    return tiny("glm_moe_dsa", **{**_LATENT, **_layers(len(kinds)), "indexer_types": kinds, **overrides})


def glm5_next(**overrides):
    """Without its KDA layers, which rule out drafts."""
    settings = {"layer_types": ["indexed_attention"] * 2, "indexer_types": ["full", "shared"], "qk_rope_head_dim": 0}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "out_hidden_size": 48}
    vision["projection_intermediate_size"] = 8
    return _multimodal("glm5_next", vision, **{**_layers(2), **settings, "hc_sinkhorn_iters": 2, **overrides})


def mistral_large4(kv_source_layers, **overrides):
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
    settings = {**_layers(len(kv_source_layers)), "kv_source_layers": kv_source_layers, **overrides}
    return _multimodal("mistral_large4", vision, **settings)


def minimax_m3(**overrides):
    settings = {"layer_types": ["indexed_attention"] * 2, "dense_intermediate_size": 16, "index_n_heads": 2}
    settings |= {"index_head_dim": 8, "index_block_size": 3, "index_topk_blocks": 3}
    return tiny("minimax_m3_vl_text", **{**_layers(2), **settings, **overrides})


def _layers(count):
    return {"num_hidden_layers": count, "mlp_layer_types": ["dense"] * count}


def _multimodal(model_type, vision, **settings):
    text = {**_LATENT, "vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 16, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, text_config=text | settings, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    # No text reaches the vision encoder.
    model.model.requires_grad_(False).language_model.requires_grad_(True)
    return randomise(model).train()
