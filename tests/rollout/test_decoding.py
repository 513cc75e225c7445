"""Batching, drafts and positions change no sample, and samples share their prompt's state."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tests.rollout.common import (
    assert_same_samples,
    assert_stock_log_probs,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    roll_out_on_ranks,
    stock_greedy,
    tokens_of,
)
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import REAL_MODEL, tiny
from tests.support.reference import LOSS_TOLERANCE, document_statistics, mean_loss
from tests.support.samples import Video, sample
from tests.support.steps import raised_by


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", exhaustive_except(["gemma2", "qwen3_next", "deepseek_v4"], "gemma2", "qwen3_next")
)
def test_samples_do_not_depend_on_the_mesh_the_batch_or_its_bounds(ranks, model_type):
    # Lengths that make several blocks of prompts, and states that end in different chunks of the delta rule.
    model, documents = tiny(model_type), make_documents([200, 66, 65, 2, 1])
    options = {"num_samples": 3, "max_new_tokens": 6, "stop_tokens": range(8), "seed": 5}
    expected, _ = ranks().run(roll_out_on_ranks, model, documents, **options)[0]
    assert_stock_log_probs(model, documents, expected)

    by_replica = ranks(sp=2, dp=2).run(roll_out_on_ranks, model, documents[:1], documents[:0:-1], **options)
    assert_same_samples(by_replica[0][0] + by_replica[2][0][::-1], expected)
    for bound in ({}, {"max_batch_size": 1}, {"max_prefill_tokens": 40}):
        samples, counters = ranks(sp=2).run(roll_out_on_ranks, model, documents, **options, **bound)[0]
        assert_same_samples(samples, expected)
        assert counters.prefilled_tokens == 329


def _under_bounds(mesh, model, documents, **options):
    rows = []
    parallel(mesh, model).get_input_embeddings().register_forward_hook(lambda *call: rows.append(call[2].shape[1]))
    roll_out(model, documents, max_new_tokens=1, **options)
    return rows


def test_the_bounds_limit_each_forward(ranks):
    run = ranks(sp=2).run
    assert run(_under_bounds, tiny(), make_documents([21]), num_samples=9, max_batch_size=3) == [[10, 3, 2], [10, 3, 1]]
    assert run(_under_bounds, tiny(), make_documents([21] * 3), max_prefill_tokens=21) == [[20, 1, 10, 1], [20, 1, 10]]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt_oss", "gpt2", "qwen2_vl", "deepseek_v4"])
def test_speculation_saves_steps_and_changes_no_sample(ranks, model_type):
    model, documents = tiny(model_type), mixed_prompts(model_type)[:3]
    # Three tokens repeat often, and 45 outgrow both the sliding window and the first room for a sample's keys.
    vocabulary = model.config.get_text_config().vocab_size
    options = {"max_new_tokens": 45, "num_samples": 2, "suppress_tokens": range(3, vocabulary), "temperature": 0.5}
    plain, plain_counters = ranks().run(roll_out_on_ranks, model, documents, **options)[0]
    drafted, counters = ranks().run(roll_out_on_ranks, model, documents, speculative_tokens=3, **options)[0]
    assert_stock_log_probs(model, documents, plain, 0.5)
    assert_same_samples(drafted, plain)
    assert counters.decode_steps < plain_counters.decode_steps == 45


class _Largest(TorchDispatchMode):
    """The elements of the largest storage that any operation returns."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [part.untyped_storage().nbytes() // 4 for part in tree_leaves(result) if torch.is_tensor(part)]
        self.size = max([self.size, *sizes])
        return result


def _largest_tensor(mesh, model, documents, **options):
    with _Largest() as largest:
        roll_out(parallel(mesh, model), documents, max_new_tokens=2, **options)
    return largest.size


def test_samples_share_one_copy_of_their_prompts_keys(ranks):
    model, samples, keys = tiny(head_dim=32), 32, 2 * 32 * 400
    assert (
        keys < ranks().run(_largest_tensor, model, make_documents([401]), num_samples=samples)[0] < samples * keys / 4
    )


