"""A long prompt's KV cache stays sharded over the SP group, and gives the same samples."""

import random
from functools import partial
from itertools import chain
from unittest import mock

import pytest
import torch

import seqshard
from seqshard.mixers.attention import kv_cache
from seqshard.mixers.attention.options import Scoring
from seqshard.rollout import footprint, prefill
from tests.patches.families.test_llama4 import llama4
from tests.rollout.common import (
    arguments_of,
    assert_same_samples,
    assert_stock_log_probs,
    continued,
    log_probs_of,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    roll_out_on_ranks,
    stock_greedy,
    tokens_of,
)
from tests.rollout.test_gathering import Collectives, with_free_memory
from tests.rollout.test_indexed import of_blocks_for_each_head, of_pooled_blocks, of_tokens
from tests.rollout.test_turns import STOPS, assert_stock_episodes, tool
from tests.rollout.test_wrappers import _wrapped
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.experts import tiny_moe
from tests.support.indexed import glm5
from tests.support.live_bytes import LiveBytes
from tests.support.models import CORE_TYPES, HEAVY, SPARSE, VOCABULARY, tiny
from tests.support.reference import document_statistics
from tests.support.steps import raised_by

_RECENT_AND_EXHAUSTIVE = [pytest.mark.recent, pytest.mark.exhaustive]
SAMPLED = {"temperature": 0.7, "num_samples": 3, "stop_tokens": range(3, 12)}


def _both_ways(mesh, model, documents, options):
    model = parallel(mesh, model)
    options = {"suppress_tokens": placeholders(model), **options}
    with mock.patch.object(kv_cache, "MOST_SCORES", 300):
        sharded = roll_out(model, documents, shard_cache=True, **options)[0]
    return sharded, roll_out(model, documents, shard_cache=False, **options)[0]


def assert_same_either_way(ranks, model, documents, **options):
    results = ranks.run(_both_ways, model, documents, options)
    sharded, unsharded = results[0]
    assert all(own == sharded for own, _ in results)
    assert_same_samples(sharded, unsharded)
    return sharded


