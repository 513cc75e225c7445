"""`seqshard.Trainer` on a model that a `device_map` spreads over two devices."""

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import seqshard
from tests.support.device_maps import dispatched
from tests.support.devices import LOGICAL, logical_devices, two_devices  # noqa: F401
from tests.support.methods import Judge, pairs, policy, processor_of, prompts, train_method
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, losses
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, assert_same_run, make_trainer, one_process

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model_type", "tied"), [("llama", True), ("qwen3_moe", False)])
def test_steps_resuming_and_the_saved_model_match_one_process(devices, tmp_path, model_type, tied):
    stock = tiny(model_type, tie_word_embeddings=tied)
    settings = {"train_sampling_strategy": "sequential", "save_strategy": "steps", "save_steps": 1}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    for resume in (None, str(tmp_path / "checkpoint-2")):
        trainer = make_trainer(seqshard.init_mesh(), dispatched(stock, devices), tmp_path, **settings)
        trainer.train(resume_from_checkpoint=resume)
        assert {weight.device for weight in trainer.model.parameters()} == set(devices)
        trainer.save_model(tmp_path / "final")
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        assert_same_run([(history, saved.state_dict())], stock, one_process(stock, [range(len(SAMPLES))], 4))
    expected = losses(saved, DOCUMENTS)
    assert trainer.evaluate(SAMPLES)["eval_loss"] == pytest.approx(
        expected.summed.item() / expected.targets, abs=LOSS_TOLERANCE
    )


@pytest.mark.parametrize("kind", ["DPOTrainer", "PPOTrainer"])
def test_methods_with_a_reference_take_the_unsplit_models_step(devices, tmp_path, kind, monkeypatch):
    online = {"train_dataset": prompts()[:2], "rewards": [Judge()], "num_samples": 2, "max_new_tokens": 4}
    options = {"train_dataset": pairs()[:2]} if kind == "DPOTrainer" else online | {"kl_coefficient": 0.2}
    options["processing_class"] = processor_of("llama")
    stock, changes = policy(), []
    for model in (dispatched(stock, devices), policy()):
        train_method(seqshard.init_mesh(), {}, kind, model, tmp_path, options, max_steps=1)
        changes.append({name: model.state_dict()[name].cpu() - start for name, start in stock.state_dict().items()})
        # A model without a map is refused in a process that sees several GPUs.
        monkeypatch.setattr(TrainingArguments, "n_gpu", int(torch.cuda.is_available()))
    assert_same_gradients(*changes)


@pytest.mark.parametrize("map_first", [True, False])
def test_mixed_precision_and_evaluation_in_bf16_keep_the_map(devices, tmp_path, map_first):
    model = dispatched(tiny() if map_first else seqshard.parallelize(tiny(), seqshard.init_mesh()), devices)
    trainer = make_trainer(seqshard.init_mesh(), model, tmp_path, max_steps=1, bf16=True, bf16_full_eval=True)
    trainer.train()
    trainer.evaluate(SAMPLES[:2])
    logits = seqshard.unparallelize(model)(DOCUMENTS[0].ids[None]).logits
    assert (logits.dtype, logits.device.index) == (torch.bfloat16, None)
    assert {weight.device for weight in model.parameters()} == set(devices)


def _refusal(mesh, folder):
    with logical_devices():
        return raised_by(make_trainer, mesh, dispatched(tiny(), LOGICAL), folder, use_cpu=True)


def test_a_map_is_refused_on_several_ranks(ranks, tmp_path):
    assert all("only in one plain process" in message for message in ranks(dp=2).run(_refusal, tmp_path))
