"""A recipe builds one of the trainers that a script would use."""

import cProfile

import pytest
import transformers

import seqshard
from seqshard.recipe.run import FineTuning
from tests.support.launchers import launched
from tests.support.recipes import recipe_in, save_tiny


def test_trainer_is_one_class_on_transformers_trainer():
    assert seqshard.Trainer.__bases__ == (transformers.Trainer,)


def built(mesh, recipe):
    """The profile also counts the calls of modules that have imported the function by name."""
    with launched({}), cProfile.Profile() as profile:
        trainer = FineTuning(recipe, mesh).trainer
    calls = sum(entry.callcount for entry in profile.getstats() if entry.code is seqshard.parallelize.__code__)
    return type(trainer), calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("", "Trainer"),
        ("-dpo", "DPOTrainer"),
        ("-reward", "RewardTrainer"),
        ("-grpo", "GRPOTrainer"),
        ("-ppo", "PPOTrainer"),
    ],
)
def test_a_recipe_subclasses_no_trainer_and_parallelizes_once(ranks, tmp_path, suffix, name):
    save_tiny(tmp_path, "llama")
    # With an adapter the reference is the same model, and not a second one to parallelize.
    recipe = recipe_in(tmp_path, f"smollm2-135m{suffix}", "lora.rank=2", "data.eval=null")
    assert ranks(sp=2).run(built, recipe) == [(getattr(seqshard, name), 1)] * 2
