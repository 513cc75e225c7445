"""Rollouts on real ranks, and the stock model's answer for each prompt alone."""

import pytest
import torch

import seqshard
from seqshard.rollout import Counters, generate
from tests.support.batches import Document, collate, make_documents, to_device
from tests.support.reference import document_statistics
from tests.support.samples import Image, Video, sample
from tests.support.vision import ALL_VISION_TYPES

TOLERANCE = 1e-4


def mixed_prompts(model_type):
    """Of 1, 2 and many tokens, one of them twice, and with images and a video where the model has a vision encoder."""
    documents = make_documents([23, 1, 2, 9, 3])
    if model_type in ALL_VISION_TYPES:
        documents[0] = sample(model_type, "ab", Image(3, 5), Image(1, 1), "cde")
        documents[3] = sample(model_type, "f", Video(4, 2, 3), "gh", seed=1)
    return [*documents, documents[0]]


def arguments_of(documents):
    return {
        "prompts": [document.ids.tolist() for document in documents],
        "media": [document.media or None for document in documents],
    }


def placeholders(model):
    config = model.config
    return [config.image_token_id, config.video_token_id] if config.model_type in ALL_VISION_TYPES else []


def parallel(mesh, model):
    return seqshard.parallelize(model.to(mesh.device), mesh)


def roll_out(model, documents, **options):
    """The samples and the counters."""
    counters = Counters()
    options = {"max_new_tokens": 8, "stop_tokens": (), **arguments_of(documents), **options}
    return generate(model, counters=counters, **options), counters


def roll_out_on_ranks(mesh, model, *replicas, **options):
    return roll_out(parallel(mesh, model), replicas[mesh.dp_rank], **options)


def continued(document, tokens):
    """The prompt with a sample after it, of which only the sample has targets."""
    ids, media = torch.cat([document.ids, torch.tensor(tokens)]), dict(document.media)
    if "mm_token_type_ids" in media:
        media["mm_token_type_ids"] = torch.nn.functional.pad(media["mm_token_type_ids"], (0, len(tokens)))
    return Document(ids, ids.masked_fill(torch.arange(len(ids)) < len(document), -100), media)


def stock_greedy(model, document, new_tokens=8, **options):
    inputs = {"input_ids": document.ids[None], "attention_mask": torch.ones(1, len(document)).long(), **document.media}
    options = {"eos_token_id": None, "suppress_tokens": placeholders(model) or None, **options}
    ids = model.eval().generate(**inputs, max_new_tokens=new_tokens, do_sample=False, **options)
    return ids[0, len(document) :].tolist()


@torch.no_grad()
def assert_stock_log_probs(model, documents, samples, temperature=1.0):
    assert len(samples) == len(documents)
    for document, group in zip(documents, samples, strict=True):
        for one in group:
            expected = document_statistics(model.eval(), continued(document, one.tokens), temperature)[0]
            assert one.log_probs == pytest.approx(expected[len(document) - 1 : -1].tolist(), abs=TOLERANCE)


def training_log_probs(mesh, model, documents, samples, temperature=1.0):
    """Of all the samples' tokens, from one forward of a parallelized model on a packed batch."""
    full = [
        continued(document, one.tokens) for document, group in zip(documents, samples, strict=True) for one in group
    ]
    batch = to_device(collate(full)[0], mesh.device)
    labels = batch["labels"]
    return model(**batch, output_log_probs=True, temperature=temperature).log_probs[labels.roll(-1, 1) != -100].tolist()


def tokens_of(samples):
    return [[one.tokens for one in group] for group in samples]


def log_probs_of(samples):
    return [value for group in samples for one in group for value in one.log_probs]


def assert_same_samples(actual, expected):
    assert tokens_of(actual) == tokens_of(expected)
    assert log_probs_of(actual) == pytest.approx(log_probs_of(expected), abs=TOLERANCE)
