"""What is sampled, when it stops, and which arguments are refused."""

from collections import Counter

import pytest
import torch
from transformers import LogitsProcessorList, SuppressTokensLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

import seqshard
from seqshard.rollout import generate
from tests.rollout.common import assert_stock_log_probs, parallel, roll_out, roll_out_on_ranks, stock_greedy, tokens_of
from tests.support.batches import make_documents
from tests.support.models import VOCABULARY, tiny
from tests.support.samples import Image, sample
from tests.support.steps import raised_by


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 12, "top_p": 0.7, "suppress_tokens": range(0, 67, 2)}]
)
@torch.no_grad()
@pytest.mark.slow
def test_tokens_follow_the_distribution_that_transformers_samples_from(ranks, options):
    model, documents, count = tiny(), make_documents([5]), 4000
    settings = {"max_new_tokens": 1, "num_samples": count, "max_batch_size": count, "temperature": 1.5}
    (samples,), _ = ranks().run(roll_out_on_ranks, model, documents, **settings, **options)[0]

    logits = model(documents[0].ids[None]).logits[:, -1] / 1.5
    kinds = {"suppress_tokens": SuppressTokensLogitsProcessor, "top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}
    steps = LogitsProcessorList(kind(options[name]) for name, kind in kinds.items() if name in options)
    expected = steps(documents[0].ids[None], logits).softmax(1)[0] * count
    seen = torch.tensor([one.tokens[0] for one in samples]).bincount(minlength=VOCABULARY)
    assert torch.equal(seen > 0, expected > 0)
    freedom = (expected > 0).sum() - 1
    assert ((seen - expected) ** 2 / expected)[expected > 0].sum() < freedom + 4 * (2 * freedom) ** 0.5
    full = logits.log_softmax(1)[0].tolist()
    assert [one.log_probs[0] for one in samples] == pytest.approx([full[one.tokens[0]] for one in samples], abs=1e-5)


def test_each_seed_prompt_sample_and_step_has_its_own_noise(ranks):
    # With a head of zeros all tokens are equally likely, so only the noise chooses.
    model, documents = tiny(), make_documents([4, 4])
    model.lm_head.weight.data.zero_()

    def tokens(seed):
        return tokens_of(ranks().run(roll_out_on_ranks, model, documents, num_samples=2, seed=seed)[0][0])

    drawn = [tuple(one) for seed in (0, 1) for group in tokens(seed) for one in group]
    assert len(set(drawn)) == 8
    assert all(max(Counter(one).values()) < 4 for one in drawn)
    assert tokens(0) == tokens(0)


def test_samples_end_at_the_models_stop_tokens_or_the_given_ones(ranks):
    model, documents = tiny(), make_documents([6])
    full = stock_greedy(model, documents[0])
    model.generation_config.eos_token_id = [full[3], full[5]]

    def one(**options):
        found = ranks(sp=2).run(roll_out_on_ranks, model, documents, temperature=0, **options)[0][0]
        assert_stock_log_probs(model, documents, found)
        return found[0][0].tokens, found[0][0].stopped

    assert len(set(full[:4])) == 4
    assert one(stop_tokens=None) == (full[:4], True)
    assert one(stop_tokens=None, max_new_tokens=4) == (full[:4], True)
    assert one(stop_tokens=None, max_new_tokens=3) == (full[:3], False)
    assert one(stop_tokens=[full[0]]) == (full[:1], True)
    assert one(stop_tokens=()) == (full, False)


def _bad_on_the_last_rank(mesh, model, good, bad):
    model = parallel(mesh, model)
    good = {"prompts": [[3, 4]], "max_new_tokens": 2, **good}
    error = raised_by(generate, model, **(good | bad if mesh.sp_rank == mesh.sp_size - 1 else good))
    assert len(generate(model, [[3, 4]], max_new_tokens=1)) == 1, "the ranks are still in step"
    return error


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"prompts": [[3], []]}, "Prompt 1: It is empty"),
        ({"prompts": [3, 4]}, "Prompt 0: It is not a list of token ids"),
        ({"prompts": ["text"]}, "Prompt 0: It is not a list of token ids"),
        ({"prompts": [[3.0]]}, "Prompt 0: It is not a list of token ids"),
        ({"prompts": "text"}, "prompts is a str"),
        ({"prompts": [[3, VOCABULARY]]}, "holds 67, which is outside"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"num_samples": 1.5}, "num_samples must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"seed": None}, "seed must be"),
        ({"seed": [1, 2, 3, 4, 5, 6, 7]}, "one for each prompt"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"stop_tokens": 2}, "stop_tokens is not a list"),
        ({"suppress_tokens": range(VOCABULARY)}, "the whole vocabulary"),
        ({"max_batch_size": 0}, "max_batch_size must be"),
        ({"max_prefill_tokens": 0}, "max_prefill_tokens must be"),
        ({"counters": {}}, "counters is a dict"),
        ({"media": []}, "media must be a list with one entry"),
        ({"media": [{"pixel_values": torch.zeros(4, 4)}]}, "takes no images"),
        ({"handoffs": [b"bytes"], "weights_version": 1}, "handoffs[0] is a bytes"),
        ({"handoffs": [None]}, "weights_version is None"),
        ({"prompts": [[3, 5]]}, "were given different"),
        ({"seed": 1}, "were given different"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.slow
def test_a_bad_argument_on_one_rank_raises_on_all(ranks, bad, message):
    for error in ranks(sp=2).run(_bad_on_the_last_rank, tiny(), {}, bad):
        assert error.startswith("BatchError") and message in error


@pytest.mark.slow
def test_images_must_fit_their_prompt_and_be_the_same_on_all_ranks(ranks):
    model = tiny("qwen2_vl")
    document, other = (sample("qwen2_vl", "a", Image(2, 2), seed=seed) for seed in (0, 1))
    ids, pixels = document.ids.tolist(), {name: document.media[name] for name in ("pixel_values", "image_grid_thw")}
    good = {"prompts": [ids], "media": [pixels]}
    for bad, message in [
        ({"media": None}, "pixel_values has nothing left"),
        ({"prompts": [ids[:-1]]}, "ends with a placeholder"),
        ({"prompts": [[5, *ids]], "media": [document.media]}, "has 7 values for 8 tokens"),
        ({"media": [{**pixels, "labels": document.ids}]}, "holds labels"),
        ({"media": [other.media]}, "were given different"),
    ]:
        assert all(message in error for error in ranks(sp=2).run(_bad_on_the_last_rank, model, good, bad))


def _failure(mesh, model, documents, **options):
    return raised_by(roll_out, parallel(mesh, model), documents, **options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, {}])
