"""`seqshard.Trainer` takes the steps that one process would."""

import copy
import math
from functools import partial
from itertools import chain

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import seqshard
from tests.support.batches import Document, collate, make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, mean_loss, token_accuracy
from tests.support.samples import mixed_samples
from tests.support.steps import assert_close, raised_by
from tests.support.training import (
    DOCUMENTS,
    IN_ORDER,
    SAMPLES,
    SHUFFLED,
    Collator,
    OwnLoss,
    Stream,
    assert_same_run,
    make_trainer,
    one_process,
    packed,
    train,
)
from tests.support.vision import VISION_TYPES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sp", "dp", "form"),
    [
        (2, 2, "packed"),
        (2, 2, "left_padded"),
        (2, 2, "shift_labels"),
        (3, 1, "packed"),
        (1, 2, "packed"),
        (1, 1, "packed"),
    ],
)
def test_sgd_steps_with_accumulation_equal_one_process(ranks, tmp_path, sp, dp, form):
    model = tiny(tie_word_embeddings=True)
    options = {"trainer": {"data_collator": Collator(form)}, "include_num_input_tokens_seen": "non_padding"}
    results = ranks(sp, dp).run(train, model, tmp_path, **options)

    assert_same_run(results, model, one_process(model, SHUFFLED, 4 * dp))
    history, weights = results[0]
    assert history[-1]["num_input_tokens_seen"] == 2 * sum(map(len, DOCUMENTS))
    assert all(entry["tokens_per_second"] > 0 and entry["peak_memory_gib"] > 0 for entry in history)
    batches = [[DOCUMENTS[index] for index in SHUFFLED[0][start : start + 2]] for start in range(0, 4 * dp, 2)]
    room = sum(collate(batch, form)[0]["input_ids"].numel() for batch in batches)
    assert history[0]["packing_efficiency"] == pytest.approx(sum(map(len, chain(*batches))) / room, abs=1e-4)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), weights)


def test_the_steps_are_those_of_the_stock_trainer_with_the_same_global_batch(ranks, tmp_path):
    model = tiny()
    results = ranks(2, 2).run(train, model, tmp_path)
    (expected,) = ranks().run(train_stock, model, tmp_path)
    assert_same_run(results, model, expected)


def pad_right(samples):
    batch = Collator("right_padded")(samples)
    return {**batch, "labels": batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)}


def train_stock(mesh, model, folder):
    args = make_trainer(mesh, copy.deepcopy(model), folder, per_device_train_batch_size=4).args
    trainer = transformers.Trainer(model, args, train_dataset=SAMPLES, data_collator=pad_right)
    trainer.train()
    logs = [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history if "loss" in entry]
    return logs, model.cpu().state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_under_ddp_is_exact(ranks, tmp_path, reentrant):
    model = tiny("gemma2")
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_same_run(ranks(2, 2).run(train, model, tmp_path, **options), model, one_process(model, SHUFFLED, 8))


def train_in_fp64(mesh, model, *args, **arguments):
    """The Triton backend, which a GPU would get, takes no fp64."""
    return train(mesh, seqshard.parallelize(model, mesh, loss_backend="torch"), *args, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(VISION_TYPES, "qwen2_vl", "glm4v"))
def test_steps_equal_one_process_when_replicas_differ_in_images_and_micro_batches(ranks, tmp_path, model_type):
    images, text, both, videos = mixed_samples(model_type)
    # The second step has one sample, so three of its four micro-batches are empty.
    # In fp64, because the encoder's gains move so little fp32 would round their change by about the limit.
    model, documents = tiny(model_type).double(), [images, both, text, text, text, text, videos, text, both]
    trainer = {"train_dataset": documents, "data_collator": packed}
    options = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "gradient_checkpointing": True}
    results = ranks(2, 2).run(train_in_fp64, model, tmp_path, trainer, **options)
    assert_same_run(results, model, one_process(model, [range(9)], 8, documents))


def packed_unless_damaged(documents):
    if None in documents:
        raise OSError("cat.png is damaged")
    return packed(documents)


def errors_of_a_damaged_sample(mesh, folder):
    options = {"train_dataset": [*DOCUMENTS[:7], None], "data_collator": packed_unless_damaged}
    trainer = make_trainer(mesh, tiny(), folder, options)
    return raised_by(trainer.train), raised_by(trainer.evaluate, options["train_dataset"])


def test_a_collator_that_fails_on_one_replica_stops_all_ranks(ranks, tmp_path):
    for errors in zip(*ranks(2, 2).run(errors_of_a_damaged_sample, tmp_path), strict=True):
        assert all("cat.png is damaged" in error for error in errors)
        assert sorted(error.partition(":")[0] for error in errors) == ["BatchError"] * 2 + ["OSError"] * 2


def test_a_stream_is_distributed_like_a_list(ranks, tmp_path):
    model = tiny()
    results = ranks(2, 2).run(train, model, tmp_path, {"train_dataset": Stream()}, max_steps=2)
    assert_same_run(results, model, one_process(model, IN_ORDER[:1], 8))


@pytest.mark.extras
def test_an_arrow_dataset_is_distributed_like_a_list(ranks, tmp_path):
    from datasets import Dataset

    model, dataset = tiny(), Dataset.from_list([{**sample, "text": "unused"} for sample in SAMPLES[:9]])
    results = ranks(2, 2).run(train, model, tmp_path, {"train_dataset": dataset}, train_sampling_strategy="sequential")
    assert_same_run(results, model, one_process(model, [range(9)] * 2, 8))


