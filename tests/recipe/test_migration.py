"""Checkpoints from before the order of the data changed resume, and repeat or skip no sample.

Commit 91a020c wrote those in stored/order-1, from these recipes, on two ranks at `dp=2`. Beside each, steps.json has
the samples and the rate of every step of that commit's unbroken run.
training_args.bin, which no resume reads, is left out.
"""

import json
import shutil
from pathlib import Path

import pytest

from seqshard.recipe.run import FineTuning
from tests.support.launchers import launched
from tests.support.seen import STREAM, numbered_recipe, run_steps
from tests.support.steps import raised_by

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored/order-1"
SAVED_STEP = 3
# Each has two epochs, and a stream's has several windows. None names a learning rate.
RUNS = {
    "packed": ("sft", 150, {}, "train.epochs=2"),
    "packed-stream": ("sft", 500, STREAM, "train.max_steps=24"),
    "pairs": ("dpo", 52, {}, "train.epochs=2"),
    "prompts-stream": ("grpo", 100, STREAM, "train.max_steps=16"),
}


def stopped_run(folder, name):
    shutil.copytree(STORED / "model", folder / "model")
    shutil.copytree(STORED / name, folder / "out")
    return json.loads((STORED / name / "steps.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_an_old_run_goes_on_as_it_would_have_and_again_on_another_mesh(ranks, tmp_path, name):
    unbroken = stopped_run(tmp_path, name)
    first = run_steps(ranks(dp=2), numbered_recipe(tmp_path, *RUNS[name], dp=2), stop=SAVED_STEP + 2)
    rest = run_steps(ranks(sp=2), numbered_recipe(tmp_path, *RUNS[name], "sp=2"))
    steps, samples = [*unbroken[:SAVED_STEP], *first, *rest], RUNS[name][1]
    assert sorted([number for step in steps for number in step["samples"]][:samples]) == list(range(samples))
    assert [step["samples"] for step in steps] == [step["samples"] for step in unbroken]
    assert [step["rate"] for step in steps] == pytest.approx([step["rate"] for step in unbroken], rel=1e-9)


def refusal(mesh, recipe):
    with launched({}):
        return raised_by(FineTuning(recipe, mesh).run)


@pytest.mark.parametrize(
    ("samples", "overrides", "message"),
    [(52, ["train.learning_rate=1e-6"], "learning_rate was 2e-05, and is now 1e-06"), (53, [], "fingerprint was")],
)
def test_an_old_run_still_refuses_another_rate_or_other_data(ranks, tmp_path, samples, overrides, message):
    stopped_run(tmp_path, "pairs")
    recipe = numbered_recipe(tmp_path, "dpo", samples, {}, "train.epochs=2", "sp=2", *overrides)
    assert all(message in error for error in ranks(sp=2).run(refusal, recipe))
