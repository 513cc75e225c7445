"""A forward reuses the parse of a batch that was counted, and never one that is stale."""

from unittest import mock

import pytest
import torch

import seqshard
from seqshard.errors import BatchError
from seqshard.parallel.sync import BatchSync
from seqshard.patches import batch as batch_module
from seqshard.patches.batch import count_batch
from seqshard.patches.state import patch_of
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import VOCABULARY, tiny
from tests.support.reference import LOSS_TOLERANCE, reference_step

DOCUMENTS = make_documents([5, 9, 3])


@pytest.fixture
def model():
    mesh = seqshard.init_mesh()
    return seqshard.parallelize(tiny().to(mesh.device), mesh)


def make_batch():
    return {name: collate(DOCUMENTS)[0][name].clone() for name in ("input_ids", "labels", "position_ids")}


def count(model, batch):
    return count_batch(model.model, batch, BatchSync(patch_of(model).mesh, all_replicas=False))


def loss_and_parses(model, batch):
    with mock.patch.object(batch_module, "find_documents", wraps=batch_module.find_documents) as parses:
        return model(**to_device(batch, patch_of(model).mesh.device)).loss.item(), parses.call_count


def test_a_counted_batch_is_not_parsed_again_while_its_count_is_held(model):
    expected = pytest.approx(reference_step(tiny(), DOCUMENTS)[0], abs=LOSS_TOLERANCE)
    counted = count(model, make_batch())
    assert counted.lengths == [5, 9, 3]
    assert counted.head_rows == sum(int((document.labels[1:] != -100).sum()) for document in DOCUMENTS)
    assert loss_and_parses(model, make_batch()) == (expected, 0)
    del counted
    assert loss_and_parses(model, make_batch()) == (expected, 1)


def join_the_documents(model, batch):
    batch["position_ids"].numpy()[0] = range(17)  # which no version counter sees


def mask_the_end(model, batch):
    batch["attention_mask"] = (torch.arange(17) < 14).long()[None]


def heed_a_jump_in_the_positions(model, batch):
    model.config.use_cache = False


@pytest.mark.parametrize("change", [join_the_documents, mask_the_end, heed_a_jump_in_the_positions])
def test_a_change_after_the_count_is_seen(model, change):
    model.config.use_cache, batch = True, make_batch()
    batch["position_ids"][0, 9:14] += 4
    before, _ = loss_and_parses(model, batch)
    counted = count(model, batch)
    change(model, batch)
    after = loss_and_parses(model, batch)
    del counted
    assert after == loss_and_parses(model, batch) and after[0] != before


@pytest.mark.parametrize("name", ["input_ids", "labels"])
def test_an_id_that_was_spoilt_after_the_count_is_refused(model, name):
    counted = count(model, batch := make_batch())
    batch[name][0, 2] = VOCABULARY
    with pytest.raises(BatchError, match=f"{name} holds {VOCABULARY}"):
        loss_and_parses(model, batch)
    assert counted.lengths


def test_a_change_to_the_counted_tensors_does_not_reach_an_equal_batch(model):
    expected, _ = loss_and_parses(model, make_batch())
    counted = count(model, batch := make_batch())
    batch["position_ids"].mul_(3)
    assert loss_and_parses(model, make_batch()) == (expected, 0) and counted.lengths


def test_a_batch_that_was_counted_for_one_model_is_checked_anew_for_a_narrower_one(model):
    counted, largest = count(model, batch := make_batch()), int(batch["input_ids"].max())
    narrower = tiny().to(patch_of(model).mesh.device)
    narrower.resize_token_embeddings(largest)
    with pytest.raises(BatchError, match=f"input_ids holds {largest}"):
        loss_and_parses(seqshard.parallelize(narrower, patch_of(model).mesh), batch)
    assert counted.lengths