def assert_stock(ranks, model, documents):
    greedy = assert_same_either_way(ranks, model, documents, temperature=0)
    sampled = assert_same_either_way(ranks, model, documents, **SAMPLED)
    assert tokens_of(greedy) == [[stock_greedy(model, document)] for document in documents]
    assert_stock_log_probs(model, documents, greedy)
    assert_stock_log_probs(model, documents, sampled, 0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(CORE_TYPES, "gemma2", "deepseek_v3", "qwen3_5"),
)
def test_greedy_rollouts_from_a_sharded_cache_are_the_stock_models(ranks, model_type):
    assert_stock(ranks(sp=2), tiny(model_type), mixed_prompts(model_type)[:4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sp"), [("gpt_oss", 3), pytest.param("gpt_bigcode", 4, marks=pytest.mark.exhaustive)]
)
def test_a_rank_may_hold_no_kv_head_and_no_token_of_a_prompt(ranks, model_type, sp):
    assert_stock(ranks(sp=sp), tiny(model_type), make_documents([23, 1, 2, 3]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", exhaustive_except(range(24), 0))
def test_any_batch_gives_the_same_samples_either_way(ranks, seed):
    draw = random.Random(seed)
    model = tiny(draw.choice(["gpt_oss", "mistral", "llama"]))
    # With few distinct tokens, drafts are found.
    documents = [Document(one.ids % 3, one.ids % 3) for one in make_documents(draw.sample(range(1, 90), 5))]
    options = {
        "num_samples": draw.randint(1, 3),
        "max_new_tokens": draw.randint(5, 40),
        "max_batch_size": draw.randint(2, 5),
        "max_prefill_tokens": draw.choice([20, 1000]),
        "speculative_tokens": draw.choice([3, 0] if seed else [3]),
        "stop_tokens": [3],
        "suppress_tokens": range(8, model.config.vocab_size),
    }
    samples = assert_same_either_way(ranks(sp=draw.choice([2, 3])), model, documents, **options)
    assert_stock_log_probs(model, documents, samples)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["llama4_text", "qwen3_next", "nemotron_h"], "llama4_text"))
def test_turns_in_refilled_slots_are_the_same_either_way(ranks, model_type):
    model = llama4() if model_type == "llama4_text" else tiny(model_type)
    documents, next_turn = make_documents([23, 1, 9]), partial(tool, longest=21)
    options = {"num_samples": 3, "max_new_tokens": 40, "max_batch_size": 4, "stop_tokens": STOPS}
    samples = assert_same_either_way(ranks(sp=2), model, documents, next_turn=next_turn, **options)
    assert sum((one.env_mask or []).count(0) for one in chain(*samples)) > 10
    assert_stock_episodes(model, documents, samples)


def of_compressed_keys(draw):
    rates = {SPARSE: draw.randint(1, 5), HEAVY: draw.randint(3, 14)}
    settings = {"compress_rates": rates, "sliding_window": draw.randint(1, 12), "index_topk": draw.choice([1, 3, 30])}
    return tiny("deepseek_v4", num_hidden_layers=2, layer_types=[SPARSE, HEAVY], **settings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", exhaustive_except(range(6), 0))
@pytest.mark.parametrize(
    "choice",
    [
        of_tokens,
        of_compressed_keys,
        *(pytest.param(one, marks=_RECENT_AND_EXHAUSTIVE) for one in (of_pooled_blocks, of_blocks_for_each_head)),
    ],
)
def test_sparse_attention_chooses_among_the_blocks_of_all_ranks(ranks, choice, seed):
    draw = random.Random(seed)
    model = choice(draw)
    documents = make_documents([draw.randint(1, most) for most in (3, 8, 20, 200 if seed % 3 == 1 else 40)], seed=seed)
    options = {
        "suppress_tokens": range(5, VOCABULARY),
        "stop_tokens": (4,),
        "speculative_tokens": 0 if seed == 1 else 3,
    }
    options |= {"num_samples": 2, "max_batch_size": 5, "max_new_tokens": 12, "shard_cache": True}
    samples, _ = ranks(sp=3 if seed % 2 else 2).run(roll_out_on_ranks, model, documents, **options)[-1]
    assert_stock_log_probs(model, documents, samples)


def _held_and_peak(mesh, model, documents, options):
    """In bytes: the most at the end of a decoding step, and the most at any time."""
    model, held = parallel(mesh, model), []
    roll_out(model, make_documents([4]), max_new_tokens=1)  # for the checks that run once
    with LiveBytes() as live, model.lm_head.register_forward_pre_hook(lambda *_: held.append(live.now)):
        roll_out(model, documents, **options)
    return max(held, default=0), live.peak


def _wide(layers):
    return tiny(num_hidden_layers=layers, head_dim=64, max_position_embeddings=4096)


@torch.no_grad()
def stock_cache_bytes(model, document):
    layers = model(document.ids[None], use_cache=True).past_key_values.layers
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


@pytest.mark.slow
def test_a_rank_holds_half_of_the_cache_also_while_it_is_prefilled(ranks):
    documents, options = make_documents([800]), {"max_new_tokens": 1, "shard_cache": True}
    models = _wide(2), _wide(4)
    caches = [stock_cache_bytes(model, documents[0]) for model in models]
    shallow, deep = (ranks(sp=2).run(_held_and_peak, model, documents, options) for model in models)
    for (_, shallow_peak), (held, peak) in zip(shallow, deep, strict=True):
        assert 0.49 < held / caches[1] <= 0.55
        # The rest of the peak is one layer's activations, however many layers there are.
        assert (peak - shallow_peak) / (caches[1] - caches[0]) <= 0.55


@pytest.mark.slow
def test_a_rank_holds_half_of_sparse_attentions_keys(ranks):
    model, documents = glm5(kv_lora_rank=124, index_head_dim=64, index_n_heads=2), make_documents([900])
    full, half = (
        max(held for held, _ in ranks(sp=2).run(_held_and_peak, model, documents, options))
        for options in ({"max_new_tokens": 1, "shard_cache": shards} for shards in (False, True))
    )
    assert half <= 0.55 * full


@pytest.mark.slow
def test_the_samples_own_tokens_are_held_once(ranks):
    model, documents = _wide(2), make_documents([2])
    options = {"max_new_tokens": 2, "num_samples": 16}
    alone = ranks().run(_held_and_peak, model, documents, options)[0][0]
    for held, _ in ranks(sp=2).run(_held_and_peak, model, documents, options | {"shard_cache": True}):
        assert held <= 0.55 * alone


def _by_the_rule(mesh, model, documents, limit):
    model = parallel(mesh, model)
    with mock.patch.object(footprint, "LARGEST_UNSHARDED", limit):
        gathers = []
        for some in (documents[:1], documents[1:], documents):
            counts = []
            for new_tokens in (2, 3):
                with Collectives() as collectives:
                    samples = roll_out(model, some, max_new_tokens=new_tokens)[0]
                counts.append(collectives.calls.total())
            gathers.append(counts[1] - counts[0])
    return gathers, samples


def test_only_a_long_prompt_is_sharded_and_costs_one_collective_in_a_layer(ranks):
    model, documents = tiny(), make_documents([20, 22])
    limit = stock_cache_bytes(model, make_documents([21])[0])
    for (short, long, both), samples in ranks(sp=2).run(_by_the_rule, model, documents, limit):
        assert short <= 1 and long == 1 + model.config.num_hidden_layers and both == short + long
        assert_stock_log_probs(model, documents, samples)


def test_scores_are_held_a_chunk_of_keys_at_a_time():
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(2, 2, *rest, 4, generator=generator) for rest in ((32, 3), (2000,), (2000,)))
    mask = torch.arange(2000) < torch.tensor([0, 900])[:, None, None]
    with mock.patch.object(kv_cache, "MOST_SCORES", 2**16), LiveBytes() as live:
        output, lse = kv_cache.softmax_part(query, [keys, values], mask, Scoring(0.5))
    scores = (0.5 * query @ keys[:, :, None].mT).masked_fill(mask[:, None, :, None], -torch.inf)
    assert live.peak < scores.nbytes / 8
    torch.testing.assert_close(output, scores.softmax(4) @ values[:, :, None])
    torch.testing.assert_close(lse, scores.logsumexp(4, keepdim=True))


def _in_bf16(mesh, model, documents):
    model = parallel(mesh, model)
    with torch.autocast(mesh.device.type, torch.bfloat16):
        return roll_out(model, documents, num_samples=8, shard_cache=True)[0]


@pytest.mark.slow
@torch.no_grad()
def test_bf16_errs_no_more_than_the_stock_model(ranks):
    model, documents = tiny("gemma2"), make_documents([30, 9, 2])
    samples = ranks(sp=3).run(_in_bf16, model, documents)[0]
    pairs = [(document, one) for document, group in zip(documents, samples, strict=True) for one in group]

    def stock():
        return torch.cat([document_statistics(model, continued(d, one.tokens))[0][len(d) - 1 : -1] for d, one in pairs])

    exact = stock()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = stock()
    assert (torch.tensor(log_probs_of(samples)) - exact).norm() <= 1.5 * (rounded - exact).norm()


def _with_other_rounding(mesh, model, documents):
    def disturb(head, inputs, logits):
        return logits + 10 * torch.randn_like(logits) if mesh.sp_rank else logits

    with parallel(mesh, model).lm_head.register_forward_hook(seqshard.token_wise(disturb)):
        return roll_out(model, documents, shard_cache=True, **SAMPLED)[0]


def test_ranks_whose_logits_differ_still_go_on_with_the_same_tokens(ranks):
    model, documents = tiny(), make_documents([9, 5])
    first, second = ranks(sp=2).run(_with_other_rounding, model, documents)
    assert first == second
    assert_stock_log_probs(model, documents, first, 0.7)


def _from_handoffs(mesh, model, earlier, documents, reuse_prefix):
    model = parallel(mesh, model)
    handoffs = prefill(model, **arguments_of(earlier), weights_version=0)
    options = {"handoffs": [*handoffs, None], "weights_version": 0, "reuse_prefix": reuse_prefix}
    return roll_out(model, documents, shard_cache=True, num_samples=2, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "sp", "added"),
    [("gpt_oss", 3, 8), ("deepseek_v4", 2, 9), pytest.param("qwen3_5_text", 2, 0, marks=pytest.mark.exhaustive)],
)
def test_a_handoff_is_cut_into_shards_and_extended(ranks, model_type, sp, added):
    model, earlier = tiny(model_type), make_documents([12, 2])
    documents = [continued(one, list(range(5, 5 + added))) if added else one for one in earlier] + make_documents([6])
    for samples, counters in ranks(sp=sp).run(_from_handoffs, model, earlier, documents, bool(added)):
        assert counters.reused_tokens == 12 and not counters.rejections
        assert_stock_log_probs(model, documents, samples)


