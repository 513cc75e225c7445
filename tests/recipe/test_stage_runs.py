"""Checkpoints, pairs and recipes, with the layers split over ranks."""

import copy
import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from seqshard.errors import RecipeError
from seqshard.recipe.schema import load_recipe
from tests.support.cases import exhaustive_except
from tests.support.launchers import launcher
from tests.support.methods import (
    classifier,
    forwards_of,
    pair_documents,
    pairs,
    policy,
    processor_of,
    reward_loss,
    steps_of,
    train_method,
)
from tests.support.models import tiny, with_lora
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients
from tests.support.steps import raised_by
from tests.support.training import assert_same_run, sgd_step
from tests.trainer.checkpoints.test_checkpoints import changes, run, weights_in
from tests.trainer.methods.test_pairs import dpo_in_one_process, saved_state

pytestmark = pytest.mark.slow

RECIPE = "deepseek-v4-flash-lora"


def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(ranks, tmp_path):
    model, stages = tiny(attention_dropout=0.2, tie_word_embeddings=True), ranks(2, pp=2)
    logs = stages.run(run, {}, model, tmp_path, max_steps=4)
    assert stages.run(run, {}, model, tmp_path / "resumed", tmp_path / "checkpoint-2", max_steps=4) == logs
    assert weights_in(tmp_path / "resumed") == weights_in(tmp_path) != weights_in(tmp_path / "checkpoint-2")


def test_a_checkpoint_moves_between_splits(ranks, tmp_path):
    model = tiny(num_hidden_layers=3, tie_word_embeddings=True)
    ranks().run(run, {}, model, tmp_path)
    ranks(dp=2, pp=2).run(run, {}, model, tmp_path / "two", tmp_path / "checkpoint-2")
    ranks(pp=3).run(run, {}, model, tmp_path / "three", tmp_path / "two/checkpoint-4")
    ranks(2).run(run, launcher("fsdp2"), model, tmp_path / "sharded", tmp_path / "three/checkpoint-5")
    for end in ("two", "three", "sharded"):
        assert_same_gradients(changes(model, tmp_path / end), changes(model, tmp_path))


@pytest.mark.parametrize(
    "reference",
    exhaustive_except(["copy", "given", pytest.param("adapter off", marks=pytest.mark.extras)], "given", "adapter off"),
)
def test_dpo_takes_one_process_steps(ranks, tmp_path, reference):
    lora = reference == "adapter off"
    model, processor = policy("llama" if lora else "mixtral", tie_word_embeddings=not lora), processor_of("llama")
    model = with_lora(model, target_modules=["q_proj", "lm_head"]) if lora else model
    options = {"train_dataset": pairs(), "processing_class": processor}
    if reference == "given":
        options["reference_model"] = copy.deepcopy(model)
    results = ranks(dp=2, pp=2).run(
        train_method, {}, "DPOTrainer", model, tmp_path, options, num_train_epochs=2, evaluates=True
    )
    saved = saved_state(tmp_path, model, AutoModelForCausalLM)
    expected = dpo_in_one_process(model, pair_documents(processor, pairs()))
    assert_same_run([(steps_of(history), saved) for history, _ in results], model, expected)
    assert len({(history[0]["eval_margin"], steps_of(history)[-1]["margin"]) for history, _ in results}) == 1


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_a_reward_model_takes_one_process_steps(ranks, tmp_path, lora):
    model, processor = classifier(), processor_of("llama")
    model = with_lora(model, task_type="SEQ_CLS") if lora else model
    options = {"train_dataset": pairs(), "processing_class": processor}
    results = ranks(dp=2, pp=2).run(train_method, {}, "RewardTrainer", model, tmp_path, options)
    saved, trained = saved_state(tmp_path, model, AutoModelForSequenceClassification), copy.deepcopy(model)
    logs = [
        sgd_step(trained, reward_loss(trained, step)) for step in forwards_of(pair_documents(processor, pairs()), 16)
    ]
    assert_same_run([(steps_of(history), saved) for history, _ in results], model, (logs, trained.state_dict()))


def grpo(mesh, folder):
    options = {"train_dataset": pairs(), "processing_class": processor_of("llama"), "rewards": len}
    return raised_by(train_method, mesh, {}, "GRPOTrainer", policy(), folder, options)


