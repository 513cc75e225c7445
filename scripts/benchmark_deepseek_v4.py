"""Time a step of a small DeepSeek-V4, sharded and stock, and measure each rank's peak memory.

    .venv/bin/torchrun --nproc-per-node 2 scripts/benchmark_deepseek_v4.py

All ranks form one SP group. Each also runs the stock eager model, at once, so both are timed with every core busy.
"""

import argparse
import os
from itertools import accumulate

import torch
import torch.distributed as dist
from steps import Batch, speed_up, step, three_ways
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard

# The vocabulary and the experts are few, so that the figures owe little to the fused head or to averaging gradients.
VOCABULARY = 1024
LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]


def make_model(index_topk: int) -> nn.Module:
    """The default config's window, rates and streams, with its widths, head counts and head sizes scaled down."""
    config = AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=len(LAYERS),
        layer_types=LAYERS,
        mlp_layer_types=["moe"] * len(LAYERS),
        num_attention_heads=8,
        head_dim=128,
        q_lora_rank=64,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=16,
        index_head_dim=32,
        index_topk=index_topk,
        moe_intermediate_size=128,
        n_routed_experts=6,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).train()
    for name, weight in model.named_parameters():
        # As they are initialised the streams stay almost equal, and the gradients of their mixing are only rounding.
        if name.endswith("_hc.base"):
            nn.init.normal_(weight)
        # The indexer gets no gradient, and neither does the mixing of the first layer's streams, which are equal.
        weight.requires_grad_(".indexer." not in name and "layers.0.attn_hc." not in name)
    return model


def peak_bytes(model: nn.Module, batch: Batch) -> int:
    """The most that a step has allocated at once, its gradients included and the weights not."""
    model.zero_grad()
    if batch["input_ids"].device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step(model, batch)
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(model, batch)
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def compare(tokens: int, mesh: seqshard.Mesh, unsharded: seqshard.Mesh, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    on_cpu = mesh.device.type == "cpu"
    stock = make_model(options.index_topk).to(mesh.device, torch.float32 if on_cpu else torch.bfloat16)
    ids = torch.randint(VOCABULARY, (1, tokens)).to(mesh.device)
    batch = {"input_ids": ids, "labels": ids}
    limits = (5e-4, 1e-5) if on_cpu else (2e-1, 1e-2)
    seconds, peaks, worst = three_ways(stock, batch, (unsharded, mesh), peak_bytes, limits, options.rounds)
    columns = "".join(f"{speed_up(seconds[0], seconds[at]):>24}{peaks[at] / peaks[0]:>8.3f}" for at in (1, 2))
    return f"{tokens:8}{columns}{worst:>16.1e}" + ("" if on_cpu else f"{1e3 * seconds[2].median():>10.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 2048])
    parser.add_argument("--index-topk", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    torch.set_num_threads(1)
    unsharded = seqshard.init_mesh()
    mesh = seqshard.init_mesh(sp=unsharded.world_size)
    if mesh.sp_rank == 0:
        print(f"Against the stock eager model, on {mesh.device.type}")
        print(f"{'':8}{'seqshard at sp=1':>32}{f'seqshard at sp={mesh.sp_size}':>32}")
        print(f"{'tokens':>8}{2 * ('speed-up'.rjust(24) + 'memory'.rjust(8))}{'worst gradient':>16}")
    for tokens in options.tokens:
        row = compare(tokens, mesh, unsharded, options)
        if mesh.sp_rank == 0:
            print(row, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
