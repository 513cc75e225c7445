"""Under activation checkpointing an indexer scores once for a step, and its choice lasts until the layer's backward."""

import weakref
from unittest.mock import patch

import pytest
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from seqshard.mixers.sparse import attend, selection
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import with_memory_options
from tests.support.models import SPARSE, tiny
from tests.support.reference import reference_step
from tests.support.steps import assert_same_step, averaged_gradients

DOCUMENTS, LAYERS = make_documents([37, 4]), 2
OPTIONS = {
    "plain": {},
    "reentrant": {"reentrant": True},
    "offloaded": {"offload_activations": 1.0},
    "reentrant and offloaded": {"reentrant": True, "offload_activations": 1.0},
    "kept attention": {"keep_attention": True, "offload_activations": 1.0},
    "torch's wrapper": {"reentrant": None},
}
pytestmark = pytest.mark.slow


def sparse_model():
    return tiny("deepseek_v4", num_hidden_layers=LAYERS, layer_types=[SPARSE] * LAYERS, output_router_logits=False)


def counted_step(mesh, model, options):
    model, choices, choose = with_memory_options(model.to(mesh.device), mesh, **options), [], selection._choose
    if options.get("reentrant", False) is None:
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))

    def noted(*inputs):
        choices.append(weakref.ref((choice := choose(*inputs)).untyped_storage()))
        return choice

    def held():
        return sum(choice() is not None for choice in choices)

    def counted(*inputs, forward=attend.attention_forward):
        attentions.append(None)
        return forward(*inputs)

    attentions = []
    with patch.object(selection, "_choose", noted), patch.object(attend, "attention_forward", counted):
        loss = model(**to_device(collate(DOCUMENTS)[0], mesh.device)).loss
        between = held()
        loss.backward()
    gradients = {
        name.replace("._checkpoint_wrapped_module", ""): one for name, one in averaged_gradients(model).items()
    }
    return loss.item(), gradients, (len(choices), len(attentions), between, held())


@pytest.mark.parametrize("name", exhaustive_except(OPTIONS, "reentrant", "kept attention", "torch's wrapper"))
def test_a_checkpointed_layer_chooses_once_and_frees_its_choice_in_backward(ranks, name):
    options = OPTIONS[name]
    results = ranks(sp=2).run(counted_step, sparse_model(), options)
    assert_same_step(results[0], reference_step(sparse_model(), DOCUMENTS))
    attentions, on_device = LAYERS * (1 if "keep_attention" in options else 2), "offload_activations" not in options
    assert [result[2] for result in results] == [(LAYERS, attentions, LAYERS * on_device, 0)] * 2
