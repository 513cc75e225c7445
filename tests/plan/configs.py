"""The shapes of published models, which no test downloads."""

from transformers import AutoConfig


def _sizes(layers, hidden, heads, kv_heads, vocabulary, positions, tied=False, **others):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": vocabulary, "max_position_embeddings": positions}
    return sizes | {"tie_word_embeddings": tied} | others


SHAPES = {
    "llama-8b": ("llama", _sizes(32, 4096, 32, 8, 128256, 131072, intermediate_size=14336)),
    "llama-70b": ("llama", _sizes(80, 8192, 64, 8, 128256, 131072, intermediate_size=28672)),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        _sizes(48, 2048, 32, 4, 151936, 40960, head_dim=128, num_experts=128, num_experts_per_tok=8)
        | {"moe_intermediate_size": 768},
    ),
    "qwen3.5-35b-a3b": ("qwen3_5_moe", {}),
    "deepseek-v4-flash": ("deepseek_v4", {}),
    "qwen3.5-9b": ("qwen3_5_text", _sizes(32, 4096, 16, 4, 248320, 262144, intermediate_size=12288)),
    "gemma-3-4b": (
        "gemma3",
        {
            "text_config": _sizes(34, 2560, 8, 4, 262208, 131072, True, intermediate_size=10240, sliding_window=1024),
            "vision_config": {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304}
            | {"num_attention_heads": 16, "image_size": 896, "patch_size": 14},
        },
    ),
    "glm-5": ("glm_moe_dsa", {}),
    "qwen4": ("qwen4", {}),
    "nemotron-3-nano": (
        "nemotron_h",
        _sizes(52, 2688, 32, 2, 131072, 262144, mamba_num_heads=64, n_routed_experts=128, num_experts_per_tok=6)
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
        | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _sizes(61, 7168, 128, 128, 129280, 163840, intermediate_size=18432, moe_intermediate_size=2048)
        | {"n_routed_experts": 256, "num_experts_per_tok": 8, "first_k_dense_replace": 3},
    ),
}


def saved_config(name, folder):
    model_type, sizes = SHAPES[name]
    AutoConfig.for_model(model_type, **sizes).save_pretrained(folder / name)
    return folder / name
