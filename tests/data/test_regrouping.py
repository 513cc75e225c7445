"""A step's documents with a common prefix come into one micro-batch, which never computes more than it has room for."""

from itertools import chain

import numpy as np
import pytest
import torch

from seqshard.data.dataset import StoredDocuments, StoredRows, write_documents
from seqshard.data.document import Document
from seqshard.data.packing import Steps, pack
from seqshard.data.regrouping import Outline, Regrouping
from seqshard.parallel.prefix_tree import find_prefix_tree


def tokens(seed, length):
    return np.random.default_rng(seed).integers(0, 50_000, length, dtype=np.int32)


def questions(documents, each, document=700, question=30):
    return [
        np.concatenate([tokens(number, document), tokens([number, 1, at], question)])
        for at in range(each)
        for number in range(documents)
    ]


def computed(batch):
    """By the code that a forward uses."""
    lengths = list(map(len, batch))
    tree = find_prefix_tree(lengths, torch.from_numpy(np.concatenate(batch))) if batch else None
    return sum(lengths) - (tree.saved if tree else 0)


def outline(ids):
    return Outline(ids, len(ids), len(ids))


def sizes_of(rows, steps):
    return [computed(list(chain(*rows[at : at + steps.batch_size]))) for at in range(0, len(rows), steps.batch_size)]


def regrouped(samples, replicas=1, batch_size=1, stages=1):
    """What each micro-batch computes, of one step with a row for each sample."""
    steps = Steps(len(samples), replicas, batch_size)
    return sizes_of(list(Regrouping(steps, 1000, stages)([[one] for one in samples], outline)), steps)


def test_each_document_is_computed_once_in_as_few_forwards_as_fit_and_the_empty_ones_come_first():
    assert regrouped(questions(2, 4)) == [0] * 6 + [820, 820]
    assert regrouped(questions(2, 4), batch_size=2) == [0] * 3 + [1640]
    assert regrouped(questions(2, 4), replicas=2, batch_size=2) == [0, 0, 820, 820]


def test_a_document_is_repeated_only_for_the_questions_that_do_not_fit():
    assert regrouped(questions(1, 12)) == [0] * 10 + [760, 1000]


def test_replicas_and_stages_that_would_wait_get_work():
    assert regrouped(questions(1, 8), replicas=2) == [0] * 6 + [820, 820]
    assert regrouped(questions(4, 4, document=100, question=25)) == [0] * 15 + [800]
    assert regrouped(questions(4, 4, document=100, question=25), stages=4) == [0] * 12 + [200] * 4


def test_a_prefix_counts_in_full_in_a_batch_that_saves_too_little_to_share_it():
    """The first two have 1,000 distinct tokens, but their forward would compute 1,020."""
    assert regrouped(questions(1, 2, 20, 490) + [tokens(9, 1000)] * 2) == [0, 510, 510, 1000]


def test_random_steps_keep_their_documents_and_forwards_and_no_batch_overflows():
    random, changed = np.random.default_rng(0), 0
    for _ in range(150):
        samples = [tokens(0, 40)]
        for _ in range(random.integers(1, 40)):
            source = samples[random.integers(len(samples))]
            kept = source[: random.choice([0, 15, 16, random.integers(len(source)), len(source)])]
            added = random.integers(0, 3, random.choice([0, 5, 60, 250]) + (not len(kept)), dtype=np.int32)
            samples.append(np.concatenate([kept, added])[:300])
        replicas, batch_size, forwards, stages = random.integers(1, 4, 4).tolist()
        steps, packing = Steps(replicas * batch_size * forwards, replicas, batch_size), pack(lengths_of(samples), 300)
        before = [packing[row] for row in range(len(packing))]
        after = list(Regrouping(steps, 300, stages)(before, list(map(outline, samples)).__getitem__))
        for at in range(0, max(len(before), len(after)), steps.rows):
            old, new = before[at : at + steps.rows], after[at : at + steps.rows]
            assert sorted(chain(*old)) == sorted(chain(*new))
            assert -len(old) // (replicas * batch_size) == -len(new) // (replicas * batch_size)
            assert max(sizes_of([[samples[index] for index in row] for row in new], steps)) <= 300 * batch_size
        changed += after != before
    assert changed > 50


def lengths_of(samples):
    return np.array(list(map(len, samples)))


def stored(path, samples):
    write_documents(path, (Document(ids, np.ones(len(ids), bool)) for ids in samples))
    return StoredRows(StoredDocuments(path), pack(lengths_of(samples), 4096))


@pytest.mark.parametrize("opening", [0, 24], ids=["nothing", "a short system prompt"])
def test_data_with_little_to_share_keeps_its_rows(tmp_path, opening):
    lengths = np.random.default_rng(0).integers(100, 600, 400)
    samples = [np.concatenate([tokens(0, opening), tokens([1, at], length)]) for at, length in enumerate(lengths)]
    rows, steps = stored(tmp_path / "documents", samples), Steps(6, 3)
    assert list(rows.order(steps, 0, Regrouping(steps, 4096))) == list(rows.order(steps, 0))


def test_stored_tokens_are_found_in_every_part_of_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("seqshard.data.dataset._BATCH_TOKENS", 100)
    samples = [tokens(length, length) for length in range(1, 60)]
    read = stored(tmp_path / "documents", samples).documents.outline_reader()
    assert all(np.array_equal(read(index).first_path, ids) for index, ids in enumerate(samples))
