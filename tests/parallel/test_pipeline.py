"""A stage takes only the state that it waits for, and the layers' ranges hold each layer once."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from seqshard.errors import BoundaryError
from seqshard.parallel.layer_ranges import balanced_ranges, given_ranges
from seqshard.parallel.pipeline import Boundary, Channel, Tag

TAG, IDS = Tag(step=7, micro_batch=2, layer=22), torch.tensor([[5, 0, 9]])
CHANNEL = Channel(TAG, (1, 3, 4, 8), torch.float32, IDS, (2, 3, 6))
STATE = Boundary(TAG, torch.randn(1, 3, 4, 8), IDS, torch.rand(2, 3, 6, dtype=torch.float64))
CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_stream_and_the_ids_arrive_as_they_were_sent(dtype):
    sent = replace(STATE, streams=STATE.streams.to(dtype).transpose(1, 2).contiguous().transpose(1, 2))
    arrived = CHANNEL.unpack(CHANNEL.pack(sent, CPU))
    assert arrived.tag == TAG
    for name in ("streams", "ids", "routing"):
        torch.testing.assert_close(getattr(arrived, name), getattr(sent, name), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "step 7, micro-batch 2, before layer 22 is missing"),
        (replace(STATE, tag=TAG._replace(step=6)), "stale: it is of step 6, micro-batch 2"),
        (replace(STATE, tag=TAG._replace(micro_batch=1)), "stale: it is of step 7, micro-batch 1"),
        (replace(STATE, tag=TAG._replace(layer=21)), "stale: .* before layer 21, not"),
        (replace(STATE, ids=IDS + 1), "another batch's token ids"),
        (replace(STATE, ids=None), "another batch's token ids"),
        (replace(STATE, streams=STATE.streams.mean(2)), r"\[1, 3, 8\], not \[1, 3, 4, 8\], .* collapsed"),
        (replace(STATE, streams=STATE.streams[:, :, :1]), r"shape \[1, 3, 1, 8\]"),
        (replace(STATE, streams=STATE.streams.view(1, 4, 3, 8)), r"shape \[1, 4, 3, 8\]"),
        (replace(STATE, streams=STATE.streams.double()), "would round"),
    ],
)
def test_another_state_travels_in_the_agreed_sizes_and_is_refused(state, message):
    parts = CHANNEL.pack(state, CPU)
    assert [(part.shape, part.dtype) for part in parts] == [(part.shape, part.dtype) for part in CHANNEL.buffers(CPU)]
    with pytest.raises(BoundaryError, match=message):
        CHANNEL.unpack(parts)


def test_a_buffer_that_nothing_was_sent_to_is_missing():
    with pytest.raises(BoundaryError, match="is missing"):
        CHANNEL.unpack(CHANNEL.buffers(CPU))


def test_43_equal_layers_split_at_22():
    assert balanced_ranges([1] * 43, 2) == given_ranges([(0, 22), [22, 43]], 2, 43) == [range(22), range(22, 43)]


def test_no_cut_has_a_smaller_largest_stage_than_the_balanced_one():
    generator = random.Random(0)
    for _ in range(200):
        sizes = [generator.randint(0, 20) for _ in range(generator.randint(2, 9))]
        stages = generator.randint(2, len(sizes))
        least = generator.randint(1, len(sizes) - stages + 1)
        ranges = balanced_ranges(sizes, stages, least)
        assert given_ranges(ranges, stages, len(sizes)) == ranges and len(ranges[0]) >= least
        cuts = itertools.combinations(range(least, len(sizes)), stages - 1)
        largest = (max(sum(sizes[a:b]) for a, b in itertools.pairwise([0, *cut, len(sizes)])) for cut in cuts)
        assert max(sum(sizes[one.start : one.stop]) for one in ranges) == min(largest)


def test_no_stage_starts_at_a_layer_that_depends_on_an_earlier_one():
    assert balanced_ranges([1] * 8, 3, dependent={2, 3, 4, 5}) == [range(1), range(1, 6), range(6, 8)]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([(0, 21), (22, 43)], r"gap: no stage holds \[21, 22\)"),
        ([(1, 22), (22, 43)], r"gap: no stage holds \[0, 1\)"),
        ([(0, 22), (22, 42)], "gap: it stops at 42, but the model has 43"),
        ([(0, 22), (22, 44)], "stops at 44, but the model has 43"),
        ([(0, 23), (22, 43)], r"overlap: \[22, 43\) starts before layer 23"),
        ([(22, 43), (0, 22)], "gap"),
        ([(0, 43), (43, 43)], "empty"),
        ([(0, 43)], r"1 range\(s\), but pp is 2"),
        *((bad, "a start and a stop") for bad in ([22, 21], "0:22,22:43", [(0, 2.0), (2, 43)], [(0, -1), (-1, 43)])),
        ([range(0, 22, 2), range(22, 43)], "a start and a stop"),
    ],
)
def test_a_gap_or_an_overlap_is_an_error(pairs, message):
    with pytest.raises(ValueError, match=message):
        given_ranges(pairs, 2, 43)
