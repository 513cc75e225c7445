"""A parallelized sequence classifier gives, for each document, the stock model's logits for it alone."""

import copy

import pytest
import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoModelForSequenceClassification

import seqshard
from tests.support.batches import Document, collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, randomise, tiny_config
from tests.support.reference import assert_same_gradients, gradients_of
from tests.support.steps import raised_by

# Id 0 is the pad token, which the stock model passes over at a document's end.
DOCUMENTS = [*make_documents([9, 1, 14]), *(Document(ids, ids) for ids in map(torch.tensor, ([5, 0, 7, 0, 0], [0, 0])))]
TYPES = [name for name in CORE_TYPES if type(AutoConfig.for_model(name)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING]


def classifier(model_type, **overrides):
    config = tiny_config(model_type, **overrides)
    config.num_labels = 3
    return randomise(AutoModelForSequenceClassification.from_config(config, attn_implementation="eager"))


def logits_and_gradients(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    logits = model(**to_device({**batch, "labels": None}, mesh.device)).logits
    logits.sin().sum().backward()
    gradients = gradients_of(model)
    for gradient in gradients.values():
        torch.distributed.all_reduce(gradient)
    return logits.detach().cpu(), {name: gradient.cpu() / mesh.sp_size for name, gradient in gradients.items()}


def assert_as_stock(ranks, model, form):
    stock = copy.deepcopy(model)
    expected = torch.cat([stock(input_ids=one.ids[None], use_cache=False).logits for one in DOCUMENTS])
    expected.sin().sum().backward()
    for logits, gradients in ranks(sp=2).run(logits_and_gradients, model, collate(DOCUMENTS, form)[0]):
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-5)
        assert_same_gradients(gradients, gradients_of(stock))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", exhaustive_except(TYPES, "llama", "gemma2", "gpt2", "opt", "qwen3_moe", "qwen3_next")
)
def test_every_family_that_has_a_classifier(ranks, model_type):
    assert_as_stock(ranks, classifier(model_type), "packed")


@pytest.mark.parametrize("pad_id", [0, None])
@pytest.mark.parametrize("form", ["left_padded", "right_padded", "packed_rows_padded"])
def test_padding_is_told_by_the_mask(ranks, form, pad_id):
    assert_as_stock(ranks, classifier("llama", pad_token_id=pad_id), form)


def refusal(mesh, model, batch):
    return raised_by(lambda: seqshard.parallelize(model.to(mesh.device), mesh)(**to_device(batch, mesh.device)))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("labels", torch.tensor([1]), "takes no labels"), ("output_log_probs", True, "cannot honour the argument")],
)
def test_arguments_for_a_language_model_are_refused(ranks, name, value, message):
    for error in ranks(sp=2).run(refusal, classifier("llama"), {"input_ids": torch.tensor([[3, 4, 5]]), name: value}):
        assert message in str(error)
