"""A recipe names its tools, and its prompts are tokenized with their list."""

import json
import runpy
import sys
from unittest.mock import patch

import pytest

from seqshard.errors import RecipeError
from seqshard.recipe.data import Inputs
from tests.support.agents import calling_policy, calling_tokenizer
from tests.support.launchers import launched
from tests.support.recipes import ROOT, fine_tune, recipe_in

AGENTS = "tests.support.agents"


@pytest.fixture
def recipe(tmp_path):
    calling_policy(max_position_embeddings=1024).save_pretrained(tmp_path / "model")
    calling_tokenizer().save_pretrained(tmp_path / "model")
    own = "data.eval=null", f"data.cache_dir={tmp_path}/cache"
    return lambda *overrides: recipe_in(tmp_path, "smollm2-135m-tools-grpo", *own, *overrides)


def first_prompt(recipe):
    inputs = Inputs(recipe, False, lambda _: None)
    return inputs.processor.decode(inputs.train_rows[0][0].ids).partition("<|start|>")[0], inputs.fingerprint()


def test_the_token_cache_and_the_datas_fingerprint_follow_the_tools(recipe):
    lists = ["null", f"{AGENTS}:double", f"{AGENTS}:double,{AGENTS}:spell"]
    starts, fingerprints = zip(*(first_prompt(recipe(f"rl.tools={one}")) for one in lists), strict=True)
    assert starts == ("", "double.", "double.spell.") and len(set(fingerprints)) == 3


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rl.tools=recipes.tools:divide", "The tool recipes.tools:divide cannot be imported"),
        ("rl.environment_factory.game=builtins:dict", "no reset method"),
        ("rl.environment_factory.game.level=one", "should be an import path"),
        ("rl.rollout_func=recipes.tools:multiply", "rl.rollout_func takes the place of tools"),
    ],
)
def test_mistakes_are_found_before_the_model_is_loaded(recipe, override, words):
    with pytest.raises(RecipeError, match=words):
        first_prompt(recipe(override))


class Game:
    def reset(self, answer):
        return f" Not {answer}."

    def get_reward(self):
        return 2


@pytest.mark.slow
def test_the_shipped_recipe_trains_with_an_environment_beside_its_tool(ranks, recipe, tmp_path):
    own = f"rl.tools=recipes.tools:multiply,{AGENTS}:double", f"rl.environment_factory={__name__}:Game"
    run = recipe(*own, "train.max_steps=1", "train.batch_size=2", "rl.max_new_tokens=60")
    assert ranks(2).run(fine_tune, [run]) == [None] * 2
    text = (tmp_path / "out/_completions.jsonl").read_text()
    assert " Not " in text and all(json.loads(line) for line in text.splitlines())
    (log,) = (
        one for one in json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"] if "loss" in one
    )
    assert log["reward_Game"] == 2 and 0 < log["tools/failure_frequency"] < 1


def run_example(mesh, folder):
    arguments = ["with_tools.py", f"{folder}/model", "1", f"{folder}/out"]
    with (
        launched({"ACCELERATE_USE_CPU": "1"} if mesh.device.type == "cpu" else {}),
        patch.object(sys, "argv", arguments),
    ):
        trainer = runpy.run_path(str(ROOT / "examples/with_tools.py"), run_name="__main__")["trainer"]
    return trainer.state.log_history[0]


@pytest.mark.slow
@pytest.mark.usefixtures("recipe")
def test_the_example_plays_its_game(ranks, tmp_path):
    log, _ = ranks(2).run(run_example, tmp_path)
    assert log["tools/call_frequency"] > 0 and (tmp_path / "out/model.safetensors").exists()
