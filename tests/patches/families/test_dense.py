"""Every dense family gives the reference's loss and gradients."""

import pytest

from tests.support.batches import FORMS, make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, tiny
from tests.support.steps import assert_matches_reference, assert_within_bf16_limit, both_backends, every_mesh

MAIN_TYPES = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"),
    *("phi", "phi3", "granite", "cohere", "olmo2", "gpt2"),
]
LENGTHS = [[13, 1, 17, 6], [2, 9, 8]]


def replicas(dp):
    return [make_documents(lengths, seed=seed) for seed, lengths in enumerate(LENGTHS[:dp])]


@pytest.mark.parametrize("model_type", CORE_TYPES)
@pytest.mark.slow
def test_every_core_family_is_exact(ranks, model_type):
    model = tiny(model_type)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vision_tower" not in name and "multi_modal" not in name)
    assert_matches_reference(ranks(sp=2), model, *replicas(1))


@pytest.mark.slow
@both_backends
@every_mesh
@pytest.mark.parametrize("model_type", MAIN_TYPES)
@pytest.mark.exhaustive
def test_main_families_are_exact_on_every_mesh(ranks, model_type, sp, dp, backend):
    assert_matches_reference(ranks(sp, dp), tiny(model_type), *replicas(dp), backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("model_type", MAIN_TYPES)
@pytest.mark.exhaustive
def test_main_families_are_exact_for_every_batch_form(ranks, model_type, form):
    assert_matches_reference(ranks(sp=3), tiny(model_type), *replicas(1), form=form)


@pytest.mark.slow
@every_mesh
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.exhaustive
def test_batch_forms_are_exact_on_every_mesh(ranks, form, sp, dp):
    # GPT-2's learned positions show a wrong position that rotary ones would forgive.
    assert_matches_reference(ranks(sp, dp), tiny("gpt2"), *replicas(dp), form=form)


@pytest.mark.parametrize("sp", [2, 3, 4])
@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (8, 2), (8, 8), (7, 1), (10, 2), (2, 1), (1, 1)])
def test_any_head_count_is_exact(ranks, sp, heads, key_heads):
    model = tiny(hidden_size=4 * heads, num_attention_heads=heads, num_key_value_heads=key_heads)
    assert_matches_reference(ranks(sp), model, *replicas(1))


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize("model_type", exhaustive_except(["llama", "gemma2"], "llama"))
def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, model_type, backend):
    batches = [make_documents([31, 20, 14], seed=seed) for seed in range(16)]
    assert_within_bf16_limit(ranks(sp=2), tiny(model_type), batches, backend)
