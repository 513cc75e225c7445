"""Rollouts against the stock model, and against a training forward, for each family."""

import pytest

from tests.rollout.common import (
    TOLERANCE,
    assert_stock_log_probs,
    log_probs_of,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    stock_greedy,
    tokens_of,
    training_log_probs,
)
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, tiny


def _greedy_and_sampled(mesh, model, documents):
    model = parallel(mesh, model)
    options = {"suppress_tokens": placeholders(model)}
    greedy, counters = roll_out(model, documents, temperature=0, **options)
    sampled, _ = roll_out(model, documents, temperature=0.7, num_samples=3, stop_tokens=range(3, 12), **options)
    return greedy, counters, sampled, training_log_probs(mesh, model, documents, sampled, 0.7)


def _check(ranks, model_type):
    model, documents = tiny(model_type), mixed_prompts(model_type)
    results = ranks.run(_greedy_and_sampled, model, documents)
    greedy, _, sampled, trained = results[0]

    assert tokens_of(greedy) == [[stock_greedy(model, document)] for document in documents]
    assert_stock_log_probs(model, documents, greedy)
    assert_stock_log_probs(model, documents[:5], sampled[:5], 0.7)
    assert log_probs_of(sampled) == pytest.approx(trained, abs=TOLERANCE)
    for own_greedy, counters, own_sampled, _ in results:
        assert (own_greedy, own_sampled) == (greedy, sampled)
        assert counters.prefilled_tokens == sum(len(document) - 1 for document in documents[:5])
        assert counters.decode_steps == 8
    assert (results[0][1].received_bytes > 0) == (ranks.sp > 1)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("sp", [1, 3, 4])
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5_moe", "gpt_oss"])
def test_rollouts_are_the_stock_models_on_any_mesh(ranks, model_type, sp):
    _check(ranks(sp=sp), model_type)


@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(
        [pytest.param(name, marks=() if name == "llama" else pytest.mark.slow) for name in CORE_TYPES],
        "llama",
        "gemma2",
        "gpt2",
        "qwen2_5_vl",
        "glm4v",
        "deepseek_v3",
        "qwen3_next",
        "deepseek_v4",
    ),
)
def test_rollouts_are_the_stock_models_in_every_family(ranks, model_type):
    _check(ranks(sp=2), model_type)
