"""A document of several paths keeps them in the token cache, and under each rule for long samples."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from seqshard.data import dataset
from seqshard.data.dataset import StoredDocuments, write_documents
from seqshard.data.document import Document, Fork
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.prepare import Rules, Tally, _fitted
from seqshard.errors import DataError
from tests.support.chats import load_corpus

STORED = Path(__file__).parent / "stored"


def random_tree(random, forks=None):
    """A document, and its paths as lists of (token, is a target). No two own tokens are equal."""
    paths, stored, found = [], [], []
    for _ in range(1 + (random.integers(8) if forks is None else forks)):
        depth = int(random.integers(16, len(paths[-1]))) if paths and random.random() < 0.9 else 0
        found.append(Fork(len(stored), depth))
        size = int(random.integers(1, 30)) + (0 if depth else 17)
        own = [(len(stored) + at, at == size - 1 or (depth + at > 0 and random.random() < 0.2)) for at in range(size)]
        paths.append([(token, False) for token, _ in (paths[-1][:depth] if depth else [])] + own)
        stored += own
    ids, trained = zip(*stored, strict=True)
    return Document(np.array(ids, np.int32), np.array(trained), forks=tuple(found[1:])), paths


def listed(documents):
    paths = (path for one in documents for path in one.paths())
    return [list(zip(path.ids.tolist(), path.trained.tolist(), strict=True)) for path in paths]


def targets(paths):
    return Counter(token for path in paths for token, is_target in path[1:] if is_target)


def cases(count=60):
    for seed in range(count):
        random = np.random.default_rng(seed)
        yield *random_tree(random), int(random.integers(18, 70))


def test_the_cache_gives_back_each_path_and_its_length(tmp_path):
    documents, paths, _ = zip(*cases(), strict=True)
    write_documents(tmp_path / "file", documents)
    stored = StoredDocuments(tmp_path / "file")
    assert [listed([stored[index]]) for index in range(len(documents))] == list(paths)
    assert stored.path_lengths.tolist() == [len(path) for some in paths for path in some]


def test_the_digest_covers_forks(tmp_path):
    tree, _ = random_tree(np.random.default_rng(0), forks=1)
    ((start, depth),) = tree.forks
    variants = (replace(tree, forks=forks) for forks in ((), tree.forks, (Fork(start, depth + 1),)))
    assert len({write_documents(tmp_path / "file", [one])[0] for one in variants}) == 3


def test_an_entry_of_format_1_opens_and_its_data_keeps_its_digest(tmp_path):
    manifest = (STORED / "format-1/manifest.json").read_bytes()
    entry = dataset._open(STORED / "format-1", manifest, check_media=True)
    documents = load_corpus(STORED / "samples.jsonl").documents
    assert listed(entry.documents[index] for index in range(3)) == listed(documents)
    assert entry.tally.paths == 3 and entry.documents.path_lengths.tolist() == list(map(len, documents))
    assert write_documents(tmp_path / "file", documents)[0] == json.loads(manifest)[1]["digest"]


def test_paths_that_fit_one_by_one_are_cut_into_full_trees_and_that_is_no_split():
    for tree, paths, _ in cases():
        limit, tally = max(map(len, paths)), Tally()
        fitted = _fitted([tree], "here", Rules(limit), tally)
        assert listed(fitted) == paths and tally == Tally()
        for one, following in zip(fitted, [*fitted[1:], None], strict=True):
            tokens = {token for path in listed([one]) for token, _ in path}
            assert len(one) == len(tokens) <= limit
            assert following is None or len(tokens | {token for token, _ in listed([following])[0]}) > limit


def test_a_long_path_refuses_or_drops_its_whole_sample():
    tree, paths = random_tree(np.random.default_rng(1), forks=4)
    longest = max(map(len, paths))
    with pytest.raises(DataError, match=f"here: .* {longest} tokens"):
        _fitted([tree], "here", Rules(longest - 1), Tally())
    assert _fitted([tree], "here", Rules(longest - 1, "drop"), tally := Tally()) == [] and tally.dropped == 1


def test_truncating_keeps_the_start_of_each_path_that_has_a_target_there():
    for tree, paths, limit in cases():
        fitted = _fitted([tree], "here", Rules(limit, "truncate"), tally := Tally())
        assert listed(fitted) == [path[:limit] for path in paths if targets([path[:limit]])]
        assert all(len(one) <= limit for one in fitted)
        assert (tally.truncated, tally.dropped) == (bool(fitted) and max(map(len, paths)) > limit, not fitted)


def test_splitting_keeps_every_target_once_after_tokens_of_its_own_path():
    for tree, paths, limit in cases():
        fitted = _fitted([tree], "here", Rules(limit, "split"), tally := Tally())
        assert targets(listed(fitted)) == targets(paths) and all(len(one) <= limit for one in fitted)
        texts = ["".join(chr(token) for token, _ in path) for path in paths]
        assert all(any("".join(chr(token) for token, _ in one) in text for text in texts) for one in listed(fitted))
        assert tally.split == (max(map(len, paths)) > limit)


def test_a_side_of_a_pair_stays_one_document():
    sides, paths = zip(*(random_tree(np.random.default_rng(seed), forks=6) for seed in (2, 3)), strict=True)
    fitted = _fitted(list(sides), "here", Rules(40, "truncate", schema=PairSchema()), Tally())
    assert [listed([side]) for side in fitted] == [[one[:40] for one in some if targets([one[:40]])] for some in paths]
    assert max(map(len, fitted)) > 40
