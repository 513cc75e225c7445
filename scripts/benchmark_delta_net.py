"""Time a step of Gated DeltaNet models, sharded and stock, and count the activations that each rank saves.

    .venv/bin/torchrun --nproc-per-node 2 scripts/benchmark_delta_net.py

All ranks form one SP group. Each also times the stock model, at once, so both are timed with every core busy.
"""

import argparse

import torch
import torch.distributed as dist
from steps import Batch, speed_up, three_ways
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard

# The vocabulary is small, so that the figures are the decoder's and owe little to the fused head.
VOCABULARY = 1024
LINEAR, FULL = "linear_attention", "full_attention"
MODELS = {"DeltaNet alone": [LINEAR] * 4, "Qwen3.5": [LINEAR] * 3 + [FULL]}


def make_model(layer_types: list[str], hidden: int) -> nn.Module:
    """The proportions and head sizes of Qwen3.5-9B."""
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=len(layer_types),
        layer_types=layer_types,
        num_attention_heads=hidden // 256,
        num_key_value_heads=max(hidden // 1024, 1),
        linear_num_key_heads=hidden // 256,
        linear_num_value_heads=hidden // 128,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    for name, parameter in model.named_parameters():
        # As they are initialised, most heads forget within a token, and so fast that a CPU meets denormal numbers.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-7, -1, len(parameter))
    return model


def saved_bytes(model: nn.Module, batch: Batch) -> int:
    """What a forward leaves for backward on this rank. Each storage counts once and whole, and weights do not."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch, use_cache=False)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def compare(name: str, mesh: seqshard.Mesh, unsharded: seqshard.Mesh, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    on_cpu = mesh.device.type == "cpu"
    stock = make_model(MODELS[name], options.hidden).to(mesh.device, torch.float32 if on_cpu else torch.bfloat16)
    ids = torch.randint(VOCABULARY, (1, options.tokens)).to(mesh.device)
    batch = {"input_ids": ids, "labels": ids}
    limits = (5e-4, 1e-5) if on_cpu else (5e-2, 1e-3)
    seconds, saved, worst = three_ways(stock, batch, (unsharded, mesh), saved_bytes, limits, options.rounds)
    columns = "".join(f"{speed_up(seconds[base], seconds[2]):>22}{saved[2] / saved[base]:>7.3f}" for base in (0, 1))
    return f"{name:16}{columns}{worst:>16.1e}" + ("" if on_cpu else f"{1e3 * seconds[2].median():>10.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=512, help="a multiple of 256")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    unsharded = seqshard.init_mesh()
    mesh = seqshard.init_mesh(sp=unsharded.world_size)
    if mesh.sp_rank == 0:
        print(f"{options.tokens} tokens, hidden {options.hidden}, at sp={mesh.sp_size} on {mesh.device.type}")
        print(f"{'':16}{'against stock':>29}{'against seqshard at sp=1':>29}")
        print(f"{'':16}{2 * ('speed-up'.rjust(22) + 'saved'.rjust(7))}{'worst gradient':>16}")
    for name in options.models:
        row = compare(name, mesh, unsharded, options)
        if mesh.sp_rank == 0:
            print(row, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
