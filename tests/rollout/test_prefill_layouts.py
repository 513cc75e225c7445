"""A prefill lays its prompts out as a training forward would, and gives the states of one process."""

from unittest.mock import patch

import pytest
import safetensors.torch

import seqshard
from seqshard.rollout import prefill, prefilling
from tests.rollout.common import arguments_of, assert_same_samples, placeholders, roll_out
from tests.support.batches import make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import tiny
from tests.support.samples import Image, sample
from tests.support.steps import assert_close, raised_by
from tests.support.vision import ALL_VISION_TYPES

pytestmark = pytest.mark.slow


def states_and_samples(mesh, model, documents):
    """And whether both prefills moved tokens from the places that they were given in."""
    seqshard.parallelize(model.to(mesh.device), mesh)
    with patch.object(prefilling, "PrefillCache", wraps=prefilling.PrefillCache) as caches:
        handoffs = prefill(model, **arguments_of(documents), weights_version=0)
        samples, _ = roll_out(model, documents, num_samples=2, max_new_tokens=3, suppress_tokens=placeholders(model))
    moved = [call.args[0].order is not None for call in caches.call_args_list]
    return [safetensors.torch.load(bytes(handoff)) for handoff in handoffs], samples, moved == [True, True]


@pytest.mark.exhaustive
@pytest.mark.parametrize("sp", [3, 2, 4])
@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        ["gemma2", "qwen2_5_vl", "qwen3_5", "deepseek_v4", "llama", "gpt_oss", "deepseek_v3", "qwen3_vl"],
        *("gemma2", "qwen2_5_vl", "qwen3_5", "deepseek_v4"),
    ),
)
def test_reordered_and_zigzag_prompts_give_the_handoffs_and_samples_of_one_process(ranks, model_type, sp):
    model, documents = tiny(model_type), make_documents([8, 44, 2, 14, 1, 33, 9, 19, 26])
    if model_type in ALL_VISION_TYPES:
        documents[1] = sample(model_type, "ab", Image(5, 6), "cde", Image(4, 7), "f")
        documents[3] = sample(model_type, "g", Image(2, 3), "hi", seed=1)
        documents[7] = sample(model_type, Image(3, 4), "jkl", seed=2)
    ((expected_states, expected_samples, _),) = ranks().run(states_and_samples, model, documents)
    for states, samples, is_moved in ranks(sp=sp).run(states_and_samples, model, documents):
        assert is_moved
        assert_close(states, expected_states)
        assert_same_samples(samples, expected_samples)


def sent_beside_the_states(mesh, model, documents, exchange):
    seqshard.parallelize(model.to(mesh.device), mesh, exchange=exchange)
    before = mesh.traffic.bytes
    _, counters = roll_out(model, documents, max_new_tokens=1)
    return mesh.traffic.bytes - before - counters.received_bytes


@pytest.mark.parametrize(("lengths", "most"), [(range(2, 40), 0.05), ([401], 0.35)])
def test_short_prompts_are_attended_where_they_are_and_a_long_one_moves_only_keys(ranks, lengths, most):
    model, documents = tiny(num_attention_heads=8, num_key_value_heads=1), make_documents(lengths)
    planned, ulysses = (
        sum(ranks(sp=2).run(sent_beside_the_states, model, documents, exchange)) for exchange in ("auto", "all_to_all")
    )
    assert ulysses > 0 and 0 <= planned <= most * ulysses


def refusals_of_unequal_exchanges(mesh, model):
    seqshard.parallelize(model.to(mesh.device), mesh, exchange=["auto", "all_to_all"][mesh.sp_rank])
    documents = make_documents([30])
    return raised_by(roll_out, model, documents), raised_by(
        prefill, model, **arguments_of(documents), weights_version=0
    )


def test_ranks_with_different_exchanges_are_refused(ranks):
    (error,) = {error for errors in ranks(sp=2).run(refusals_of_unequal_exchanges, tiny()) for error in errors}
    assert error.startswith("BatchError: Ranks 0 and 1 differ in their exchange")
