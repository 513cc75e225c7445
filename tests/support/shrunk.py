"""Tiny models of the types that `tests.support.models` lacks, as `seqshard verify --tiny` makes them."""

from scripts.architectures import default_config
from seqshard.verification.tiny import random_model, shrink
from tests.support.chats import byte_tokenizer
from tests.support.models import CORE_TYPES
from tests.support.multimodal import multimodal_model, multimodal_processor
from tests.support.recipes import save_tiny
from tests.support.vision import PATCH, tiny_processor


def shrunk_config(model_type, **text_overrides):
    config = shrink(default_config(model_type))
    config.get_text_config().update(text_overrides)
    return config


def save_model(folder, model_type):
    """As `save_tiny`, of any type that has text only, Qwen3-VL's encoder, or a shipped recipe."""
    if model_type in ("gemma3", "qwen2_5_omni_thinker"):
        multimodal_model(model_type, max_position_embeddings=2**17).save_pretrained(folder / "model")
        multimodal_processor(model_type).save_pretrained(folder / "model")
        return
    if model_type in CORE_TYPES:
        save_tiny(folder, model_type)
        return
    config, processor = shrunk_config(model_type), byte_tokenizer()
    if config.get_text_config() is not config:
        processor, config.vision_config.patch_size = tiny_processor("qwen3_vl"), PATCH
        names = ("image", "video", "vision_start", "vision_end")
        config.update({f"{name}_token_id": getattr(processor, f"{name}_token_id") for name in names})
    random_model(config).save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
