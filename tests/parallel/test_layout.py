"""Layouts and targets on drawn batches, against a token-by-token reading of the rules."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from seqshard import BatchError, compute_rolled_labels
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout


def draw_batch(rng):
    """Rows of (document number or 0 for padding, position), with padding on either side and within."""
    length, rows = rng.randint(0, 12), []
    for _ in range(rng.randint(0, 3)):
        row, number, position, padding = [], 1, 0, rng.choice([0, 0.3, 1])
        for _ in range(length):
            if rng.random() < padding:
                row.append((0, rng.randint(0, 1)))
                continue
            if position and rng.random() < 0.3:
                number, position = number + 1, 0
            row.append((number, position))
            position += 1
        rows.append(row)
    table = torch.tensor(rows, dtype=torch.long).reshape(len(rows), length, 2)
    return table[..., 0], table[..., 1]


@pytest.mark.parametrize("marker", ["position_ids", "numbered_mask", "seq_idx", "cu_seq_lens", "padded_cu_seq_lens"])
def test_shards_hold_each_real_token_once_with_its_position_and_target(marker):
    rng = random.Random(marker)
    for _ in range(150):
        numbers, positions = draw_batch(rng)
        rows, length = numbers.shape
        ids = torch.arange(1, rows * length + 1).view(rows, length)
        labels = torch.where(ids % 5 == 0, -100, ids + 1000)
        real = [(row, column) for row in range(rows) for column in range(length) if numbers[row, column]]
        opens = [index for index, slot in enumerate(real) if positions[slot] == 0]
        markers = {
            "position_ids": {"position_ids": positions},
            "numbered_mask": {"attention_mask": numbers},
            "seq_idx": {"seq_idx": numbers - 1},
            "cu_seq_lens": {"cu_seq_lens_q": torch.tensor([*opens, len(real)])},
            "padded_cu_seq_lens": {
                "cu_seq_lens_q": torch.tensor([0, *(int(ids[real[i]]) - 1 for i in opens), rows * length])
            },
        }[marker]
        documents = find_documents((rows, length), **{"attention_mask": numbers > 0, **markers})

        # Padding between two tokens of one document is a hole, which is held like a token.
        for index, ((row, before), (_, after)) in enumerate(pairwise(real), 1):
            if index not in opens:
                numbers[row, before:after] = numbers[row, after]
        unmasked, firsts = real, [real[index] for index in opens]
        real = [tuple(slot) for slot in numbers.nonzero().tolist()]
        opens = list(map(real.index, firsts))
        assert documents.holes.tolist() == [index for index, slot in enumerate(real) if slot not in unmasked]
        if marker != "position_ids":
            for index, slot in enumerate(real):
                positions[slot] = index - max(first for first in opens if first <= index)

        sp, held = rng.randint(1, 5), []
        for rank in range(sp):
            layout = Layout.cut(documents, SimpleNamespace(sp_rank=rank, sp_size=sp), ids.device)
            targets = compute_rolled_labels(ids, labels, "torch", layout=layout)
            shard = torch.stack([layout.shard(ids), layout.local_positions, targets], 1).tolist()
            assert 1 <= len(shard) == layout.counts.held[rank] <= len(real) // sp + 1
            held += shard

        def target(row, column, numbers=numbers, labels=labels):
            follows = column + 1 < numbers.shape[1] and numbers[row, column + 1] == numbers[row, column]
            return int(labels[row, column + 1]) if follows else -100

        fillers = max(sp - len(real), 0)
        assert held == [[ids[slot], positions[slot], target(*slot)] for slot in real] + [[0, 0, -100]] * fillers
        assert layout.spans.offsets.tolist() == [*opens, *range(len(real), len(held) + 1)]


@pytest.mark.parametrize(
    ("positions", "markers", "lengths"),
    [
        ([2, 3, 4, 2, 3, 2], {}, [3, 2, 1]),
        ([1, 1, 2, 3, 3, 4], {"attention_mask": torch.ones(1, 6)}, [1, 3, 2]),
        ([7, 8, 0, 1, 2, 1], {"cu_seq_lens_q": torch.tensor([0, 6])}, [2, 3, 1]),
        ([0, 1, 2, 9, 10, 11], {}, [3, 3]),
        ([0, 1, 2, 9, 10, 11], {"attention_mask": torch.ones(1, 6)}, [6]),
        ([0, 1, 2, 9, 10, 11], {"cu_seq_lens_q": torch.tensor([0, 5, 6])}, [5, 1]),
        ([0, 1, 2, 9, 10, 11], {"splits_at_jumps": False}, [6]),
    ],
)
def test_a_position_that_does_not_rise_starts_a_document_and_so_may_a_jump(positions, markers, lengths):
    positions = torch.tensor([positions])
    assert find_documents((1, 6), position_ids=positions, **markers).lengths == lengths
    with_text_row = torch.stack([positions, *[torch.arange(6)[None]] * 3])
    assert find_documents((1, 6), position_ids=with_text_row, multimodal=True, **markers).lengths == lengths


@pytest.mark.parametrize("start", [0, 2])
def test_three_axes_restart_at_a_document_and_not_within_a_video(start):
    frame = [(1, 1), (1, 2), (2, 1), (2, 2)]
    video = [(time, *place) for time in (1, 1, 9) for place in frame]
    document = [(0, 0, 0), *video, (3, 3, 3), (4, 4, 4)]
    axes = torch.tensor([*document, (0, 0, 0), *document]).T[:, None] + start
    assert find_documents((1, 31), position_ids=axes, multimodal=True).lengths == [15, 1, 15]


def test_one_row_of_position_ids_serves_every_row():
    assert find_documents((2, 3), position_ids=torch.tensor([[0, 1, 0]])).lengths == [2, 1, 2, 1]


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, r"attention_mask has shape \[1, 1, 4, 4\]"),
        ({"attention_mask": torch.tensor([[0, 0, 0, -1e9]])}, "negative"),
        ({"attention_mask": {"full_attention": None}}, "not a tensor"),
        ({"position_ids": torch.arange(5)[None]}, "position_ids has shape"),
        ({"position_ids": torch.tensor([[0, 0.5, 1, 2]])}, "fractional"),
        ({"cu_seq_lens_q": torch.tensor([0, 3])}, "rise from 0 to the batch's 4 tokens"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 2, 4])}, "must rise"),
    ],
)
def test_a_marker_that_cannot_be_read_is_refused(markers, message):
    with pytest.raises(BatchError, match=message):
        find_documents((1, 4), **markers)
