"""Documents stay apart, and the loss has the right scale, wherever the shard edges fall."""

from functools import partial

import pytest
import torch
from transformers import DataCollatorWithFlattening
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

import seqshard
from tests.support.batches import IDLE_REPLICAS, Document, collate, make_documents, to_device
from tests.support.models import tiny
from tests.support.reference import reference_step, stock_step
from tests.support.steps import (
    assert_matches_reference,
    assert_same_step,
    averaged_gradients,
    both_backends,
    both_exchanges,
    checkpointed,
    every_mesh,
    ranks_of_tokens,
    sharded_step,
)


@pytest.mark.exhaustive
@both_backends
@both_exchanges
@pytest.mark.parametrize("boundary", [15, 16, 17])
def test_documents_stay_apart_at_a_shard_edge(ranks, boundary, exchange, backend):
    documents = make_documents([boundary, 32 - boundary], masked=0)
    assert_matches_reference(ranks(sp=2), tiny(), documents, backend=backend, exchange=exchange)


@pytest.mark.exhaustive
@both_backends
@pytest.mark.parametrize("lengths", [[1, 1, 1, 5, 1, 1], [3, 24, 2], [31], [2], [3]], ids=str)
@pytest.mark.slow
def test_documents_may_be_one_token_span_three_ranks_or_leave_ranks_empty(ranks, lengths, backend):
    assert_matches_reference(ranks(sp=4), tiny("mistral"), make_documents(lengths, masked=0), backend=backend)


def test_an_end_token_that_is_also_the_padding_token_is_learned(ranks):
    ids = torch.tensor([5, 6, 0, 7, 0])
    documents = [Document(ids, ids), Document(ids[:3], ids[:3])]
    assert_matches_reference(ranks(sp=2), tiny(pad_token_id=0, eos_token_id=0), documents, form="right_padded")


@pytest.mark.parametrize("only_offsets", [False, True])
def test_the_flattening_collator_of_transformers_is_understood(ranks, only_offsets):
    model, documents = tiny("gpt2"), make_documents([9, 4, 8])
    collator = DataCollatorWithFlattening(
        return_position_ids=not only_offsets, return_flash_attn_kwargs=True, return_seq_idx=not only_offsets
    )
    batch = collator([{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in documents])
    actual = ranks(sp=2).run(sharded_step, model, [batch])[0]
    assert_same_step(actual, reference_step(model, documents))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_5_text", "qwen2_vl"])
def test_a_collator_may_start_the_positions_at_2(ranks, model_type):
    model, documents = tiny(model_type), make_documents([9, 1, 4, 8])
    samples = [{"input_ids": one.ids.tolist(), "labels": one.labels.tolist()} for one in documents]
    actual = ranks(sp=2).run(sharded_step, model, [DataCollatorWithFlattening(position_ids_start=2)(samples)])[0]
    for one in documents:
        one.media = {"position_ids": torch.arange(len(one))[None] + 2}
    assert_same_step(actual, reference_step(model, documents))


@pytest.mark.slow
@pytest.mark.parametrize("call", ["default", "no cache", "no cache, a mask", "checkpointed"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"])
def test_a_jump_in_the_positions_means_what_it_means_to_the_stock_model(ranks, model_type, call):
    model, (document,) = tiny(model_type), make_documents([20], masked=0)
    document.labels[8] = -100
    positions = torch.cat([torch.arange(8), torch.arange(50, 62)])[None]
    batch = {"input_ids": document.ids[None], "labels": document.labels[None], "position_ids": positions}
    batch |= {"attention_mask": torch.ones_like(positions)} if "mask" in call else {}
    batch |= {"use_cache": False} if "no cache" in call else {}
    prepare = partial(checkpointed, reentrant=False) if call == "checkpointed" else None
    actual = ranks(sp=2).run(sharded_step, model, [batch], prepare=prepare)[0]
    assert_same_step(actual, stock_step(prepare(model) if prepare else model, batch))


def test_under_flash_attention_a_jump_starts_no_document(ranks):
    model, (document,) = tiny(use_cache=False), make_documents([20], masked=0)
    positions = torch.cat([torch.arange(8), torch.arange(50, 62)])[None]
    assert prepare_fa_kwargs_from_position_ids(positions)[0][0].tolist() == [0, 20]
    batch = {"input_ids": document.ids[None], "labels": document.labels[None], "position_ids": positions}
    expected = stock_step(model, batch | {"attention_mask": torch.ones_like(positions)})
    model.config._attn_implementation = "flash_attention_2"
    assert_same_step(ranks(sp=2).run(sharded_step, model, [batch])[0], expected)


@both_backends
def test_ranks_with_few_targets_weigh_less(ranks, backend):
    (document,) = make_documents([40], masked=0)
    holders = ranks_of_tokens([40], 4)[:-1]
    document.labels[1:][(holders > 0) & (holders < 3)] = -100
    document.labels[1 + (holders == 0).nonzero()[2:]] = -100
    assert_matches_reference(ranks(sp=4), tiny(), [document], backend=backend)


@pytest.mark.slow
@pytest.mark.exhaustive
@both_backends
@pytest.mark.parametrize(("sp", "idle_first"), [(2, True), (2, False), (1, True)])
@pytest.mark.parametrize("case", IDLE_REPLICAS)
def test_an_idle_replica_changes_nothing(ranks, case, sp, idle_first, backend):
    idle, form = IDLE_REPLICAS[case]
    replicas = [idle, make_documents([7, 10])][:: 1 if idle_first else -1]
    assert_matches_reference(ranks(sp, dp=2), tiny(), *replicas, form=form, backend=backend)


@pytest.mark.exhaustive
@every_mesh
@pytest.mark.parametrize("case", IDLE_REPLICAS)
def test_with_no_target_anywhere_the_loss_and_gradients_are_zero(ranks, case, sp, dp):
    batches = [collate(*IDLE_REPLICAS[case])[0]] * dp
    results = ranks(sp, dp).run(sharded_step, tiny(), batches)
    assert [loss for loss, _, _ in results] == [0] * sp * dp
    assert not any(gradient.any() for gradient in results[0][1].values())


def accumulate(mesh, model, steps, count, backend):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)
    total = 0
    for replicas in steps:
        batch = to_device(collate(replicas[mesh.dp_rank])[0], mesh.device)
        loss = model(**batch, num_items_in_batch=count).loss
        (8 * loss).backward()  # as a gradient scaler would
        total += loss.item()
    return total, {name: gradient / 8 for name, gradient in averaged_gradients(model).items()}


@both_backends
@pytest.mark.parametrize("kind", [int, torch.tensor])
@pytest.mark.slow
def test_accumulated_steps_add_up_to_one_batch(ranks, kind, backend):
    model, documents = tiny(), make_documents([12, 3, 20, 7, 5])
    steps = [[documents[:2], documents[2:3]], [[], documents[3:]]]
    count = kind(sum(int((document.labels[1:] != -100).sum()) for document in documents))
    actual = ranks(sp=2, dp=2).run(accumulate, model, steps, count, backend)[0]
    assert_same_step(actual, reference_step(model, documents))
