"""Documents become full rows, and rows become balanced steps that no mesh changes."""

import random

import numpy as np
import pytest

from seqshard.data.dataset import StoredRows
from seqshard.data.document import Document, Placed
from seqshard.data.packing import Steps, best_fit, collate_rows, pack, repack
from seqshard.data.stream import Window, stream_rows
from seqshard.errors import SampleError
from tests.data.test_paths import Picture

LIMIT = 4096
LENGTHS = np.random.default_rng(0).lognormal(6, 0.9, 6000).astype(np.int64).clip(2, LIMIT)
# Two tasks, of short and of long samples, one after the other as in two files.
TASKS = np.concatenate([np.random.default_rng(0).integers(low, 2 * low, 1500) for low in (40, 300)])


def best_fit_sizes(lengths, limit):
    sizes = []
    for length in lengths:
        fullest = max((size for size in sizes if size + length <= limit), default=0)
        if fullest:
            sizes.remove(fullest)
        sizes.append(fullest + length)
    return sorted(sizes)


def test_packing_is_best_fit_and_keeps_every_document_once():
    rng = random.Random(0)
    for _ in range(200):
        limit = rng.randint(1, 40)
        lengths = [rng.randint(1, limit) for _ in range(rng.randint(1, 30))]
        packing = best_fit(np.array(lengths), limit, np.arange(len(lengths)))
        rows = [packing[row] for row in range(len(packing))]
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        assert sorted(sum(lengths[index] for index in row) for row in rows) == best_fit_sizes(lengths, limit)
        assert packing.costs().tolist() == [sum(lengths[index] ** 2 for index in row) for row in rows]


def test_another_packing_has_as_many_rows_and_keeps_every_document_once():
    rng, changed = np.random.default_rng(0), 0
    for _ in range(300):
        first = pack(rng.integers(1, 30, rng.integers(1, 40)), 40)
        other = repack(first, rng)
        assert len(other) == len(first) and sorted(other.members) == list(range(len(first.lengths)))
        assert np.diff(other.edges).min() > 0 and other.sizes().max() <= 40
        changed += other is not first
    assert changed > 280


def stored(steps, packing=True, lengths=LENGTHS, seed=0, epoch=0):
    """Rows of the numbers of their documents."""
    order = StoredRows(None, pack(lengths, LIMIT if packing else None)).order(steps, seed)
    order.set_epoch(epoch)
    rows = list(map(tuple, order))
    assert len(rows) == len(order)
    return rows


def streamed(steps, packing=True, lengths=LENGTHS, seed=0, epoch=0):
    """A stream mixes only within its buffer, so its file is shuffled."""
    documents = (
        Document(np.broadcast_to(index, lengths[index]), np.broadcast_to(True, lengths[index]))
        for index in np.random.default_rng(0).permutation(len(lengths))
    )
    rows = stream_rows(documents, Window(150 * LIMIT, LIMIT, packing), steps, np.random.default_rng([seed, epoch]))
    return [tuple(int(one.ids[0]) for one in row) for row in rows]


SOURCES = pytest.mark.parametrize("source", [stored, streamed])


@SOURCES
def test_rows_are_at_least_99_percent_full(source):
    rows = source(Steps(8, 8))
    assert sorted(index for row in rows for index in row) == list(range(len(LENGTHS)))
    assert max(LENGTHS[list(row)].sum() for row in rows) <= LIMIT
    assert LENGTHS.sum() / (LIMIT * len(rows)) > 0.99


def test_documents_of_over_half_a_row_cost_no_fill():
    lengths = np.random.default_rng(0).integers(2, LIMIT, 300)
    assert len(pack(lengths, LIMIT)) == len(best_fit(lengths, LIMIT, np.argsort(-lengths)))


def in_steps(rows, size):
    return [sorted(rows[at : at + size]) for at in range(0, len(rows), size)]


@SOURCES
@pytest.mark.parametrize(("packing", "rows"), [(False, 16), (True, 1), (True, 2)])
def test_the_tasks_shares_of_a_step_vary_about_as_by_chance(source, packing, rows):
    steps = [np.concatenate(step) for step in in_steps(source(Steps(rows), packing, TASKS), rows)]
    errors = [((step < 1500).mean() - 0.5) * 2 * len(step) ** 0.5 for step in steps]  # in a fair coin's deviations
    assert np.std(errors) < (1.4 if packing else 1.15)  # only short samples fill a row's last gap
    assert np.mean([len(set(step < 1500)) == 1 for step in steps]) < 0.02