@pytest.mark.slow
def test_a_resumed_run_neither_repeats_nor_skips_samples(ranks, tmp_path):
    model = tiny()
    unbroken = ranks(2, 2).run(train, model, tmp_path, save_strategy="steps", save_steps=3)[0][1]
    resumed = ranks(2, 2).run(train, model, tmp_path / "resumed", resume=str(tmp_path / "checkpoint-3"))[0][1]
    assert_close(resumed, unbroken)


def evaluate(mesh, model, folder):
    return make_trainer(mesh, seqshard.parallelize(model, mesh), folder, {"mesh": None}).evaluate(SAMPLES)


@pytest.mark.parametrize(("sp", "dp"), [(2, 2), (1, 4), (3, 1)])
@pytest.mark.slow
def test_evaluation_counts_every_target_once(ranks, tmp_path, sp, dp):
    model = tiny()
    model.load_state_dict(one_process(model, IN_ORDER, 11)[1])  # so that it gets some tokens right
    loss, accuracy = mean_loss(model, DOCUMENTS).item(), token_accuracy(model, DOCUMENTS)
    assert 0.1 < accuracy < 0.9
    for metrics in ranks(sp, dp).run(evaluate, model, tmp_path):
        assert metrics["eval_loss"] == pytest.approx(loss, abs=LOSS_TOLERANCE)
        assert metrics["eval_perplexity"] == pytest.approx(math.exp(loss), rel=LOSS_TOLERANCE)
        assert metrics["eval_token_accuracy"] == pytest.approx(accuracy, abs=1e-12)


def evaluate_own_loss(mesh, model, folder):
    return make_trainer(mesh, model, folder, kind=OwnLoss).evaluate(SAMPLES)["eval_loss"]


@pytest.mark.slow
def test_a_loss_built_from_log_probs_trains_and_evaluates_exactly(ranks, tmp_path):
    model = tiny()
    assert_same_run(ranks(2, 2).run(train, model, tmp_path, kind=OwnLoss), model, one_process(model, SHUFFLED, 8))
    losses = ranks(2, 2).run(evaluate_own_loss, model, tmp_path)
    assert losses == pytest.approx([mean_loss(model, DOCUMENTS).item()] * 4, abs=LOSS_TOLERANCE)


def refusal_of_the_stock_trainer(mesh, folder):
    return raised_by(train_stock, mesh, seqshard.parallelize(tiny(), mesh), folder)


def test_the_stock_trainer_is_refused_a_parallelized_model(ranks, tmp_path):
    assert all("Use seqshard.Trainer" in error for error in ranks(1, 2).run(refusal_of_the_stock_trainer, tmp_path))


def refusal(mesh, folder, settings):
    return raised_by(train, mesh, tiny(), folder, **settings)


def without_labels(samples):
    return {"input_ids": torch.tensor([samples[0]["input_ids"]])}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer": {"compute_loss_func": print}}, "compute_loss_func"),
        ({"trainer": {"compute_metrics": print}}, "compute_metrics"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"neftune_noise_alpha": -5}, "neftune_noise_alpha is -5"),
        ({"trainer": {"loss_type": "ce"}}, "loss_type is 'ce'"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"trainer": {"data_collator": without_labels}}, "has no labels"),
        ({"trainer": {"train_dataset": [*SAMPLES[:3], {"input_ids": [999], "labels": [1]}]}}, "holds 999"),
    ],
)
def test_what_cannot_be_exact_is_refused_on_every_rank(ranks, tmp_path, settings, message):
    assert all(message in error for error in ranks(2, 2).run(refusal, tmp_path, settings))


def with_a_jump(samples):
    batch = packed(make_documents([21], masked=0))
    return batch | {"position_ids": batch["position_ids"] + 30 * (batch["position_ids"] >= 8)}


def first_loss_with_a_jump(mesh, model, folder, arguments):
    trainer = {"data_collator": with_a_jump}
    trainer = make_trainer(mesh, model.eval(), folder, trainer, max_steps=1, **arguments)
    trainer.train()
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("arguments", [{}, {"use_cache": True, "gradient_checkpointing": True}])
def test_a_jump_starts_a_document_in_the_count_and_in_the_forward(ranks, tmp_path, arguments):
    """As under the stock Trainer, which turns the cache off. Checkpointing does so only in training mode."""
    (document,) = make_documents([21], masked=0)
    parts = [Document(document.ids[span], document.labels[span]) for span in (slice(8), slice(8, None))]
    loss, _ = ranks(sp=2).run(first_loss_with_a_jump, tiny(), tmp_path, arguments)
    assert loss == pytest.approx(mean_loss(tiny(), parts).item(), abs=LOSS_TOLERANCE)


def test_a_sampler_gives_the_order_and_extra_logs_join_each_log(ranks, tmp_path):
    model, order = tiny(), list(reversed(range(len(SAMPLES))))
    options = {"train_sampler": order, "extra_logs": partial(dict, own=7)}
    results = ranks(2, 2).run(train, model, tmp_path, options)
    assert_same_run(results, model, one_process(model, [order] * 2, 8))
    assert {entry["own"] for entry in results[0][0]} == {7}


def refusal_of_a_sampler_for_a_stream(mesh, folder):
    options = {"train_dataset": Stream(), "train_sampler": [1, 0]}
    return raised_by(make_trainer(mesh, tiny(), folder, options, max_steps=1).train)


def test_a_sampler_for_a_stream_is_refused(ranks, tmp_path):
    for message in ranks(2).run(refusal_of_a_sampler_for_a_stream, tmp_path):
        assert message.startswith("ValueError: train_sampler cannot order a stream")
