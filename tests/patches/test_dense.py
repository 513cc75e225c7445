"""Every dense family gives the reference's loss and gradients."""

import copy

import pytest
import torch

from seqshard.patches.family import FAMILIES
from tests.support.batches import FORMS, collate, make_documents
from tests.support.models import tiny
from tests.support.reference import reference_step, relative_error
from tests.support.steps import assert_matches_reference, both_backends, every_mesh, sharded_step

MAIN_TYPES = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"),
    *("phi", "phi3", "granite", "cohere", "olmo2", "gpt2"),
]
LENGTHS = [[13, 1, 17, 6], [2, 9, 8]]


def replicas(dp):
    return [make_documents(lengths, seed=seed) for seed, lengths in enumerate(LENGTHS[:dp])]


@pytest.mark.parametrize("model_type", sorted(FAMILIES))
def test_every_registered_family_is_exact(ranks, model_type):
    model = tiny(model_type)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vision" not in name and "multi_modal" not in name)
    assert_matches_reference(ranks(sp=2), model, *replicas(1))


@pytest.mark.slow
@both_backends
@every_mesh
@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_main_families_are_exact_on_every_mesh(ranks, model_type, sp, dp, backend):
    assert_matches_reference(ranks(sp, dp), tiny(model_type), *replicas(dp), backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", MAIN_TYPES)
def test_main_families_are_exact_for_every_batch_form(ranks, model_type, form):
    assert_matches_reference(ranks(sp=3), tiny(model_type), *replicas(1), form=form)


@every_mesh
@pytest.mark.parametrize("form", FORMS)
def test_batch_forms_are_exact_on_every_mesh(ranks, form, sp, dp):
    # GPT-2's learned positions show a wrong position that rotary ones would forgive.
    assert_matches_reference(ranks(sp, dp), tiny("gpt2"), *replicas(dp), form=form)


@pytest.mark.parametrize("sp", [2, 3, 4])
@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (8, 2), (8, 8), (7, 1), (10, 2), (2, 1), (1, 1)])
def test_any_head_count_is_exact(ranks, sp, heads, key_heads):
    model = tiny(hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=key_heads)
    assert_matches_reference(ranks(sp), model, *replicas(1))


def gradient_error(gradients, expected):
    return relative_error(
        *(torch.cat([g[name].flatten() for name in expected]) for g in (gradients, expected))
    )


@both_backends
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_bf16_error_is_no_worse_than_the_stock_models(ranks, model_type, backend):
    model, documents = tiny(model_type), make_documents([61, 40, 90])
    half = copy.deepcopy(model).bfloat16()
    loss, expected = reference_step(model, documents)
    stock_loss, stock = reference_step(half, documents)
    ours_loss, ours, _ = ranks(sp=2).run(sharded_step, half, [collate(documents)[0]], backend)[0]
    print(
        ours_loss - loss, stock_loss - loss, gradient_error(ours, expected), gradient_error(stock, expected)
    )
    assert gradient_error(ours, expected) <= 1.5 * gradient_error(stock, expected)
    for name, gradient in expected.items():
        assert relative_error(ours[name], gradient) <= 1.5 * relative_error(stock[name], gradient), name
