"""Several turns and refilled slots: each sample is what the stock model gives on its own tokens, computed once."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist

from seqshard.rollout import generate
from tests.patches.families.test_mamba import small
from tests.rollout.common import (
    TOLERANCE,
    assert_same_samples,
    continued,
    mixed_prompts,
    parallel,
    placeholders,
    roll_out,
    roll_out_on_ranks,
    stock_greedy,
)
from tests.rollout.test_wrappers import _wrapped
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.indexed import glm5
from tests.support.live_bytes import LiveBytes
from tests.support.models import VOCABULARY, tiny
from tests.support.reference import document_statistics
from tests.support.samples import Image, sample
from tests.support.steps import raised_by

STOPS = range(0, VOCABULARY, 5)
# One of each kind of decode cache.
MIXERS = ["gemma2", "gpt_oss", "llama4_text", "qwen3_next", "deepseek_v4", "glm_moe_dsa", "qwen2_vl"]
MIXERS += ["nemotron_h", "mamba", "lfm2", "kimi_linear", "qwen4_text", "deepseek_v3", "gpt2"]


def tool(turns, longest=40):
    """A reply depends on nothing but its turn. A quarter of them end the sample, and some are empty."""
    draws = (random.Random(repr(turn)) for turn in turns)
    return [
        None if draw.random() < 0.25 else draw.choices(range(3, 60), k=draw.choice([0, 1, 3, 5, 13, longest]))
        for draw in draws
    ]


@torch.no_grad()
def assert_stock_episodes(model, documents, samples, temperature=1.0):
    for document, group in zip(documents, samples, strict=True):
        for one in group:
            stock = document_statistics(model.eval(), continued(document, one.tokens), temperature)[0]
            expected = stock[len(document) - 1 : -1] * torch.tensor(one.env_mask or 1)
            assert one.log_probs == pytest.approx(expected.tolist(), abs=TOLERANCE)


def _in_parts(mesh, *args, **options):
    """As with prompts that are too long for one softmax."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqshard.mixers.attention.kv_cache.MOST_SCORES", 2**10)
        return roll_out_on_ranks(mesh, *args, **options)


def _count_tokens(mesh, model, documents, **options):
    widths = []
    embeddings = parallel(mesh, model).get_input_embeddings()
    embeddings.register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    return *roll_out(model, documents, **options), widths


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(MIXERS, "gemma2", "qwen3_next", "deepseek_v4", "qwen2_vl"))
def test_turns_in_refilled_slots_equal_the_stock_model_and_compute_each_token_once(ranks, model_type):
    make = {"glm_moe_dsa": glm5, "mamba": partial(small, "mamba")}.get(model_type, partial(tiny, model_type))
    model, documents = make(), mixed_prompts(model_type)
    options = {"num_samples": 2, "max_new_tokens": 48, "stop_tokens": STOPS, "next_turn": partial(tool, longest=21)}
    options["suppress_tokens"] = placeholders(model)
    samples, counters, widths = ranks().run(_count_tokens, model, documents, max_batch_size=4, **options)[0]
    assert_stock_episodes(model, documents, samples)
    assert samples[0] != samples[-1], "equal prompts get their own replies"

    every = [one for group in samples for one in group]
    inserted = sum((one.env_mask or []).count(0) for one in every)
    prompts = sum(len(document) - 1 for document in documents[:-1])
    assert inserted > 30 and counters.prefilled_tokens == prompts + inserted
    assert sum(widths) == prompts + sum(len(one.tokens) for one in every)
    assert max(widths[3:]) >= 8, "long replies have steps of their own"

    for others, _ in ranks(sp=2).run(_in_parts, model, documents, max_prefill_tokens=16, **options):
        assert_same_samples(others, samples)
        assert [one.env_mask for group in others for one in group] == [one.env_mask for one in every]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["gemma2", "llama4_text", "deepseek_v4"], "gemma2"))
