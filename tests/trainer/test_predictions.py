"""`compute_metrics` and `predict()` get what transformers' Trainer gives them in one process."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.trainer.predictions import _preprocessed
from tests.support.batches import collate, make_documents, to_device
from tests.support.launchers import ZERO3, launched, launcher
from tests.support.models import VOCABULARY, tiny, with_lora
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, Collator, OwnLoss, make_trainer
from tests.support.trees import forest

slow = pytest.mark.slow


def argmax(logits, labels):
    return logits.argmax(-1)


class Recorder:
    """A `compute_metrics` that keeps what it is given."""

    def __init__(self):
        self.calls = []

    def __call__(self, given, compute_result=None):
        inputs = given.inputs["input_ids"] if compute_result is not None else given.inputs
        parts = (given.predictions, given.label_ids, inputs)
        self.calls.append([*(torch.as_tensor(part).cpu().clone() for part in parts), compute_result])
        return {"calls": np.int64(len(self.calls))}


def stock_trainer(model, args, mesh, **options):
    return transformers.Trainer(model, args, **options)


def evaluated(mesh, model, folder, environment, kind=None, **arguments):
    options = {"eval_dataset": SAMPLES[:9], "data_collator": Collator("right_padded")}
    options |= {"compute_metrics": (recorder := Recorder()), "preprocess_logits_for_metrics": argmax}
    with launched(environment):
        trainer = make_trainer(mesh, model, folder, options, kind, include_for_metrics=["inputs"], **arguments)
        metrics, calls = trainer.evaluate(), list(recorder.calls)
        return metrics["eval_calls"], calls, trainer.predict(SAMPLES[:9])


def assert_as_stock(pool, ranks, folder, environment=None, **arguments):
    """Nine samples leave the last replica without a batch. seqshard computes no padding, and puts -100 there."""
    model, lengths = tiny(), torch.tensor([len(one) for one in DOCUMENTS[:9]])
    ((count, calls, predicted),) = ranks().run(evaluated, model, folder, {}, stock_trainer, **arguments)
    for call, some in zip(calls, lengths.split([len(call[0]) for call in calls]), strict=True):
        call[0][torch.arange(call[0].shape[1]) >= some[:, None]] = -100
    predicted.predictions[np.arange(predicted.predictions.shape[1]) >= lengths.numpy()[:, None]] = -100
    for our_count, our_calls, ours in pool.run(evaluated, model, folder, environment or {}, **arguments):
        assert our_count == count
        assert [call[3] for call in our_calls] == [call[3] for call in calls]
        torch.testing.assert_close([call[:3] for call in our_calls], [call[:3] for call in calls])
        np.testing.assert_array_equal(ours.predictions, predicted.predictions)
        np.testing.assert_array_equal(ours.label_ids, predicted.label_ids)
        assert ours.metrics["test_calls"] == predicted.metrics["test_calls"]


@slow
@pytest.mark.parametrize(
    ("mesh", "sharding"),
    [
        ({"sp": 2}, None),
        ({"dp": 2}, "fsdp2"),
        ({"pp": 2}, None),
        pytest.param({"sp": 2, "dp": 2}, "zero3", marks=[*ZERO3.marks, pytest.mark.exhaustive]),
        pytest.param({"pp": 2, "dp": 2}, None, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_predictions_labels_and_inputs_are_stock_trainers(ranks, tmp_path, mesh, sharding):
    assert_as_stock(ranks(**mesh), ranks, tmp_path, sharding and launcher(sharding))


@slow
def test_batch_eval_metrics_sees_each_batch_and_is_told_of_the_last(ranks, tmp_path):
    assert_as_stock(ranks(dp=2), ranks, tmp_path, batch_eval_metrics=True)


def predictions_of(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    asked, plain = (model(**to_device(batch, mesh.device), output_predictions=flag) for flag in (True, False))
    assert asked.loss == plain.loss
    asked.loss.backward()
    return asked.predictions.cpu()


@slow
@pytest.mark.parametrize("simulated", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("documents", [DOCUMENTS, forest(), make_documents([1])], ids=["packed", "tree", "one token"])
def test_a_forward_predicts_each_position_as_on_its_document_alone(ranks, cuda_ranks, documents, simulated):
    model = with_lora(tiny(), target_modules=["lm_head"])
    expected = torch.cat([model(one.ids[None]).logits.argmax(-1) for one in documents], 1)
    for ids in (cuda_ranks if simulated else ranks)(sp=2).run(predictions_of, model, collate(documents)[0]):
        assert torch.equal(ids, expected)


def flops_for_predictions(mesh, model):
    model, batch, counts = seqshard.parallelize(model.to(mesh.device), mesh), collate(DOCUMENTS)[0], []
    for flag in (False, False, True):  # the first forward also checks the head
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(**to_device(batch, mesh.device), output_predictions=flag)
        counts.append(counter.get_total_flops())
    return counts[2] - counts[1]


@slow
def test_predictions_cost_only_the_rows_without_a_target(ranks):
    model = tiny()
    rows = sum(len(one) - int((one.labels[1:] != -100).sum()) for one in DOCUMENTS)
    assert sum(ranks(sp=2).run(flops_for_predictions, model)) == 2 * rows * model.lm_head.weight.numel()


LOGITS = torch.randn(2, 5, VOCABULARY, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[1, -100, 3, 4, 5], [-100, 7, 8, -100, 9]])


@pytest.mark.parametrize(
    "function",
    [
        lambda logits, labels: (torch.argmax(logits.float(), dim=2), labels),
        lambda logits, _: logits.detach().cpu().argmax(axis=logits.ndim - 1, keepdim=True),
        lambda logits, _: logits[..., :-1, :].contiguous().argmax(-1),
        lambda logits, _: logits[:, : logits.size(1) - 1].argmax(-1),
        lambda logits, _: logits[0, ...].argmax(1),
        lambda logits, _: logits[[1, 0], [2, 4]].argmax(1),
        lambda logits, labels: logits[labels != -100].argmax(-1),
        lambda logits, labels: logits[labels != -100, :].argmax(-1) % logits.shape[-1],
    ],
)
def test_any_spelling_of_the_argmax_gives_what_real_logits_would(function):
    actual = _preprocessed(function, LOGITS.argmax(-1), LABELS, VOCABULARY)
    torch.testing.assert_close(actual, function(LOGITS, LABELS))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda logits, _: logits.topk(5).indices, "uses topk"),
        (lambda logits, _: (logits + torch.arange(VOCABULARY)).argmax(-1), "uses add"),
        (lambda logits, _: torch.cat([logits, logits]).argmax(-1), "uses cat"),
        (lambda logits, _: logits.numpy().argmax(-1), "uses numpy"),
        (lambda logits, _: logits.data.argmax(-1), "uses data"),
        (lambda logits, _: logits[..., :9].argmax(-1), "a part of the vocabulary"),
        (lambda logits, labels: logits[labels != -100, 3:].argmax(-1), "a part of the vocabulary"),
        (lambda logits, _: logits.argmax(1), "not over the vocabulary"),
        (lambda logits, _: logits.argmax(), "not over the vocabulary"),
        (lambda logits, labels: (logits[:, -1], labels), "returns logits"),
    ],
)
def test_any_other_use_of_the_logits_is_refused(function, cause):
    with pytest.raises(ValueError, match=cause):
        _preprocessed(function, LOGITS.argmax(-1), LABELS, VOCABULARY)


class Generating(seqshard.Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        return None, model.generate(inputs["input_ids"]), inputs["labels"]


def refusals(mesh, folder):
    def make(preprocess=argmax, metrics=print, **settings):
        options = {"compute_metrics": metrics, "preprocess_logits_for_metrics": preprocess}
        return make_trainer(mesh, tiny(), folder, options, **settings)

    return {
        "compute_metrics would get logits": raised_by(make, None),
        "uses softmax": raised_by(make, lambda logits, _: logits.softmax(-1)),
        "no sample has its own": raised_by(make, include_for_metrics=["loss"]),
        "predict() would get logits": raised_by(make(None, None).predict, SAMPLES),
        "return (loss, outputs)": raised_by(make(kind=OwnLoss).evaluate, SAMPLES),
        "Generating.prediction_step": raised_by(make, kind=Generating),
        "Set label_names": raised_by(make(label_names=["other"]).evaluate, SAMPLES),
    }


@slow
def test_what_needs_more_than_the_predicted_ids_is_refused_on_every_rank(ranks, tmp_path):
    for errors in ranks(sp=2).run(refusals, tmp_path):
        for cause, error in errors.items():
            assert cause in error
