"""A tensor whose files are not decoded is cut and joined as the decoded one is, and decodes only what is asked for."""

import pickle
import random

import pytest
import torch

from seqshard.pixels import join_media, source_of
from seqshard.unread import Part, Recording, Unread, concatenate, decode

NAME = "pixel_values"


class Frames(Recording):
    """[1, frames, width], with a part for each frame."""

    def __init__(self, values):
        super().__init__(repr(values.tolist()))
        self.values, self.passes = values, []

    def decode(self, indices):
        self.passes.append(list(indices))
        return [{NAME: self.values[:, index : index + 1]} for index in indices]

    def unread(self):
        _, frames, width = self.values.shape
        parts = tuple(Part(self, index, (0, index, 0), (1, 1, width)) for index in range(frames))
        return Unread(NAME, self.values.shape, self.values.dtype, parts)


@pytest.mark.parametrize("seed", range(20))
def test_any_slice_has_the_padded_tensors_values_and_decodes_only_its_frames(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shapes = [(1, draw.randint(1, 5), draw.randint(1, 4)) for _ in range(draw.randint(1, 4))]
    recordings = [Frames(1 + torch.rand(shape, generator=generator)) for shape in shapes]
    expected = torch.zeros(len(shapes), *(max(sizes) for sizes in list(zip(*shapes, strict=True))[1:]))
    for row, one in zip(expected, recordings, strict=True):
        row[: one.values.shape[1], : one.values.shape[2]] = one.values[0]
    assert torch.equal(concatenate([one.values for one in recordings]), expected)

    unread = concatenate([one.unread() for one in recordings])
    for axis in draw.choices(range(3), k=3):
        length = draw.randint(1, expected.shape[axis])
        start = draw.randint(0, expected.shape[axis] - length)
        unread, expected = unread.narrow(axis, start, length), expected.narrow(axis, start, length)
    assert torch.equal(unread.read(), expected)
    assert sum(len(one.decoded) for one in recordings) == expected.any(2).sum()


def test_frames_that_are_wanted_together_take_one_pass_and_travel_with_the_batch():
    video = Frames(torch.rand(1, 6, 2))
    batch = join_media([{NAME: video.unread()}])
    decode(source_of(batch[NAME]).split(1, 1)[::2])
    assert video.passes == [[0, 2, 4]]
    arrived = pickle.loads(pickle.dumps(batch))[NAME]
    (copy,) = {part.recording for part in source_of(arrived).parts}
    assert torch.equal(arrived, video.values)
    assert copy.passes == [[0, 2, 4], [1, 3, 5]]
