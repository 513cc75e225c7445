"""`train.arguments` and `lora.arguments`: their types, their mistakes, and what they do to a run."""

import json
import random
import re
from dataclasses import fields
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, TrainingArguments

from seqshard import init_mesh
from seqshard.errors import RecipeError
from seqshard.recipe import training_args
from seqshard.recipe.data import Inputs
from seqshard.recipe.schema import load_recipe, lora_arguments, recipe_keys, train_arguments
from seqshard.recipe.spelling import LORA_KEYS, TRAIN_KEYS
from seqshard.recipe.training_args import check_arguments, training_arguments
from tests.support.launchers import launched
from tests.support.reference import LOSS_TOLERANCE
from tests.support.runs import launch, small_recipe

MINIMAL = "output_dir: out\nmodel: {name: m}\ndata: {train: t.jsonl, eval: e.jsonl}\n"
PLATEAU = "A.lr_scheduler_type=reduce_lr_on_plateau train.eval_steps=1"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "recipe.yaml").write_text(MINIMAL + text)
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def built(recipe):
    check_arguments(recipe)
    with launched({}):
        return training_arguments(recipe, init_mesh(), PreTrainedConfig())


def test_each_argument_takes_the_type_of_its_field_from_a_file_and_from_overrides(load):
    in_file = load(
        """
train:
  arguments:
    Adam_Beta2: 0.95
    adam_epsilon: 1e-6
    run_name: 007
    eval_strategy: no
    eval_on_start: No
    optim: Adafactor
    lr_scheduler_type: cosine_with_min_lr
    lr_scheduler_kwargs: {min_lr_rate: 0.1}
lora:
  rank: 4
  arguments:
    use_rslora: yes
    layers_to_transform: [0, 2]
    rank_pattern: {layers.0.Wqkv: 8}
"""
    )
    train = "adam_beta2=0.95 ADAM_EPSILON=1e-6 run_name=007 eval_strategy=no eval_on_start=false optim=adafactor"
    train += " lr_scheduler_type=cosine_with_min_lr lr_scheduler_kwargs.min_lr_rate=.1"
    lora = "use_rslora=true layers_to_transform=[0,2] rank_pattern.layers.0.Wqkv=8"
    keys = [f"train.arguments.{key}" for key in train.split()] + [f"lora.arguments.{key}" for key in lora.split()]
    for recipe in (in_file, load("", "lora.rank=4", *keys)):
        assert train_arguments(recipe) == {
            **{"adam_beta2": 0.95, "adam_epsilon": 1e-6, "run_name": "007", "eval_strategy": "no"},
            **{"eval_on_start": False, "optim": "adafactor", "lr_scheduler_type": "cosine_with_min_lr"},
            "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        }
        expected = {"use_rslora": True, "layers_to_transform": [0, 2], "rank_pattern": {"layers.0.Wqkv": 8}}
        assert lora_arguments(recipe) == expected


def test_an_override_changes_one_argument_and_null_unsets_any_key(load):
    text = "train: {schedule: linear, arguments: {adam_beta1: 0.8, run_name: a, lr_scheduler_kwargs: {a: 1, b: 2}}}"
    overrides = "arguments.run_name=null", "arguments.lr_scheduler_kwargs.b=3", "schedule=null"
    recipe = load(text, *(f"train.{key}" for key in overrides))
    assert train_arguments(recipe) == {"adam_beta1": 0.8, "lr_scheduler_kwargs": {"a": 1, "b": 3}}
    assert recipe.train.schedule == "cosine" and "schedule" not in recipe.train.model_fields_set


def test_no_argument_silently_replaces_what_a_key_has_set(load):
    """Whatever a recipe's keys put into TrainingArguments is refused as an argument, or is meant to be replaced."""
    assert {*TRAIN_KEYS.values(), *LORA_KEYS.values()} <= set(recipe_keys())
    replaceable = {"optim", "lr_scheduler_type", "warmup_steps", "eval_strategy", "save_strategy"}
    replaceable |= {"per_device_eval_batch_size", "eval_on_start", "logging_nan_inf_filter", "tf32"}
    for name in training_args._keywords(load("")).keys() - replaceable - {"ddp_find_unused_parameters"}:
        with pytest.raises(RecipeError, match=r"clashes with the recipe key|is refused"):
            load("", f"train.arguments.{name}=1")


def test_any_value_for_any_argument_is_taken_or_refused_in_one_line(load):
    rng, values = random.Random(0), ["0", "-1", "0.5", "7", "true", "word", "[1, 2]", "{a: 1}", "{", "1e999"]
    for field in fields(TrainingArguments):
        try:
            check_arguments(load("", f"train.arguments.{field.name}={rng.choice(values)}"))
        except RecipeError as error:
            assert "\n" not in str(error) and re.search(f"arguments|{field.name}", str(error))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("A.learning_rate=1", "A.learning_rate clashes with the recipe key train.learning_rate"),
        ("lora.rank=4 lora.arguments.r=8", "lora.arguments.r clashes with the recipe key lora.rank"),
        ("A.optim=adafactor train.optimizer=sgd", "A.optim clashes with train.optimizer"),
        ("A.warmup_steps=0.1 train.warmup_steps=3", "A.warmup_steps clashes with train.warmup_steps"),
        ("A.warmup_steps=10", "For a count, set train.warmup_steps"),
        ("A.warmup_ratio=0.1", "Set A.warmup_steps to the ratio"),
        ("A.adam_bta2=0.9", "no argument of TrainingArguments. Did you mean A.adam_beta2?"),
        ("lora.rank=4 lora.arguments.use_dorra=true", "Did you mean lora.arguments.use_dora?"),
        ("lora.arguments.use_dora=true", "lora.arguments is set, but LoRA is off"),
        ("A.adam_beta2=0,95", "is '0,95', but should be a valid number"),
        ("A.adam_beta2=true", "should be a valid number"),
        ("A.optim=adamw8bit", "should be one of adamw_8bit"),
        ("A.hub_token=hf_secret", "Set HF_TOKEN"),
        ("A.hub_model_id=me/model", "no effect without A.push_to_hub"),
        ("A.push_to_hub=true A.hub_strategy=every_save", "could not resume"),
        ("A.torch_compile_mode=default", "no effect without model.compile_layers"),
        ("A.lr_scheduler_kwargs.min_lr=1e-6", "cannot make the cosine schedule"),
        ("A.lr_scheduler_type=cosine_with_min_lr", "One of min_lr or min_lr_rate"),
        ("A.lr_scheduler_kwargs.num_cycles=two", "cannot make the cosine schedule"),
        ("A.lr_scheduler_kwargs.power=2 train.schedule=constant", "no effect on a constant rate"),
        ("A.lr_scheduler_type=constant train.warmup_steps=2", "has no warmup"),
        ("A.dataloader_prefetch_factor=2", "transformers refuses A ("),
        ("A.neftune_noise_alpha=5 method=dpo", "is for sft"),
        ("A.load_best_model_at_end=true", "A.load_best_model_at_end compares evaluations during training"),
        ("train.early_stopping=2 data.eval=null", "Set train.eval_steps, and data.eval or data.eval_fraction"),
        ("A.save_only_model=true", "could not resume"),
        ("A.log_level=verbose", "but should be 'detail'"),
        ("A.eval_delay=-1", "should not be negative"),
        ("A.optim=sgd A.optim_args=nesterov=true", "sgd refuses optim_args"),
        ("A.ddp_bucket_cap_mb=9 sharding=fsdp2", "is for DDP"),
        ("A.push_to_hub=true lora.rank=4 model.rope_scaling=yarn", "Set lora.merge"),
        (f"{PLATEAU} A.lr_scheduler_kwargs.patience=abc", "cannot make the reduce_lr_on_plateau schedule"),
        (f"{PLATEAU} A.lr_scheduler_kwargs.mode=max", "the wrong way for loss"),
        ("A.adam_beta2=1.5", "adam_beta2 is 1.5"),
        ("A.optim=adafactor sharding=zero2", "Use FSDP2 or DDP"),
        ("A.eval_strategy=epoch data.eval=null", "has nothing to evaluate"),
        ("train.report_to=wandb", "wandb, which is not installed. Run `pip install wandb`."),
        ("train.report_to=tensorbord", "Did you mean tensorboard?"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(load, monkeypatch, keys, message):
    monkeypatch.setattr(training_args, "get_available_reporting_integrations", list)
    with pytest.raises(RecipeError, match=re.escape(re.sub(r"\bA\b", "train.arguments", message))) as caught:
        check_arguments(load("", *keys.replace("A.", "train.arguments.").split()))
    assert "hf_secret" not in str(caught.value)


def test_the_best_checkpoint_needs_no_matching_saves_and_a_low_perplexity_is_good(load):
    args = built(load("train: {early_stopping: 2, eval_steps: 30, arguments: {metric_for_best_model: perplexity}}"))
    assert (args.load_best_model_at_end, args.save_steps, args.greater_is_better) == (True, 500, False)
    args = built(load("train: {arguments: {eval_strategy: epoch, load_best_model_at_end: true}}"))
    assert (args.load_best_model_at_end, args.metric_for_best_model, args.greater_is_better) == (True, "loss", False)


@pytest.mark.parametrize(("metric", "mode"), [("loss", "min"), ("token_accuracy", "max")])
def test_a_plateau_is_one_of_the_metric_in_its_own_direction(load, metric, mode):
    keys = f"{PLATEAU} A.metric_for_best_model={metric}".replace("A.", "train.arguments.").split()
    assert built(load("", *keys)).lr_scheduler_kwargs == {"mode": mode}


@pytest.mark.slow
def test_betas_and_a_schedule_reach_the_optimizer_and_a_resumed_run_must_keep_them(ranks, tmp_path):
    recipe = small_recipe(tmp_path)
    given = "adam_beta1=0.5 warmup_steps=0.25 lr_scheduler_type=cosine_with_min_lr lr_scheduler_kwargs.min_lr_rate=0.5"
    keys = [f"train.{key}=null" for key in ("optimizer", "schedule", "warmup_steps")]
    keys += [f"train.arguments.{key}" for key in (*given.split(), "run_name=first try")]

    assert launch(ranks(sp=2), recipe(*keys), stops=True) == "stopped"
    refusal = launch(ranks(sp=2), recipe(*keys, "train.arguments.adam_beta2=0.9"))
    assert "train.arguments.adam_beta2 was None, and is now 0.9" in refusal
    assert launch(ranks(sp=2), recipe(*keys)) is None

    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    rates = [entry["learning_rate"] / 0.05 for entry in history if "loss" in entry]
    assert rates == pytest.approx([0, 1, 0.875, 0.625])
    saved = torch.load(tmp_path / "out/training_args.bin", weights_only=False)
    assert (saved.adam_beta1, saved.run_name) == (0.5, "first try")


@pytest.mark.slow
def test_an_unknown_metric_is_named_before_the_first_step(ranks, tmp_path):
    keys = f"data.eval={tmp_path}/train.jsonl", "train.eval_steps=1", "train.arguments.metric_for_best_model=f1"
    assert "is f1, but an evaluation gives only loss, perplexity" in launch(ranks(sp=2), small_recipe(tmp_path)(*keys))
    assert not list(tmp_path.glob("out/checkpoint-*"))


@pytest.mark.slow
def test_dft_and_neftune_reach_the_first_steps_loss(ranks, tmp_path):
    recipe = partial(small_recipe(tmp_path), "train.max_steps=1", "train.batch_size=4", "overwrite=true")
    model, log_probs = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), []
    for document in Inputs(recipe(), False, print).documents():
        ids = torch.tensor(document.ids).long()
        own = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        log_probs.append(own[torch.tensor(document.trained[1:])].detach())
    log_probs = torch.cat(log_probs)

    def first_loss(key):
        assert launch(ranks(sp=2), recipe(key)) is None
        return json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]["loss"]

    assert first_loss("sft.loss=dft") == pytest.approx(-(log_probs * log_probs.exp()).mean().item(), rel=1e-4)
    assert abs(first_loss("train.arguments.neftune_noise_alpha=15") + log_probs.mean()) > 100 * LOSS_TOLERANCE
