"""A recipe's `moe` keys, on real ranks."""

import json

import pytest
import torch

from seqshard import init_mesh
from seqshard.errors import RecipeError
from seqshard.recipe.data import Inputs
from seqshard.recipe.run import FineTuning
from tests.support.batches import Document
from tests.support.cases import exhaustive_except
from tests.support.models import auto_class
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, reference_step
from tests.support.vision import ALL_VISION_TYPES

RECIPE = "qwen3-30b-a3b"


def first_log(recipe):
    return json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"][0]


def start_and_end(folder, model_type, dtype):
    return [auto_class(model_type).from_pretrained(folder / name, dtype=dtype) for name in ("model", "out")]


@pytest.mark.slow
@pytest.mark.parametrize(("in_config", "key", "expected"), [(False, 0.3, 0.3), (True, 0, 0.0), (True, "null", 0.7)])
def test_a_step_has_the_coefficient_asked_for_and_saves_the_stock_config(ranks, tmp_path, in_config, key, expected):
    save_tiny(tmp_path, "qwen3_moe", output_router_logits=in_config)
    settings = (
        "moe.freeze_experts=true",
        "model.dtype=float32",
        "train.optimizer=sgd",
        "train.max_grad_norm=0",
        "train.learning_rate=1",
    )
    recipe = recipe_in(tmp_path, RECIPE, "sp=2", *settings, f"moe.balance_coefficient={key}")
    inputs = Inputs(recipe, False, print)
    assert len(inputs.train_rows) == 1, "so the second replica is empty"
    assert ranks(2, 2).run(fine_tune, [recipe] * 2) == [None] * 4

    start, end = start_and_end(tmp_path, "qwen3_moe", torch.float32)
    assert (end.config.output_router_logits, end.config.router_aux_loss_coef) == (in_config, 0.7)
    start.config.update({"output_router_logits": True, "router_aux_loss_coef": expected})
    pairs = [(torch.tensor(one.ids).long(), torch.tensor(one.trained)) for one in inputs.documents()]
    loss, gradients = reference_step(start, [Document(ids, ids.where(trained, -100)) for ids, trained in pairs])
    change = {name: weight - end.get_parameter(name) for name, weight in start.named_parameters()}
    frozen = [name for name in change if ".experts." in name]
    assert frozen and not any(change.pop(name).any() for name in frozen)
    assert_same_gradients(change, {name: gradients[name] for name in change})
    log = first_log(recipe)
    assert log["loss"] == pytest.approx(loss, abs=LOSS_TOLERANCE)
    assert log["loss"] == pytest.approx(log["language_loss"] + expected * log.get("balance_loss", 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3", "glm4v_moe", "qwen3_next"], "mixtral", "gpt_oss", "glm4v_moe"
    ),
)
def test_bf16_experts_train_and_come_back_from_a_stock_checkpoint(ranks, tmp_path, model_type):
    save_tiny(tmp_path, model_type)
    keys = "sp=2", "moe.balance_coefficient=null"
    recipe = recipe_in(tmp_path, RECIPE, *keys, *["vision.freeze_tower=true"] * (model_type in ALL_VISION_TYPES))
    assert ranks(sp=2).run(fine_tune, [recipe]) == [None] * 2
    start, end = start_and_end(tmp_path, model_type, torch.bfloat16)
    for name, weight in start.named_parameters():
        # AdamW's first step is the learning rate, 0.05, whatever the gradient.
        largest = (end.get_parameter(name) - weight).abs().max().item()
        assert largest == pytest.approx(0 if ".visual." in name else 0.05, abs=0.02), name
    assert first_log(recipe)["expert_load_max"] > 1


@pytest.mark.parametrize(
    ("model_type", "message"),
    [("llama", "this llama model has no experts"), ("deepseek_v3", "has no load-balancing loss")],
)
def test_a_key_that_would_do_nothing_is_refused(tmp_path, model_type, message):
    save_tiny(tmp_path, model_type)
    with pytest.raises(RecipeError, match=message):
        FineTuning(recipe_in(tmp_path, RECIPE, "sp=1"), init_mesh())
