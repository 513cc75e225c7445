"""The load-balancing loss has the stock model's value and weight, however the batch is split."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import model_of, tiny
from tests.support.reference import (
    LOSS_TOLERANCE,
    assert_same_gradients,
    document_statistics,
    gradients_of,
    losses,
    reference_step,
)
from tests.support.routed import ROUTED_TYPES, assert_matches_with_routing, batches_of, over_replicas
from tests.support.steps import (
    assert_close,
    assert_same_step,
    averaged_gradients,
    checkpointed,
    raised_by,
    sharded_step,
)

DOCUMENTS = make_documents([12, 3, 20, 7, 5])
TARGETS = [int((document.labels[1:] != -100).sum()) for document in DOCUMENTS]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("model_type", ROUTED_TYPES)
def test_one_document_gets_the_stock_models_own_loss(ranks, model_type, flag):
    model = tiny(model_type, output_router_logits=not flag)
    batch = {"input_ids": DOCUMENTS[2].ids[None], "labels": DOCUMENTS[2].labels[None], "output_router_logits": flag}
    actual = ranks(sp=2).run(sharded_step, model, [batch])[0]
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    assert_same_step(actual, (loss.item(), gradients_of(model)))


def accumulate(mesh, model, steps, reentrant, **arguments):
    model = checkpointed(seqshard.parallelize(model.to(mesh.device), mesh), reentrant)
    # All forwards come first, so each backward must find its own forward's counts.
    outputs = [model(**to_device(batches[mesh.dp_rank], mesh.device), **arguments) for batches in steps]
    for output in outputs:
        (8 * output.loss).backward()  # as a gradient scaler would
    gradients = {name: gradient / 8 for name, gradient in averaged_gradients(model).items()}
    return sum(output.loss.item() for output in outputs), gradients


@pytest.mark.exhaustive
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("counts_steps", [True, False])
def test_the_load_balancing_loss_is_averaged_over_accumulation_steps(ranks, counts_steps, reentrant):
    model, parts = tiny("qwen3_moe"), [DOCUMENTS[:3], DOCUMENTS[3:]]
    arguments = {"num_items_in_batch": sum(TARGETS), **({"accumulation_steps": 2} if counts_steps else {})}
    steps = [batches_of(over_replicas(part, 2)) for part in parts]
    actual = ranks(2, 2).run(accumulate, model, steps, reentrant, **arguments)[0]

    shares = [0.5, 0.5] if counts_steps else [sum(TARGETS[:3]) / sum(TARGETS), sum(TARGETS[3:]) / sum(TARGETS)]
    first, second = (losses(model, part) for part in parts)
    loss = (first.summed + second.summed) / sum(TARGETS) + 0.7 * (
        shares[0] * first.balance + shares[1] * second.balance
    )
    loss.backward()
    assert_same_step(actual, (loss.item(), gradients_of(model)))


def test_tokens_without_a_target_are_balanced_too(ranks):
    documents = make_documents([9, 6], masked=1)
    assert reference_step(model_of("mixtral"), documents)[0] > 1
    assert_matches_with_routing(ranks(2, 2), model_of("mixtral"), *over_replicas(documents, 2))


def two_objectives(mesh, model, batches, reentrant):
    model = checkpointed(seqshard.parallelize(model.to(mesh.device), mesh), reentrant)
    output = model(**to_device(batches[mesh.dp_rank], mesh.device), output_log_probs=True)
    results = []
    for objective in (output.aux_loss, output.log_probs.sum() * mesh.dp_size):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        objective.backward(retain_graph=True)
        results.append(averaged_gradients(model))
    return results


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_load_balancing_loss_has_a_gradient_alone_and_adds_none_to_another_objective(ranks, reentrant):
    model = tiny("mixtral")
    alone, other = ranks(2, 2).run(two_objectives, model, batches_of(over_replicas(DOCUMENTS, 2)), reentrant)[0]
    losses(model, DOCUMENTS).balance.backward()
    assert_same_gradients(alone, gradients_of(model))
    model.zero_grad()
    sum(document_statistics(model, document)[0].sum() for document in DOCUMENTS).backward()
    assert_same_gradients(other, gradients_of(model))


def without_labels(mesh, model, batch):
    if mesh.dp_rank:
        return None  # the other replica must not be waited for
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(batch, mesh.device)
    full, inner, fused = model(**batch), model.model(**batch), model(**batch, output_log_probs=True)
    assert_close(inner.router_logits, full.router_logits)
    assert_close(fused.aux_loss, full.aux_loss)
    return full.aux_loss.item(), [logits.detach().cpu() for logits in full.router_logits]


@pytest.mark.parametrize("lengths", [[7, 4], [1]], ids=str)
def test_without_labels_a_replica_gets_its_own_load_balancing_loss_and_router_logits(ranks, lengths):
    model, (batch, _) = tiny("mixtral"), collate(make_documents(lengths), "right_padded")
    del batch["labels"]
    balance, logits = ranks(2, 2).run(without_labels, model, batch)[1]
    stock, real = model(**batch), batch["attention_mask"].view(-1, 1)
    assert balance == pytest.approx(stock.aux_loss.item(), abs=LOSS_TOLERANCE)
    assert_close(logits, [layer * real for layer in stock.router_logits])


def test_a_replica_without_tokens_follows_the_others_flag(ranks):
    batches = batches_of([[], DOCUMENTS])
    batches[1]["output_router_logits"] = True
    model, expected = tiny("mixtral", output_router_logits=False), reference_step(model_of("mixtral"), DOCUMENTS)
    results = ranks(2, 2).run(sharded_step, model, batches)
    assert len({loss for loss, _, _ in results}) == 1
    assert_same_step(results[0], expected)


def with_checkpointed_experts(model, implementation):
    for layer in model.model.layers:
        layer.mlp = checkpoint_wrapper(layer.mlp, checkpoint_impl=implementation)
    return model


def test_experts_may_be_checkpointed_by_themselves(ranks):
    prepare = partial(with_checkpointed_experts, implementation=CheckpointImpl.NO_REENTRANT)
    loss, gradients, _ = ranks(sp=2).run(sharded_step, model_of("mixtral"), batches_of([DOCUMENTS]), prepare=prepare)[0]
    gradients = {name.replace("._checkpoint_wrapped_module", ""): value for name, value in gradients.items()}
    assert_same_step((loss, gradients), reference_step(model_of("mixtral"), DOCUMENTS))


def refusal(mesh, model, extras, prepare=nn.Module.train):
    model = prepare(seqshard.parallelize(model.to(mesh.device), mesh))
    return raised_by(model, **to_device(collate(DOCUMENTS)[0], mesh.device) | extras[mesh.dp_rank])


@pytest.mark.parametrize(
    ("model_type", "extras", "message"),
    [
        ("mixtral", {"output_router_logits": False}, "Pass the same value on every rank"),
        ("mixtral", {"accumulation_steps": 2}, "Pass both, or neither"),
        ("mixtral", {"accumulation_steps": 0, "num_items_in_batch": 99}, "at least 1"),
        ("llama", {"num_items_in_batch": 99}, "different values of num_items_in_batch"),
        ("llama", {"output_router_logits": True}, "cannot honour the argument output_router_logits"),
    ],
)
def test_bad_arguments_on_one_replica_stop_all_ranks(ranks, model_type, extras, message):
    assert all(message in error for error in ranks(2, 2).run(refusal, model_of(model_type), [{}, extras]))


def test_accumulation_steps_must_agree_and_need_a_loss(ranks):
    extras = [{"accumulation_steps": steps, "num_items_in_batch": 99} for steps in (2, 3)]
    assert all("different values" in error for error in ranks(dp=2).run(refusal, model_of("mixtral"), extras))
    (error,) = ranks().run(refusal, model_of("mixtral"), [{"accumulation_steps": 2, "labels": None}])
    assert "scales only a loss" in error


def test_a_router_that_would_get_no_gradient_is_refused(ranks):
    prepare = partial(with_checkpointed_experts, implementation=CheckpointImpl.REENTRANT)
    assert all("ran without gradients" in error for error in ranks(sp=2).run(refusal, tiny("mixtral"), [{}], prepare))


def refusal_of_split_layers(mesh, folder, settings):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**settings))
    return raised_by(seqshard.parallelize, model, mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"tp_size": 2, "enable_expert_parallel": True}, "expert parallelism"), ({"tp_size": 2}, "tensor parallelism")],
)
def test_expert_and_tensor_parallelism_are_refused(ranks, tmp_path, settings, message):
    tiny("qwen3_moe", vocab_size=68, mlp_only_layers=[]).save_pretrained(tmp_path)
    assert all(message in error for error in ranks(sp=2).run(refusal_of_split_layers, tmp_path, settings))
