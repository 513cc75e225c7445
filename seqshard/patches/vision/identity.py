"""Tell images apart by their pixels: so that ranks can compare their batches, and a shared image is encoded once."""

from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from seqshard.parallel.prefix_tree import PrefixTree
from seqshard.patches.families.base import TEXT
from seqshard.patches.vision.grid import Media

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def media_marks(media: Media) -> list[Tensor]:
    """Each patch's sum shows a change in any pixel, and a few values a change in their order, as of the channels."""
    if not media.frames:
        return []
    # An odd stride moves through the rows, the columns and the channels alike.
    samples = [frame.patches.detach().flatten()[:: frame.patches.numel() // 64 | 1] for frame in media.frames]
    sizes = torch.tensor([(frame.height, frame.width) for frame in media.frames])
    sums = [row_sums(frame.patches) for frame in media.frames]
    return [media.kinds, sizes, _joined_on_host(samples).float(), _joined_on_host(sums)]


def row_sums(values: Tensor) -> Tensor:
    """Of their bits, as integers that wrap around: exact in any order, and made on their device without a copy."""
    bits = values.detach().view(_INTEGERS[values.element_size()])
    return bits.sum(-1, dtype=bits.dtype)


def frame_numbers(media: Media, marks: list[Tensor]) -> Tensor:
    """[real tokens]: 0 for text, and for a placeholder a number that it has in common only with equal frames.

    Frames are equal if all their pixels are, and all the `marks` of their placeholders. So no fork lies within a
    frame. Pixels that want a gradient each need their own, and equal no others.
    """
    frames, placeholders = media.frames, _placeholders(media)
    sums = _joined_on_host([row_sums(frame.patches) for frame in frames]).split([len(one.patches) for one in frames])
    seen: dict[object, int] = {}
    firsts = []
    for index, (frame, tokens, own) in enumerate(zip(frames, placeholders, sums, strict=True)):
        parts = (own, *(values[tokens] for values in (media.kinds, *marks)))
        key = (frame.height, frame.width, *(values.numpy().tobytes() for values in parts))
        firsts.append(index if frame.patches.requires_grad else seen.setdefault(key, index))
    # Equal sums only suggest it.
    if repeats := [index for index, first in enumerate(firsts) if first != index]:
        differ = _joined_on_host([(frames[at].patches != frames[firsts[at]].patches).any()[None] for at in repeats])
        for index in torch.tensor(repeats)[differ].tolist():
            firsts[index] = index
    numbers = (torch.tensor(firsts) + 1).repeat_interleave(torch.tensor(list(map(len, placeholders))))
    return torch.zeros_like(media.kinds).masked_scatter_(media.kinds != TEXT, numbers)


def distinct_media(media: Media, tree: PrefixTree) -> Media:
    """With the kinds of the distinct tokens, and with their frames in their order."""
    if not media.frames:
        return replace(media, kinds=media.kinds[tree.sources])
    firsts = tree.nodes[torch.stack([tokens[0] for tokens in _placeholders(media)])]
    by_token = dict(zip(firsts.tolist(), media.frames, strict=True))
    return replace(media, kinds=media.kinds[tree.sources], frames=[by_token[token] for token in sorted(by_token)])


def _placeholders(media: Media) -> tuple[Tensor, ...]:
    """Each frame's, among the real tokens."""
    tokens, sizes = (media.kinds != TEXT).nonzero()[:, 0], [len(frame.patches) for frame in media.frames]
    merged = sum(sizes) // len(tokens)
    return tokens.split([size // merged for size in sizes])


def _joined_on_host(parts: list[Tensor]) -> Tensor:
    """The images may be on the device while the videos are on the host."""
    return torch.cat([torch.cat(list(run)).cpu() for _, run in groupby(parts, lambda part: part.device)])
