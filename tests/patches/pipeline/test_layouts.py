"""Stages pass on a rank's hidden states as they are, so all must lay a batch out alike, whatever layers they have."""

from unittest.mock import patch

import pytest
import torch

import seqshard
from seqshard.patches.pipeline import micro_batches
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import tiny
from tests.support.reference import document_statistics
from tests.support.stages import assert_trains_as_one_process, staged_trainer
from tests.support.steps import assert_close, raised_by

pytestmark = pytest.mark.slow

DOCUMENTS = make_documents([5, 70, 3, 41, 12, 12, 2, 30])
# In both, each stage has one kind of layer: sliding and then full attention, or recurrent layers and then attention.
MODELS = {
    "zigzag": lambda: tiny("gemma2", num_key_value_heads=1),
    "reordered": lambda: tiny("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
}


@torch.no_grad()
def order_and_log_probs(mesh, model, batch):
    seqshard.parallelize(model, mesh).to(mesh.device)
    with patch.object(micro_batches, "Visit", wraps=micro_batches.Visit) as visit:
        log_probs = model(**to_device(batch, mesh.device), output_log_probs=True).log_probs
    layout = visit.call_args.args[1]
    return layout.order.tolist(), max(map(len, layout.shards)), log_probs[0].cpu()


@pytest.mark.parametrize("kind", MODELS)
def test_all_stages_derive_one_layout_and_score_in_the_batchs_order(ranks, kind):
    model, documents = MODELS[kind](), DOCUMENTS[:3]
    results = ranks(2, pp=2).run(order_and_log_probs, model, collate(documents)[0])
    for order, ranges, log_probs in results:
        assert order == results[0][0] != sorted(order)
        assert (ranges > 1) == (kind == "zigzag")
        assert_close(log_probs, torch.cat([document_statistics(model, document)[0] for document in documents]))


@pytest.mark.parametrize("kind", MODELS)
def test_steps_on_such_batches_are_one_processs(ranks, tmp_path, kind):
    assert_trains_as_one_process(ranks(2, pp=2), MODELS[kind](), tmp_path, DOCUMENTS)


def refusals(mesh, model, folder, forced):
    exchange = "all_to_all" if torch.distributed.get_rank() in forced else "auto"
    seqshard.parallelize(model, mesh, exchange=exchange).to(mesh.device)
    with torch.no_grad():
        of_call = raised_by(model, **to_device(collate(DOCUMENTS)[0], mesh.device))
    return of_call, raised_by(staged_trainer(mesh, model, folder, DOCUMENTS).train)


@pytest.mark.parametrize(
    ("pp", "forced", "message"),
    [
        (2, [2, 3], "or exchange, so the stages would not fit together"),
        (2, [3], "Ranks 2 and 3 differ in their exchange"),
        (1, [3], "Ranks 2 and 3 differ in their exchange"),
    ],
)
def test_a_stage_or_a_rank_with_another_exchange_is_refused_on_all_ranks(ranks, tmp_path, pp, forced, message):
    for errors in ranks(2, 2 // pp, pp=pp).run(refusals, tiny(), tmp_path, forced):
        assert all(error.startswith("BatchError") and message in error for error in errors), errors
