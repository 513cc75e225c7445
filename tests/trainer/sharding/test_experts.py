"""With the routed experts split over ranks, Trainer takes one process's steps."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch

import seqshard
from seqshard.verification.tiny import random_model
from tests.support.cases import exhaustive_except
from tests.support.experts import ON_EXPERTS, assert_split_run, is_of_experts, tiny_moe, train_split
from tests.support.launchers import EXTRAS, OFFLOAD, launched, launcher
from tests.support.methods import classifier, pairs, policy, prompts, train_method
from tests.support.models import tiny, with_lora
from tests.support.samples import Image, sample
from tests.support.shrunk import shrunk_config
from tests.support.stages import staged_trainer
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS
from tests.support.trees import forest
from tests.trainer.methods.test_online import SAMPLING, assert_online_run, train_online
from tests.trainer.methods.test_pairs import assert_dpo_run
from tests.trainer.sharding.test_hsdp import hsdp

pytestmark = pytest.mark.slow

TYPES = ("qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "qwen3_vl_moe")


def documents_for(model_type):
    if model_type != "qwen3_vl_moe":
        return DOCUMENTS
    return [sample(model_type, "a", Image(3, 2), "bc"), *DOCUMENTS[:5], sample(model_type, Image(1, 2), "d", seed=1)]


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize("sp", [1, 2, 4])
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.exhaustive
def test_steps_with_clipping_and_their_logs_equal_one_process(ranks, tmp_path, name, ep, sp, model_type):
    model, documents = tiny_moe(model_type), documents_for(model_type)
    assert_split_run(ranks(sp, 4 // sp, ep=ep), launcher(name), model, tmp_path, documents)


@pytest.mark.parametrize("case", ["hsdp", "one expert group to a copy", "offloaded"])
def test_other_settings_of_fsdp2_keep_the_steps(ranks, tmp_path, case):
    environments = {"hsdp": hsdp(2, 2), "one expert group to a copy": hsdp(1, 4)}
    environment = environments.get(case) or launcher("fsdp2", *OFFLOAD["fsdp2"])
    assert_split_run(ranks(2, 2, ep=2), environment, tiny_moe(), tmp_path)


@pytest.mark.parametrize(("sp", "dp"), [(2, 1), (1, 2)])
def test_each_stage_of_a_pipeline_splits_its_own_experts(ranks, tmp_path, sp, dp):
    assert_split_run(ranks(sp, dp, 2, ep=2), {}, tiny_moe("deepseek_v3", tie_word_embeddings=True), tmp_path)


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize("tile_tokens", [None, 3])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.exhaustive
def test_lora_on_the_experts_trains_as_in_one_process(ranks, tmp_path, model_type, tile_tokens, name):
    model, options = with_lora(tiny_moe(model_type), **ON_EXPERTS), {"tile_tokens": tile_tokens}
    assert_split_run(ranks(2, 2, ep=2), launcher(name), model, tmp_path, options=options, gradient_checkpointing=True)


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("options", "reentrant"),
    [
        ({"tile_tokens": 2}, None),
        ({"tile_tokens": 3}, True),
        ({}, False),
        ({"tile_tokens": 2, "offload_activations": True, "keep_attention": True}, False),
    ],
    ids=["tiled", "tiled and reentrant", "checkpointed", "all"],
)
@pytest.mark.exhaustive
def test_ranks_with_different_numbers_of_tiles_stay_in_step(ranks, tmp_path, name, options, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    settings = {} if reentrant is None else settings
    assert_split_run(ranks(2, 2, ep=4), launcher(name), tiny_moe(), tmp_path, options=options, **settings)


def test_a_shared_prefix_goes_to_its_experts_once_and_counts_for_each_document(ranks, tmp_path):
    assert_split_run(ranks(2, 2, ep=4), launcher("fsdp2"), tiny_moe(), tmp_path, forest())


def routed_to_the_first_rank():
    model = tiny_moe("deepseek_v3")
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[:4] += 10
    return model


@pytest.mark.parametrize(("name", "tile_tokens"), [("ddp", None), ("fsdp2", 2)])
def test_a_router_may_send_every_token_to_one_rank(ranks, tmp_path, name, tile_tokens):
    model, options = routed_to_the_first_rank(), {"options": {"tile_tokens": tile_tokens}}
    results = assert_split_run(
        ranks(2, 2, ep=2), launcher(name), model, tmp_path, **options, gradient_checkpointing=True
    )
    for name in filter(is_of_experts, start := model.state_dict()):
        busy, idle = (results[rank][1][name] - start[name].chunk(2)[rank] for rank in range(2))
        assert busy.any() and not idle.any()


def test_the_experts_may_be_all_that_trains(ranks, tmp_path):
    model = tiny_moe()
    for name, weight in model.named_parameters():
        weight.requires_grad_(is_of_experts(name))
    model.lm_head.weight.data *= 4  # so that their gradients alone are clipped
    assert_split_run(ranks(2, 2, ep=2), launcher("ddp"), model, tmp_path)


UNUSUAL = ["dbrx", "llama4_text", "longcat_flash", "nemotron_h", "granitemoe", "aria_text"]
RECENT = [pytest.param(name, marks=pytest.mark.recent) for name in ("ergo", "muse_spark")]


@pytest.mark.parametrize("model_type", exhaustive_except([*UNUSUAL, *RECENT], "dbrx", "llama4_text", "muse_spark"))
def test_experts_of_other_forms_are_split_alike(ranks, tmp_path, model_type):
    """Without a gate or a batch axis, with a norm, with a score on their input, or beside experts without weights."""
    model = random_model(shrunk_config(model_type, output_router_logits=False)).train()
    # One large step, beside which the rounding of a norm's weight is small.
    assert_split_run(
        ranks(2, 2, ep=2), launcher("fsdp2"), model, tmp_path, DOCUMENTS[:8], 8, options={"tile_tokens": 5}
    )


def refusal_of_adapters(mesh, model):
    adapted = with_lora(model, target_modules=[], target_parameters=["mlp.w1"])
    return raised_by(adapted, torch.ones(1, 2, dtype=torch.long)), raised_by(seqshard.parallelize, adapted, mesh)


@pytest.mark.recent
@pytest.mark.parametrize("ep", exhaustive_except([1, 2], 1))
def test_adapters_on_dbrxs_experts_are_refused_as_the_stock_model_fails_with_them(ranks, ep):
    for stock, ours in ranks(2, ep=ep).run(refusal_of_adapters, random_model(shrunk_config("dbrx"))):
        assert "'ParamWrapper' object has no attribute" in stock
        assert "UnsupportedModelError: PEFT cannot adapt DBRX's experts" in ours


@pytest.mark.parametrize(("name", "lora"), [("ddp", True), ("fsdp2", False)])
def test_dpo_splits_its_references_experts_too(ranks, tmp_path, name, lora):
    model = with_lora(policy("qwen3_moe"), **ON_EXPERTS) if lora else policy("qwen3_moe")
    assert_dpo_run(partial(ranks, ep=2), tmp_path, name, model, pairs())


def test_an_adapter_that_saves_the_experts_has_each_ranks_own_in_its_reference(ranks, tmp_path):
    model = with_lora(policy("qwen3_moe"), target_modules=["q_proj"], modules_to_save=["experts"])
    assert_dpo_run(partial(ranks, ep=2), tmp_path, "fsdp2", model, pairs())


def losses_with_an_earlier_optimizer(mesh, model, folder):
    with launched({}):
        optimizer = torch.optim.Adagrad(model.to(mesh.device).parameters(), initial_accumulator_value=0.1)
        (trainer := staged_trainer(mesh, model, folder, trainer={"optimizers": (optimizer, None)})).train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_an_optimizer_may_have_made_its_state_before_the_split(ranks, tmp_path):
    model = tiny_moe()
    unsplit, split = (ranks(2, ep=ep).run(losses_with_an_earlier_optimizer, model, tmp_path)[0] for ep in (1, 2))
    assert split == pytest.approx(unsplit, abs=1e-5)


def train_with_an_overfull_rank(mesh, *arguments, **options):
    failing = patch("seqshard.patches.experts.on_own_experts", side_effect=torch.OutOfMemoryError("too many rows"))
    with failing if mesh.ep_rank == 1 else nullcontext():
        train_method(mesh, *arguments, **options)


def test_a_rank_that_fails_alone_in_a_rollout_does_not_wait_for_the_others(ranks, tmp_path):
    arguments = tmp_path, "ddp", "GRPO", policy("qwen3_moe"), prompts(), SAMPLING
    with pytest.raises(AssertionError, match="too many rows"):
        train_online(ranks(dp=4, ep=2), *arguments, train=train_with_an_overfull_rank)


@pytest.mark.parametrize(("name", "kind", "judge"), [("ddp", "GRPO", "qwen2"), ("fsdp2", "PPO", "qwen3_moe")])
def test_rollouts_a_reference_and_a_reward_model_run_on_split_experts(ranks, tmp_path, name, kind, judge):
    model, judge = (make(of, num_experts=8) for make, of in ((policy, "qwen3_moe"), (classifier, judge)))
    assert_online_run(partial(ranks, ep=4), tmp_path, name, kind, model, judge=judge, kl_coefficient=0.2)


def refusal(mesh, environment, model, folder, **arguments):
    return raised_by(train_split, mesh, environment, model, folder, **arguments)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("dense", "has no fused, routed experts"),
        pytest.param("zero2", "ZeRO averages and shards each weight over all ranks", marks=EXTRAS),
        ("hsdp", "which ep=4 does not divide"),
        ("adafactor", "keeps state for a fused weight as a whole"),
        pytest.param("adamw_bnb_8bit", "keeps state for a fused weight as a whole", marks=EXTRAS),
    ],
)
def test_what_cannot_combine_is_refused_with_the_cause(ranks, tmp_path, case, cause):
    environment = hsdp() if case == "hsdp" else launcher(case if case == "zero2" else "ddp")
    model, optimizer = tiny() if case == "dense" else tiny_moe(), case if case.startswith("ada") else "sgd"
    for message in ranks(2, 2, ep=4).run(refusal, environment, model, tmp_path, optim=optimizer):
        assert cause in message


def counted_flos(mesh, model, folder):
    with launched({}):
        (trainer := staged_trainer(mesh, model, folder)).train()
    with (
        patch.object(trainer.model, "num_parameters", lambda **_: 1),
        patch.object(trainer.model, "named_modules", None),
    ):
        trainer.floating_point_ops({"input_ids": torch.zeros(1, 4)})  # it runs for each micro-batch, so walks nothing
    return trainer.state.total_flos


def test_transformers_own_count_of_flops_does_not_depend_on_ep(ranks, tmp_path):
    plain, split = (ranks(2, ep=ep).run(counted_flos, tiny_moe(), tmp_path) for ep in (1, 2))
    assert split == plain and plain[0] > 0
