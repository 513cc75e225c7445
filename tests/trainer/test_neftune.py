"""NEFTune equals transformers' own on each document alone, once both are given the same random numbers."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from transformers.integrations.neftune import activate_neftune

from tests.support.launchers import ZERO3, assert_sharded, launched, launcher
from tests.support.models import tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, mean_loss
from tests.support.samples import mixed_samples
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, assert_same_run, collected, make_trainer, one_process, packed
from tests.support.trees import group

pytestmark = pytest.mark.slow
ALPHA = 5


@contextmanager
def fixed_noise(model):
    """Within this, a uniform draw for a batch of embeddings depends only on their tokens' ids."""
    table, embedded = torch.rand(512, 64, generator=torch.Generator().manual_seed(0)), []

    def uniform_(noise, low, high):
        return noise.copy_(low + (high - low) * table[embedded[-1].cpu(), : noise.shape[-1]])

    noting = model.get_input_embeddings().register_forward_pre_hook(lambda _, args: embedded.append(args[0]))
    with noting, patch.object(torch.Tensor, "uniform_", uniform_):
        yield


def stock_neftune(model, documents):
    model = copy.deepcopy(model)
    activate_neftune(model, ALPHA)
    with fixed_noise(model):
        return one_process(model, [range(len(documents))], 4, documents)


def train_with_fixed_noise(mesh, model, folder, documents, environment, **arguments):
    options = {"train_dataset": range(len(documents)), "data_collator": lambda ids: packed([documents[i] for i in ids])}
    arguments |= {"num_train_epochs": 1, "train_sampling_strategy": "sequential", "remove_unused_columns": False}
    with launched(environment):
        trainer = make_trainer(mesh, model, folder, options, neftune_noise_alpha=ALPHA, **arguments)
        with fixed_noise(model):
            trainer.train()
        if mesh.pp_size == 1:
            assert_sharded(trainer)
        weights = collected(trainer) if trainer.sharding.is_spread else model.cpu().state_dict()
    return [entry for entry in trainer.state.log_history if "loss" in entry], weights


def assert_equals_stock(ranks, folder, model, documents=DOCUMENTS[:8], environment=None, **arguments):
    first, *_ = ranks.run(train_with_fixed_noise, model, folder, documents, environment or {}, **arguments)
    expected = stock_neftune(model, documents)
    assert_same_run([first], model, expected)
    assert abs(expected[0][0][0] - mean_loss(model, documents[:4]).item()) > 100 * LOSS_TOLERANCE


@pytest.mark.parametrize(
    "sharding", ["ddp", "fsdp2", pytest.param("zero3", marks=[*ZERO3.marks, pytest.mark.exhaustive])]
)
def test_sgd_steps_on_packed_documents_equal_stock_neftunes(ranks, tmp_path, sharding):
    assert_equals_stock(ranks(sp=2), tmp_path, tiny(), environment={} if sharding == "ddp" else launcher(sharding))


def test_on_stages_with_recomputation_and_scaled_embeddings(ranks, tmp_path):
    model = tiny("gemma3_text")
    assert_equals_stock(ranks(pp=2), tmp_path, model, gradient_checkpointing=True)


def test_documents_that_begin_alike_get_their_own_noise_under_lora(ranks, tmp_path):
    model = with_lora(tiny(), target_modules=["embed_tokens", "q_proj"])
    assert_equals_stock(ranks(sp=2), tmp_path, model, group(20, [2, 30, 9, 1]), gradient_checkpointing=True)


def test_image_tokens_count_in_the_length_and_get_no_noise(ranks, tmp_path):
    assert_equals_stock(ranks(sp=2), tmp_path, tiny("qwen2_vl"), mixed_samples("qwen2_vl"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt2"])
def test_other_families_and_the_simulated_gpu(ranks, cuda_ranks, tmp_path, model_type, simulated):
    assert_equals_stock((cuda_ranks if simulated else ranks)(sp=2), tmp_path, tiny(model_type))


def noise_and_evaluations(mesh, model, folder):
    """The noise of two forwards on one token over and over, and the evaluations during and after training."""
    samples, inputs = [{"input_ids": [7] * 40, "labels": [7] * 40}] * 4, []
    options = {"train_dataset": samples, "eval_dataset": SAMPLES}
    settings = {"max_steps": 1, "eval_on_start": True, "learning_rate": 0.0}
    trainer = make_trainer(mesh, model, folder, options, neftune_noise_alpha=ALPHA, **settings)
    with model.model.layers[0].register_forward_pre_hook(lambda one, args: inputs.extend(args[:1] * one.training)):
        trainer.train()
    noise = (torch.cat(inputs, 1)[0] - model.get_input_embeddings().weight[7]).detach().cpu()
    batch = {name: values.to(mesh.device) for name, values in packed(DOCUMENTS).items()}
    return noise, trainer.state.log_history[0]["eval_loss"], model.train()(**batch).loss.item()


def test_each_token_on_each_rank_draws_its_own_noise_and_only_in_training(ranks, tmp_path):
    model = tiny()
    noises, *losses = zip(*ranks(sp=2).run(noise_and_evaluations, model, tmp_path), strict=True)
    noise = torch.cat(noises) / (ALPHA / (40 * model.config.hidden_size) ** 0.5)
    assert len(noise.unique(dim=0)) == 160
    assert 0.99 < noise.abs().max() < 1.0001
    assert noise.std().item() == pytest.approx(3**-0.5, rel=0.05)
    assert [*losses[0], *losses[1]] == pytest.approx([mean_loss(model, DOCUMENTS).item()] * 4, abs=LOSS_TOLERANCE)


def unbroken_and_resumed(mesh, model, folder):
    def run(resume=None, alpha=ALPHA):
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "neftune_noise_alpha": alpha}
        trainer = make_trainer(mesh, copy.deepcopy(model), folder, **settings)
        trainer.train(resume)
        return trainer.model.cpu().state_dict()

    first = str(folder / "checkpoint-1")
    return run(), raised_by(run, first, None), run(first)


def test_a_resumed_run_draws_the_same_noise_and_must_keep_its_alpha(ranks, tmp_path):
    for unbroken, refusal, resumed in ranks(sp=2).run(unbroken_and_resumed, tiny(), tmp_path):
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert "neftune_noise_alpha was 5.0, and is now 0.0" in refusal