def test_a_stream_does_not_hold_back_the_task_that_packs_badly():
    lengths = np.tile([int(0.7 * LIMIT), LIMIT // 3], 1500)
    first = np.concatenate(streamed(Steps(4), lengths=lengths)[:100])
    assert 0.4 < (first % 2).mean() < 0.6


@SOURCES
def test_each_epoch_and_seed_packs_other_rows(source):
    first, again, *others = (
        set(map(frozenset, source(Steps(4), **draw))) for draw in ({}, {}, {"epoch": 1}, {"seed": 1})
    )
    assert first == again
    assert all(len(first & other) < 0.1 * len(first) for other in others)


def imbalance(rows, steps):
    size, costs = steps.replicas * steps.batch_size, [(LENGTHS[list(row)] ** 2).sum() for row in rows]
    loads = np.reshape(costs[: len(costs) // size * size], (-1, steps.replicas, steps.batch_size)).sum(2)
    return loads.max(1).sum() / loads.mean(1).sum()


@SOURCES
@pytest.mark.parametrize("steps", [Steps(24, 4, 3), Steps(32, 4), Steps(128, 2, 4)], ids=str)
def test_within_a_step_replicas_get_about_equal_work(source, steps):
    rows = source(steps)
    shuffled = random.Random(0).sample(rows, len(rows))
    assert imbalance(rows, steps) - 1 < (imbalance(shuffled, steps) - 1) / 3


def test_the_rows_of_one_forward_are_dealt_by_cost():
    lengths = np.array([5, 4, 3, 3, 2, 2, 1, 1])
    rows = stored(Steps(8, 2, 4), False, lengths)
    assert sorted((lengths[np.concatenate(rows)] ** 2).reshape(2, 4).sum(1)) == [33, 36]  # in turn: 30 and 39


@SOURCES
@pytest.mark.parametrize("packing", [True, False])
def test_a_steps_rows_do_not_depend_on_the_mesh(source, packing):
    meshes = [Steps(12, 1, 1), Steps(12, 2, 3), Steps(12, 3, 2), Steps(12, 12)]
    for count in (1, 11, 12, 13, 100, 3000):
        orders = [source(steps, packing, LENGTHS[:count]) for steps in meshes]
        assert all(sorted(np.concatenate(order)) == list(range(count)) for order in orders)
        assert all(in_steps(order, 12) == in_steps(orders[0], 12) for order in orders)


def test_splitting_keeps_each_target_once_and_each_image_uncut():
    rng = random.Random(0)
    for _ in range(500):
        trained, media = [False], []
        for _ in range(rng.randint(1, 8)):
            size, kind = rng.randint(2, 5), rng.choice(["prompt", "answer", "image"])
            media += [Placed(Picture(str(len(trained))), len(trained), len(trained) + size)] * (kind == "image")
            trained += [kind == "answer"] * size
        full, limit = Document(np.arange(len(trained)), np.array(trained), tuple(media)), rng.randint(6, 12)
        pieces = list(full.split(limit))
        assert max(map(len, pieces)) <= limit and all((np.diff(piece.ids) == 1).all() for piece in pieces)
        targets = [token for piece in pieces for token in piece.ids[1:][piece.trained[1:]]]
        assert targets == full.ids[full.trained].tolist()
        shown = [(one.medium, piece.ids[one.start : one.end].tolist()) for piece in pieces for one in piece.media]
        assert shown == [(one.medium, list(range(one.start, one.end))) for one in media]
        image_tokens = {token for _, tokens in shown for token in tokens}
        assert sum(token in image_tokens for piece in pieces for token in piece.ids) == len(image_tokens)
    with pytest.raises(SampleError, match="does not fit"):
        list(Document(np.arange(9), np.arange(9) == 8, (Placed(Picture("a"), 1, 7),)).split(5))


def test_a_batch_marks_its_documents_and_masks_its_labels():
    first = Document(np.array([5, 6, 7]), np.array([False, False, True]))
    second = Document(np.array([8, 9]), np.array([False, True]))
    assert {name: values.tolist() for name, values in collate_rows([[first], [second]]).items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "labels": [[-100, -100, 7, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
    }
