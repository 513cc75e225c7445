"""A vision-language step on equal images, and a rank's share of the tower's work."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils import flop_counter
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks import ranks
from benchmarks.report import Report
from benchmarks.splits import compare_steps, contenders_of
from benchmarks.steps import LIMITS, Batch, Contender

PATCH, VOCABULARY, IMAGE_TOKEN = 14, 4096, 9
# Small, but a step's work is shared between tower, decoder and head much as in the real models.
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]},
}
_TOWER = {"hidden_size": 256, "intermediate_size": 768, "out_hidden_size": 512}
TOWERS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {"embed_dim": 256, "hidden_size": 512},
    "qwen2_5_vl": {**_TOWER, "fullatt_block_indexes": [5]},
    "qwen3_vl": {**_TOWER, "deepstack_visual_indexes": [1, 3]},
    "glm4v": _TOWER,
}


def make_model(model_type: str) -> nn.Module:
    encoder = {"depth": 6, "num_heads": 4, "patch_size": PATCH, **TOWERS[model_type]}
    config = AutoConfig.for_model(
        model_type, text_config=copy.deepcopy(TEXT), vision_config=encoder, image_token_id=IMAGE_TOKEN
    )
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32).train()


def make_batch(images: int, pixels: int) -> Batch:
    """One document: each image is followed by 16 tokens of text, which are the targets."""
    side = pixels // PATCH
    parts = [torch.full((images, side**2 // 4), IMAGE_TOKEN), torch.randint(IMAGE_TOKEN + 1, VOCABULARY, (images, 16))]
    ids = torch.cat(parts, 1).view(1, -1)
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).long(),
        "pixel_values": torch.randn(images * side**2, 3 * 2 * PATCH**2),
        "image_grid_thw": torch.tensor([[1, side, side]] * images),
    }


def tower_flops(contender: Contender, batch: Batch) -> int:
    """Of the products, convolutions and attention in the tower's forward, on this rank."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    unlisted = {attention: lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value)}
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        marks, encoder = [], contender.model.model.visual
        with (
            encoder.register_forward_pre_hook(lambda *_: marks.append(counter.get_total_flops())),
            encoder.register_forward_hook(lambda *_: marks.append(counter.get_total_flops())),
        ):
            contender.forward(batch)
    before, after = marks
    return after - before


def run(settings: SimpleNamespace, report: Report) -> None:
    for name in settings.towers:
        torch.manual_seed(0)
        contenders = contenders_of(make_model(name).to(ranks.DEVICE, ranks.DTYPE), with_whole=False)
        batch = {key: values.to(ranks.DEVICE) for key, values in make_batch(settings.images, settings.pixels).items()}
        compare_steps(report, name, contenders, batch, LIMITS, settings.rounds, {"tower's work": tower_flops})
