"""Short convolutions and n-gram embeddings, in LFM2, Qwen4 and ZAYA, at the edges of shards, documents and forks."""

from contextlib import nullcontext

import pytest
import torch

from seqshard.rollout import prefill
from tests.rollout.common import assert_stock_log_probs, parallel, roll_out, stock_greedy, tokens_of
from tests.support.batches import collate, make_documents
from tests.support.cases import exhaustive_except
from tests.support.convolved import tiny_lfm, tiny_qwen4, tiny_zaya
from tests.support.fla_stand_in import fla_installed
from tests.support.reference import stock_step
from tests.support.samples import Image, Video, mixed_samples, sample
from tests.support.steps import assert_matches_reference, assert_same_step, refusal_of_forward, sharded_step
from tests.support.trees import assert_shared_step_matches_reference, forest, group

pytestmark = [pytest.mark.slow, pytest.mark.recent]
EOS = 2
MODELS = {"lfm2": tiny_lfm, "qwen4": tiny_qwen4, "zaya": tiny_zaya}


def with_eos(documents, *places):
    for document in documents:
        document.ids[[place for place in places if place < len(document)]] = EOS
    return documents


@pytest.mark.parametrize(
    "lengths", exhaustive_except([[2, 27, 1, 2], [8, 8, 9, 7], [7, 1, 1, 23], [7], [3]], [2, 27, 1, 2], [7]), ids=str
)
@pytest.mark.parametrize("name", exhaustive_except(MODELS, "qwen4"))
def test_windows_cross_several_shard_edges_and_no_document_edge_or_eos(ranks, name, lengths):
    """Qwen4's convolution reaches back 12 tokens, which is more than a shard."""
    documents = with_eos(make_documents(lengths, masked=0), 4, 13, 14, 22)
    assert_matches_reference(ranks(sp=4), MODELS[name](), documents, exchange="all_to_all")


@pytest.mark.parametrize("name", MODELS)
def test_windows_reach_back_through_forks(ranks, name):
    assert_shared_step_matches_reference(ranks(sp=3), MODELS[name](), with_eos(forest(), 19, 28))


@pytest.mark.parametrize("name", exhaustive_except(MODELS, "qwen4"))
def test_a_step_on_gpus_is_exact(cuda_ranks, name):
    assert_matches_reference(cuda_ranks(sp=2), MODELS[name](), with_eos(make_documents([2, 19, 1]), 7))


def step_on(mesh, *args, kernel):
    with fla_installed(takes_fp32=True) if kernel == "fla" else nullcontext():
        return sharded_step(mesh, *args)


@pytest.mark.parametrize("kernel", ["torch", "fla"])
def test_lfm_convolves_through_holes_as_the_stock_model_does(ranks, kernel):
    model, ids = tiny_lfm(), torch.stack([one.ids for one in group(20, [6, 6, 6])])
    mask = torch.ones_like(ids)
    mask[:, 18:20] = mask[1, 20:22] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    assert_same_step(ranks(sp=2).run(step_on, model, [batch], kernel=kernel)[0], stock_step(model, batch))


@pytest.mark.parametrize("model_type", exhaustive_except(["qwen4", "qwen4_exp", "qwen4_moe"], "qwen4_moe"))
def test_qwen4_indexes_images_and_videos_and_hashes_their_placeholders(ranks, model_type):
    assert_matches_reference(ranks(sp=3), tiny_qwen4(model_type), mixed_samples("qwen3_5"))


def test_ngram_embeddings_refuse_inputs_embeds(ranks):
    batch, _ = collate(make_documents([9]))
    model = tiny_qwen4()
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    for error in ranks(sp=2).run(refusal_of_forward, model, batch):
        assert error.startswith("BatchError") and "n-gram" in error


def greedy_from_handoffs(mesh, model, documents, suppressed):
    model = parallel(mesh, model)
    prompts, media = [one.ids.tolist() for one in documents], [one.media or None for one in documents]
    handoffs = prefill(model, prompts, media=media, weights_version=0)
    options = {"temperature": 0, "suppress_tokens": suppressed}
    handed, counters = roll_out(model, documents, handoffs=handoffs, weights_version=0, **options)
    assert counters.prefilled_tokens == 0
    return handed, roll_out(model, documents, **options)[0]


def test_decoding_goes_on_from_the_prompts_last_ngrams(ranks):
    """The prompts end in a picture, in an EOS or just after one, or are shorter than an n-gram."""
    model = tiny_qwen4("qwen4_moe")
    documents = [sample("qwen3_5", "ab", Video(4, 2, 3), "c", Image(3, 5)), *make_documents([1, 2, 17, 18, 19])]
    with_eos(documents[3:], 16)
    suppressed = [model.config.image_token_id, model.config.video_token_id]
    expected = [[stock_greedy(model, document, suppress_tokens=suppressed)] for document in documents]
    for samples in ranks(sp=2).run(greedy_from_handoffs, model, documents, suppressed)[0]:
        assert tokens_of(samples) == expected
        assert_stock_log_probs(model, documents, samples)
