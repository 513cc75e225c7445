"""Tell images apart by their pixels: so that ranks can compare their batches, and a shared image is encoded once."""

from dataclasses import replace
from itertools import groupby

import torch
import xxhash
from torch import Tensor

from seqshard.patches.vision.encoder import Item, raw_bytes
from seqshard.patches.vision.media import NO_ROW, Media

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def media_marks(media: Media) -> list[Tensor]:
    """Each row's sum shows a change in any pixel, and a few values a change in their order, as of the channels."""
    if not media.items:
        return []
    described = [item.outline for item in media.items], [origin.settings for origin in media.homes]
    outlines = xxhash.xxh3_64_intdigest(repr(described).encode()) % 2**63
    marks, held = [media.kinds, torch.tensor([outlines])], [one for item in media.items for one in _in_memory(item)]
    if not held:
        return marks
    # An odd stride moves through the rows, the columns and the channels alike.
    samples = [pixels.detach().flatten()[:: pixels.numel() // 64 | 1].float() for pixels in held]
    return [*marks, _joined_on_host(samples), _joined_on_host([row_sums(pixels).flatten() for pixels in held])]


def row_sums(values: Tensor) -> Tensor:
    """Of their bits, as integers that wrap around: exact in any order, and made on their device without a copy."""
    bits = values.detach().view(_INTEGERS[values.element_size()])
    return bits.sum(-1, dtype=bits.dtype)


def digest_of_item(item: Item) -> bytes:
    """Of all its values. Files that are not decoded are known by their content."""
    digest = xxhash.xxh3_128(repr((item.outline, item.origin.settings)).encode())
    for pixels in _in_memory(item):
        digest.update(raw_bytes(pixels))
    return digest.digest()


def without_copies(media: Media, *, reads_pixels: bool) -> Media:
    """Equal items take the first one's rows. Without `reads_pixels`, only those of equal files are found.

    Pixels that want a gradient each need their own, and equal no others.
    """
    items = media.items
    compared = [at for at, item in enumerate(items) if item.is_unread or (reads_pixels and not item.needs_gradient)]
    sums = [row_sums(pixels).flatten() for at in compared for pixels in _in_memory(items[at])]
    on_host = iter(_joined_on_host(sums).split(list(map(len, sums))) if sums else ())
    firsts, seen = list(range(len(items))), dict[object, int]()
    for at in compared:
        key = items[at].outline, *(next(on_host).numpy().tobytes() for _ in _in_memory(items[at]))
        firsts[at] = seen.setdefault(key, at)
    # Equal sums only suggest it.
    pairs = [
        (at, (own != other).any()[None])
        for at, first in enumerate(firsts)
        for own, other in zip(_in_memory(items[at]), _in_memory(items[first]), strict=True)
        if first != at
    ]
    for (at, _), differs in zip(
        pairs, _joined_on_host([one for _, one in pairs]).tolist() if pairs else (), strict=True
    ):
        firsts[at] = at if differs else firsts[at]
    if all(first == at for at, first in enumerate(firsts)):
        return media
    shifts = media.edges[firsts] - media.edges[:-1]
    rows = torch.where(media.rows == NO_ROW, NO_ROW, media.rows + shifts[media.item_numbers(media.rows)])
    return replace(media, rows=rows)


def block_numbers(blocks: Tensor, marks: list[Tensor]) -> Tensor:
    """[real tokens]: 0, or in a block a number that it has in common only with equal blocks. So none is forked."""
    numbers, seen = torch.zeros(len(marks[0]), dtype=torch.long, device="cpu"), dict[object, int]()
    for start, stop in blocks.tolist():
        key = tuple(values[start:stop].numpy().tobytes() for values in marks)
        numbers[start:stop] = seen.setdefault(key, len(seen) + 1)
    return numbers


def _in_memory(item: Item) -> list[Tensor]:
    return [pixels for pixels in item.pixels if isinstance(pixels, Tensor)]


def _joined_on_host(parts: list[Tensor]) -> Tensor:
    """The images may be on the device while the videos are on the host."""
    return torch.cat([torch.cat(list(run)).cpu() for _, run in groupby(parts, lambda part: part.device)])
