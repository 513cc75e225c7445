"""The head is more than its weight: it is used in full, or refused."""

from functools import partial

import pytest
import torch
from torch import nn

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import VOCABULARY, randomise, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, reference_step
from tests.support.sharding import SHARDINGS
from tests.support.steps import assert_matches_reference, assert_same_step, both_backends, raised_by, sharded_step

REPLICAS = [make_documents([13, 8]), make_documents([5], masked=1)]
DOCUMENTS = [document for replica in REPLICAS for document in replica]


@both_backends
@pytest.mark.parametrize("tied", [True, False])
def test_a_head_with_a_bias_is_exact_tied_or_not(ranks, tied, backend):
    model = tiny("phi", tie_word_embeddings=tied)
    assert model.lm_head.bias is not None
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_matches_reference(ranks(2, 2), model, *REPLICAS, backend=backend)


LORA_SETTINGS = [
    {"target_modules": ["q_proj", "v_proj"]},
    {"target_modules": ["k_proj", "lm_head"]},
    {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.extras
@both_backends
@pytest.mark.parametrize("order", ["peft first", "parallelize first"])
@pytest.mark.parametrize("settings", LORA_SETTINGS, ids=str)
def test_lora_is_exact_also_on_the_head(ranks, settings, order, backend):
    adapted = with_lora(tiny("phi"), **settings)
    model, prepare = (adapted, None) if order == "peft first" else (tiny("phi"), partial(with_lora, **settings))
    expected = reference_step(adapted, DOCUMENTS)
    assert_matches_reference(ranks(2, 2), model, *REPLICAS, expected=expected, prepare=prepare, backend=backend)


def losses_as_the_adapter_changes(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    batch = to_device(collate(DOCUMENTS)[0], mesh.device)
    with model.disable_adapter():
        disabled = model(**batch).loss.item()
    model.merge_adapter()
    return disabled, model(**batch).loss.item(), model.merge_and_unload()(**batch).loss.item()


@pytest.mark.extras
@pytest.mark.parametrize("settings", LORA_SETTINGS[1:], ids=str)
def test_an_adapter_on_the_head_can_be_disabled_and_merged(ranks, settings):
    model = randomise(with_lora(tiny(), **settings), only="modules_to_save")
    base, adapted = (reference_step(one, DOCUMENTS)[0] for one in (tiny(), model))
    losses = ranks(sp=2).run(losses_as_the_adapter_changes, model)[0]
    assert losses == pytest.approx((base, adapted, adapted), abs=LOSS_TOLERANCE)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("step", [SHARDINGS["fsdp2"], SHARDINGS["zero3"]])
@pytest.mark.exhaustive
def test_a_head_that_is_gathered_only_inside_its_forward_is_exact(ranks, step, tied, per_token):
    model = tiny("phi", tie_word_embeddings=tied)
    batches = [{**collate(documents)[0], "output_log_probs": per_token} for documents in REPLICAS]
    actual = ranks(2, 2).run(step, model, [batches] * 3)[0][-1]
    assert_same_step(actual, reference_step(model, DOCUMENTS))


class Int8Head(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.weight = nn.Parameter((head.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return hidden @ self.weight.T.to(hidden) / 100


def quantised(model):
    model.lm_head = Int8Head(model.lm_head)
    return model


def hooked(model, transform):
    model.lm_head.register_forward_hook(lambda _, __, logits: HOOKS[transform](logits))
    return model


FORBIDDEN = torch.eye(VOCABULARY)[60].neg().log1p()
HOOKS = {
    "scale": lambda logits: logits * 1.01,
    "a cap far above the logits": lambda logits: 50 * torch.tanh(logits / 50),
    "a forbidden token": lambda logits: logits + FORBIDDEN.to(logits),
}


def refusal_of_step(mesh, model, prepare):
    return raised_by(sharded_step, mesh, model, [collate(DOCUMENTS)[0]], prepare=prepare)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (quantised, "Int8Head"),
        *((partial(hooked, transform=name), "transforms its logits") for name in HOOKS),
        pytest.param(
            partial(with_lora, target_modules=["lm_head"], use_dora=True),
            "not plain LoRA",
            marks=pytest.mark.extras,
        ),
    ],
)
def test_a_head_that_cannot_be_fused_is_refused(ranks, prepare, message):
    for error in ranks(sp=2).run(refusal_of_step, tiny(), prepare):
        assert error.startswith("UnsupportedModelError")
        assert message in error


def refusal_in_the_wrong_family(mesh, model):
    model.config.model_type = "llama"
    return refusal_of_step(mesh, model, None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"final_logit_softcapping": 30.0}), ("granite", {}), ("cohere", {})],
)
def test_a_transform_that_the_family_does_not_state_is_refused(ranks, model_type, settings, dtype):
    errors = ranks(sp=2).run(refusal_in_the_wrong_family, tiny(model_type, **settings).to(dtype))
    assert all("transforms its logits" in error for error in errors)
