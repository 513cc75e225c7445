"""A recipe names any optimizer, and is told at once if that cannot serve."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainingArguments

from seqshard.recipe.run import FineTuning
from seqshard.trainer.checkpoints.training_state import state_file
from seqshard.trainer.optimizers import names
from tests.support.launchers import launched, launcher
from tests.support.recipes import fine_tune
from tests.support.runs import small_recipe, stop_after_three
from tests.trainer.optimizers.test_steps import Gradients, assert_equal, reset_bitsandbytes, stock_optimizers

MUON = "train.optimizer=muon", "train.arguments.optim_args=momentum=0.9,eps=1e-6"
ADAM = "train.arguments.adam_beta1=0.8", "train.arguments.adam_beta2=0.9", "train.arguments.adam_epsilon=1e-3"
RUN = "train.schedule=constant", "train.learning_rate=0.02", "train.weight_decay=0.1"
KEYS = {
    "muon": (*MUON, *ADAM),
    "adamw_8bit": ("train.optimizer=null", "train.arguments.optim=adamw_8bit", *ADAM),
    "adafactor": ("train.optimizer=null", "train.arguments.optim=adafactor"),
}


def gradients_of_run(mesh, recipe, name):
    reset_bitsandbytes(name)
    with launched({}):
        job, seen = FineTuning(recipe, mesh), Gradients()
        job.trainer.add_callback(seen)
        job.run()
    return seen.steps


def in_fp32(mesh, model, name, folder, steps):
    with launched({}):
        optimizers, places = stock_optimizers(model, name, folder)
    for gradients in steps:
        for tensor, (key, index) in places.items():
            tensor.grad = gradients[key][index].float()
        for optimizer in optimizers:
            optimizer.step()
    return {key: weight.bfloat16() for key, weight in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offload"),
    [
        ("muon", True),
        pytest.param("adamw_8bit", False, marks=pytest.mark.extras),
        pytest.param("adafactor", True, marks=pytest.mark.exhaustive),
    ],
)
def test_bf16_weights_follow_the_stock_optimizer_in_fp32_and_resume(ranks, tmp_path, name, offload):
    keys = *KEYS[name], *RUN, "model.dtype=bfloat16", f"train.offload_optimizer={offload}"
    recipe = small_recipe(tmp_path)
    steps, _ = ranks(sp=2).run(gradients_of_run, recipe(*keys), name)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16).float()
    (expected,) = ranks().run(in_fp32, model, name, tmp_path, steps)
    assert_equal({key: one.bfloat16() for key, one in load_file(tmp_path / "out/model.safetensors").items()}, expected)

    again = recipe(*keys, f"output_dir={tmp_path}/again")
    assert ranks(sp=2).run(fine_tune, [again], prepare=stop_after_three) == ["stopped"] * 2
    assert len(ranks(sp=2).run(gradients_of_run, again, name)[0]) == 1
    assert_equal(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("again", "out")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharding", "offload"),
    [("ddp", True), pytest.param("fsdp2", False, marks=pytest.mark.exhaustive), ("fsdp2", True)],
)
def test_muon_trains_and_resumes_on_cuda(cuda_ranks, tmp_path, sharding, offload):
    recipe = small_recipe(tmp_path)(*MUON, f"train.offload_optimizer={offload}")
    ranks, environment = cuda_ranks(sp=2), launcher(sharding)
    assert ranks.run(fine_tune, [recipe], environment, stop_after_three) == ["stopped"] * 2
    assert ranks.run(fine_tune, [recipe], environment) == [None] * 2
    momenta = [
        key
        for rank in (0, 1)
        for key in load_file(state_file(tmp_path / "out/checkpoint-3", rank))
        if "momentum" in key
    ]
    assert len(momenta) == 14, "each matrix has one owner"


@pytest.mark.parametrize(
    ("name", "arguments", "layout", "message"),
    [
        ("adamw8bit", {}, {}, "Did you mean adamw_8bit?"),
        ("muon", {}, {"is_zero": True}, "Use FSDP2 or DDP"),
        ("adafactor", {}, {"is_zero": True}, "Use FSDP2 or DDP"),
        ("lomo", {}, {}, "during backward"),
        ("galore_adamw", {}, {}, "a checkpoint cannot hold"),
        ("schedule_free_adamw", {}, {"pp": 2}, "outside its step"),
        ("paged_lion_8bit", {}, {}, "pip install bitsandbytes"),
        ("schedule_free_sgd", {}, {}, "pip install schedulefree"),
        ("muon", {"optim_args": "momentun=0.9"}, {}, "Muon has no momentun"),
        ("muon", {"optim_args": "ns_coefficients=(1, 2)"}, {}, "exactly 3"),
        ("muon", {"adam_beta2": 1.0}, {}, "less than 1"),
        ("adamw", {"optim_args": "amsgrad=true"}, {}, "Remove optim_args"),
        ("adafactor", {"adam_beta1": 0.5}, {}, "does not give adam_beta1"),
    ],
)
def test_an_optimizer_that_cannot_serve_is_refused_by_its_name(name, arguments, layout, message):
    args = type("Arguments", (TrainingArguments,), arguments)  # an instance would start accelerate
    with patch.object(names, "find_spec", lambda module: None), pytest.raises(ValueError, match=message):
        names.check_optimizer(name, args, ranks=2, **layout)
