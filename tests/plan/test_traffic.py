"""The bytes that the plan counts for attention's exchange, against those that real ranks send."""

from dataclasses import replace

import pytest
import torch

import seqshard
from seqshard.plan.choices import Choice, Cluster, Question
from seqshard.plan.dry_run import set_checkpointing
from seqshard.plan.search import Planner
from seqshard.recipe.schema import make_recipe
from tests.support.cases import exhaustive_except
from tests.support.models import auto_class, tiny_config

pytestmark = pytest.mark.slow
LENGTH = 384
GQA = {"num_attention_heads": 8, "num_key_value_heads": 1}
MHA = {"num_attention_heads": 4, "num_key_value_heads": 4}
TILED = Choice(sp=2, checkpointing=True, tile_tokens=32)
# The model, the choice, the GPUs of a node, and recipe keys.
CASES = {
    "zigzag": ("llama", GQA, Choice(sp=2, checkpointing=True), 2, []),
    "forced": ("llama", GQA, Choice(sp=2), 2, ["model.exchange=all_to_all"]),
    "tiles": ("llama", {"num_attention_heads": 16, "num_key_value_heads": 2}, TILED, 2, []),
    "tiles by heads": ("llama", {"num_attention_heads": 16, "num_key_value_heads": 16}, TILED, 2, []),
    "three documents": ("llama", MHA, Choice(sp=2), 2, ["train.batch_size=3"]),
    "windows": ("gemma3_text", {"sliding_window": 16}, Choice(sp=4), 4, []),
    "recurrent": ("qwen3_5_text", {}, Choice(sp=2), 2, ["train.batch_size=3"]),
    "two nodes": ("llama", {"num_attention_heads": 8, "num_key_value_heads": 2}, Choice(sp=4), 2, []),
}


def sent_in_a_step(mesh, config, recipe, length, choice, nodes):
    mesh, model = replace(mesh, sp_nodes=nodes), auto_class(config.model_type).from_config(config).train()
    seqshard.parallelize(model.to(mesh.device), mesh, exchange=recipe.model.exchange, tile_tokens=choice.tile_tokens)
    set_checkpointing(model, choice.checkpointing)
    ids = (torch.arange(length) + torch.arange(recipe.train.batch_size)[:, None]).to(mesh.device) % config.vocab_size
    before = mesh.traffic.bytes
    model(input_ids=ids, labels=ids).loss.backward()
    return mesh.traffic.bytes - before


def planner_of(folder, config, cluster, keys, on_gpu):
    config.save_pretrained(folder)
    settings = {"output_dir": "-", "model": {"name": str(folder)}, "data": {"train": "-"}}
    recipe = make_recipe(settings, ["train.mixed_precision=none", *keys], "test")
    return Planner(Question(recipe, cluster, {"pp": 1}), on_gpu)


def assert_sent_as_planned(pool, planner, config, length, choice):
    plan, recipe = planner.plan(length, choice), planner.question.recipe
    nodes = tuple(rank // planner.question.cluster.gpus_per_node for rank in range(choice.sp))
    sent = pool(sp=choice.sp).run(sent_in_a_step, config, recipe, length, choice, nodes)
    assert sum(plan.traffic.sp) == sent[planner.runs.trace(length, choice).sp_rank] > 0
    return plan


@pytest.mark.parametrize("case", exhaustive_except(CASES, "zigzag", "tiles", "two nodes"))
def test_the_fullest_rank_sends_the_planned_bytes(ranks, tmp_path, case):
    model_type, sizes, choice, per_node, keys = CASES[case]
    config, cluster = tiny_config(model_type, **sizes), Cluster.of(choice.sp, "80GB", per_node)
    planner = planner_of(tmp_path, config, cluster, keys, torch.cuda.is_available())
    plan = assert_sent_as_planned(ranks, planner, config, LENGTH, choice)

    assert (plan.traffic.sp == plan.ulysses) == (case == "forced") or choice.tile_tokens
    assert (0 < plan.traffic.sp.between < plan.ulysses.between) == (case == "two nodes")


def test_a_plan_for_gpus_takes_the_scheme_that_they_choose(cuda_ranks, tmp_path):
    """A recurrent model's shards are contiguous. A CPU then pays bytes to even out attention, and a GPU does not."""
    config, choice = tiny_config("qwen3_5_text", **GQA), Choice(sp=2)
    on_gpu, on_cpu = (planner_of(tmp_path, config, Cluster.of(2, "80GB"), [], one) for one in (True, False))
    plan = assert_sent_as_planned(cuda_ranks, on_gpu, config, 256, choice)

    assert plan.traffic.sp != on_cpu.plan(256, choice).traffic.sp
