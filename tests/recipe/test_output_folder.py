"""A run never removes or replaces its own inputs, nor another run's checkpoints."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from seqshard import init_mesh
from seqshard.errors import RecipeError
from seqshard.recipe.output_folder import OutputFolder
from tests.support.models import tiny, with_lora
from tests.support.recipes import recipe_in
from tests.support.runs import checkpoint_names, contents, launch, outcome, small_recipe
from tests.support.training import SAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    return small_recipe(tmp_path)


@pytest.mark.parametrize("source", ["merged", "checkpoint-3"])
def test_a_recipe_does_not_delete_the_model_that_it_trains_from(ranks, tmp_path, recipe, source):
    assert launch(ranks(sp=2), recipe()) is None
    shutil.copytree(tmp_path / "model", tmp_path / "out/merged")
    before = contents(tmp_path / "out")
    for overwrite in ("true", "false"):
        message = launch(ranks(sp=2), recipe(f"model.name={tmp_path}/out/{source}", f"overwrite={overwrite}"))
        assert contents(tmp_path / "out") == before
        assert f"model.name needs {tmp_path}/out/{source}" in message and "overwrite" not in message


@pytest.fixture
def used_folder(tmp_path, recipe, monkeypatch):
    """`out` as an earlier run and its user have left it, and ways into it from outside."""
    monkeypatch.chdir(tmp_path)
    for name in ("out", "out/merged", "out/base", "out/_base-0a"):
        shutil.copytree("model", name)
    for name in ("out/checkpoint-3", "adapter", "linked-files", "data"):
        Path(name).mkdir()
    for name in ("checkpoint-3/train.jsonl", "merged/rewards.py", "value_head.safetensors", "train.jsonl", "my.jinja"):
        Path("out", name).touch()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "out/merged"}))
    links = {
        "latest": "out/merged",
        "same-out": "out",
        "linked-files/model.safetensors": "../out/model.safetensors",
        "data/part.jsonl": "../out/checkpoint-3/train.jsonl",
        "out/merged/away": "../../model",
        "by-way-of": "out/merged/away",
    }
    for name, target in links.items():
        Path(name).symlink_to(target)
    init_mesh()
    return lambda *keys: recipe_in(tmp_path, "smollm2-135m", "output_dir=out", "overwrite=true", "resume=false", *keys)


ONLINE = "method=ppo data.packing=false rl.max_new_tokens=4 rl.reward_functions=mine:reward "


@pytest.mark.parametrize(
    ("keys", "entry"),
    [
        ("model.name=latest", "merged"),
        ("model.name=same-out/merged", "merged"),
        ("model.name=by-way-of", "merged"),
        ("model.name=linked-files", "model.safetensors"),
        ("model.name=out/_base-0a", "_base-0a"),
        ("model.name=adapter", "merged"),
        ("data.train=out/checkpoint-3/train.jsonl", "checkpoint-3"),
        ("data.train=out/*/train.jsonl", "checkpoint-3"),
        ("data.eval=data", "checkpoint-3"),
        ("data.cache_dir=out/merged", "merged"),
        ("data.chat_template=out/chat_template.jinja", "chat_template.jinja"),
        (ONLINE + "rl.reward_models=out", "chat_template.jinja"),
        (ONLINE + "rl.reward_functions=out.merged.rewards:score", "merged"),
        (ONLINE + "ppo.value_head=out/value_head.safetensors", "value_head.safetensors"),
    ],
)
def test_no_input_of_a_recipe_may_lie_where_it_writes(used_folder, keys, entry):
    with pytest.raises(RecipeError, match=f"{keys.split()[-1].partition('=')[0]} needs out/{entry},"):
        OutputFolder(used_folder(*keys.split()))


def test_inputs_may_lie_elsewhere_in_the_output_folder(used_folder):
    keys = "model.name=out/base", "data.train=out/train.jsonl", "data.chat_template=out/my.jinja", "data.cache_dir=out"
    assert OutputFolder(used_folder(*keys)).checkpoint is None


def test_a_recipe_trains_on_a_folder_that_is_also_its_output(ranks, tmp_path, recipe):
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "train.jsonl", tmp_path / "out")
    assert launch(ranks(sp=2), recipe(f"data.train={tmp_path}/out")) is None


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.extras)])
def test_a_script_saves_beside_the_model_that_it_was_read_from_and_not_over_it(ranks, tmp_path, lora):
    tiny().save_pretrained(out := tmp_path / "out")
    model, before = AutoModelForCausalLM.from_pretrained(out), contents(out)
    model, name = (with_lora(model), "adapter_model.safetensors") if lora else (model, "model.safetensors")
    message = outcome(ranks(sp=2), model, out, save_strategy="no")
    assert {name: data for name, data in contents(out).items() if not name.startswith("rescued")} == before
    assert f"saved in {out}/rescued-step-3 instead" in message
    assert outcome(ranks(sp=2), model, out, saves=str(out / "final"), save_strategy="no") is None
    assert (out / "rescued-step-3" / name).read_bytes() == (out / "final" / name).read_bytes()


def test_a_script_keeps_the_checkpoint_that_it_was_read_from(ranks, tmp_path):
    assert outcome(ranks(sp=2), tiny(), tmp_path, max_steps=2) is None
    before = contents(source := tmp_path / "checkpoint-2")
    message = outcome(ranks(sp=2), str(source), tmp_path)
    assert contents(source) == before and "may save a checkpoint of that name" in message
    assert outcome(ranks(sp=2), str(source), tmp_path, True, max_steps=4, save_total_limit=1) is None
    assert checkpoint_names(tmp_path) == ["checkpoint-2", "checkpoint-4"] and contents(source) == before


BEST = {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "loss"}


@pytest.mark.parametrize("arguments", [{}, BEST], ids=["last", "best"])
def test_a_script_neither_prunes_nor_replaces_another_runs_checkpoints(ranks, tmp_path, arguments):
    assert outcome(ranks(sp=2), tiny(), tmp_path, max_steps=6, save_steps=2) is None
    first = [contents(tmp_path / name) for name in checkpoint_names(tmp_path)]
    other = {"trainer": {"train_dataset": SAMPLES[::-1], "eval_dataset": SAMPLES[:2]}, "save_total_limit": 1}
    assert outcome(ranks(sp=2), tiny(), tmp_path, **other, **arguments) is None
    now = [contents(tmp_path / name) for name in checkpoint_names(tmp_path)]
    assert all(checkpoint in now for checkpoint in first) and len(now) == len(first) + 1


def test_each_of_two_runs_in_a_folder_resumes_and_prunes_only_its_own(ranks, tmp_path):
    other = {"trainer": {"train_dataset": SAMPLES[::-1]}}
    assert outcome(ranks(sp=2), tiny(), tmp_path, max_steps=2) is None
    assert outcome(ranks(sp=2), tiny(), tmp_path, max_steps=2, **other) is None
    (moved,) = tmp_path.glob("checkpoint-2-of-run-*")
    assert f"also has another run's {moved}" in outcome(ranks(sp=2), tiny(), tmp_path, True)
    assert outcome(ranks(sp=2), tiny(), tmp_path, moved, save_total_limit=1) is None
    assert checkpoint_names(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    # The first run's only checkpoint is damaged, and the second's does not stand in for it.
    (tmp_path / "checkpoint-3/trainer_state.json").write_text(
        " " * (tmp_path / "checkpoint-3/trainer_state.json").stat().st_size
    )
    assert "has no complete checkpoint" in outcome(ranks(sp=2), tiny(), tmp_path, True)
