"""Documents become full rows, and rows become balanced steps that no mesh changes."""

import random

import numpy as np
import pytest

from seqshard.data.document import Document, Placed
from seqshard.data.errors import SampleError
from seqshard.data.ordering import RowOrder, Steps
from seqshard.data.packing import collate_rows, pack
from seqshard.data.stream import Window, stream_rows

LIMIT = 4096
LENGTHS = np.random.default_rng(0).lognormal(6, 0.9, 6000).astype(np.int64).clip(2, LIMIT)
COSTS = pack(LENGTHS, LIMIT).costs()


def best_fit_sizes(lengths, limit):
    sizes = []
    for length in sorted(lengths, reverse=True):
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
        packing = pack(np.array(lengths), limit)
        rows = [packing[row] for row in range(len(packing))]
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        assert sorted(sum(lengths[index] for index in row) for row in rows) == best_fit_sizes(lengths, limit)
        assert packing.costs().tolist() == [sum(lengths[index] ** 2 for index in row) for row in rows]


def streamed(steps, packing=True):
    """Rows of the numbers of their documents."""
    documents = (
        Document(np.broadcast_to(index, length), np.broadcast_to(True, length)) for index, length in enumerate(LENGTHS)
    )
    rows = stream_rows(documents, Window(150 * LIMIT, LIMIT, packing), steps, np.random.default_rng(0))
    return [tuple(int(one.ids[0]) for one in row) for row in rows]


def test_rows_are_at_least_98_percent_full_cached_or_streamed():
    stream = streamed(Steps(8, 8))
    assert sorted(index for row in stream for index in row) == list(range(len(LENGTHS)))
    assert max(LENGTHS[list(row)].sum() for row in stream) <= LIMIT
    assert LENGTHS.sum() / (LIMIT * max(len(stream), len(COSTS))) > 0.98


def imbalance(costs, steps):
    size = steps.replicas * steps.batch_size
    loads = np.reshape(costs[: len(costs) // size * size], (-1, steps.replicas, steps.batch_size)).sum(2)
    return loads.max(1).sum() / loads.mean(1).sum()


@pytest.mark.parametrize("steps", [Steps(4, 4), Steps(24, 4, 3), Steps(128, 2, 4)], ids=str)
def test_replicas_get_about_equal_work_and_an_epoch_is_not_sorted(steps):
    costs = COSTS[list(RowOrder(COSTS, steps, 0))]
    assert imbalance(costs, steps) < 1.04 and imbalance(np.random.default_rng(0).permutation(COSTS), steps) > 1.15
    assert imbalance([(LENGTHS[list(row)] ** 2).sum() for row in streamed(steps)], steps) < 1.1
    if steps.rows < 100:
        assert abs(np.corrcoef(costs, np.arange(len(costs)))[0, 1]) < 0.3


def test_the_rows_of_one_forward_are_dealt_by_cost():
    costs = np.array([9, 8, 7, 3, 2, 1, 1, 1])
    assert costs[list(RowOrder(costs, Steps(8, 2, 4), 0))].reshape(2, 4).sum(1).tolist() in (
        [14, 18],
        [15, 17],
        [16, 16],
    )


def in_steps(rows, size):
    return [sorted(rows[at : at + size]) for at in range(0, len(rows), size)]


def test_a_steps_rows_depend_on_seed_and_epoch_and_not_on_the_mesh():
    meshes = [Steps(12, 1, 1), Steps(12, 2, 3), Steps(12, 3, 2), Steps(12, 12)]
    for count in (1, 11, 12, 13, 100):
        orders = [list(RowOrder(COSTS[:count], steps, 0)) for steps in meshes]
        assert all(sorted(order) == list(range(count)) for order in orders)
        assert all(in_steps(order, 12) == in_steps(orders[0], 12) for order in orders)
    for packing in (True, False):
        assert in_steps(streamed(meshes[0], packing), 12) == in_steps(streamed(meshes[1], packing), 12)

    order, other_seed = RowOrder(COSTS[:96], meshes[0], 0), RowOrder(COSTS[:96], meshes[0], 1)
    first = list(order)
    order.set_epoch(1)
    assert len({str(sorted(in_steps(rows, 12))) for rows in (first, list(order), list(other_seed))}) == 3
    order.set_epoch(0)
    assert list(order) == first


def test_splitting_keeps_each_target_once_and_each_image_whole():
    rng = random.Random(0)
    for _ in range(500):
        trained, media = [False], []
        for _ in range(rng.randint(1, 8)):
            size, kind = rng.randint(2, 5), rng.choice(["prompt", "answer", "image"])
            media += [Placed(len(trained), len(trained), len(trained) + size)] * (kind == "image")
            trained += [kind == "answer"] * size
        whole, limit = Document(np.arange(len(trained)), np.array(trained), tuple(media)), rng.randint(6, 12)
        pieces = list(whole.split(limit))
        assert max(map(len, pieces)) <= limit and all((np.diff(piece.ids) == 1).all() for piece in pieces)
        targets = [token for piece in pieces for token in piece.ids[1:][piece.trained[1:]]]
        assert targets == whole.ids[whole.trained].tolist()
        shown = [(one.medium, piece.ids[one.start : one.end].tolist()) for piece in pieces for one in piece.media]
        assert shown == [(one.medium, list(range(one.start, one.end))) for one in media]
        image_tokens = {token for _, tokens in shown for token in tokens}
        assert sum(token in image_tokens for piece in pieces for token in piece.ids) == len(image_tokens)
    with pytest.raises(SampleError, match="does not fit"):
        list(Document(np.arange(9), np.arange(9) == 8, (Placed(None, 1, 7),)).split(5))


def test_a_batch_marks_its_documents_and_masks_its_labels():
    first = Document(np.array([5, 6, 7]), np.array([False, False, True]))
    second = Document(np.array([8, 9]), np.array([False, True]))
    assert {name: values.tolist() for name, values in collate_rows([[first], [second]]).items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "labels": [[-100, -100, 7, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
    }
