"""Time a vision-language step on equal images, sharded and stock, and count each rank's share of the tower's work.

    .venv/bin/torchrun --nproc-per-node 2 scripts/benchmark_vision.py

All ranks form one SP group. Each also times the stock model, at once, so both are timed with every core busy.
"""

import argparse
import copy
from typing import Any

import torch
import torch.distributed as dist
from steps import checked_step, speed_up, take_turns
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import flop_counter
from transformers import AutoConfig, AutoModelForImageTextToText

import seqshard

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
TOWERS = {
    "qwen2_vl": {"embed_dim": 256, "hidden_size": 512},
    "qwen2_5_vl": {**_TOWER, "fullatt_block_indexes": [5]},
    "qwen3_vl": {**_TOWER, "deepstack_visual_indexes": [1, 3]},
    "glm4v": _TOWER,
}


def make_model(model_type: str) -> nn.Module:
    tower = {"depth": 6, "num_heads": 4, "patch_size": PATCH, **TOWERS[model_type]}
    config = AutoConfig.for_model(
        model_type, text_config=copy.deepcopy(TEXT), vision_config=tower, image_token_id=IMAGE_TOKEN
    )
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32).train()


def make_batch(images: int, pixels: int) -> dict[str, Tensor]:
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


def tower_flops(model: Any, batch: dict[str, Tensor]) -> int:
    """Of the products, convolutions and attention in the tower's forward, on this rank."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    unlisted = {attention: lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value)}
    with torch.no_grad(), flop_counter.FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        marks, tower = [], model.model.visual
        with (
            tower.register_forward_pre_hook(lambda *_: marks.append(counter.get_total_flops())),
            tower.register_forward_hook(lambda *_: marks.append(counter.get_total_flops())),
        ):
            model(**batch, use_cache=False)
    before, after = marks
    return after - before


def compare(model_type: str, mesh: seqshard.Mesh, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    stock = make_model(model_type).to(mesh.device)
    batch = {name: values.to(mesh.device) for name, values in make_batch(options.images, options.pixels).items()}
    ours = seqshard.parallelize(copy.deepcopy(stock), mesh)
    share = torch.tensor(tower_flops(ours, batch) / tower_flops(stock, batch), device=mesh.device)
    dist.all_reduce(share, dist.ReduceOp.MAX)

    # The sharded step pays for averaging its gradients; the stock one has nothing to average.
    contenders = (stock, DistributedDataParallel(ours, gradient_as_bucket_view=True))
    worst = checked_step(*contenders, batch, tolerance=5e-5, loss_tolerance=1e-5)
    speed = speed_up(*take_turns(contenders, batch, options.rounds))
    return f"{model_type:12}{share.item():>13.3f}{speed:>24}{worst:>17.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=TOWERS, default=list(TOWERS))
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--pixels", type=int, default=448, help=f"an image's side, a multiple of {2 * PATCH}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    mesh = seqshard.init_mesh(sp=seqshard.init_mesh().world_size)
    say = print if mesh.sp_rank == 0 else lambda *_, **__: None
    say(f"{options.images} images of {options.pixels} pixels at sp={mesh.sp_size} on {mesh.device.type}")
    say(f"{'':12}{'tower share':>13}{'stock time over ours':>24}{'worst gradient':>17}")
    for model_type in options.models:
        say(compare(model_type, mesh, options), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
