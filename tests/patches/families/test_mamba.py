"""What is special about the state-space families. test_long_context.py has their meshes, shardings and rollouts."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import seqshard
from scripts.architectures import default_config
from seqshard.errors import UnsupportedModelError
from seqshard.verification.subject import without_noise
from seqshard.verification.tiny import random_model, shrink
from tests.support.batches import make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import with_lora
from tests.support.reference import stock_step
from tests.support.simple_gla_stand_in import simple_gla_installed
from tests.support.steps import assert_matches_reference, assert_same_step, sharded_step
from tests.support.trees import assert_shared_step_matches_reference, group

pytestmark = pytest.mark.slow
TYPES = ["bamba", "falcon_h1", "falcon_mamba", "mamba", "mamba2", "minimax", "nemotron_h", "zamba", "zamba2"]
TYPES += [pytest.param(name, marks=pytest.mark.recent) for name in ("granitemoehybrid", "jamba")]


def small(model_type, **settings):
    config = shrink(without_noise(default_config(model_type)))
    config.update(settings)
    return random_model(config).train()


@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, "falcon_h1", "mamba", "minimax"))
def test_the_mixers_run_through_masked_tokens_as_the_stock_ones_do(ranks, model_type):
    model, ids = small(model_type), torch.stack([one.ids for one in make_documents([21, 21])])
    mask = torch.ones_like(ids)
    mask[0, 12:15] = mask[1, 3] = 0
    # Neither a masked token nor the one after it is a target, as a row of attention without keys is arbitrary.
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)}
    assert_same_step(ranks(3).run(sharded_step, model, [batch])[0], stock_step(model, batch))


def test_the_time_step_is_held_within_its_limits(ranks):
    assert_matches_reference(ranks(3), small("mamba2", time_step_limit=(0.6, 0.8)), make_documents([30, 5]))


@pytest.mark.parametrize("model_type", ["mamba2", "mamba"])
def test_documents_of_several_chunks_start_within_one(ranks, model_type):
    assert_matches_reference(ranks(1), small(model_type), make_documents([150, 2, 70]))


def step_with(kernel, mesh, *args, **options):
    with simple_gla_installed(takes_fp32=True) if kernel == "fla" else nullcontext() as spy:
        step = sharded_step(mesh, *args, **options)
    assert kernel != "fla" or spy.called
    return step


@pytest.mark.parametrize("kernel", exhaustive_except(["torch", "fla"], "fla"))
def test_ranks_keep_step_when_only_the_decay_is_trained_and_one_holds_no_fork(ranks, kernel):
    model = small("mamba2")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("A_log"))
    documents = group(20, [3, 5]) + make_documents([14], seed=1)
    assert_shared_step_matches_reference(ranks(3), model, documents, step=partial(step_with, kernel))


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [("bamba", {"z_loss_coefficient": 0.1}, "z-loss"), ("mamba2", {"hidden_act": "gelu"}, "only silu")],
)
def test_a_setting_that_would_not_be_exact_is_refused(model_type, settings, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        seqshard.parallelize(small(model_type, **settings), seqshard.init_mesh())


@pytest.mark.extras
def test_an_adapter_that_the_stock_mixer_would_never_call_is_refused():
    with pytest.raises(UnsupportedModelError, match="Leave dt_proj out"):
        seqshard.parallelize(with_lora(small("mamba"), target_modules=["dt_proj"]), seqshard.init_mesh())
