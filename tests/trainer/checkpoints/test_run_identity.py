"""A run resumes only with the models, settings and data that it began with, wherever and however they are loaded."""

import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import seqshard
from tests.data.files.hub_stand_in import NAME, environment_for, serve
from tests.support.chats import byte_tokenizer
from tests.support.commands import run_python
from tests.support.launchers import FSDP2, ZERO3, launcher
from tests.support.methods import Judge, classifier, pairs, policy, prompts
from tests.support.models import tiny, with_lora
from tests.support.processes import ON_CPU
from tests.support.recipes import fine_tune
from tests.support.runs import contents, launch, outcome, script, small_recipe, stop_after_three
from tests.support.training import SAMPLES
from tests.trainer.checkpoints.test_checkpoints import refusal, stored_model

pytestmark = pytest.mark.slow


def yarn(factor):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 64, "rope_theta": 1e4}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_recipe_refuses_a_changed_config_but_not_a_moved_model(ranks, tmp_path):
    recipe, config = small_recipe(tmp_path), tmp_path / "model/config.json"
    edit_json(config, rope_parameters=yarn(4.0), max_position_embeddings=256)
    assert launch(ranks(sp=2), recipe(), stops=True) == "stopped"
    moved, before = shutil.copytree(config.parent, tmp_path / "moved"), contents(tmp_path / "out")
    edit_json(config, rope_parameters=yarn(16.0))
    assert "rope_parameters.factor was 4.0, and is now 16.0" in str(launch(ranks(sp=2), recipe()))
    assert contents(tmp_path / "out") == before
    edit_json(moved / "config.json", transformers_version="5.0.0", use_cache=False, _name_or_path="elsewhere")
    assert launch(ranks(sp=2), recipe(f"model.name={moved}")) is None


def test_a_script_refuses_a_changed_config(ranks, tmp_path):
    assert outcome(ranks(sp=2), tiny(rope_parameters=yarn(4.0)), tmp_path, max_steps=1) is None
    message = outcome(ranks(sp=2), tiny(rope_parameters=yarn(16.0)), tmp_path, True)
    assert "the model's rope_parameters.factor was 4.0, and is now 16.0" in str(message)
    message = outcome(ranks(sp=2), tiny(rope_parameters=yarn(4.0) | {"beta_fast": 8.0}), tmp_path, True)
    assert "beta_fast was None, and is now 8.0" in message


def test_a_checkpoint_of_format_1_refuses_a_changed_config(ranks, tmp_path):
    (model := stored_model()).config.rms_norm_eps = 0.5
    options = {"model": model, "folder": tmp_path, "resume": Path(__file__).parent / "stored/format-1"}
    assert "rms_norm_eps was 1e-06, and is now 0.5" in ranks().run(refusal, **options)[0]


def after_an_upgrade(mesh, folder):
    (model := tiny()).config.added_by_the_upgrade = "its default"
    model.config.filled_in_by_the_upgrade = "a name"
    del model.config.pretraining_tp
    with patch("seqshard.trainer.checkpoints.identity.version", return_value="99"):
        return script(mesh, model, folder, True)


def test_a_release_of_transformers_may_add_and_drop_keys(ranks, tmp_path):
    (model := tiny()).config.filled_in_by_the_upgrade = ""  # as the model type of some vision configs
    assert outcome(ranks(sp=2), model, tmp_path, max_steps=1) is None
    assert ranks(sp=2).run(after_an_upgrade, tmp_path) == [None] * 2


def test_a_script_does_not_resume_the_run_of_another_model_of_its_kind(ranks, tmp_path):
    tiny().save_pretrained(base := tmp_path / "base")
    other_weights(tiny()).save_pretrained(tmp_path / "instruct")
    assert outcome(ranks(sp=2), str(base), out := tmp_path / "out", max_steps=1) is None
    assert "the model's files was" in str(outcome(ranks(sp=2), str(tmp_path / "instruct"), out, True))
    assert outcome(ranks(sp=2), str(base.rename(tmp_path / "moved")), out, True) is None


def test_a_script_refuses_other_data_of_the_same_length(ranks, tmp_path):
    assert outcome(ranks(sp=2), tiny(), tmp_path, max_steps=1) is None
    other = {"train_dataset": [*SAMPLES[:-1], SAMPLES[0]]}
    assert "other samples" in str(outcome(ranks(sp=2), tiny(), tmp_path, True, other))
    assert outcome(ranks(sp=2), tiny(), tmp_path, True, other, ignore_data_skip=True) is None


@torch.no_grad()
def other_weights(model):
    for weight in model.parameters():
        weight.add_(0.002)
    return model


