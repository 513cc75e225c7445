"""Log-probs, entropy, logits and hidden states come back in full, and equal to each document's own."""

import pytest
import torch

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import tiny
from tests.support.reference import (
    assert_same_gradients,
    document_statistics,
    gradients_of,
    reference_step,
)
from tests.support.steps import assert_close, assert_same_step, averaged_gradients, both_backends, every_mesh


def by_document(values, documents, places):
    return [values[row, column : column + len(one)] for one, (row, column) in zip(documents, places, strict=True)]


def objective(log_probs, entropy):
    """Not a sum over tokens, like DPO's."""
    return sum(torch.tanh(part.sum() / 40) for part in log_probs) + sum(part.square().sum() for part in entropy) / 99


def per_token_step(mesh, model, replicas, backend):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)
    documents = replicas[mesh.dp_rank]
    batch, places = collate(documents, "packed_rows_padded")
    output = model(**to_device(batch, mesh.device), output_log_probs=True, output_entropy=True, temperature=0.8)
    assert output.logits is None
    results = []
    for values in (output.log_probs, output.entropy):
        assert (values.shape, values.dtype) == (batch["input_ids"].shape, torch.float32)
        assert not values.cpu()[batch["attention_mask"] == 0].any()
        results.append(by_document(values.cpu(), documents, places))
    (objective(*results) + output.loss).backward()
    return [torch.cat(parts).detach() for parts in results], averaged_gradients(model)


@pytest.mark.exhaustive
@both_backends
@every_mesh
@pytest.mark.slow
def test_an_objective_built_from_log_probs_and_entropy_is_exact(ranks, sp, dp, backend):
    model, replicas = tiny("gemma2"), [make_documents([9, 1, 13]), make_documents([3], masked=0)][:dp]
    results = ranks(sp, dp).run(per_token_step, model, replicas, backend)

    total = log_prob_sum = count = 0
    for replica, documents in enumerate(replicas):
        log_probs, entropy, counts = zip(*(document_statistics(model, one, 0.8) for one in documents), strict=True)
        for values, _ in results[replica * sp : (replica + 1) * sp]:
            assert_close(values, [torch.cat(log_probs), torch.cat(entropy)])
        total += objective(log_probs, entropy) / dp
        log_prob_sum, count = log_prob_sum + torch.cat(log_probs).sum(), count + sum(counts)
    (total - log_prob_sum / count).backward()
    assert_same_gradients(results[0][1], gradients_of(model))


def score_on_one_replica(mesh, model, document):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    if mesh.dp_rank == 1:
        output = model(document.ids[None].to(mesh.device), output_log_probs=True)
        assert output.loss is output.entropy is None
        return output.log_probs[0].detach().cpu()


def test_without_labels_targets_come_from_input_ids_and_other_replicas_need_not_join(ranks):
    model, (document,) = tiny(), make_documents([11], masked=0)
    for log_probs in ranks(sp=2, dp=2).run(score_on_one_replica, model, document)[2:]:
        assert_close(log_probs, document_statistics(model, document)[0])


def full_output(mesh, model_type, documents, form, part):
    # Built here, because transformers records no hidden states for a model that was unpickled.
    model = seqshard.parallelize(tiny(model_type).to(mesh.device), mesh)
    batch, places = collate(documents, form)
    del batch["labels"]
    module = model if part == "logits" else model.get_decoder()
    output = module(**to_device(batch, mesh.device), output_hidden_states=True)
    results = [torch.cat(by_document(values, documents, places)) for values in (output[0], output.hidden_states[1])]
    results[0].sin().sum().backward()
    return [values.detach().cpu() for values in results], averaged_gradients(module)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["logits", "the decoder, called past the model"])
@pytest.mark.parametrize("form", ["left_padded", "packed_with_cache"])
@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "opt"])
def test_logits_and_hidden_states_are_gathered_and_differentiable(ranks, model_type, form, part):
    model, documents = tiny(model_type), make_documents([8, 3, 11])
    results = ranks(sp=3).run(full_output, model_type, documents, form, part)
    module = model if part == "logits" else model.get_decoder()
    outputs = [module(one.ids[None], output_hidden_states=True, use_cache=False) for one in documents]
    expected = [
        torch.cat([out[0][0] for out in outputs]),
        torch.cat([out.hidden_states[1][0] for out in outputs]),
    ]
    expected[0].sin().sum().backward()
    for values, _ in results:
        assert_close(values, expected)
    assert_same_gradients(results[0][1], gradients_of(module))


def stock_and_sharded(mesh, model, arguments):
    arguments = to_device(arguments, mesh.device)
    stock = model.to(mesh.device)(**arguments)
    sharded = seqshard.parallelize(model, mesh)(**arguments)
    assert isinstance(sharded, tuple) == isinstance(stock, tuple)
    assert_close(sharded[0], stock[0])


IDS = make_documents([18])[0].ids.view(2, 9)


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("llama", {"logits_to_keep": 2}),
        ("llama", {"logits_to_keep": torch.tensor([0, 7]), "return_dict": False}),
        ("llama", {"labels": IDS, "return_dict": False, "output_attentions": False}),
        ("llama", {"labels": IDS, "position_ids": torch.arange(3, 21, 2)[None]}),
        ("gpt2", {"labels": IDS, "token_type_ids": IDS % 3}),
        ("gemma3", {"token_type_ids": IDS * 0}),
    ],
)
def test_other_stock_arguments_mean_what_they_did(ranks, model_type, arguments):
    ranks(sp=2).run(stock_and_sharded, tiny(model_type), {"input_ids": IDS, **arguments})


def step_from_embeddings(mesh, model, replicas):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    batch = to_device(collate(replicas[mesh.dp_rank], "left_padded")[0], mesh.device)
    loss = model(inputs_embeds=model.get_input_embeddings()(batch.pop("input_ids")), **batch).loss
    loss.backward()
    return loss.item(), averaged_gradients(model)


def test_inputs_embeds_get_their_gradient(ranks):
    model, documents = tiny(), make_documents([9, 4])
    actual = ranks(sp=2, dp=2).run(step_from_embeddings, model, [documents, []])[0]
    assert_same_step(actual, reference_step(model, documents))
