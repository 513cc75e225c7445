"""Gated DeltaNet models compute a shared prefix once, in plain torch and on flash-linear-attention's interface."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.support.cases import exhaustive_except
from tests.support.fla_stand_in import fla_installed
from tests.support.models import tiny
from tests.support.reference import stock_step
from tests.support.steps import assert_same_step, assert_within_bf16_limit, checkpointed, every_mesh, sharded_step
from tests.support.trees import assert_shared_step_matches_reference, branching, forest, group

pytestmark = pytest.mark.slow
both_kernels = pytest.mark.parametrize("kernel", ["torch", "fla"])
# At sp=4 the last rank's responses fork from the first rank's prompt, and again after one, two and three tokens.
RESPONSES = branching((0, 0, 29), (0, 17, 14), (1, 18, 2), (1, 19, 9), (3, 20, 1), (0, 17, 12), (0, 17, 13))


def step_with(kernel, mesh, *args, **options):
    with fla_installed(takes_fp32=True) if kernel == "fla" else nullcontext() as spy:
        step = sharded_step(mesh, *args, **options)
    assert kernel != "fla" or spy.called
    return step


def on(kernel):
    return partial(step_with, kernel)


@pytest.mark.exhaustive
@every_mesh
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize("kernel", exhaustive_except(["torch", "fla"], "fla"))
def test_states_and_convolutions_fork_on_every_mesh(ranks, kernel, model_type, sp, dp):
    replicas = [RESPONSES, forest()][:dp]
    assert_shared_step_matches_reference(ranks(sp, dp), tiny(model_type), *replicas, step=on(kernel))


@pytest.mark.exhaustive
@both_kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tree_is_recomputed_under_checkpointing(ranks, kernel, reentrant):
    prepare = partial(checkpointed, reentrant=reentrant)
    assert_shared_step_matches_reference(ranks(3), tiny("qwen3_5_text"), forest(), step=on(kernel), prepare=prepare)


@pytest.mark.parametrize("kernel", exhaustive_except(["torch", "fla"], "fla"))
def test_ranks_keep_step_when_only_the_decay_is_trained_and_one_holds_no_fork(ranks, kernel):
    model = tiny("qwen3_5_text")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("in_proj_a" in name)
    documents = group(20, [3, 5]) + branching((0, 0, 14), seed=1)
    assert_shared_step_matches_reference(ranks(3), model, documents, step=on(kernel))


@pytest.mark.parametrize("kernel", exhaustive_except(["torch", "fla"], "torch"))
def test_holes_lie_just_before_a_fork_and_just_after_it(ranks, kernel):
    model, ids = tiny("qwen3_5_text"), torch.stack([one.ids for one in group(20, [6, 6, 6])])
    mask = torch.ones_like(ids)
    mask[:, 18:20] = mask[1, 20:22] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    *step, held = ranks(2).run(on(kernel), model, [batch])[0]
    assert_same_step(step, stock_step(model, batch))
    assert held == [(20 + 3 * 6) // 2]


@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3], 2))
def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, sp):
    batches = [group(40, [9, 20, 3], seed) for seed in range(12)]
    assert_within_bf16_limit(ranks(sp), tiny("qwen3_5_text"), batches)
