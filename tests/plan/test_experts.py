"""Plans with expert parallelism: against real ranks, and for models of published sizes."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from random import Random

import pytest
import torch

import seqshard
from seqshard.patches.experts import own_gradient_reduction, split_weights
from seqshard.plan.choices import EXPERT_LOAD, GB, Choice, Cluster, Groups, Question
from seqshard.plan.dry_run import DryRuns, set_checkpointing
from seqshard.plan.memory import step_memory
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.report import describe
from seqshard.plan.search import TILE_TOKENS, Answer, Planner
from seqshard.plan.step_time import Traces, seconds_for_a_token
from seqshard.plan.traffic import step_traffic
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.schema import load_recipe, make_recipe
from tests.plan.configs import saved_config
from tests.plan.test_activations import MEMORY_OPTIONS
from tests.support.cases import exhaustive_except
from tests.support.experts import EXPERTS, tiny_moe
from tests.support.memory_options import LiveActivations
from tests.support.models import auto_class

pytestmark = pytest.mark.slow
LENGTH = 768
ON_EXPERTS = ("lora.rank=4", "lora.arguments.target_parameters=[experts.gate_up_proj, experts.down_proj]")
FEW_DRY_RUNS = {"checkpointing": True, "tile_tokens": None, "keep_attention": False}


def recipe_for(folder, *keys):
    return make_recipe({"output_dir": "-", "model": {"name": str(folder)}, "data": {"train": "-"}}, keys, "test")


def tiny_recipe(folder, model_type="qwen3_moe", *keys):
    config = tiny_moe(model_type, num_experts_per_tok=2, hidden_size=96).config
    config.save_pretrained(folder)
    return config, recipe_for(folder, "train.mixed_precision=none", *keys)


def peak_and_bytes(mesh, config, recipe, choice, favoured):
    """Of a step in which each token chooses at random among the first `favoured` experts."""
    model = auto_class(config.model_type).from_config(config, dtype=getattr(torch, recipe.model.dtype))
    wrapped = freeze_and_adapt(model.train(), recipe)
    memory_options = {"tile_tokens": choice.tile_tokens, "keep_attention": choice.keep_attention}
    seqshard.parallelize(wrapped.to(mesh.device), mesh, offload_activations=choice.offload, **memory_options)
    set_checkpointing(model, choice.checkpointing)
    assert split_weights(model)
    scores = torch.rand(2 * LENGTH, favoured, generator=torch.Generator().manual_seed(mesh.ep_rank))
    chosen = scores.topk(config.num_experts_per_tok).indices.to(mesh.device)
    route = seqshard.token_wise(lambda _, given: (given[0], chosen[: len(given[1])], given[2]))
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(route)

    ids = torch.arange(LENGTH, device=mesh.device)[None] % config.vocab_size
    with own_gradient_reduction(model):
        wrapped(input_ids=ids[:, :8], labels=ids[:, :8]).loss.backward()  # the gradients are counted apart
        before = mesh.traffic.expert_bytes
        with LiveActivations(smallest=0) as live:
            wrapped(input_ids=ids, labels=ids).loss.backward()
    return live.peak, mesh.traffic.expert_bytes - before


def measured(ranks, config, recipe, choice, favoured):
    pool = ranks(sp=choice.sp, dp=choice.dp, ep=choice.ep)
    return zip(*pool.run(peak_and_bytes, config, recipe, choice, favoured), strict=True)


def assert_planned_for_even_routing(ranks, config, recipe, choice):
    meta_model = MetaModel(recipe)
    even, roomy = (DryRuns(meta_model, torch.cuda.is_available(), expert_load=load) for load in (1, EXPERT_LOAD))
    peaks, sent = measured(ranks, config, recipe, choice, EXPERTS)

    assert step_memory(even, LENGTH, choice).peak == pytest.approx(max(peaks), rel=0.1)
    cluster = Cluster.of(choice.stage_size, "80GB")
    planned = step_traffic(meta_model, roomy.trace(LENGTH, choice), cluster, choice).ep
    assert planned.within == pytest.approx(sum(sent) / len(sent), rel=0.03)


MESHES = {"ep=2": (2, 1, 2), "ep=2, sp=2": (1, 2, 2), "ep=4, sp=2": (2, 2, 4)}
CASES = [f"{mesh}: {options}" for mesh, options in product(MESHES, MEMORY_OPTIONS)]


def choice_of(case):
    mesh, options = case.split(": ")
    return replace(MEMORY_OPTIONS[options], **dict(zip(("dp", "sp", "ep"), MESHES[mesh], strict=True)))


@pytest.mark.parametrize("case", exhaustive_except(CASES, "ep=2: tiled", "ep=4, sp=2: checkpointed"))
def test_with_even_routing_ranks_hold_and_send_what_was_planned(ranks, tmp_path, case):
    assert_planned_for_even_routing(ranks, *tiny_recipe(tmp_path), choice_of(case))


OTHER_EXPERTS = {
    "biases": ("gpt_oss",),
    "shared": ("deepseek_v3",),
    "bf16": ("qwen3_moe", "model.dtype=bfloat16"),
    "frozen": ("qwen3_moe", "moe.freeze_experts=true"),
    "lora": ("qwen3_moe", *ON_EXPERTS),
}


@pytest.mark.extras
@pytest.mark.parametrize("case", exhaustive_except(OTHER_EXPERTS, "lora"))
def test_so_they_do_with_other_experts(ranks, tmp_path, case):
    assert_planned_for_even_routing(
        ranks, *tiny_recipe(tmp_path, *OTHER_EXPERTS[case]), choice_of("ep=2: checkpointed")
    )


@pytest.mark.parametrize("case", exhaustive_except(CASES, "ep=2: plain"))
def test_a_rank_has_room_for_twice_an_even_share(ranks, tmp_path, case):
    (config, recipe), choice = tiny_recipe(tmp_path), choice_of(case)
    peaks, _ = measured(ranks, config, recipe, choice, EXPERTS // 2)

    planned = step_memory(DryRuns(MetaModel(recipe), torch.cuda.is_available()), LENGTH, choice).peak
    assert planned == pytest.approx(max(peaks), rel=0.1)


@pytest.mark.extras
@pytest.mark.parametrize("seed", exhaustive_except(range(24), 0, 1))
def test_a_smaller_ep_bounds_the_memory_and_time_of_a_larger_one_and_leaves_no_trace(tmp_path, seed):
    random = Random(seed)
    keys = random.choice([(), ON_EXPERTS, ("train.mixed_precision=bf16",), ("moe.freeze_experts=true",)])
    _, recipe = tiny_recipe(tmp_path, random.choice(["qwen3_moe", "gpt_oss", "deepseek_v3"]), *keys)
    choice = replace(random.choice(list(MEMORY_OPTIONS.values())), sp=random.choice([1, 2]))
    choice, length = replace(choice, dp=8 // choice.sp), random.choice([16, 300, 2000])
    question, meta_model = Question(recipe, Cluster.of(8, "80GB", 4)), MetaModel(recipe)
    runs = DryRuns(meta_model)
    unsplit = runs.trace(length, replace(choice, tile_tokens=None))

    for larger in (replace(choice, ep=ep) for ep in sorted(random.sample([2, 4, 8], 2))):
        bound = step_memory(runs.as_bounds(), length, larger).peak
        assert 0 < bound <= step_memory(runs, length, larger).peak + 64  # the experts' offsets shrink too
        fastest, real = (
            seconds_for_a_token(meta_model, question, replace(larger, tile_tokens=None), Traces(unsplit, own))
            for own in (None, runs.trace(length, larger))
        )
        assert fastest <= real
    again = DryRuns(meta_model, groups=Groups(1)).trace(length, replace(choice, tile_tokens=None))
    assert [usage[:3] for usage in again.backward.values()] == [usage[:3] for usage in unsplit.backward.values()]


@pytest.fixture
def planner(tmp_path):
    def make(name, cluster, *keys, **pinned):
        recipe = recipe_for(saved_config(name, tmp_path), "model.dtype=bfloat16", *keys)
        return Planner(Question(recipe, cluster, pinned))

    return make


@pytest.mark.parametrize("gpus", exhaustive_except(["80GB 200GB/s", "100GB 200GB/s", "100GB 10GB/s"], "80GB 200GB/s"))
def test_the_search_finds_what_trying_every_ep_finds(planner, gpus):
    memory, link = gpus.split()
    pinned = {"pp": 1, "sharding": "fsdp2", "offload_optimizer": False, "checkpointing": True, "keep_attention": False}
    searching, trying = (
        planner("qwen3-30b-a3b", Cluster.of(8, memory, host="4TB", link_speed=link), **pinned) for _ in "ab"
    )
    choices = (
        Choice(8 // sp, sp, 1, "fsdp2", True, tile, offload, ep=ep)
        for sp, ep, tile, offload in product([1, 2, 4, 8], [1, 2, 4, 8], [None, TILE_TOKENS], [False, True])
    )
    costs = {choice: trying.cost(65536, choice) for choice in choices if trying.load(65536, choice) <= 1}

    assert costs[searching.cheapest(65536).choice] == min(costs.values())
    assert len(searching.runs._traces) < len(trying.runs._traces) / 2


def test_ep_is_chosen_only_where_nothing_hides_the_gathering_of_experts(planner):
    planner = planner("qwen3-30b-a3b", Cluster.of(8, "141GB", host="0"), sp=1, pp=1, sharding="fsdp2", **FEW_DRY_RUNS)
    short, long = planner.cheapest(2048), planner.cheapest(65536)
    gathering = planner.plan(2048, replace(short.choice, ep=1))

    assert (short.choice.ep, long.choice.ep) == (8, 1)
    assert short.time.total < gathering.time.total / 2 and short.memory[:3] == gathering.memory[:3]
    # Only the 1.5B dense weights travel: twice in bf16, and their gradients in fp32.
    assert short.traffic.dp.within == pytest.approx(7 / 8 * 8 * 1.54e9, rel=0.06)
    # A token has an expert on 2 of 3 ranks. It goes there twice, and its gradient once. The results go once each way.
    assert short.traffic.ep.within == pytest.approx(48 * 5 * 7 * 2 / 3 * 2048 * 2048 * 2, rel=0.02)


def test_deepseek_v3_fits_256_gpus_only_with_ep(planner):
    pinned = {"sp": 8, "pp": 1, "sharding": "fsdp2", **FEW_DRY_RUNS}
    free, gathering = (planner("deepseek-v3", Cluster.of(256, "80GB"), **pinned, **more) for more in ({}, {"ep": 1}))
    plan = free.cheapest(32768)

    assert plan.choice.ep > 1 and plan.memory.total <= 80 * GB and gathering.cheapest(32768) is None
    # The largest weight is a layer's gate and up projections, which is also the largest file.
    text = describe(Answer(plan, None, False), free.meta_model, free.question.cluster, free.question.groups)
    assert f"rank 0 needs {2 * 256 * 4096 * 7168 * 2 / GB:.1f} GB of host memory" in text
    # Of a rank's 31 partners, 7 share its node.
    wide = free.plan(32768, replace(plan.choice, ep=32)).traffic.ep
    assert wide.between == pytest.approx(24 / 7 * wide.within)


@pytest.mark.parametrize(
    ("keys", "eps"),
    [
        ((), {1, 2, 4, 8}),
        (("train.mixed_precision=fp16",), {1}),
        (("train.arguments.optim=adamw_8bit",), {1}),
        (("train.arguments.optim=adamw_8bit", "moe.freeze_experts=true"), {1, 2, 4, 8}),
    ],
)
def test_an_ep_that_training_would_refuse_is_never_tried(tmp_path, keys, eps):
    _, recipe = tiny_recipe(tmp_path, "qwen3_moe", *keys)
    tried = Planner(Question(recipe, Cluster.of(48, "80GB", 6)))._strategies

    assert {one.ep for one in tried} == eps
    assert all(one.shards % one.ep == 0 and not one.needs_deepspeed for one in tried if one.ep > 1)


@pytest.mark.parametrize(
    ("own", "arguments", "ep"),
    [
        ("ep: 4", "", 1),
        ("ep: 4", "--as-written", 4),
        ("ep: 4", "--sharding zero1", 1),
        ("sharding: zero3", "--ep 2", 2),
        ("sharding: hsdp\nshard_size: 2", "ep=4", 4),
    ],
)
def test_a_recipes_ep_is_kept_as_its_other_choices_are(plan, tmp_path, own, arguments, ep):
    tiny_recipe(tmp_path / "model")
    Path("own.yaml").write_text("output_dir: out\nmodel: {name: model}\ndata: {train: a, max_length: 4096}\n" + own)
    options = "--gpus 4 --sp 1 --pp 1 moe.freeze_experts=true model.activation_checkpointing=false"
    result = plan(f"own.yaml {arguments} {options} --write new.yaml")

    assert result.exit_code == 0, result.stderr
    assert load_recipe(Path("new.yaml")).ep == ep
    assert json.loads(plan("new.yaml --as-written --gpus 4 --json").stdout)["found"]["keys"]["ep"] == ep
    for text in (f"pp=1 ep={ep}, ", "ep: routed tokens", "waiting for ep", "room for 2 times an even share"):
        assert (text in result.stdout) == (ep > 1)
