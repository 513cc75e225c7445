"""Tiny Qwen-Omni checkpoints as they are published: a thinker, a talker and a vocoder. And sounds for them."""

import wave

import torch
import transformers
from transformers import AutoConfig

from tests.support.models import randomise
from tests.support.multimodal import multimodal_config, multimodal_processor
from tests.support.multimodal_types import SAMPLING_RATE

OMNI_CLASSES = {
    "qwen2_5_omni": transformers.Qwen2_5OmniForConditionalGeneration,
    "qwen3_omni_moe": transformers.Qwen3OmniMoeForConditionalGeneration,
}
_LAYER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
_DECODER = {**_LAYER, "intermediate_size": 8, "num_key_value_heads": 2, "vocab_size": 8}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 4,
}
_SPEECH = {
    "qwen2_5_omni": {
        "talker_config": {**_DECODER, "embedding_size": 8},
        "token2wav_config": {
            "dit_config": {**_LAYER, "emb_dim": 4, "num_embeds": 4, "mel_dim": 4, "enc_channels": [4, 4, 4, 4, 12]},
            "bigvgan_config": {"upsample_initial_channel": 4, "upsample_rates": [2], "upsample_kernel_sizes": [4]},
        },
    },
    "qwen3_omni_moe": {
        "talker_config": {
            "text_config": {**_DECODER, **_EXPERTS},
            "code_predictor_config": {**_DECODER, "num_code_groups": 2},
            **{"thinker_hidden_size": 8, "spatial_merge_size": 2},
        },
        "code2wav_config": {**_DECODER, "codebook_size": 4, "decoder_dim": 16},
    },
}


def save_omni(folder, model_type, is_random=True, **text_overrides):
    """Without `is_random`, it has transformers' own first weights, from which it learns faster."""
    thinker = multimodal_config(f"{model_type}_thinker", **{"max_position_embeddings": 4096, **text_overrides})
    config = AutoConfig.for_model(model_type, thinker_config=thinker.to_dict(), **_SPEECH[model_type])
    torch.manual_seed(0)
    model = OMNI_CLASSES[model_type](config)
    (randomise(model) if is_random else model).save_pretrained(folder)
    multimodal_processor(f"{model_type}_thinker").save_pretrained(folder)
    if model_type == "qwen2_5_omni":
        torch.save({"Chelsie": {"bos_token": 1}}, folder / "spk_dict.pt")


def write_tone(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLING_RATE, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())
