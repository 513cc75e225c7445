"""`save_minutes`: a checkpoint by the clock, at a step that all ranks agree on."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

import seqshard
from seqshard.errors import RecipeError
from seqshard.trainer.checkpoints import folders
from tests.support.chats import byte_tokenizer
from tests.support.launchers import launched
from tests.support.methods import Judge, policy, prompts, train_method
from tests.support.models import tiny
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import SAMPLES, make_trainer


class Clock(TrainerCallback):
    """A step takes 12 minutes and a save 40, but only the last rank's clock runs."""

    def __init__(self):
        self.minutes = 0

    def on_step_end(self, *_, **__):
        self.minutes += 12

    def on_evaluate(self, *_, **__):
        self.minutes += 10

    @contextmanager
    def running(self):
        prune, runs = folders.prune, dist.get_rank() == dist.get_world_size() - 1
        clock = SimpleNamespace(monotonic=lambda: 60.0 * self.minutes * runs)

        def slow_prune(*arguments):
            self.minutes += 40
            prune(*arguments)

        with patch("seqshard.trainer.checkpoints.checkpointer.time", clock), patch.object(folders, "prune", slow_prune):
            yield


def steps_saved(folder):
    return sorted(int(checkpoint.path.name.split("-")[1]) for checkpoint in folders.complete_checkpoints(folder))


def model_in(folder):
    return (folder / "model.safetensors").read_bytes()


def script(mesh, folder, resume=None, **arguments):
    with launched({}), (clock := Clock()).running():
        options = {"save_minutes": 30, "callbacks": [clock], "eval_dataset": SAMPLES[:2]}
        trainer = make_trainer(mesh, tiny(attention_dropout=0.2), folder, options, max_steps=9, **arguments)
        trainer.train(resume)
        trainer.save_model()


@pytest.mark.slow
def test_one_ranks_clock_makes_all_save_and_the_run_goes_on_exactly(ranks, tmp_path):
    ranks(sp=2).run(script, tmp_path)
    assert steps_saved(tmp_path) == [3, 6]  # the last step is left to the saved model
    ranks(sp=2).run(script, tmp_path / "resumed", tmp_path / "checkpoint-6")
    assert model_in(tmp_path / "resumed") == model_in(tmp_path) != model_in(tmp_path / "checkpoint-6")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"save_strategy": "steps", "save_steps": 4}, [3, 4, 7, 8, 9]),
        ({"eval_strategy": "steps", "eval_steps": 2}, [2, 4, 6, 8]),
        ({"save_total_limit": 1}, [6]),
    ],
)
def test_any_save_restarts_the_clock_when_it_ends_and_an_evaluation_does_not_stop_it(ranks, tmp_path, arguments, steps):
    ranks().run(script, tmp_path, **arguments)
    assert steps_saved(tmp_path) == steps


def grpo(mesh, folder, resume=None):
    with (clock := Clock()).running():
        options = {"train_dataset": prompts(), "processing_class": byte_tokenizer(), "callbacks": [clock]}
        options |= {"num_samples": 2, "max_new_tokens": 3, "rewards": [Judge()], "updates": 2, "save_minutes": 30}
        steps = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        train_method(mesh, {}, "GRPOTrainer", policy(), folder, options, resume, **steps)


@pytest.mark.slow
def test_a_timed_save_waits_for_the_last_update_on_the_responses_at_hand(ranks, tmp_path):
    ranks(sp=2).run(grpo, tmp_path)
    assert steps_saved(tmp_path) == [4]
    ranks(sp=2).run(grpo, tmp_path / "resumed", tmp_path / "checkpoint-4")
    assert model_in(tmp_path / "resumed") == model_in(tmp_path)


def recipe_run(mesh, recipe):
    with (clock := Clock()).running():
        return fine_tune(mesh, [recipe], prepare=lambda trainer: trainer.add_callback(clock))


def recipe_with(folder, *keys):
    return recipe_in(folder, "smollm2-135m", "sp=1", "data.eval=null", "train.max_steps=5", *keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ([], [3]),
        (["train.save_minutes=0"], []),
        (["train.save_steps=0"], []),
        (["train.save_steps=0", "train.save_minutes=20.5"], [2, 4]),
    ],
)
def test_a_recipe_saves_every_half_hour_unless_it_says_otherwise(ranks, tmp_path, keys, steps):
    save_tiny(tmp_path, "llama", max_position_embeddings=2048)
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": "One, two, three."}))
    assert ranks().run(recipe_run, recipe_with(tmp_path, f"data.train={tmp_path}/train.jsonl", *keys)) == [None]
    assert steps_saved(tmp_path / "out") == steps


@pytest.mark.parametrize("minutes", [-1, float("nan"), True, "soon"])
def test_a_time_that_is_no_time_is_refused(tmp_path, minutes):
    with pytest.raises(ValueError, match=r"save_minutes is .* Pass a number of minutes"):
        seqshard.Trainer(tiny(), save_minutes=minutes)
    with pytest.raises(RecipeError, match=r"train\.save_minutes is"):
        recipe_with(tmp_path, f"train.save_minutes={minutes}")
