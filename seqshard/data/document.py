"""One sample, as the model will see it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqshard.data.digests import digest_of
from seqshard.errors import SampleError
from seqshard.prefixes import depth_first

if TYPE_CHECKING:
    from seqshard.data.vision.media import Medium

MOST_COPIES = 512
"""A batch has each path in full, at some 70 bytes of host memory a token. So a tree's paths may have this many times
its tokens, which takes at least as many paths."""
_PIXELS_WEIGHT = 64
"""A token of an image or video counts as so many there, since each path also has its pixels."""


@dataclass(frozen=True)
class Placed:
    """An image or video, and its tokens from the opening marker through the closing one."""

    medium: "Medium"
    start: int
    end: int

    def moved(self, tokens: int) -> "Placed":
        return Placed(self.medium, self.start + tokens, self.end + tokens)


class Fork(NamedTuple):
    """Where a path begins: with the first `depth` tokens of the path before it, and then those from `start` on."""

    start: int
    depth: int


@dataclass(frozen=True, eq=False)
class Document:
    """One sequence, or with `forks` several paths with common prefixes. Those are held once, and `len` counts so."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is to be predicted."""
    media: tuple[Placed, ...] = ()
    origin: str = ""
    """The file and line, for an error in reading `media` again."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Of a prompt, for the reward functions: "prompt", and the other columns of its record."""
    forks: tuple[Fork, ...] = ()
    notes: tuple[str, ...] = ()
    """As a conversation's. They are counted, and not stored."""
    continues: bool = False
    """As data is read: whether it is a further piece, tree or side of the same sample as the document before."""
    source: str = ""
    """Its entry in a recipe's list of training data, if that has several. It is for logs, and not stored."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.trained[1:]))

    @property
    def path_lengths(self) -> list[int]:
        return [depth + end - start for start, end, depth in self._branches()]

    @property
    def longest(self) -> int:
        """The length of the longest path, which is what a model needs positions for."""
        return max(self.path_lengths) if self.forks else len(self)

    @property
    def attention_cost(self) -> int:
        """Twice its attention scores, with a common prefix computed once."""
        return sum((depth + end - start) ** 2 - depth**2 for start, end, depth in self._branches())

    def _branches(self) -> Iterator[tuple[int, int, int]]:
        """For each path, where its own tokens start and end, and how many come before them."""
        ends = [*(fork.start for fork in self.forks), len(self)]
        return ((start, end, depth) for (start, depth), end in zip((Fork(0, 0), *self.forks), ends, strict=True))

    def paths(self) -> Iterator["Document"]:
        """Each sequence in full, as the model is given it. Every target is a target in one of them."""
        if not self.forks:
            yield self
            return
        path = replace(self, ids=self.ids[:0], trained=self.trained[:0], media=(), forks=())
        for start, end, depth in self._branches():
            own = (one for one in self.media if start <= one.start < end)
            media = [one for one in path.media if one.end <= depth]
            media += [one.moved(depth - start) for one in own]
            ids = np.concatenate([path.ids[:depth], self.ids[start:end]])
            trained = np.concatenate([np.zeros(depth, dtype=bool), self.trained[start:end]])
            yield (path := replace(path, ids=ids, trained=trained, media=tuple(media)))

    def content(self) -> NDArray[np.int32]:
        """`ids`, with each image's and video's tokens replaced by negative numbers that tell it from any other."""
        content = self.ids.copy() if self.media else self.ids
        for placed in self.media:
            digest = np.frombuffer(bytes.fromhex(digest_of(placed.medium.kind, placed.medium.shown())), np.int32)
            content[placed.start : placed.end] = np.resize(digest | -(2**31), placed.end - placed.start)
        return content

    def continued(self, tokens: Sequence[int], mask: Sequence[int] | None = None) -> "Document":
        """This prompt, and then these tokens. They alone are trained, where a `mask` is not 0."""
        ids = np.concatenate([self.ids, np.asarray(tokens, dtype=np.int32)])
        trained = np.zeros(len(ids), dtype=bool)
        trained[len(self) :] = True if mask is None else mask
        return replace(self, ids=ids, trained=trained)

    def truncated(self, length: int) -> "Document":
        """At most `length` tokens of each path. An image or video that would be cut is left out.

        Paths without a target go, unless there are no others.
        """
        if not self.forks:
            start = self._part(0, self.cut_before_media(length))
            return self._part(0, lone.start) if (lone := start._lone_image()) else start
        starts = (path.truncated(length) for path in self.paths())
        return next(trees(one for one in starts if one.target_count), next(self.paths()).truncated(length))

    def split(self, length: int) -> Iterator["Document"]:
        """Pieces of at most `length` tokens, in which each target is a target once and no image or video is cut.

        Nothing predicts a piece's first token. So where a cut comes before a target, the token before it is repeated.
        """
        if self.forks:
            yield from trees((one for path in self.paths() for one in path.split(length) if one.target_count), length)
            return
        start = 0
        while start + length < len(self):
            end = self.cut_before_media(start + length)
            while self.trained[end] and (earlier := self.cut_before_media(end - 1)) < end - 1:
                end = earlier  # that token is an image's last
            if (following := end - int(self.trained[end])) <= start:
                raise SampleError(f"it has an image or video that does not fit in data.max_length ({length:,} tokens)")
            yield self._part(start, end)
            start = following
        yield self._part(start, len(self))

    def _lone_image(self) -> Placed | None:
        """Its only image, if that has the tokens of one among several. The model would take it for a tiled one."""
        images = [placed for placed in self.media if placed.medium.kind == "image"]
        return images[0] if len(images) == 1 and images[0].medium.is_one_of_several else None

    def checked_for_lone_image(self) -> "Document":
        if any(one.medium.is_one_of_several for one in self.media) and any(map(Document._lone_image, self.paths())):
            raise SampleError(
                "a piece or path of it has only one of its images, and the model treats a single image in another way",
                remedy="Make that part a sample of its own.",
            )
        return self

    def cut_before_media(self, at: int) -> int:
        for placed in reversed(self.media):
            if placed.start - placed.medium.shares_marker < at < placed.end:
                at = placed.start - placed.medium.shares_marker  # into the one whose marker it shares
        return at

    def _part(self, start: int, end: int) -> "Document":
        part = self._slice(start, end)
        part.trained[:1] = False
        return part

    def _slice(self, start: int, end: int) -> "Document":
        media = tuple(placed.moved(-start) for placed in self.media if start <= placed.start and placed.end <= end)
        return replace(self, ids=self.ids[start:end].copy(), trained=self.trained[start:end].copy(), media=media)


def trees(paths: Iterable[Document], limit: int | None = None) -> Iterator[Document]:
    """These paths in order, as documents of at most `limit` tokens. Each holds once what a forward would share."""
    branches, size, copies = list[tuple[Document, int]](), 0, 0
    before: NDArray[np.int32] | None = None
    for path in paths:
        content = path.content()
        depth = 0 if before is None else depth_first([before, content])[1][1]
        # A target is one of a path's own tokens, even where the path before has the same.
        depth = path.cut_before_media(min(depth, int(path.trained.argmax())))
        weight = len(path) + (_PIXELS_WEIGHT - 1) * sum(placed.end - placed.start for placed in path.media)
        grown = size + len(path) - depth
        if branches and limit is not None and (grown > limit or copies + weight > MOST_COPIES * grown):
            yield _joined(branches)
            branches, size, copies, depth = [], 0, 0, 0
        branches.append((path._slice(depth, len(path)), depth))
        size, copies, before = size + len(path) - depth, copies + weight, content
    if branches:
        yield _joined(branches)


def _joined(branches: list[tuple[Document, int]]) -> Document:
    """From each path's own tokens, and how many come before them."""
    parts, depths = zip(*branches, strict=True)
    starts = list(accumulate(map(len, parts[:-1]), initial=0))
    media = (one.moved(start) for part, start in zip(parts, starts, strict=True) for one in part.media)
    ids, trained = np.concatenate([part.ids for part in parts]), np.concatenate([part.trained for part in parts])
    return replace(parts[0], ids=ids, trained=trained, media=tuple(media), forks=tuple(map(Fork, starts, depths))[1:])