@pytest.mark.slow
def test_after_a_slow_video_positions_are_those_of_training(ranks):
    """The video's last time is beyond the position of the text that follows it."""
    model, documents = tiny("qwen2_5_vl"), [sample("qwen2_5_vl", "a", Video(6, 2, 1, fps=0.4), "b")]
    samples, _ = ranks(sp=2).run(roll_out_on_ranks, model, documents, suppress_tokens=placeholders(model))[0]
    assert_stock_log_probs(model, documents, samples)


def _longrope():
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    rope = {"rope_type": "longrope", "rope_theta": 20.0, "original_max_position_embeddings": 16, "factor": 8.0}
    return tiny(rope_parameters=rope | factors)


def _dynamic():
    return tiny(max_position_embeddings=16, rope_parameters={"rope_type": "dynamic", "rope_theta": 20.0, "factor": 4.0})


def test_longrope_prompts_on_either_side_of_the_limit_get_their_own_frequencies(ranks):
    # The first 16 tokens of the second would be short ones, without its last.
    model, documents = _longrope(), make_documents([8, 17])
    samples, _ = ranks(sp=2).run(roll_out_on_ranks, model, documents, temperature=0)[0]
    assert tokens_of(samples) == [[stock_greedy(model, document)] for document in documents]
    assert_stock_log_probs(model, documents, samples)


def _train_after_inference_mode(mesh, model, documents):
    with torch.inference_mode():
        roll_out(parallel(mesh, model), documents)
    return model(**to_device(collate(documents)[0], mesh.device)).loss.item()


def test_a_rollout_in_inference_mode_leaves_longrope_fit_for_training(ranks):
    model, documents = _longrope(), make_documents([8])
    expected = pytest.approx(mean_loss(model, documents).item(), abs=LOSS_TOLERANCE)
    assert ranks().run(_train_after_inference_mode, model, documents) == [expected]


def _between_long_batches(mesh, model, before, documents, after):
    def log_probs(documents):
        return model(**to_device(collate(documents)[0], mesh.device), output_log_probs=True).log_probs[0].detach().cpu()

    parallel(mesh, model)
    log_probs(before)
    return roll_out(model, documents)[0], log_probs(after)


def test_dynamic_frequencies_neither_affect_a_rollout_nor_remember_it(ranks):
    model, (before, prompt, after) = _dynamic(), make_documents([40, 8, 25])
    samples, log_probs = ranks(sp=2).run(_between_long_batches, model, [before], [prompt], [after])[0]
    assert_stock_log_probs(model, [prompt], samples)
    document_statistics(model, before)
    torch.testing.assert_close(log_probs, document_statistics(model, after)[0], atol=2e-5, rtol=0)


def _refusal(mesh, model, documents, **options):
    return raised_by(roll_out, parallel(mesh, model), documents, **options)


@pytest.mark.parametrize(
    ("make", "length", "message"),
    [
        (_longrope, 9, "beyond 16 the model's longrope"),
        (_dynamic, 9, "beyond 16 the model's dynamic"),
        (_dynamic, 30, "beyond 16 the model's dynamic"),
        (lambda: tiny("gpt2"), 122, "needs 129 positions, but the model has learned only 128"),
    ],
)
def test_a_rollout_that_would_outgrow_its_positions_is_refused(ranks, make, length, message):
    assert message in ranks().run(_refusal, make(), make_documents([length]))[0]


def test_a_rollout_may_use_the_last_learned_position(ranks):
    model, documents = tiny("gpt2"), make_documents([121])
    samples, _ = ranks().run(roll_out_on_ranks, model, documents, temperature=0, speculative_tokens=4)[0]
    assert tokens_of(samples) == [[stock_greedy(model, documents[0])]]


def _pretrained(mesh, documents):
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    stock = copy.deepcopy(model)
    samples, _ = roll_out(parallel(mesh, model), documents, temperature=0, max_new_tokens=4)
    if mesh.sp_rank == 0:
        assert tokens_of(samples) == [[stock_greedy(stock, document, 4)] for document in documents]
        assert_stock_log_probs(stock, documents, samples)


@pytest.mark.hub
@pytest.mark.slow
def test_a_pretrained_model_rolls_out_as_stock(ranks):
    documents = make_documents([24])
    documents[0].ids += 1000
    ranks(sp=2).run(_pretrained, documents)
