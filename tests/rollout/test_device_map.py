"""Rollouts through a model that a `device_map` spreads over two devices."""

from functools import partial

import pytest

import seqshard
from seqshard.rollout import Handoff, prefill
from tests.rollout.common import arguments_of, assert_same_samples, assert_stock_log_probs, placeholders, roll_out
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.device_maps import documents_for, spread
from tests.support.devices import in_threads, matmuls_as_launches, two_devices  # noqa: F401
from tests.support.models import tiny

pytestmark = pytest.mark.slow


def unsplit(stock):
    return seqshard.parallelize(tiny(stock.config.model_type), seqshard.init_mesh())


def checked_rollout(model, documents, **options):
    options = {"max_new_tokens": 3, "suppress_tokens": placeholders(model), **options}
    with matmuls_as_launches():
        return roll_out(model, documents, **options)


@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(["gemma2", "qwen3_5_moe_text", "qwen3_vl", "deepseek_v4"], "qwen3_vl", "deepseek_v4"),
)
def test_successive_requests_of_different_lengths_match_the_unsplit_model(devices, model_type):
    stock = tiny(model_type)
    model, full = spread(stock, devices), unsplit(stock)
    for lengths in ([2], [21, 1, 9], [4]):
        documents = documents_for(model_type, lengths)
        ((samples, _),) = in_threads(partial(checked_rollout, model, documents))
        assert_same_samples(samples, checked_rollout(full, documents)[0])
        assert_stock_log_probs(stock, documents, samples)


@pytest.mark.parametrize("model_type", exhaustive_except(["gemma2", "deepseek_v4"], "gemma2"))
def test_rows_that_stop_early_and_drafts(devices, model_type):
    stock, documents = tiny(model_type), make_documents([12, 10])
    options = {"num_samples": 3, "max_new_tokens": 6, "stop_tokens": range(0, 67, 4), "speculative_tokens": 2}
    samples, _ = checked_rollout(spread(stock, devices), documents, **options)
    assert len({len(one.tokens) for group in samples for one in group}) > 2
    assert_same_samples(samples, checked_rollout(unsplit(stock), documents, **options)[0])


def test_the_batch_grows_only_if_every_device_has_room(devices, monkeypatch):
    model, documents = spread(tiny(), devices), make_documents([3])

    def steps(full):
        monkeypatch.setattr("seqshard.rollout.placement.free_memory", lambda device: 0 if device == full else 2**30)
        return checked_rollout(model, documents, num_samples=65, max_new_tokens=1)[1].decode_steps

    assert [
        steps(None),
        steps(model.lm_head.weight.device),
        steps(model.model.layers[-1].mlp.up_proj.weight.device),
    ] == [1, 2, 2]


@pytest.mark.parametrize(("model_type", "more"), [("llama", 3), ("qwen3_5_text", 0), ("deepseek_v4", 3)])
def test_a_handoff_from_a_file_serves_another_map(devices, tmp_path, model_type, more):
    stock, (document,) = tiny(model_type), make_documents([9 + more])
    start = Document(document.ids[:9], document.labels[:9])
    prefill(spread(stock, devices), **arguments_of([start]), weights_version=1)[0].save(tmp_path / "state")
    options = {"handoffs": [Handoff.load(tmp_path / "state")], "weights_version": 1, "reuse_prefix": bool(more)}
    samples, counters = checked_rollout(spread(stock, devices[::-1]), [document], **options)
    assert (counters.reused_tokens, counters.prefilled_tokens) == (8, more)
    assert_stock_log_probs(stock, [document], samples)