def test_methods_that_sample_are_refused(ranks, tmp_path):
    assert all("GRPOTrainer samples responses" in error for error in ranks(pp=2).run(grpo, tmp_path))
    with pytest.raises(RecipeError, match="grpo samples responses"):
        recipe_in(tmp_path, "smollm2-135m-grpo", "pp=2")


def losses_in(folder):
    return [entry["loss"] for entry in steps_of(json.loads((folder / "trainer_state.json").read_text())["log_history"])]


@pytest.mark.extras
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v4", ("layer_ranges=[0, 1), [1, 4)", "lora.merge=true")),
        pytest.param("qwen3_5_moe", ("lora.rank=null",), marks=pytest.mark.exhaustive),
    ],
)
def test_the_shipped_recipe_saves_what_one_stage_would(ranks, tmp_path, model_type, keys):
    """In bf16, and so with master weights where there is no adapter."""
    save_tiny(tmp_path, model_type)
    common = ("data.max_length=512", "data.overlong=truncate", "train.max_steps=2", "train.accumulation_steps=3")
    common += ("train.max_grad_norm=0", *keys)
    unsplit = recipe_in(tmp_path, RECIPE, *common, "pp=1", "layer_ranges=null", f"output_dir={tmp_path}/unsplit")
    assert ranks(2).run(fine_tune, [unsplit]) == [None] * 2
    assert ranks(2, pp=2).run(fine_tune, [recipe_in(tmp_path, RECIPE, *common, "pp=2")]) == [None] * 4
    assert losses_in(tmp_path / "out") == pytest.approx(losses_in(tmp_path / "unsplit"), abs=LOSS_TOLERANCE)
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "unsplit")


@pytest.mark.parametrize(
    ("keys", "name", "message"),
    [
        (["layer_ranges=0:1,1:3"], None, "stops at 3, but the model has 2 layers"),
        ([], "fsdp2", "a weight belongs to one stage"),
    ],
)
def test_a_recipes_mistake_stops_every_rank(ranks, tmp_path, keys, name, message):
    save_tiny(tmp_path, "llama")
    recipe = recipe_in(tmp_path, RECIPE, "sp=1", "pp=2", *keys)
    assert all(message in error for error in ranks(pp=2).run(fine_tune, [recipe], name and launcher(name)))


@pytest.mark.parametrize(("pp", "name"), [(2, None), (1, None), (1, "fsdp2")])
def test_a_checkpoint_that_lacks_a_weight_stops_every_rank(ranks, tmp_path, pp, name):
    save_tiny(tmp_path, "llama")
    weights = load_file(path := tmp_path / "model/model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, path, {"format": "pt"})
    recipe = recipe_in(tmp_path, RECIPE, f"sp={2 // pp}", f"pp={pp}")
    for error in ranks(2 // pp, pp=pp).run(fine_tune, [recipe], name and launcher(name)):
        assert "lacks the weight model.norm.weight, which would start untrained" in error


@pytest.mark.parametrize("text", ["0:22,22:43", "[0, 22), [22, 43)", "[[0,22],[22,43]]", " (0, 22) , (22, 43) "])
def test_an_override_gives_ranges_as_people_write_them(tmp_path, text):
    assert recipe_in(tmp_path, RECIPE, "pp=2", f"layer_ranges={text}").layer_ranges == [(0, 22), (22, 43)]


@pytest.mark.parametrize("text", ["[[0, 22], [22, 43]]", "0:22,22:43", "\n- 0:22\n- 22:43", '["[0, 22)", "[22, 43)"]'])
def test_so_does_a_recipe(tmp_path, text):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"version: 1\noutput_dir: a\nmodel: {{name: b}}\ndata: {{train: c}}\npp: 2\nlayer_ranges: {text}\n")
    assert load_recipe(path).layer_ranges == [(0, 22), (22, 43)]


@pytest.mark.parametrize(
    ("text", "message"),
    [("0:21,22:43", "gap"), ("0:23,22:43", "overlap"), ("0:43", "pp is 2"), ("0-21,22-42", "a start and a stop")],
)
def test_bad_ranges_are_refused_before_anything_is_loaded(tmp_path, text, message):
    with pytest.raises(RecipeError, match=message):
        recipe_in(tmp_path, RECIPE, "pp=2", f"layer_ranges={text}")
