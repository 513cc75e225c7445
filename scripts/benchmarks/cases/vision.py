"""A step of vision-language models on images of one size, and a rank's share of the encoder's work."""

import copy
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import flop_counter
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks.cases.families import compare_steps, contenders_of
from benchmarks.harness import ranks
from benchmarks.harness.contender import LIMITS, Batch, Contender
from benchmarks.harness.report import Report

PATCH, VOCABULARY, IMAGE_TOKEN = 14, 4096, 9
# Small, but a step's work is shared between encoder, decoder and head much as in the real models.
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_ENCODER = {"hidden_size": 256, "intermediate_size": 768, "out_hidden_size": 512}
GRID_ENCODERS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {"embed_dim": 256, "hidden_size": 512},
    "qwen2_5_vl": {**_ENCODER, "fullatt_block_indexes": [5]},
    "qwen3_vl": {**_ENCODER, "deepstack_visual_indexes": [1, 3]},
    "glm4v": _ENCODER,
}


def run(settings: SimpleNamespace, report: Report) -> None:
    """A vision-language step on equal images, and a rank's share of the encoder's work."""
    for name in settings.encoders:
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(make_config(name, settings.pixels), dtype=torch.float32)
        if name == "gemma3":
            make_comparable(model.model)
        contenders = contenders_of(model.train().to(ranks.DEVICE, ranks.DTYPE), with_unsharded=False)
        batch = make_batch(name, settings.images, settings.pixels)
        batch = {key: values.to(ranks.DEVICE) for key, values in batch.items()}
        compare_steps(report, name, contenders, batch, LIMITS, settings.rounds, {"encoder's work": encoder_flops})


def make_comparable(gemma: Any) -> None:
    """No gradient may be 0, as all of the encoder's are under the projection's first values."""
    nn.init.normal_(gemma.multi_modal_projector.mm_input_projection_weight, std=0.02)
    for name, weight in gemma.vision_tower.named_parameters():
        weight.requires_grad_(not name.endswith("k_proj.bias"))  # it shifts all of a softmax's scores alike


def make_config(model_type: str, pixels: int) -> Any:
    """In each, a token covers 2 × 2 patches."""
    text, own = copy.deepcopy(DECODER), dict[str, Any]()
    if model_type in GRID_ENCODERS:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
        encoder = {"depth": 6, "num_heads": 4, **GRID_ENCODERS[model_type]}
    else:
        encoder = {"num_hidden_layers": 6, "num_attention_heads": 4, "image_size": pixels, "hidden_size": 256}
        encoder["intermediate_size"] = 768
    if model_type == "gemma3":
        own, text["sliding_window"] = {"mm_tokens_per_image": (pixels // PATCH) ** 2 // 4}, 1024
        encoder["vision_use_head"] = False
    encoder["patch_size"] = PATCH
    return AutoConfig.for_model(model_type, text_config=text, vision_config=encoder, image_token_id=IMAGE_TOKEN, **own)


def make_batch(model_type: str, images: int, pixels: int) -> Batch:
    """One document: each image is followed by 16 tokens of text, which are the targets."""
    side = pixels // PATCH
    parts = [torch.full((images, side**2 // 4), IMAGE_TOKEN), torch.randint(IMAGE_TOKEN + 1, VOCABULARY, (images, 16))]
    ids = torch.cat(parts, 1).view(1, -1)
    batch, is_image = {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100)}, ids == IMAGE_TOKEN
    if model_type in GRID_ENCODERS:
        return batch | {
            "mm_token_type_ids": is_image.long(),
            "pixel_values": torch.randn(images * side**2, 3 * 2 * PATCH**2),
            "image_grid_thw": torch.tensor([[1, side, side]] * images),
        }
    own = {"gemma3": {"token_type_ids": is_image.long()}, "mistral3": {"image_sizes": torch.full((images, 2), pixels)}}
    return batch | {"pixel_values": torch.randn(images, 3, pixels, pixels)} | own.get(model_type, {})


def encoder_flops(contender: Contender, batch: Batch) -> int:
    """Of the matmuls, convolutions and attention in the forward of the encoder and its projector, on this rank."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    unlisted = {attention: lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value)}
    backbone: Any = contender.model.model
    parts: list[nn.Module] = [part for part in backbone.children() if part is not backbone.language_model]
    before, after = list[int](), list[int]()
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=unlisted)
    with torch.no_grad(), counter, ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_pre_hook(lambda *_: before.append(counter.get_total_flops())))
            hooks.enter_context(part.register_forward_hook(lambda *_: after.append(counter.get_total_flops())))
        contender.forward(batch)
    return sum(after) - sum(before)
