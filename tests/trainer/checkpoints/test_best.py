"""A recipe ends with its best step's weights, and stops early where an unbroken run would."""

import json
import shutil
from functools import partial

import pytest
from transformers import TrainerCallback

from seqshard.errors import RecipeError
from seqshard.trainer.metrics import Mean
from tests.support.launchers import launcher
from tests.support.recipes import fine_tune
from tests.support.runs import StopAfter, checkpoint_names, small_recipe

pytestmark = pytest.mark.slow
BEST = "train.arguments.load_best_model_at_end=true"


class KilledAtTheEnd(TrainerCallback):
    def on_train_end(self, *_, **__):
        raise RecipeError("stopped")


def with_losses(losses, callbacks, trainer):
    """Evaluation gives these, from step 0 on."""
    trainer._evaluate_batches = lambda loader: {"loss": Mean(losses[trainer.state.global_step], 1)}
    for callback in callbacks:
        trainer.add_callback(callback)


@pytest.fixture
def recipe(tmp_path):
    keys = f"data.eval={tmp_path}/train.jsonl", "train.eval_steps=1", "train.schedule=constant", "train.save_steps=500"
    return partial(small_recipe(tmp_path), *keys, "train.keep_checkpoints=1", "train.max_steps=6")


def run(ranks, recipe, losses, *callbacks, sharding="ddp"):
    (message,) = set(ranks(sp=2).run(fine_tune, [recipe], launcher(sharding), partial(with_losses, losses, callbacks)))
    return message


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def steps_taken(folder):
    return json.loads((folder / "trainer_state.json").read_text())["global_step"]


@pytest.mark.parametrize(
    ("best", "sharding", "saving"),
    [
        (2, "fsdp2", ["train.save_steps=3", "train.save_minutes=1e-9"]),
        (2, "ddp", ["train.save_steps=0"]),
        (4, "ddp", ["train.save_steps=3"]),
    ],
)
def test_the_best_step_is_saved_whether_it_is_between_checkpoints_or_the_last(
    ranks, tmp_path, recipe, best, sharding, saving
):
    losses = [1.0 + abs(step - best) for step in range(5)]
    assert run(ranks, recipe(BEST, "train.max_steps=4", *saving), losses, sharding=sharding) is None
    assert (
        run(ranks, recipe(f"train.max_steps={best}", f"output_dir={tmp_path}/short"), losses, sharding=sharding) is None
    )
    assert weights(tmp_path / "out") == weights(tmp_path / "short")
    assert checkpoint_names(tmp_path / "out") == [f"checkpoint-{best}"]


@pytest.mark.parametrize("kill", [StopAfter(3), KilledAtTheEnd()], ids=["while patient", "once stopped"])
def test_patience_and_the_best_step_outlast_a_resume_in_another_folder(ranks, tmp_path, recipe, kill):
    losses, keys = [3.0, 2.0, 1.0, 1.5, 1.2, 0.5, 0.1], ("train.early_stopping=2", "train.save_steps=1")
    assert run(ranks, recipe(*keys), losses, kill) == "stopped"
    best, moved = weights(tmp_path / "out/checkpoint-2"), (tmp_path / "out").rename(tmp_path / "moved")
    assert run(ranks, recipe(*keys, f"output_dir={moved}"), losses) is None
    assert steps_taken(moved) == 4 and weights(moved) == best


def test_if_the_best_checkpoint_is_gone_the_best_of_the_later_steps_is_saved(ranks, tmp_path, recipe):
    losses, made = [3.0, 2.0, 1.0, 1.5, 1.2, 1.4], recipe(BEST, "train.save_steps=1", "train.max_steps=5")
    assert run(ranks, made, losses, StopAfter(3)) == "stopped"
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    assert run(ranks, made, losses) is None
    assert weights(tmp_path / "out") == weights(tmp_path / "out/checkpoint-4")


def test_a_run_that_resumes_at_the_end_of_an_epoch_has_had_its_evaluation(ranks, tmp_path, recipe):
    keys = "train.eval_steps=null", "train.arguments.eval_strategy=epoch", "train.accumulation_steps=2"
    made = recipe(*keys, "train.early_stopping=2", "train.save_steps=2", "train.max_steps=10")
    losses = [3.0, 3.0, 1.0, 3.0, 2.0, 3.0, 2.0, 3.0, 0.5, 3.0, 0.1]  # an epoch has two steps
    assert run(ranks, made, losses, StopAfter(4)) == "stopped"
    assert run(ranks, made, losses) is None
    assert steps_taken(tmp_path / "out") == 6


def test_a_best_value_is_not_compared_with_those_of_other_held_out_data(ranks, tmp_path, recipe):
    assert run(ranks, recipe(BEST), [3.0, 2.0], StopAfter(1)) == "stopped"
    (other := tmp_path / "other.jsonl").write_text((tmp_path / "train.jsonl").read_text().splitlines()[0])
    assert "the held-out data's fingerprint was" in run(ranks, recipe(BEST, f"data.eval={other}"), [])
