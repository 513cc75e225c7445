"""The keys and the choice of attention with an indexer go from a prefill to a decoder, and on from step to step."""

import random

import pytest

from tests.rollout.common import assert_stock_log_probs, roll_out_on_ranks
from tests.rollout.test_decoding import _largest_tensor
from tests.rollout.test_handoff import _decode, _prefill
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.indexed import glm5, glm5_next, minimax_m3
from tests.support.models import VOCABULARY

pytestmark = pytest.mark.slow


def of_tokens(draw):
    return glm5(index_topk=draw.choice([1, 5, 30]))


def of_pooled_blocks(draw):
    rate = draw.randint(1, 5)
    # The first layer's blocks tie if their tokens are equal, so no later layer may take the stock model's choice there.
    kinds = {"indexer_types": ["full", "full", "shared"], "mlp_layer_types": ["dense"] * 3}
    layers = {"num_hidden_layers": 3, "layer_types": ["indexed_attention"] * 3, **kinds}
    return glm5_next(index_kpool=rate, index_topk=rate * draw.choice([1, 3, 9]), **layers)


def of_blocks_for_each_head(draw):
    local = draw.randint(1, 3)
    settings = {"index_local_blocks": local, "index_topk_blocks": local + draw.choice([1, 2, 9])}
    return minimax_m3(index_block_size=draw.randint(1, 5), **settings)


KINDS = [
    of_tokens,
    *(pytest.param(one, marks=pytest.mark.recent) for one in (of_pooled_blocks, of_blocks_for_each_head)),
]


@pytest.mark.parametrize("seed", exhaustive_except(range(6), 0))
@pytest.mark.parametrize("choice", KINDS)
def test_any_rates_budgets_prompts_and_drafts_give_the_stock_log_probs(ranks, choice, seed):
    draw = random.Random(seed)
    model = choice(draw)
    longest = (2, 8, 20) if seed % 3 == 2 else (2, 8, 40, 200)
    documents = make_documents([draw.randint(1, length) for length in longest], seed=seed)
    # Few tokens repeat often, which makes drafts, and samples that stop at different steps.
    options = {"suppress_tokens": range(5, VOCABULARY), "stop_tokens": () if seed % 2 else (4,)}
    options |= {"num_samples": draw.randint(2, 3), "max_new_tokens": 20, "speculative_tokens": 0 if seed == 1 else 4}
    samples, _ = ranks(sp=seed % 3 + 2).run(roll_out_on_ranks, model, documents, **options)[0]
    assert_stock_log_probs(model, documents, samples)


@pytest.mark.parametrize("budget", [4, 1000])
def test_samples_share_one_copy_of_their_prompts_latents(ranks, budget):
    model, samples, latents = glm5(kv_lora_rank=124, index_topk=budget, index_n_heads=2), 64, 128 * 200
    largest = ranks().run(_largest_tensor, model, make_documents([201]), num_samples=samples)[0]
    assert latents < largest < samples * latents / 2


def test_the_handoff_has_latents_and_only_a_layer_with_an_indexer_has_its_keys(ranks):
    (handoff,) = ranks(sp=2).run(_prefill, glm5(), make_documents([16]))[0]
    shapes = [{name: at["shape"] for name, at in layer["tensors"].items()} for layer in handoff.header["layers"]]
    assert shapes == [{"states": [15, 1, 16], "index_keys": [15, 8]}, {"states": [15, 1, 16]}]


def test_a_handoff_is_cut_back_to_the_prefix_that_a_prompt_shares(ranks):
    model, (start, other) = glm5(), make_documents([14, 19])
    other.ids[:9] = start.ids[:9]
    handoffs, documents = ranks().run(_prefill, model, [start])[0], [Document(other.ids, other.ids)]
    samples, counters, _, _ = ranks().run(_decode, model, documents, handoffs, reuse_prefix=True)[0]
    assert counters.reused_tokens == 9
    assert_stock_log_probs(model, documents, samples)
