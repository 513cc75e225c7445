"""A recipe on many questions about a few documents computes each document once in a step, and learns the same."""

import json

import pytest
import torch

from seqshard.recipe.data import Inputs
from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import make_recipe
from tests.support.batches import Document
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO2, ZERO3, launched, launcher
from tests.support.media import image, line, write_image
from tests.support.models import auto_class
from tests.support.recipes import save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, reference_step
from tests.support.seen import STREAM, run_steps
from tests.support.trees import distinct_tokens
from tests.support.vision import picture

pytestmark = pytest.mark.slow

MAX_LENGTH = 200
TEXTS = ["The tide comes in twice a day. " * 4, "Bees dance to show where food is. " * 3]


def questions(count):
    return [
        json.dumps({"prompt": f"{TEXTS[number % 2]}#{number} ", "completion": "abcdefgh"[number % 8] * 3})
        for number in range(count)
    ]


def recipe_for(folder, lines, *overrides, data=None, dp=1):
    """A step has eight rows, and each of `questions` takes one."""
    (folder / "data.jsonl").write_text("\n".join(lines))
    settings = {
        "output_dir": folder / "out",
        "model": {"name": str(folder / "model")},
        "data": {"train": folder / "data.jsonl", "cache_dir": folder / "cache", "max_length": MAX_LENGTH}
        | (data or {}),
        "train": {"accumulation_steps": 8 // dp, "optimizer": "sgd", "learning_rate": 1, "max_grad_norm": 0},
    }
    return make_recipe(settings, overrides, "recipe")


def train(mesh, recipe, variables=None):
    """The first log, and the tokens that this rank embedded in each training forward."""
    held = []
    with launched(variables or {}):
        job = FineTuning(recipe, mesh)
        job.model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, _: held.append(inputs[0].numel()) if module.training else None
        )
        job.run()
    return next(entry for entry in job.trainer.state.log_history if "loss" in entry), held


def changes(folder, name="out", model_type="llama"):
    start, end = (auto_class(model_type).from_pretrained(folder / part) for part in ("model", name))
    return {key: (weight - end.get_parameter(key)).detach() for key, weight in start.named_parameters()}


MESHES = {
    "2x2": (2, 2, 1, {}),
    "pipeline": (1, 1, 2, STREAM),
    "workers": (2, 1, 1, STREAM | {"workers": 2}),
}


@pytest.mark.parametrize("case", exhaustive_except([*MESHES, FSDP2, ZERO2, ZERO3], "2x2", "pipeline"))
def test_a_step_computes_each_document_once_and_equals_the_reference(ranks, tmp_path, case):
    dp, sp, pp, data = MESHES.get(case, (2, 1, 1, {}))
    save_tiny(tmp_path, "llama")
    pairs = [(one.ids, one.trained) for one in Inputs(recipe_for(tmp_path, questions(8)), False, print).documents()]
    tensors = [(torch.tensor(ids).long(), torch.tensor(trained)) for ids, trained in pairs]
    documents = [Document(ids, ids.where(trained, -100)) for ids, trained in tensors]
    recipe = recipe_for(tmp_path, questions(8), f"sp={sp}", f"pp={pp}", "train.max_steps=1", data=data, dp=dp)
    results = ranks(dp=dp, sp=sp, pp=pp).run(train, recipe, None if case in MESHES else launcher(case))

    loss, gradients = reference_step(auto_class("llama").from_pretrained(tmp_path / "model"), documents)
    assert_same_gradients(changes(tmp_path), gradients)
    (log, first_held), distinct = results[0], distinct_tokens(documents)
    assert log["loss"] == pytest.approx(loss, abs=LOSS_TOLERANCE)
    assert len(first_held) == 2 // dp, "the other forwards are skipped"
    assert sum(sum(held) for _, held in results[: 1 if pp > 1 else None]) == distinct
    assert log["tokens_saved"] == pytest.approx(1 - distinct / sum(len(one.ids) for one in documents), abs=1e-4)
    assert log["packing_efficiency"] == pytest.approx(distinct / (2 * MAX_LENGTH), abs=1e-4)


@pytest.mark.parametrize("key", ["model.share_prefixes=false", "model.config.attention_dropout=0.1"])
def test_rows_stay_as_they_are_if_their_forwards_share_nothing(ranks, tmp_path, key):
    save_tiny(tmp_path, "llama")
    for log, held in ranks(dp=2).run(train, recipe_for(tmp_path, questions(8), key, dp=2)):
        assert len(held) == 4 and max(held) <= MAX_LENGTH and log["tokens_saved"] == 0


def test_a_load_balancing_loss_is_what_it_would_be_without_sharing(ranks, tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    keys = "moe.balance_coefficient=0.3", "train.batch_size=2", "train.accumulation_steps=2"
    logs = {}
    for share in ("true", "false"):
        more = f"model.share_prefixes={share}", f"output_dir={tmp_path / share}"
        logs[share], _ = ranks(dp=2).run(train, recipe_for(tmp_path, questions(8), *keys, *more))[0]
    assert logs["true"]["tokens_saved"] > 0.3
    assert logs["true"]["balance_loss"] == pytest.approx(logs["false"]["balance_loss"], abs=LOSS_TOLERANCE)
    assert_same_gradients(*(changes(tmp_path, share, "qwen3_moe") for share in logs))


def test_questions_share_an_image_by_its_content_and_other_images_take_their_own_room(ranks, tmp_path):
    save_tiny(tmp_path, "qwen2_vl")
    for number in range(8):
        write_image(tmp_path / f"{number}.png", picture(2, 2, seed=number % 2))
    lines = [line([image(f"{at}.png"), {"type": "text", "text": f"{TEXTS[1][:90]}{at}"}], "a") for at in range(8)]
    results = {}
    for share in ("true", "false"):
        more = f"model.share_prefixes={share}", f"output_dir={tmp_path / share}"
        results[share] = ranks(dp=2).run(train, recipe_for(tmp_path, lines, *more, dp=2))
    assert all(len(held) == 1 and held[0] <= MAX_LENGTH for _, held in results["true"])
    assert_same_gradients(*(changes(tmp_path, share, "qwen2_vl") for share in results))


@pytest.mark.parametrize("data", exhaustive_except([{}, STREAM], {}), ids=["cached", "streamed"])
def test_a_run_resumes_with_the_same_steps_on_another_mesh_with_or_without_sharing(ranks, tmp_path, data):
    """An epoch ends with a short step."""
    save_tiny(tmp_path, "llama", num_hidden_layers=1)

    def recipe(*overrides, dp):
        keys = "train.max_steps=6", "train.learning_rate=0.01", *overrides
        return recipe_for(tmp_path, questions(21), *keys, data=data, dp=dp)

    off = "model.share_prefixes=false"
    unbroken = run_steps(ranks(dp=2), recipe(off, f"output_dir={tmp_path}/unbroken", dp=2))
    assert sorted(number for step in unbroken[:3] for number in step["samples"]) == list(range(21))
    steps = run_steps(ranks(dp=2), recipe(off, dp=2), stop=1)
    steps += run_steps(ranks(sp=2), recipe("sp=2", dp=1), stop=4)
    assert steps + run_steps(ranks(dp=2), recipe(dp=2)) == unbroken
    assert_same_gradients(changes(tmp_path), changes(tmp_path, "unbroken"))
