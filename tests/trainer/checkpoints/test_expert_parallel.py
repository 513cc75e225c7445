"""A checkpoint does not depend on `ep`: a run moves between its values, and ends where one process does."""

import pytest
import torch

from tests.support.experts import tiny_moe
from tests.support.launchers import launcher
from tests.support.models import with_lora
from tests.support.reference import assert_same_gradients
from tests.support.stages import saved_state
from tests.support.training import SAMPLES
from tests.trainer.checkpoints.test_checkpoints import run
from tests.trainer.sharding.test_experts import ON_EXPERTS

pytestmark = pytest.mark.slow

# The load-balancing loss is over a forward, whose samples differ with dp.
NO_BALANCING = {"output_router_logits": False, "router_aux_loss_coef": 0.0}


def changes(model, folder):
    end = saved_state(folder, model)
    return {name: end[name] - start for name, start in model.named_parameters() if start.requires_grad}


@pytest.mark.parametrize(
    ("first", "second", "lora"),
    [
        ("ddp", "fsdp2", False),
        pytest.param("fsdp2", "ddp", False, marks=pytest.mark.exhaustive),
        pytest.param("ddp", "fsdp2", True, marks=pytest.mark.exhaustive),
        ("fsdp2", "ddp", True),
    ],
)
def test_adam_goes_on_from_ep_1_to_2_to_4_and_back_to_1(ranks, tmp_path, first, second, lora):
    model = tiny_moe(**NO_BALANCING)
    model = with_lora(model, **ON_EXPERTS) if lora else model
    one, two, four, back = (tmp_path / name for name in ("one", "two", "four", "back"))
    ranks().run(run, {}, model, one, max_steps=5)
    ranks(2, 2, ep=2).run(run, launcher(first), model, two, one / "checkpoint-2", max_steps=5)
    ranks(2, 2, ep=4).run(run, launcher(second), model, four, two / "checkpoint-3", max_steps=5)
    ranks().run(run, {}, model, back, four / "checkpoint-4", max_steps=5)
    for end in (two, four, back):
        assert_same_gradients(changes(model, end), changes(model, one))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fsdp2", "ddp"])
def test_stages_resume_split_experts_and_the_best_ones_are_loaded_at_the_end(ranks, tmp_path, name):
    """The best step is the one with the highest loss, so that it is an early one."""
    model, best = tiny_moe(**NO_BALANCING), {"load_best_model_at_end": True, "greater_is_better": True}
    best |= {"trainer": {"eval_dataset": SAMPLES}, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 4}
    best |= {"warmup_steps": 0}
    ranks(2, pp=2, ep=2).run(run, {}, model, first := tmp_path / "first", **best)
    ranks(2, 2, ep=4).run(run, launcher(name), model, resumed := tmp_path / "resumed", first / "checkpoint-3", **best)
    expected = saved_state(first / "checkpoint-1", model)
    for folder in (first, resumed):
        torch.testing.assert_close(saved_state(folder, model), expected, rtol=0, atol=0)
    last = changes(model, first / "checkpoint-4")
    assert_same_gradients(changes(model, resumed / "checkpoint-4"), last)
    assert not any(map(torch.equal, last.values(), changes(model, first).values()))