@pytest.mark.parametrize("seed", exhaustive_except(range(4), 0))
def test_random_episodes_with_drafts_outgrow_a_window_many_times(ranks, model_type, seed):
    draw = random.Random(seed)
    model, documents = tiny(model_type), make_documents([draw.choice([1, 2, 9, 30, 120]) for _ in range(3)])
    options = {"num_samples": 2, "max_batch_size": draw.randint(2, 5), "speculative_tokens": draw.randint(1, 3)}
    options |= {"stop_tokens": [3], "suppress_tokens": range(4, VOCABULARY), "max_new_tokens": 330, "seed": seed}
    samples, _ = ranks().run(roll_out_on_ranks, model, documents, next_turn=partial(tool, longest=150), **options)[0]
    assert max(len(one.tokens) for group in samples for one in group) > 150
    assert_stock_episodes(model, documents, samples)


def _with_replies(mesh, model, documents, replies, **options):
    seen, replies = [], iter(replies)

    def next_turn(turns):
        seen.extend(turns)
        return [next(replies) for _ in turns]

    ((one,),), _ = roll_out_on_ranks(mesh, model, documents, next_turn=next_turn, temperature=0, **options)
    return (one.tokens, one.env_mask, one.stopped), seen


def test_a_turn_has_its_own_tokens_and_the_limit_counts_inserted_ones(ranks):
    model, (document,) = tiny(), make_documents([6])
    first, reply = stock_greedy(model, document, 2), [7, 8, 9, 10, 12]
    second = stock_greedy(model, continued(document, first + reply), 3)
    stops = [first[-1], second[-1]]
    assert not {first[0], *second[:2]} & set(stops)

    def episode(replies, limit):
        run = ranks(sp=2).run
        (outcome, seen), other = run(_with_replies, model, [document], replies, max_new_tokens=limit, stop_tokens=stops)
        assert other == (outcome, []), "only the first rank is asked"
        return *outcome, seen

    mask, turns = [1, 1, 0, 0, 0, 0, 0, 1, 1, 1], [(0, 0, first), (0, 0, second)]
    assert episode([None], 20) == (first, None, True, turns[:1])
    assert episode([reply, None], 10) == (first + reply + second, mask, True, turns)
    assert episode([reply], 8) == (first + reply + second[:1], mask[:8], False, turns[:1])
    assert episode([reply], 7) == (first, None, False, turns[:1])


def _raises(turns):
    raise KeyError("no such tool")


def _same_reply(reply, turns):
    return [reply] * len(turns)


def _error_of(mesh, model, documents, next_turn):
    stops = range(model.config.get_text_config().vocab_size)
    error = raised_by(roll_out, parallel(mesh, model), documents, next_turn=next_turn, stop_tokens=stops)
    assert len(generate(model, [[3, 4]], max_new_tokens=1)) == 1, "the ranks are still in step"
    return error


@pytest.mark.parametrize(
    ("next_turn", "message"),
    [
        (_raises, "KeyError: 'no such tool'"),
        (len, "returned a int for 1 turns"),
        (partial(_same_reply, "text"), "reply to sample 0 of prompt 0 is not a list of token ids"),
        (partial(_same_reply, [VOCABULARY]), "outside the model's vocabulary"),
        ("tool", "next_turn is a str"),
    ],
)
def test_a_faulty_next_turn_raises_on_all_ranks(ranks, next_turn, message):
    assert all(message in error for error in ranks(sp=2).run(_error_of, tiny(), make_documents([4]), next_turn))


def test_a_reply_may_not_hold_a_placeholder(ranks):
    model, documents = tiny("qwen2_vl"), [sample("qwen2_vl", "a", Image(1, 1), "b")]
    (error,) = ranks().run(_error_of, model, documents, partial(_same_reply, [5, model.config.image_token_id]))
    assert "only text can be inserted" in error


class _BrokenTokenizer:
    def __len__(self):
        return VOCABULARY

    def decode(self, tokens, **options):
        raise KeyError("no such token")


