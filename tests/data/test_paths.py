"""A document of several paths keeps them in the token cache, and under each rule for long samples."""

import json
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from torch.utils.data import DataLoader

from seqshard.data import dataset
from seqshard.data.dataset import StoredDocuments, StoredRows, write_documents
from seqshard.data.document import Document, Fork, Placed, trees
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.packing import Steps, collate_rows, pack
from seqshard.data.prepare import Rules, Tally, _fitted
from seqshard.data.regrouping import Regrouping
from seqshard.data.stream import RowStream, Window
from seqshard.errors import DataError
from seqshard.parallel.prefix_tree import find_prefix_tree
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


class Picture(NamedTuple):
    name: str
    kind: str = "image"
    shares_marker: bool = False
    is_one_of_several: bool = False

    def shown(self):
        return self.name


def comb(paths, trunk, media=()):
    """Each path has the whole trunk, and one target."""
    ids = np.arange(trunk + paths, dtype=np.int32)
    return Document(ids, ids >= trunk, media, forks=tuple(Fork(trunk + at, trunk) for at in range(1, paths)))


def test_no_tree_stands_for_a_batch_of_over_512_times_its_tokens_or_for_many_copies_of_its_pixels():
    for tree, count in [
        (comb(512, 4000), 1),
        (comb(1300, 4000), 3),
        (comb(30, 400, (Placed(Picture("a"), 0, 400),)), 4),
    ]:
        fitted = _fitted([tree], "here", Rules(10**6), Tally())
        assert len(fitted) == count and all(sum(one.path_lengths) <= 512 * len(one) for one in fitted)
        assert [token for one in fitted for token in one.ids[one.trained]] == tree.ids[tree.trained].tolist()


def test_paths_share_an_image_only_if_it_is_the_same_and_each_keeps_its_own():
    ids, media = np.zeros(61, np.int32), [("a", "b"), ("a", "c"), ("d", "c")]
    paths = [
        Document(ids, np.arange(61) == 60, (Placed(Picture(first), 20, 30), Placed(Picture(second), 40, 50)))
        for first, second in media
    ]
    (tree,) = trees(paths)
    assert [fork.depth for fork in tree.forks] == [40, 20]
    assert [path.media for path in tree.paths()] == [path.media for path in paths]


def stored_rows(path, documents, max_length):
    write_documents(path, documents)
    return StoredRows(stored := StoredDocuments(path), pack(stored.lengths, max_length))


def test_a_trees_attention_cost_counts_each_distinct_query_once(tmp_path):
    documents, paths, _ = zip(*cases(), strict=True)
    keys = [{token: place + 1 for path in some for place, (token, _) in enumerate(path)} for some in paths]
    expected = [2 * sum(seen.values()) - len(seen) for seen in keys]
    assert [one.attention_cost for one in documents] == expected
    assert stored_rows(tmp_path / "file", documents, None).documents.attention_costs().tolist() == expected


def test_a_streams_rows_are_ordered_by_the_cost_of_their_trees():
    documents = [tree for tree, _, _ in cases()]
    rows = RowStream(lambda seed, tally: documents, Window(1, 1000, False), Steps(len(documents)), 0)
    assert (costs := [one.attention_cost for (one,) in rows]) == sorted(costs, reverse=True)


def test_separate_paths_fill_rows_by_their_full_length(tmp_path):
    documents, paths, _ = zip(*cases(), strict=True)
    rows = stored_rows(tmp_path / "file", documents, 300).with_separate_paths()
    assert sorted(listed(chain(*rows))) == sorted(chain(*paths))
    assert all(collate_rows([row])["input_ids"].numel() <= 300 for row in rows)


def computed(rows):
    """By the code that a forward uses."""
    if not (lengths := [len(path) for path in listed(chain(*rows))]):
        return 0
    tree = find_prefix_tree(lengths, collate_rows(rows)["input_ids"][0])
    return sum(lengths) - (tree.saved if tree else 0)


@pytest.mark.parametrize("seed", range(6))
def test_regrouped_trees_stay_whole_share_their_first_prompt_and_overfill_no_forward(tmp_path, seed):
    random, documents = np.random.default_rng(seed), []
    for number in range(24):
        tree, _ = random_tree(random)
        # After one of two system prompts.
        ids = np.concatenate([np.arange(400) + number % 2 * 400, tree.ids + 1000 * (number + 1)]).astype(np.int32)
        forks = tuple(Fork(start + 400, depth + 400) for start, depth in tree.forks)
        documents.append(Document(ids, np.append(np.zeros(400, bool), tree.trained), forks=forks))
    rows, size = stored_rows(tmp_path / "file", documents, 700), 1 + seed % 2
    steps = Steps(12, 1 + seed % 3, size)
    before, after = ([rows[row] for row in rows.order(steps, 0, way)] for way in (None, Regrouping(steps, 700)))
    assert sorted(listed(chain(*after))) == sorted(listed(documents))
    old, new = ([computed(some[at : at + size]) for at in range(0, len(some), size)] for some in (before, after))
    assert max(new) <= 700 * size and sum(new) < 0.8 * sum(old)


def test_a_row_that_saves_too_little_to_be_shared_is_at_most_a_24th_over_its_length():
    other = Document(np.full(1000, 5000, np.int32), np.ones(1000, bool))
    sizes = [computed([[comb(2, trunk), other.truncated(998 - trunk)]]) for trunk in range(16, 60)]
    assert min(sizes) == 1000 < max(sizes) <= 1000 * 25 / 24


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_a_stream_knows_of_the_forks_that_its_workers_have_read():
    def read(seed, tally):
        tally.add(tree := comb(2, 20))
        yield tree

    rows = RowStream(read, Window(1, 100, True), Steps(1), 0)
    assert not rows.has_forks
    assert len(list(DataLoader(rows, num_workers=1, collate_fn=collate_rows, multiprocessing_context="fork"))) == 1
    assert rows.has_forks
