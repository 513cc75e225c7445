"""The memory of a step as `seqshard plan` predicts it from a config, beside the allocator's peak on real ranks."""

import tempfile
from copy import deepcopy
from dataclasses import replace
from math import gcd
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard
from benchmarks.harness import llama, ranks
from benchmarks.harness.contender import Contender, twin
from benchmarks.harness.counters import MIB
from benchmarks.harness.report import Report
from seqshard.patches.experts import own_gradient_reduction, routed_experts
from seqshard.plan.choices import Choice, Groups
from seqshard.plan.dry_run import DryRuns
from seqshard.plan.memory import step_memory
from seqshard.plan.meta_model import MetaModel
from seqshard.recipe.schema import make_recipe

LIMIT = 0.1
PACKED = 5
"""Documents in a row, so that some lie inside a shard and some are cut."""
CHECKPOINTED = Choice(checkpointing=True)


def make_config(name: str, hidden: int, layers: int, vocabulary: int) -> Any:
    """The proportions of Llama-8B, Qwen3-30B-A3B with fewer experts, and Qwen3.5-9B."""
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": False}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    if name == "dense":
        return AutoConfig.for_model("llama", intermediate_size=7 * hidden // 2, **sizes, **heads)
    if name == "moe":
        experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 3 * hidden // 8}
        return AutoConfig.for_model(
            "qwen3_moe", head_dim=hidden // 4, output_router_logits=True, **sizes, **heads, **experts
        )
    mixer = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    mixer |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), hidden // 4)
    return AutoConfig.for_model("qwen3_5_text", intermediate_size=3 * hidden, head_dim=64, **sizes, **heads, **mixer)


def dry_runs(config: Any, documents: int = 1) -> DryRuns:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model = {"name": folder, "dtype": str(ranks.DTYPE).removeprefix("torch.")}
        settings = {"output_dir": "-", "model": model, "data": {"train": "-"}, "train": {"mixed_precision": "none"}}
        return DryRuns(MetaModel(make_recipe(settings, (), "plan")), ranks.ON_GPU, Groups(documents), expert_load=1)


def route_evenly(model: Any, tokens: int) -> None:
    """A plan has a margin for uneven routing, which would hide its error."""
    scores = torch.rand(tokens, model.config.num_experts, device=ranks.DEVICE)
    chosen = scores.topk(model.config.num_experts_per_tok).indices
    route = seqshard.token_wise(lambda _, given: (given[0], chosen[: len(given[1])], given[2]))
    for experts in routed_experts(model):
        experts.register_forward_pre_hook(route)


def measured_peak(stock: Any, tokens: int, documents: int, choice: Choice) -> int:
    """Of the rank that has most, beyond the weights and their gradients. No code of the plan's has a part in it."""
    model = twin(stock) if choice.ep == 1 else deepcopy(stock)  # a twin shares the weights that ep cuts
    model = llama.with_checkpointing(model) if choice.checkpointing else model
    options = {"tile_tokens": choice.tile_tokens, "keep_attention": choice.keep_attention}
    if choice.ep > 1:
        route_evenly(model, tokens)
    mesh = seqshard.init_mesh(sp=choice.sp, ep=choice.ep)
    seqshard.parallelize(model, mesh, offload_activations=choice.offload, **options)
    contender, batch = Contender(model), llama.make_batch(model.config.vocab_size, tokens, documents)
    with own_gradient_reduction(model):
        if choice.offload:  # on a CPU the host's blocks come from the same allocator, so a first step makes them
            contender.step(batch)
        return max(ranks.gather(contender.peak_outcome(batch)[1]))


def run(settings: SimpleNamespace, report: Report) -> None:
    tiled = replace(CHECKPOINTED, tile_tokens=settings.tile_tokens)
    known = {"plain": Choice(), "checkpointed": CHECKPOINTED, "kept": replace(CHECKPOINTED, keep_attention=True)}
    known |= {"tiled": tiled, "offloaded": replace(tiled, offload=True)}
    errors = []
    for name in settings.models:
        config = make_config(name, settings.hidden, settings.layers, settings.vocabulary)
        runs, rows = {documents: dry_runs(config, documents) for documents in (1, PACKED)}, {}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=ranks.DTYPE).to(ranks.DEVICE).train()
        meshes = {(max(ranks.SIZE // 2, 1), 1), (ranks.SIZE, 1)}
        if name == "moe":
            meshes.add((ranks.SIZE, gcd(ranks.SIZE, config.num_experts)))
        for sp, ep in sorted(meshes):
            # At sp=2 and with these heads, one document has zigzag shards, and only its keys and values travel.
            batches = [(1, tokens) for tokens in settings.lengths] + [(PACKED, max(settings.lengths) // PACKED)]
            for documents, length in batches:
                label = f"sp={sp}, " + f"ep={ep}, " * (ep > 1) + f"{documents} × {length:,} tokens"
                row = rows[label] = {}
                for options in settings.memory_options:
                    choice = replace(known[options], sp=sp, ep=ep)
                    measured = measured_peak(model, documents * length, documents, choice)
                    planned = step_memory(runs[documents], length, choice).peak
                    row |= {f"{options}, MiB": measured / MIB, f"{options}, plan over that": planned / measured}
                    errors.append(abs(planned / measured - 1))
                    if errors[-1] > LIMIT:
                        report.fail(f"{name}, {options}, {label}: {planned:,} for {measured:,} bytes")
                report.progress(f"{name}, {label}")
        report.table(name, rows)
    report.target("the plan's largest error", max(errors), "at most", LIMIT)
