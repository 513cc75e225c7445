"""Tiny vision-language configs, the real processors that go with them, and generated pictures."""

import numpy as np
import transformers
from transformers import AutoConfig

from tests.support.chats import byte_tokenizer

VISION_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v")
# These have the encoder, tokens and processor of one of those, around a decoder with experts or recurrent layers.
RELATIVES = {"qwen3_vl_moe": "qwen3_vl", "glm4v_moe": "glm4v", "qwen3_5": "qwen3_vl", "qwen3_5_moe": "qwen3_vl"}
ALL_VISION_TYPES = (*VISION_TYPES, *RELATIVES)
PATCH = 4
TOKEN = 2 * PATCH
"""The side, in pixels, of the square that becomes one token."""

_QWEN_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}
_GLM_TOKENS = {
    "image_start": "<|begin_of_image|>",
    "image_end": "<|end_of_image|>",
    "video_start": "<|begin_of_video|>",
    "video_end": "<|end_of_video|>",
    "image": "<|image|>",
    "video": "<|video|>",
}
_FIRST_SPECIAL = 259  # after the byte tokenizer's own

_TOWERS = {
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 48, "mlp_ratio": 2},
    "qwen2_5_vl": {"window_size": 2 * TOKEN, "fullatt_block_indexes": [1], "tokens_per_second": 3},
    "qwen3_vl": {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
    "glm4v": {"image_size": 5 * PATCH},
}
_PROCESSORS = {
    "qwen2_vl": ("Qwen2VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"),
    "glm4v": ("Glm4vProcessor", "Glm4vImageProcessor", "Glm4vVideoProcessor"),
}


def _special_tokens(model_type):
    return _GLM_TOKENS if model_type.startswith("glm4v") else _QWEN_TOKENS


def placeholder(model_type, kind):
    """What a chat template writes for one "image" or "video"."""
    tokens = _special_tokens(model_type)
    frame = kind if model_type.startswith("glm4v") else "vision"
    return tokens[f"{frame}_start"] + tokens[kind] + tokens[f"{frame}_end"]


def tiny_vision_config(model_type, **text_overrides):
    tokens = _special_tokens(model_type)
    text = {
        "vocab_size": _FIRST_SPECIAL + len(tokens),
        "hidden_size": 48,
        "intermediate_size": 40,
        "num_hidden_layers": 3 if model_type.startswith("qwen3_vl") else 2,  # one layer after the last deepstack sum
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "pad_token_id": 2,
        # A low base makes a wrong position show on each of the three axes.
        "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 2, 2]},
    }
    encoder = {"depth": 2, "num_heads": 2, "patch_size": PATCH, **_TOWERS[RELATIVES.get(model_type, model_type)]}
    if model_type.startswith("qwen3_5"):
        del encoder["deepstack_visual_indexes"]
    if model_type in ("glm4v_moe", "qwen3_5", "qwen3_5_moe"):
        text |= {"head_dim": 24, "partial_rotary_factor": 0.5}
    if model_type != "qwen2_vl":
        encoder |= {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 48}
    return AutoConfig.for_model(
        model_type,
        text_config=text | text_overrides,
        vision_config=encoder,
        **{f"{name}_token_id": _FIRST_SPECIAL + index for index, name in enumerate(tokens)},
    )


def tiny_processor(model_type):
    """The family's real processor over the byte tokenizer. It keeps a size that is a multiple of `TOKEN`."""
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{placeholder(model_type, 'image')}"
        f"{{% elif part.type == 'video' %}}{placeholder(model_type, 'video')}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(list(_special_tokens(model_type).values()), special_tokens=True)
    whole, images, videos = (getattr(transformers, name) for name in _PROCESSORS[RELATIVES.get(model_type, model_type)])
    sizes = {"patch_size": PATCH, "size": {"shortest_edge": TOKEN**2, "longest_edge": 4096 * TOKEN**2}}
    return whole(
        image_processor=images(**sizes), video_processor=videos(**sizes), tokenizer=tokenizer, chat_template=template
    )


def picture(rows, columns, seed=0):
    """Noise that becomes rows × columns tokens, as [height, width, 3] bytes."""
    return clip(1, rows, columns, seed)[0]


def clip(frames, rows, columns, seed=0):
    """[frames, height, width, 3]. Two frames share their tokens."""
    return np.random.default_rng(seed).integers(256, size=(frames, rows * TOKEN, columns * TOKEN, 3), dtype=np.uint8)
