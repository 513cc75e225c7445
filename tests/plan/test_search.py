"""Choices for models of published sizes."""

from dataclasses import replace
from itertools import product

import pytest

from seqshard.mixers.attention.schemes import MEMORY_BOUND
from seqshard.plan.choices import GB, SHARDINGS, Choice, Cluster, Question
from seqshard.plan.memory import rank_memory, step_memory
from seqshard.plan.search import TILE_TOKENS, Planner
from seqshard.plan.weights import elements
from seqshard.recipe.schema import make_recipe
from tests.plan.configs import saved_config

pytestmark = pytest.mark.slow
FEW_DRY_RUNS = {"checkpointing": True, "tile_tokens": None, "keep_attention": False}


@pytest.fixture
def planner(tmp_path):
    def make(name, cluster, *keys, group=(), **pinned):
        model = {"name": str(saved_config(name, tmp_path)), "dtype": "bfloat16"}
        recipe = make_recipe({"output_dir": "-", "model": model, "data": {"train": "-"}}, keys, "test")
        return Planner(Question(recipe, cluster, pinned, *group))

    return make


def test_the_search_finds_what_trying_everything_finds(planner):
    planner, length = planner("llama-8b", Cluster.of(4, "64GB", host="4TB"), pp=1), 65536
    costs = {}
    states = [(name, False) for name in SHARDINGS if name != "hsdp"] + [("ddp", True), ("fsdp2", True)]
    for sp, (sharding, offloads), tile, memory_options in product(
        [1, 2, 4], states, [None, TILE_TOKENS], product([False, True], repeat=3)
    ):
        choice = Choice(4 // sp, sp, 1, sharding, memory_options[0], tile, *memory_options[1:], 1, offloads)
        if (memory_options[0] or not any(memory_options)) and planner.load(length, choice) <= 1:
            costs[choice] = planner.cost(length, choice)

    assert 1 < len(costs) < 210
    assert costs[planner.cheapest(length).choice] == min(costs.values())


def test_a_little_more_than_the_longest_length_does_not_fit(planner):
    cluster = Cluster.of(2, "80GB", host="40GB")
    planner = planner("llama-8b", cluster, "train.optimizer=sgd", sharding="zero3", **FEW_DRY_RUNS)
    plan = planner.longest()

    assert plan.memory.total <= 80 * GB and 0 < plan.memory.host <= 40 * GB and 0 < plan.choice.offload < 1
    assert planner.cheapest(int(1.02 * plan.length)) is None
    one_layer_more = replace(plan.choice, offload=plan.choice.offload + 1 / 32)
    assert planner.plan(plan.length, one_layer_more).memory.host > 40 * GB


@pytest.mark.parametrize(("gpus", "length"), [(1, 600 * 2**10), (8, 6 * 2**20)])
def test_an_8b_model_reaches_600k_tokens_on_one_h100_and_6m_on_eight(planner, gpus, length):
    plan = planner("llama-8b", Cluster.of(gpus, "80GB", host="1.9TB"), sp=gpus, keep_attention=False).cheapest(
        length + 1
    )

    assert plan.memory.total <= 80 * GB and plan.memory.host <= 1900 * GB
    assert plan.choice.offload_optimizer or gpus > 1


def test_the_optimizer_is_offloaded_only_to_a_host_with_room(planner):
    roomy, small = (planner("llama-8b", Cluster.of(1, "80GB", host=host)) for host in ("100GB", "90GB"))
    plan = roomy.cheapest(1024)

    # 12 bytes for each weight, and the largest gradient in fp32.
    assert plan.memory.host_state == 12 * 8_030_261_248 + 4 * 128256 * 4096 and plan.memory.optimizer == 0
    assert plan.time.offloaded_optimizer > plan.time.compute
    assert small.cheapest(1024) is None


def test_a_slow_link_costs_time_and_changes_the_choice(planner):
    fast, slow = (
        planner("llama-8b", Cluster.of(4, "80GB", host="0", link_speed=speed), **FEW_DRY_RUNS) for speed in ("200", "1")
    )
    first, second = fast.cheapest(8192), slow.cheapest(8192)
    kept = slow.plan(8192, first.choice).time

    assert first.choice.pp == 1 < second.choice.pp
    assert kept.compute == first.time.compute and kept.dp > 10 * kept.compute > 100 * first.time.dp


def test_a_step_takes_its_flops_and_waits_only_for_what_nothing_hides(planner):
    def planned(speed, *keys):
        cluster = Cluster.of(2, "80GB", link_speed=speed)
        return planner("llama-8b", cluster, *keys, pp=1).plan(65536, Choice(sp=2, sharding="fsdp2"))

    hidden, crawling, forced = planned("200"), planned("0.01"), planned("200", "model.exchange=all_to_all")
    weights, scores = 8_030_261_248 - 128256 * 4096, 65536**2 / 2

    assert hidden.time.compute == pytest.approx((6 * weights * 65536 + 12 * 32 * 4096 * scores) / 2 / 400e12, rel=0.01)
    # The other rank's keys and values come in four groups, of which the first has nothing beside it. Nor has the last
    # in backward.
    assert hidden.time.sp == pytest.approx(32 * 2 * (32768 * 8 * 2 * 128 * 2 / 4) / (200 * GB))
    assert hidden.time.sp < forced.time.sp <= forced.traffic.sp.within / (200 * GB) * 1.001
    assert crawling.time.sp >= 0.99 * crawling.traffic.sp.within / (0.01 * GB)


def test_the_time_of_tiles_counts_the_heads_that_backward_sends_again(planner):
    planner = planner("llama-8b", Cluster.of(2, "80GB", link_speed="0.001"), "model.exchange=all_to_all", pp=1)
    plain, tiled = (planner.plan(16384, Choice(sp=2, tile_tokens=tokens)) for tokens in (None, TILE_TOKENS))

    assert tiled.time.sp / plain.time.sp == pytest.approx(tiled.traffic.sp.within / plain.traffic.sp.within, rel=0.01)
    assert tiled.time.sp > 1.2 * plain.time.sp


def test_kept_attention_has_room_for_the_keys_of_other_documents(planner):
    choice = Choice(sp=8, sharding="fsdp2", checkpointing=True, keep_attention=True)
    packed, alone = (planner("llama-8b", Cluster.of(8, "80GB"), f"data.packing={on}", pp=1) for on in (True, False))
    roomy, exact = (rank_memory(one.runs, one.question.cluster, 2**17, choice) for one in (packed, alone))

    # Each layer's queries, outputs, keys and values of a rank's tokens.
    by_ulysses = 32 * 2**14 * 2 * (32 + 8) * 128 * 2
    assert roomy.activations == exact.activations
    assert roomy.buffers - exact.buffers == pytest.approx((MEMORY_BOUND - 1) * by_ulysses, rel=0.05)


def test_a_group_spans_nodes_only_if_it_must(planner):
    cluster = Cluster.of(8, "80GB", gpus_per_node=2, host="0")
    planner = planner("llama-8b", cluster, sharding="fsdp2", **FEW_DRY_RUNS)
    short, long = planner.cheapest(2**17), planner.cheapest(2**19)

    assert short.choice.sp <= 2 and short.traffic.sp.between == 0
    assert long.choice.sp > 2 and not long.choice.offload
    # Of a rank's sp - 1 partners, one shares its node.
    assert long.ulysses.between == (long.choice.sp - 2) * long.ulysses.within >= long.traffic.sp.between > 0


def test_hsdp_is_chosen_across_nodes_if_a_nodes_shards_fit(planner):
    roomy, tight = (
        planner("llama-8b", Cluster.of(32, memory, host="0"), sp=1, pp=1, **FEW_DRY_RUNS) for memory in ("32GB", "20GB")
    )
    plan, weights = roomy.cheapest(4096), 8_030_261_248

    assert (plan.choice.sharding, plan.choice.shard_size, plan.memory.optimizer) == ("hsdp", 8, 8 * weights // 8)
    # Only the all-reduce of an eighth of the fp32 gradients crosses the network, in a ring of four.
    assert plan.traffic.dp.between == pytest.approx(2 * 3 / 4 * 4 * weights / 8)
    assert tight.cheapest(4096).choice.shards > 8


def test_a_70b_model_takes_qlora_on_one_gpu(planner):
    cluster = Cluster.of(1, "80GB", host="0")
    plain, packed = (
        planner("llama-70b", cluster, "lora.rank=16", *keys, **FEW_DRY_RUNS)
        for keys in ([], ["model.quantization=nf4"])
    )
    memory, ends = packed.cheapest(8192).memory, 2 * 128256 * 8192

    # The QLoRA paper's 4.127 bits for each weight of the layers.
    assert memory.weights - memory.gradients == pytest.approx((70.55e9 - ends) * 4.127 / 8 + 2 * ends, rel=1e-3)
    assert plain.cheapest(8192) is None


@pytest.mark.parametrize(
    ("keys", "absent"),
    [
        (["train.optimizer=muon"], {"zero1", "zero2", "zero3"}),
        (["lora.rank=8", "model.quantization=nf4"], {"zero3", "pp"}),
        (["model.liger_layers=true"], {"pp"}),
    ],
)
def test_what_training_would_refuse_is_never_tried(planner, keys, absent):
    tried = {
        "pp" if one.pp > 1 else one.sharding for one in planner("llama-8b", Cluster.of(16, "80"), *keys)._strategies
    }
    assert tried == {*SHARDINGS, "pp"} - absent


def test_a_method_brings_its_rows_and_its_reference_model(planner):
    cluster, choice = Cluster.of(8, "80GB"), Choice(8, checkpointing=True)
    sft, dpo = (planner("llama-8b", cluster, f"method={method}") for method in ("sft", "dpo"))
    one, pair = sft.plan(8192, choice).memory, dpo.plan(4096, choice).memory

    assert (pair.weights, pair.optimizer, pair.activations) == (2 * one.weights, one.optimizer, one.activations)


def test_memory_traffic_and_time_follow_a_groups_distinct_tokens(planner):
    cluster, choice = Cluster.of(8, "80GB"), Choice(4, 2, checkpointing=True)
    shared = planner("llama-8b", cluster, group=(8, 512), pp=1)
    unshared = planner("llama-8b", cluster, "model.share_prefixes=false", group=(8, 512), pp=1)
    group, rows, row = shared.plan(8704, choice), unshared.plan(8704, choice), unshared.plan(12288 // 8, choice)

    assert (group.batch.computed, rows.batch.computed) == (8192 + 8 * 512, 8 * 8704)
    assert group.ulysses == row.ulysses
    assert group.memory.activations == pytest.approx(row.memory.activations, rel=0.1)
    assert group.memory.activations < 0.2 * rows.memory.activations
    fast, slow = (one.cost(8704, choice) for one in (shared, unshared))
    assert 0.15 < fast / slow < 0.3  # 0.18 of the tokens, and as many weights to send


def test_a_group_may_be_nearly_as_long_as_one_row(planner):
    cluster, options = Cluster.of(2, "80GB"), {"sp": 2, "sharding": "zero3", "offload": False, **FEW_DRY_RUNS}
    row, group = (planner("llama-8b", cluster, "train.optimizer=sgd", group=one, **options) for one in ((), (8, 512)))
    longest = group.longest()

    assert row.load(longest.length + 7 * 512, longest.choice) == pytest.approx(1, abs=0.02)


def test_fsdp2_pads_experts_to_the_ranks(planner):
    planner = planner("qwen3-30b-a3b", Cluster.of(1024, "80GB"), pp=1)
    fsdp, zero = (planner.plan(1024, Choice(1024, sharding=name)).memory for name in ("fsdp2", "zero3"))

    # 128 experts are nearly all of the weights, and each rank has room for a full one.
    assert 7 < fsdp.gradients / 4 / (zero.gradients / 2) < 8


def test_earlier_stages_hold_more_micro_batches(planner):
    runs = planner("llama-8b", Cluster.of(4, "80GB"), "pp=4", "layer_ranges=0:8,8:16,16:24,24:32", pp=4).runs
    choice = Choice(pp=4, checkpointing=True, micro_batches=16)
    second, third = (step_memory(runs, 8192, choice, stage).peak for stage in (1, 2))

    assert second - third == pytest.approx(9 * 8192 * 4096 * 2, rel=0.01)  # eight layers' inputs, and the output
    assert step_memory(runs, 8192, replace(choice, micro_batches=3), 2).peak == second


@pytest.mark.parametrize(
    ("name", "billions", "gpus"),
    [
        pytest.param("llama-70b", 70.6, 64, marks=pytest.mark.exhaustive),
        pytest.param("qwen3-30b-a3b", 30.5, 16, marks=pytest.mark.exhaustive),
        ("qwen3.5-9b", 9.0, 8),
        pytest.param("deepseek-v3", 671.0, 1024, marks=pytest.mark.exhaustive),
    ],
)
def test_large_models_have_their_published_size_and_a_plan(planner, name, billions, gpus):
    planner = planner(name, Cluster.of(gpus, "80GB"))
    plan = planner.cheapest(2**17)

    assert round(elements(planner.meta_model.weights) / 1e9, 1) == billions
    assert plan.choice.dp * plan.choice.sp * plan.choice.pp == gpus and plan.memory.total <= 80 * GB