@pytest.mark.extras
@pytest.mark.parametrize("name", [FSDP2, ZERO3])
def test_an_adapter_resumes_only_on_its_base_and_with_its_settings(ranks, tmp_path, name):
    assert outcome(ranks(sp=2), with_lora(tiny()), tmp_path, max_steps=1, environment=launcher(name)) is None
    assert "frozen weight" in str(outcome(ranks(sp=2), with_lora(other_weights(tiny())), tmp_path, True))
    assert "adapter's use_rslora was False" in outcome(ranks(sp=2), with_lora(tiny(), use_rslora=True), tmp_path, True)
    assert outcome(ranks(sp=1, pp=2), with_lora(tiny().bfloat16().float()), tmp_path, True) is None


@pytest.mark.extras
def test_frozen_weights_that_were_loaded_in_shards_and_rounded_are_the_same(ranks, tmp_path):
    recipe = small_recipe(tmp_path)("lora.rank=2")
    zero3 = launcher("zero3", precision="bf16")
    assert ranks(sp=2).run(fine_tune, [recipe], zero3, stop_after_three) == ["stopped"] * 2
    assert json.loads((tmp_path / "out/checkpoint-3/seqshard_checkpoint.json").read_text())["models"]["frozen"]
    assert ranks(sp=2).run(fine_tune, [recipe], launcher("fsdp2")) == [None] * 2


def method(ranks, kind, folder, resume, **options):
    options = {"data_collator": None, "processing_class": byte_tokenizer(), **options}
    return outcome(ranks(sp=2), policy(), folder, resume, options, kind, max_steps=1 + bool(resume))


def test_dpo_resumes_only_with_its_reference_and_its_settings(ranks, tmp_path):
    def dpo(resume, **options):
        return method(ranks, seqshard.DPOTrainer, tmp_path, resume, train_dataset=pairs(), **options)

    assert dpo(None) is None
    assert "beta was 0.1, and is now 0.5" in str(dpo(True, beta=0.5))
    assert "the reference model's frozen weight" in dpo(True, reference_model=other_weights(policy()))
    assert dpo(True, reference_model=policy()) is None


def test_grpo_resumes_only_with_its_reward_model_and_its_settings(ranks, tmp_path):
    def grpo(resume, judge, **options):
        options |= {"rewards": [Judge(), (judge, byte_tokenizer())], "max_new_tokens": 2, "num_samples": 2}
        return method(ranks, seqshard.GRPOTrainer, tmp_path, resume, train_dataset=prompts(), **options)

    assert grpo(None, classifier()) is None
    assert "reward model 1's frozen weight" in str(grpo(True, other_weights(classifier())))
    assert "temperature was 1" in grpo(True, classifier(), temperature=0.5)
    assert grpo(True, classifier(), samples_per_forward=1, tokens_per_forward=9) is None


def follow_the_hub(folder):
    """In a process whose only hub serves `folder`/model."""
    folder, mesh = Path(folder), seqshard.init_mesh()
    recipe = partial(small_recipe(folder), "sp=1", f"model.name={NAME}")

    def start(*keys, prepare=None):
        return fine_tune(mesh, [recipe(*keys)], prepare=prepare)

    def with_fingerprint(name, fingerprint):
        """As format 1 had it."""
        path = shutil.copytree(folder / "out", folder / name) / "checkpoint-3/seqshard_checkpoint.json"
        manifest = json.loads(path.read_text())
        manifest["run"]["the fingerprint of model.name"] = fingerprint
        added = "checksum", "checksums", "run_id", "models", "settings", "data"
        path.write_text(json.dumps({key: manifest[key] for key in manifest if key not in added} | {"version": 1}))
        shutil.rmtree(folder / name / "checkpoint-2")
        return f"output_dir={folder / name}"

    assert start(prepare=stop_after_three) == "stopped"
    (first,) = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*")
    assert start(with_fingerprint("with-commit", f"{NAME}@{first.name}")) is None
    by_revision = with_fingerprint("by-revision", f"{NAME}@{first.name}")
    without_commit = with_fingerprint("without-commit", f"{NAME}@None")

    other_weights(AutoModelForCausalLM.from_pretrained(first)).save_pretrained(folder / "model")
    for constants.HF_HUB_OFFLINE in (False, True):
        message = str(start())
        assert f"was {NAME}@{first.name}, and is now {NAME}@" in message and "@None" not in message, message
    assert f"Set model.revision to {first.name}" in message
    assert start(by_revision, f"model.revision={first.name}") is None
    assert start(f"model.name={first}") is None
    assert start(without_commit) is None


def test_a_recipe_notices_a_new_commit_on_the_hub_and_resumes_from_the_old_one(tmp_path):
    (tmp_path / "model").mkdir()
    source = f"from {__name__} import follow_the_hub; follow_the_hub({str(tmp_path)!r})"
    with serve(tmp_path / "model") as endpoint:
        run_python(source, **environment_for(endpoint, tmp_path / "home"), **ON_CPU)