def _with_sharded_weights(mesh, model, replicas, wrapper, gather_weights):
    with _wrapped(mesh, parallel(mesh, model), wrapper), with_free_memory(10**12):
        options = {"gather_weights": gather_weights, "max_batch_size": 2, **SAMPLED}
        # One replica's cache is sharded, and the other's is not.
        return roll_out(model, replicas[mesh.dp_rank], shard_cache=mesh.dp_rank == 0, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "gather_weights"),
    [
        ("fsdp2", False),
        pytest.param("fsdp2", None, marks=pytest.mark.exhaustive),
        pytest.param("zero3", None, marks=[pytest.mark.extras, pytest.mark.exhaustive]),
        pytest.param("zero3", False, marks=[pytest.mark.extras, pytest.mark.exhaustive]),
    ],
)
def test_replicas_that_share_weights_keep_step(ranks, wrapper, gather_weights):
    model, replicas = tiny(), (make_documents([9, 4]), make_documents([7]))
    for rank, samples in enumerate(
        ranks(sp=2, dp=2).run(_with_sharded_weights, model, replicas, wrapper, gather_weights)
    ):
        assert_stock_log_probs(model, replicas[rank // 2], samples, 0.7)


@pytest.mark.slow
def test_split_experts_and_their_record_are_the_same_either_way(ranks):
    model, documents = tiny_moe(), make_documents([11, 1, 4])
    sharded, unsharded = ranks(sp=2, ep=2).run(_both_ways, model, documents, SAMPLED | {"record_routing": True})[1]
    assert_stock_log_probs(model, documents, sharded, 0.7)
    for one, other in zip(chain(*sharded), chain(*unsharded), strict=True):
        assert torch.equal(one.routed_experts.marks, other.routed_experts.marks)


def _refusals(mesh, model, documents):
    model = parallel(mesh, model)
    errors = [raised_by(roll_out, model, documents, shard_cache=wish) for wish in (bool(mesh.sp_rank), 1)]
    # As for a user's own mixer, which seqshard cannot shard.
    with mock.patch.object(footprint, "is_sharded", lambda *_, **__: False):
        return *errors, raised_by(roll_out, model, documents, shard_cache=True)


def test_shard_cache_is_checked_on_all_ranks(ranks):
    for differs, is_number, unknown in ranks(sp=2).run(_refusals, tiny(), make_documents([9])):
        assert "differ in their prompts or settings" in differs
        assert "shard_cache must be True, False, or None" in is_number
        assert "has attention layers" in unknown and "Leave shard_cache out" in unknown