def _with_sharded_weights(mesh, model, replicas, **options):
    model, documents = parallel(mesh, model), replicas[mesh.dp_rank]
    with _wrapped(mesh, model, "fsdp2"):
        failing = options | {"next_turn": _raises if dist.get_rank() == 0 else tool}
        unreadable = {"stop_strings": ["a"], "tokenizer": _BrokenTokenizer()} if mesh.dp_rank else {}
        shared = {"gather_weights": options["gather_weights"], "max_new_tokens": 1}
        assert "no such token" in raised_by(roll_out, model, documents, **shared, **unreadable)
        return raised_by(roll_out, model, documents, **failing), roll_out(model, documents, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("gather_weights", [False, True])
def test_replicas_that_share_weights_take_their_own_turns_record_them_and_share_an_error(ranks, gather_weights):
    model, replicas = tiny("qwen3_moe"), [make_documents([9, 4, 1]), make_documents([5])]
    options = {"num_samples": 2, "max_batch_size": 2, "max_new_tokens": 12, "stop_tokens": range(0, VOCABULARY, 2)}
    options |= {"next_turn": partial(tool, longest=6), "record_routing": True}
    results = ranks(sp=2, dp=2).run(_with_sharded_weights, model, replicas, gather_weights=gather_weights, **options)
    assert all("no such tool" in error for error, _ in results)
    for documents, (_, samples) in zip(replicas, results[1::2], strict=True):
        assert_stock_episodes(model, documents, samples)
        for document, group in zip(documents, samples, strict=True):
            for one in group:
                ids = continued(document, one.tokens).ids[None, :-1]
                logits = torch.stack(model(ids, output_router_logits=True).router_logits, 1)
                chosen = logits.topk(model.config.num_experts_per_tok).indices.sort().values
                assert one.routed_experts.tensor()[:-1].tolist() == chosen.tolist()
    assert any(0 in (one.env_mask or ()) for group in results[0][1] for one in group)


@pytest.mark.slow
@pytest.mark.parametrize("run", [roll_out_on_ranks, _in_parts])
def test_prompts_of_several_lengths_come_and_go_in_any_slots(ranks, run):
    """They make three blocks, whose rows are interleaved and whose places are freed and taken again."""
    model, documents = tiny(), make_documents([260, 250, 130, 120, 110, 100, 9, 7, 5, 3, 2, 1])
    options = {"num_samples": 2, "max_batch_size": 9, "max_new_tokens": 20, "stop_tokens": STOPS}
    samples, _ = ranks().run(run, model, documents, next_turn=partial(tool, longest=8), **options)[0]
    assert_stock_episodes(model, documents, samples)


@pytest.mark.slow
def test_a_finished_samples_slot_is_filled_at_once_from_any_prefill(ranks):
    model, documents, slots = tiny(), make_documents([5] * 32), 4
    options = {"num_samples": 2, "max_new_tokens": 16, "stop_tokens": STOPS}
    samples, counters, widths = ranks().run(_count_tokens, model, documents, max_batch_size=slots, **options)[0]
    lengths = [len(one.tokens) for group in samples for one in group]
    ends = [0] * slots
    for length in lengths:
        ends[ends.index(min(ends))] += length
    assert counters.decode_steps == max(ends) <= 1.15 * sum(lengths) / slots
    assert len(widths) == counters.decode_steps + 16, "a prefill has enough prompts to fill each slot once"


def test_by_default_as_many_samples_run_at_once_as_fit_in_memory(ranks):
    def steps(**options):
        run = partial(ranks().run, _with_memory, tiny(), make_documents([5]), num_samples=256, max_new_tokens=2)
        return run(**options)[0][1].decode_steps

    assert [steps(free=2**30), steps(free=0), steps(free=2**30, max_batch_size=32)] == [2, 8, 16]


def _peak_with_memory(mesh, model, documents, **options):
    roll_out(parallel(mesh, model), documents, max_new_tokens=1)  # for the checks that run once
    with LiveBytes() as live:
        _with_memory(mesh, model, documents, **options)
    return live.peak


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"speculative_tokens": 3}], ids=str)
def test_the_batch_grows_no_further_than_its_logits_fit(ranks, options):
    model, documents = tiny(vocab_size=4096, num_hidden_layers=1), [Document(*[torch.tensor([5, 6, 7] * 3)] * 2)]
    options = {"num_samples": 512, "max_new_tokens": 5, "free": 72 * 2**20, **options}
    assert ranks().run(_peak_with_memory, model, documents, **options)[0] < options["free"] / 2


def _with_memory(mesh, *args, free, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqshard.rollout.placement.free_memory", lambda device: free)
        return roll_out_on_ranks(mesh, *args, **options)
