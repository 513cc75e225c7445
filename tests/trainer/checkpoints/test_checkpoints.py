"""A resumed `seqshard.Trainer` ends where an unbroken one does, on any mesh and under any way of sharding."""

import json
import logging
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

from seqshard import CheckpointError
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.output.disk import UNFINISHED, make_empty
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.models import tiny, with_lora
from tests.support.reference import assert_same_gradients
from tests.support.steps import raised_by
from tests.support.training import SAMPLES, Stream, make_trainer

# Each epoch has three steps of four samples. Adam and the schedule have state that a resumed run must find again.
RUN = {
    "optim": "adamw_torch_fused",
    "adam_epsilon": 1e-3,  # or a gradient that is only rounding would become a full step
    "learning_rate": 0.02,
    "weight_decay": 0.1,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "per_device_train_batch_size": 1,
    "save_strategy": "steps",
    "save_steps": 1,
    "ddp_find_unused_parameters": False,  # only then does DDP regroup its gradients
}


def run(mesh, environment, model, folder, resume=None, trainer=None, **arguments):
    with launched(environment):
        settings = {**RUN, "gradient_accumulation_steps": 4 // mesh.dp_size, **arguments}
        trainer = make_trainer(mesh, model, folder, trainer, **settings)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
    return [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def weights_in(folder):
    (file,) = folder.glob("*model.safetensors")
    return file.read_bytes()


def changes(model, folder):
    end = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return {name: end[name] - start for name, start in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("ddp", "no"),
        pytest.param("fsdp2", "no", marks=pytest.mark.exhaustive),
        ("fsdp2", "bf16"),
        pytest.param("zero1", "no", marks=[*ZERO1.marks, pytest.mark.exhaustive]),
        pytest.param("zero2", "bf16", marks=ZERO1.marks),
        pytest.param("zero3", "bf16", marks=[*ZERO1.marks, pytest.mark.exhaustive]),
    ],
)
def test_a_resumed_run_with_dropout_is_the_unbroken_one_bit_for_bit(ranks, tmp_path, name, precision):
    model, environment = tiny(attention_dropout=0.2, tie_word_embeddings=True), launcher(name, precision=precision)
    ranks = ranks(2, 2)  # with two ranks, the order of a sum could not show
    logs = ranks.run(run, environment, model, tmp_path, max_steps=5)
    for step in (3, 4) if name == "ddp" else (4,):  # at an epoch's end, and within the next
        checkpoint = tmp_path / f"checkpoint-{step}"
        assert ranks.run(run, environment, model, tmp_path / "resumed", checkpoint, max_steps=5) == logs
        assert weights_in(tmp_path / "resumed") == weights_in(tmp_path) != weights_in(checkpoint)


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    """The model, and the folder of one process's run. Uneven sizes leave some ranks a short or empty shard."""
    model, folder = tiny("qwen2", intermediate_size=5), tmp_path_factory.mktemp("unbroken")
    ranks().run(run, {}, model, folder)
    return model, folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        ["ddp", FSDP2, pytest.param("zero1", marks=[*ZERO1.marks, pytest.mark.exhaustive]), ZERO2, ZERO3],
        "fsdp2",
        "zero3",
    ),
)
def test_a_checkpoint_moves_between_meshes_and_ways_of_sharding(ranks, tmp_path, unbroken, name):
    model, folder = unbroken
    ranks(2, 2).run(run, launcher(name), model, tmp_path, folder / "checkpoint-2")
    ranks(3, 1).run(run, launcher(name), model, tmp_path / "three", tmp_path / "checkpoint-4")
    ranks().run(run, {}, model, tmp_path / "one", tmp_path / "three/checkpoint-5")
    for end in (tmp_path, tmp_path / "three", tmp_path / "one"):
        assert_same_gradients(changes(model, end), changes(model, folder))


@pytest.mark.extras
@pytest.mark.parametrize("name", [FSDP2, ZERO3])
def test_lora_resumes_and_its_checkpoint_holds_no_frozen_weight(ranks, tmp_path, name):
    model = with_lora(tiny(), target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    ranks(1, 2).run(run, launcher(name), model, tmp_path, max_steps=2)
    ranks(1, 2).run(run, launcher(name), model, tmp_path / "resumed", tmp_path / "checkpoint-1", max_steps=2)
    assert weights_in(tmp_path / "resumed") == weights_in(tmp_path)
    assert all("lora_" in name for name in folders.Checkpoint.open(tmp_path / "checkpoint-1").manifest["shapes"])


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4])
def test_a_stream_resumes_in_its_second_pass(ranks, tmp_path, step):
    options = {"trainer": {"train_dataset": Stream()}, "max_steps": 5}
    logs = ranks().run(run, {}, tiny(), tmp_path, **options)
    assert ranks().run(run, {}, tiny(), tmp_path / "resumed", tmp_path / f"checkpoint-{step}", **options) == logs
    assert weights_in(tmp_path / "resumed") == weights_in(tmp_path)
    (error,) = ranks().run(refusal, model=tiny(), folder=tmp_path, resume=True, dataloader_num_workers=2, **options)
    assert "workers was 1, and is now 2" in error


def test_a_run_that_had_ended_takes_no_further_step(ranks, tmp_path):
    logs, weights = ranks().run(run, {}, tiny(), tmp_path, max_steps=2), weights_in(tmp_path)
    assert ranks().run(run, {}, tiny(), tmp_path, True, max_steps=2) == logs
    assert weights_in(tmp_path) == weights


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


