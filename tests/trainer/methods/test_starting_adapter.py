"""In a script, the reference of a model with an adapter is that model as the run finds it."""

import copy
import math

import pytest
from safetensors.torch import load_file

import seqshard
from seqshard import CheckpointError
from tests.support.adapters import new_adapter
from tests.support.launchers import launched, launcher
from tests.support.methods import dpo_loss, pair_documents, pairs, policy, processor_of, steps_of, without_adapter
from tests.support.models import with_lora
from tests.support.reference import LOSS_TOLERANCE
from tests.support.stages import saved_state
from tests.support.training import assert_same_run, make_trainer, sgd_step

pytestmark = pytest.mark.slow
RECORDS = pairs()[:4]
DOCUMENTS = pair_documents(processor_of("llama"), RECORDS)
OPTIONS = {"train_dataset": RECORDS, "processing_class": processor_of("llama"), "data_collator": None}


def dpo(mesh, model, folder, resume=None):
    """Two steps. Gives their logs, or the refusal's message."""
    trainer = make_trainer(mesh, model, folder, OPTIONS, seqshard.DPOTrainer, save_strategy="steps", save_steps=1)
    try:
        trainer.train(resume and str(resume))
    except CheckpointError as error:
        return str(error)
    trainer.save_model()
    return steps_of(trainer.state.log_history)


def assert_steps(results, start, folder, reference=None):
    model = copy.deepcopy(start)
    logs = [sgd_step(model, dpo_loss(model, reference or start, DOCUMENTS)[0]) for _ in range(2)]
    assert_same_run([(history, saved_state(folder, start)) for history in results], start, (logs, model.state_dict()))


def sft_then_dpo(mesh, model, folder):
    (first := make_trainer(mesh, model, folder / "sft", max_steps=1)).train()
    first.save_model()
    return dpo(mesh, model, folder / "dpo")


def test_dpo_follows_sft_on_the_model_in_memory(ranks, tmp_path):
    model = new_adapter(policy(), use_dora=True)
    results = ranks(2).run(sft_then_dpo, model, tmp_path)
    model.load_state_dict(saved_state(tmp_path / "sft", model))
    assert results[0][0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert_steps(results, model, tmp_path / "dpo")


def dpo_after_sharding(mesh, model, folder):
    with launched(launcher("fsdp2")):
        (trainer := make_trainer(mesh, model, folder, OPTIONS, seqshard.DPOTrainer)).create_optimizer()
        trainer.train()
        trainer.save_model()
    return steps_of(trainer.state.log_history)


def test_the_adapter_is_copied_from_its_shards_if_the_script_makes_the_optimizer_first(ranks, tmp_path):
    assert_steps(ranks(2).run(dpo_after_sharding, model := with_lora(policy()), tmp_path), model, tmp_path)


def test_a_start_that_rewrites_the_base_is_its_own_reference(ranks, tmp_path):
    model = new_adapter(policy(), init_lora_weights="pissa")
    (history,), trained = ranks().run(dpo, model, tmp_path), copy.deepcopy(model)
    losses = [sgd_step(trained, dpo_loss(trained, model, DOCUMENTS)[0])[0] for _ in range(2)]
    assert [entry["loss"] for entry in history] == pytest.approx(losses, abs=LOSS_TOLERANCE)


def dpo_against_the_base(mesh, model, folder):
    """As versions did that knew no other reference, and whose checkpoints name none."""
    trainer = make_trainer(mesh, model, folder, OPTIONS, seqshard.DPOTrainer, save_strategy="steps", save_steps=1)
    trainer._reference._is_settled, trainer.checkpointer.settle_reference = True, lambda checkpoint: {}
    trainer.train()


def test_a_checkpoint_resumes_with_the_reference_that_it_began_with(ranks, tmp_path):
    model, resumed = with_lora(policy()), tmp_path / "resumed"
    ranks().run(dpo_against_the_base, model, tmp_path / "old")
    results = ranks().run(dpo, model, resumed, tmp_path / "old/checkpoint-1")
    assert_steps(results, model, resumed, without_adapter(model))

    # A script may load the adapter from the checkpoint, which is fine only if it began as a new one.
    for name, start in (("new", new_adapter(policy())), ("trained", model)):
        ranks().run(dpo, start, tmp_path / name)
        (later := copy.deepcopy(start)).load_state_dict(saved_state(tmp_path / name / "checkpoint-1", start))
        results = ranks().run(dpo, later, tmp_path / f"{name}-resumed", tmp_path / name / "checkpoint-1")
        if name == "new":
            assert_steps(results, start, tmp_path / "new-resumed")
        else:
            assert "the adapter that the run began with" in results[0]


def saved_by_peft(mesh, model, folder):
    dpo(mesh, model, folder / "run")
    model.save_pretrained(folder / "by-peft")


def test_peft_saves_the_adapter_without_its_copy(ranks, tmp_path):
    (model := with_lora(policy(), modules_to_save=["norm"])).save_pretrained(tmp_path / "start")
    ranks().run(saved_by_peft, model, tmp_path)
    (path,) = (tmp_path / "by-peft").rglob("*.safetensors")
    assert load_file(path).keys() == load_file(tmp_path / "start" / path.name).keys()