def test_logits_that_are_not_finite_raise_on_every_rank(ranks, options):
    model = tiny()
    model.lm_head.weight.data[5] = torch.nan
    # Only the first rank has a sample.
    for error in ranks(sp=2).run(_failure, model, make_documents([4]), **options):
        assert "Prompt 0: the logits of new token 0 are not finite" in error


def test_only_recurrent_models_refuse_speculation_and_prefix_reuse(ranks):
    documents, hybrid = make_documents([4]), tiny("qwen3_5_text")
    (error,) = ranks().run(_failure, hybrid, documents, speculative_tokens=2)
    assert "speculative_tokens (speculative decoding) cannot" in error and "recurrent state" in error
    (error,) = ranks().run(_failure, hybrid, documents, reuse_prefix=True)
    assert "reuse_prefix (reuse of part of a prefix) cannot" in error
    ranks().run(roll_out_on_ranks, tiny(), documents, speculative_tokens=2, reuse_prefix=True)


def test_a_stock_model_is_refused():
    with pytest.raises(ValueError, match="has not been parallelized"):
        generate(tiny(), [[3]], max_new_tokens=1)


def _own_mixer(module, /, *args, **kwargs):
    return type(module).forward(module, *args, **kwargs)


class _WithOwnMixer(seqshard.Family):
    def mixer_forward(self, module):
        return _own_mixer if type(module).__name__.endswith("MLP") else None


def _with_another_family(mesh, model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(seqshard.patches.families.base.FAMILIES, "llama", _WithOwnMixer)
        return _failure(mesh, model, make_documents([4]))


def test_a_mixer_whose_state_is_unknown_is_refused(ranks):
    (error,) = ranks().run(_with_another_family, tiny())
    assert error.startswith("UnsupportedModelError: layers.0.mlp (LlamaMLP)")


def test_each_prompt_may_have_a_seed_of_its_own(ranks):
    model, documents = tiny(), make_documents([5])
    together = tokens_of(ranks(sp=2).run(roll_out_on_ranks, model, documents * 3, seed=[4, 9, 4])[0][0])
    alone = [tokens_of(ranks().run(roll_out_on_ranks, model, documents, seed=seed)[0][0])[0] for seed in (4, 9, 4)]
    assert together == alone
    assert together[0] != together[1]
