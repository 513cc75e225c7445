"""`use_liger_kernel` and `torch_compile` take the steps of one process without them."""

import sys
from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.utils import counters

from seqshard.recipe.training_args import training_arguments
from tests.support.launchers import assert_sharded, launched, launcher
from tests.support.liger import liger_allowed, liger_calls
from tests.support.models import tiny
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.steps import raised_by
from tests.support.training import SAMPLES, assert_same_run, make_trainer, one_process

COMPILED = {"torch_compile_backend": "aot_eager", "tf32": False}
LIGER = {"use_liger_kernel": True}
exhaustive, extras, slow = pytest.mark.exhaustive, pytest.mark.extras, pytest.mark.slow


def train_briefly(mesh, model, folder, environment, **arguments):
    torch.compiler.reset()
    counters.clear()
    file, uses_liger = sys.modules[type(model).__module__], "use_liger_kernel" in arguments
    with launched(environment), liger_allowed(model) if uses_liger else nullcontext():
        options = {"num_train_epochs": 1, "train_sampling_strategy": "sequential", **arguments}
        trainer = make_trainer(mesh, model, folder, {"train_dataset": SAMPLES[:6]}, **options)
        with liger_calls() if uses_liger else nullcontext() as calls:
            trainer.train()
        trainer.save_model()
        assert len(calls) == 3 if uses_liger else counters["stats"]["unique_graphs"]
        assert file.LlamaMLP.__module__ == file.__name__, "a model that is loaded later must be the stock one"
        assert not hasattr(trainer.model_wrapped, "_orig_mod"), "only the layers are compiled"
        if mesh.pp_size == 1:
            assert_sharded(trainer)
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def assert_trains_exactly(ranks, folder, environment, **arguments):
    model = tiny()
    histories = ranks.run(train_briefly, model, folder, environment, **arguments)
    saved = type(model).from_pretrained(folder).state_dict()
    assert_same_run([(history, saved) for history in histories], model, one_process(model, [range(6)], 4))


@pytest.mark.parametrize(
    ("sharding", "arguments"),
    [
        pytest.param(None, LIGER, marks=[extras, slow], id="ddp-liger"),
        pytest.param(None, COMPILED, marks=exhaustive, id="ddp-compiled"),
        pytest.param("fsdp2", LIGER, marks=[extras, exhaustive], id="fsdp2-liger"),
        pytest.param("fsdp2", COMPILED, marks=exhaustive, id="fsdp2-compiled"),
        pytest.param("zero3", LIGER, marks=[extras, exhaustive], id="zero3-liger"),
        pytest.param("zero3", COMPILED, marks=[extras, exhaustive], id="zero3-compiled"),
    ],
)
def test_the_steps_equal_one_process(ranks, tmp_path, sharding, arguments):
    environment = launcher(sharding) if sharding else {}
    assert_trains_exactly(ranks(2), tmp_path, environment, gradient_checkpointing=arguments is COMPILED, **arguments)


@slow
def test_torch_compile_compiles_the_layers_and_not_the_model(ranks, tmp_path):
    assert_trains_exactly(ranks(2), tmp_path, {}, torch_compile_backend="eager", tf32=False)


@slow
def test_stages_compile_their_layers(ranks, tmp_path):
    assert_trains_exactly(ranks(pp=2), tmp_path, {}, gradient_checkpointing=True, **COMPILED)


@slow
def test_an_accelerate_config_compiles_the_layers_too(ranks, tmp_path):
    assert_trains_exactly(ranks(2), tmp_path, {"ACCELERATE_DYNAMO_BACKEND": "EAGER"})


def recipe_arguments(mesh, recipe):
    with launched({}):
        args = training_arguments(recipe, mesh, tiny().config)
    return args.use_liger_kernel, args.torch_compile


@slow
@pytest.mark.parametrize(("key", "expected"), [("liger_layers", (True, False)), ("compile_layers", (False, True))])
def test_a_recipes_keys_set_the_arguments(ranks, tmp_path, key, expected):
    recipe = recipe_in(tmp_path, "smollm2-135m", f"model.{key}=true")
    assert ranks(2).run(recipe_arguments, recipe) == [expected] * 2


def fine_tune_with_liger(mesh, recipe):
    with liger_allowed(tiny()), liger_calls() as calls:
        return fine_tune(mesh, [recipe]), len(calls)


@extras
@slow
def test_a_recipe_trains_with_ligers_layers_and_loss(ranks, tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    (tmp_path / "rows.jsonl").write_text('{"text": "A short line."}\n')
    keys = "model.liger_layers=true", "model.loss_backend=liger", "data.eval=null", "train.max_steps=1"
    recipe = recipe_in(tmp_path, "smollm2-135m", "sp=2", f"data.train={tmp_path}/rows.jsonl", *keys)
    assert ranks(2).run(fine_tune_with_liger, recipe) == [(None, 3)] * 2


def refusal(mesh, folder, **arguments):
    with launched({}):
        return raised_by(make_trainer, mesh, tiny(), folder, **arguments)


@slow
@pytest.mark.parametrize(
    ("pp", "arguments", "message"),
    [(1, COMPILED, "Turn one of them off"), (2, {}, "apply Liger to the model before it is split")],
)
def test_liger_is_refused_with_compiling_and_on_a_stage(ranks, tmp_path, pp, arguments, message):
    for text in ranks(2 // pp, pp=pp).run(refusal, tmp_path, **LIGER, **arguments):
        assert message in text