DAMAGE = {
    "state-00000.safetensors does not have the size": lambda folder: cut_short(folder / "state-00000.safetensors"),
    "trainer_state.json is missing": lambda folder: (folder / "trainer_state.json").unlink(),
    "seqshard_checkpoint.json is missing": lambda folder: (folder / folders.MANIFEST).unlink(),
    "seqshard_checkpoint.json cannot be read": lambda folder: cut_short(folder / folders.MANIFEST),
    "its saving was cut short": lambda folder: folder.rename(f"{folder}.unfinished"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_half_written_checkpoint_is_passed_over_with_a_warning(tmp_path, unbroken, caplog, cause):
    shutil.copytree(unbroken[1], tmp_path, dirs_exist_ok=True)
    DAMAGE[cause](tmp_path / "checkpoint-6")
    with caplog.at_level(logging.WARNING, "seqshard"):
        assert folders.complete_checkpoints(tmp_path, warn=True)[-1].path.name == "checkpoint-5"
    assert cause in caplog.text and "passed over" in caplog.text


def commit(folder, step, text=""):
    make_empty(staging := folder / f"checkpoint-{step}{UNFINISHED}")
    (staging / "state").write_text(text)
    folders.commit_checkpoint(staging, folder / f"checkpoint-{step}", {})


def test_the_newest_checkpoint_is_kept_although_an_earlier_machines_clock_was_ahead(tmp_path):
    with patch("time.time", return_value=time.time() + 3600):
        commit(tmp_path, 1)
    commit(tmp_path, 2)
    folders.prune(tmp_path, 1, None)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_a_run_killed_in_replacing_a_checkpoint_keeps_one(tmp_path):
    def killed(path, ignore_errors=False):
        if not ignore_errors:
            (path / "state").unlink()
            raise KeyboardInterrupt

    commit(tmp_path, 1, "first")
    commit(tmp_path, 1, "second")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
    with patch("shutil.rmtree", killed), pytest.raises(KeyboardInterrupt):
        commit(tmp_path, 1, "third")
    assert [(one.path / "state").read_text() for one in folders.complete_checkpoints(tmp_path)] == ["third"]


def test_a_later_format_is_refused_and_not_passed_over(tmp_path, unbroken):
    shutil.copytree(unbroken[1], tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint-6" / folders.MANIFEST).write_text(json.dumps({"version": 3}))
    with pytest.raises(CheckpointError, match=r"format 3.*Upgrade seqshard"):
        folders.complete_checkpoints(tmp_path)


def with_frozen_head(model):
    model.lm_head.requires_grad_(False)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_accumulation_steps": 4}, "accumulation steps) was 4, and is now 8"),
        ({"seed": 1}, "seed was 42, and is now 1"),
        ({"trainer": {"train_dataset": SAMPLES[:5]}}, "training data was 11, and is now 5"),
        ({"optim": "sgd"}, "holds the state of AdamW, but this run uses SGD"),
        ({"model": tiny("qwen2")}, "the model's intermediate_size was 5, and is now 40"),
        ({"model": with_frozen_head(tiny("qwen2", intermediate_size=5))}, "trained other weights"),
        ({"learning_rate": 0.01}, "learning_rate was 0.02, and is now 0.01"),
        ({"resume": True}, "has no complete checkpoint"),
    ],
)
def test_resuming_another_run_is_refused_on_every_rank(ranks, tmp_path, unbroken, change, message):
    options = {"model": unbroken[0], "folder": tmp_path, "resume": unbroken[1] / "checkpoint-2", **change}
    assert all(message in error for error in ranks(2, 2).run(refusal, **options))


def refusal(mesh, **options):
    return raised_by(run, mesh, {}, **options)


def test_only_the_model_is_saved_on_request_and_cannot_be_resumed(ranks, tmp_path):
    ranks().run(run, {}, tiny(), tmp_path, max_steps=1, save_only_model=True)
    assert not list(tmp_path.glob("checkpoint-1/state-*"))
    assert "has no optimizer state" in ranks().run(refusal, model=tiny(), folder=tmp_path, resume=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", FSDP2, ZERO3])
def test_the_best_checkpoint_outlives_the_limit_and_is_loaded_at_the_end(ranks, tmp_path, name):
    # The highest loss is the first, so patience runs out in the third step.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = {"eval_dataset": SAMPLES[:4], "callbacks": [EarlyStoppingCallback(2)]}
    options = {"eval_strategy": "steps", "save_total_limit": 2, "warmup_steps": 0, "learning_rate": 0.01, **best}
    ranks(1, 2).run(run, launcher(name), tiny(), tmp_path, None, trainer, **options)
    assert [path.name for path in folders.checkpoint_folders(tmp_path)] == ["checkpoint-1", "checkpoint-3"]
    assert weights_in(tmp_path) == weights_in(tmp_path / "checkpoint-1") != weights_in(tmp_path / "checkpoint-3")


def test_a_saved_model_replaces_the_old_ones_shards(ranks, tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "notes.txt").write_text("mine")
    ranks().run(run, {}, tiny(), tmp_path, max_steps=2, save_strategy="no")
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.txt").exists()
    assert not torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight, tiny().lm_head.weight)


def stored_model():
    return tiny(
        vocab_size=67, hidden_size=8, intermediate_size=4, num_attention_heads=2, head_dim=4, num_hidden_layers=1
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_of_each_format_resumes(ranks, tmp_path, version):
    """Two FSDP2 ranks wrote it, in the second step of `run`."""
    model, stored = stored_model(), Path(__file__).parent / f"stored/format-{version}"
    ranks().run(run, {}, model, tmp_path / "unbroken", save_strategy="no")
    ranks().run(run, {}, model, tmp_path, stored, save_strategy="no")
    assert_same_gradients(changes(model, tmp_path), changes(model, tmp_path / "unbroken"))
