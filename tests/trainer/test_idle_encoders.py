"""A step without media leaves the encoder as one process would: untouched by weight decay and momentum."""

import copy

import pytest
import torch

import seqshard
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO1, ZERO2, ZERO3, launched, launcher
from tests.support.methods import policy, processor_of, prompts
from tests.support.models import auto_class, tiny
from tests.support.reference import assert_same_gradients, mean_loss
from tests.support.samples import mixed_samples
from tests.support.training import make_trainer, packed

pytestmark = pytest.mark.slow

MODEL = "qwen3_vl"
SGD = {"lr": 0.3, "momentum": 0.9, "weight_decay": 0.2}


class Regularised(seqshard.Trainer):
    def compute_loss(self, model, *args, **kwargs):
        return super().compute_loss(model, *args, **kwargs) + self.model.model.visual.pos_embed.weight.sum()


def train(mesh, environment, model, folder, documents, kind=None, resume=None, **arguments):
    """With SGD, unless `optim` is given."""
    options = {"train_dataset": documents, "data_collator": packed}
    options |= {} if "optim" in arguments else {"optimizer_cls_and_kwargs": (torch.optim.SGD, SGD)}
    arguments |= {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "per_device_train_batch_size": 1}
    with launched(environment):
        trainer = make_trainer(mesh, model, folder, options, kind, max_grad_norm=0, **arguments)
        trainer.train(resume)
        trainer.save_model()
        return [
            float(one["step"]) for one in trainer.sharding.stepper(trainer.optimizer).state.values() if "step" in one
        ]


def changes(model, end):
    return {name: (end[name] - start).double() for name, start in model.state_dict().items()}


def saved_in(folder):
    return auto_class(MODEL).from_pretrained(folder).state_dict()


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO1, ZERO2, ZERO3], "ddp", "fsdp2", "zero3"))
def test_steps_with_and_without_media_are_those_of_one_process(ranks, tmp_path, name):
    """The second step's only image is in one replica's first batch."""
    images, text, *_ = mixed_samples(MODEL)
    model, steps = tiny(MODEL), [[text] * 4, [text, images, text, text], [text] * 4]
    expected = copy.deepcopy(model)
    undecayed = [one for name, one in expected.named_parameters() if "norm" in name or "bias" in name]
    decayed = [one for one in expected.parameters() if one not in set(undecayed)]
    optimizer = torch.optim.SGD([{"params": decayed}, {"params": undecayed, "weight_decay": 0}], **SGD)
    for documents in steps:
        mean_loss(expected, documents).backward()
        optimizer.step()
        optimizer.zero_grad()
    documents = [one for step in steps for one in step]
    ranks(1, 2).run(train, launcher(name), model, tmp_path, documents, weight_decay=SGD["weight_decay"])
    assert_same_gradients(changes(model, saved_in(tmp_path)), changes(model, expected.state_dict()))


def moved(model, folder):
    return {name for name, change in changes(model, saved_in(folder)).items() if "visual" in name and change.any()}


def test_a_loss_of_your_own_still_moves_the_weights_that_it_reaches(ranks, tmp_path):
    model, text = tiny(MODEL), mixed_samples(MODEL)[1]
    ranks(1, 2).run(train, {}, model, tmp_path, [text] * 4, Regularised, weight_decay=0.2)
    assert moved(model, tmp_path) == {"model.visual.pos_embed.weight"}


@pytest.mark.exhaustive
def test_a_pipeline_leaves_it_too(ranks, tmp_path):
    model, text = tiny("qwen2_vl"), mixed_samples("qwen2_vl")[1]
    ranks(2, pp=2).run(train, {}, model, tmp_path, [text] * 2, weight_decay=0.2)
    assert not moved(model, tmp_path)


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, ZERO2], "zero2"))
def test_a_run_resumes_under_another_sharding_with_an_encoder_that_has_taken_fewer_steps(ranks, tmp_path, name):
    images, text, *_ = mixed_samples(MODEL)
    run = tiny(MODEL), tmp_path, [images] + [text] * 11
    arguments = {"optim": "adamw_torch", "learning_rate": 0.01, "weight_decay": 0.2}
    counts, _ = ranks(1, 2).run(train, {}, *run, **arguments, save_strategy="steps", save_steps=2)
    assert set(counts) == {1, 3}
    results = ranks(1, 2).run(train, launcher(name), *run, resume=str(tmp_path / "checkpoint-2"), **arguments)
    assert set(results[1]) == ({1, 3} if name == "fsdp2" else {3})
    before, after = saved_in(tmp_path / "checkpoint-2"), saved_in(tmp_path)
    assert all(torch.equal(before[name], after[name]) == ("visual" in name) for name in before)


def tied_run(mesh, model, folder, images):
    data = {"train_dataset": prompts(images)[:2], "processing_class": processor_of(MODEL), "data_collator": None}
    options = {"rewards": [lambda completions: [0] * len(completions)], "num_samples": 2, "max_new_tokens": 1, **data}
    with launched({}):
        trainer = make_trainer(
            mesh, model, folder, options, seqshard.GRPOTrainer, max_steps=1, optim="adamw_torch", weight_decay=0.2
        )
        trainer.train()
        trainer.save_model()


@pytest.mark.parametrize("images", [False, True])
def test_the_images_of_a_group_that_ties_count_although_it_is_in_no_forward(ranks, tmp_path, images):
    ranks(1, 2).run(tied_run, model := policy(MODEL), tmp_path, images)
    assert bool(moved(model, tmp_path)) == images
