"""DeepSeek-V4's window, compressors and indexer go from a prefill to a decoder, and on from step to step."""

import random

import pytest
import torch

from seqshard.rollout import Handoff
from tests.rollout.common import assert_stock_log_probs, roll_out_on_ranks
from tests.rollout.test_decoding import _largest_tensor
from tests.rollout.test_handoff import STORED, _assert_greedy, _decode, _prefill, _rewritten
from tests.support.batches import Document, make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import HEAVY, SPARSE, VOCABULARY, model_of, tiny

V4 = "deepseek_v4"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", exhaustive_except(range(8), *range(3)))
def test_any_window_rates_prompts_and_drafts_give_the_stock_log_probs(ranks, seed):
    draw = random.Random(seed)
    rates = {SPARSE: draw.randint(1, 5), HEAVY: draw.randint(3, 14)}
    settings = {"compress_rates": rates, "sliding_window": draw.randint(1, 12), "index_topk": draw.choice([1, 3, 30])}
    model = tiny(V4, num_hidden_layers=2, layer_types=[SPARSE, HEAVY], **settings)
    documents = make_documents([draw.randint(1, longest) for longest in (2, 8, 40, 200)], seed=seed)
    options = {
        "num_samples": draw.randint(1, 3),
        "max_new_tokens": 20,
        "speculative_tokens": draw.choice([0, 4]),
        # Few tokens repeat often, which makes drafts, and samples that stop at different steps.
        "suppress_tokens": range(5, VOCABULARY),
        "stop_tokens": draw.choice([(), (4,)]),
    }
    samples, _ = ranks(sp=seed % 4 + 1).run(roll_out_on_ranks, model, documents, **options)[0]
    assert_stock_log_probs(model, documents, samples)


@pytest.mark.parametrize("kind", [SPARSE, HEAVY])
def test_samples_share_one_copy_of_their_prompts_compressed_keys(ranks, kind):
    settings = {"num_attention_heads": 2, "head_dim": 64, "partial_rotary_factor": 0.125}
    settings["compress_rates"] = {SPARSE: 2, HEAVY: 2}
    model, samples, keys = tiny(V4, num_hidden_layers=1, layer_types=[kind], **settings), 64, 64 * 200
    largest = ranks().run(_largest_tensor, model, make_documents([401]), num_samples=samples)[0]
    assert keys < largest < samples * keys / 2


def test_the_handoff_has_the_window_and_each_compressors_blocks_and_pending_tokens(ranks):
    (handoff,) = ranks(sp=2).run(_prefill, model_of(V4), make_documents([16]))[0]
    layers = handoff.header["layers"]
    assert {(layer["kind"], layer["window"]) for layer in layers} == {("compressed_attention", 5)}
    sparse = ({"rate": 2, "series": 2}, {"window": [4, 8], "pending": [3, 2, 32], "blocks": [7, 16]})
    assert [(one.get("blocking"), {key: at["shape"] for key, at in one["tensors"].items()}) for one in layers] == [
        (None, {"window": [4, 8]}),
        sparse,
        ({"rate": 6, "series": 1}, {"window": [4, 8], "pending": [5, 1, 16], "blocks": [2, 8]}),
        sparse,
    ]


def test_the_decoder_computes_with_each_part_of_the_state(ranks):
    model, documents = model_of(V4), make_documents([16])
    (handoff,) = ranks().run(_prefill, model, documents)[0]

    def log_probs(name, channels, factor=-1):
        changed = _rewritten(handoff, lambda _, tensors: tensors[name][..., channels].mul_(factor))
        samples, counters, _, _ = ranks().run(_decode, model, documents, [changed])[0]
        assert not counters.rejections
        return torch.tensor(samples[0][0].log_probs)

    right = log_probs("0.window", slice(None), 1)
    full = [(name, slice(None)) for name in ("0.window", "1.window", "2.pending", "2.blocks")]
    # The compressor's channels, then the indexer's.
    halves = [
        ("1.pending", slice(16)),
        ("1.pending", slice(16, 32)),
        ("1.blocks", slice(8)),
        ("1.blocks", slice(8, 16)),
    ]
    for part in (*full, *halves):
        assert (log_probs(*part) - right).abs().max() > 1e-3, part


@pytest.mark.parametrize(("first", "reused"), [(8, 5), (9, 0)])
def test_a_state_is_cut_back_only_while_it_holds_every_token_that_a_block_would_pool(ranks, first, reused):
    model = tiny(V4, sliding_window=12, compress_rates={SPARSE: 4, HEAVY: 9})
    start, rest = make_documents([first, 9])
    ids = torch.cat([start.ids[:5], rest.ids])
    handoffs = ranks().run(_prefill, model, [start])[0]
    samples, counters, _, _ = ranks().run(_decode, model, [Document(ids, ids)], handoffs, reuse_prefix=True)[0]
    assert (counters.reused_tokens, counters.rejections) == (reused, {} if reused else {"prompt": 1})
    assert_stock_log_probs(model, [Document(ids, ids)], samples)


def test_a_stored_handoff_still_opens(ranks):
    model, documents = tiny(V4), make_documents([16])
    handoffs = [Handoff.load(STORED / "format-1-compressed.safetensors")]
    samples, counters, warned, _ = ranks().run(_decode, model, documents, handoffs)[0]
    assert (warned, counters.reused_tokens) == ([], 15)
    _assert_greedy(model, documents, samples)
