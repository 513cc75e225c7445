"""Draw samples from several sources in given shares, and pack them in the order in which they were drawn.

Each source is read in passes without end, at a pace that its share sets. So every stretch of the mix has the shares,
and no sample comes again before all others of its source have come. `datasets.interleave_datasets` draws at random
and repeats a source in one order, and packing by a shuffle would put a sample's repeats side by side.
"""

import heapq
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby, islice, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from seqshard.data.dataset import Documents, StoredRows
from seqshard.data.document import Document
from seqshard.data.packing import Integers, Packing, Row, RowSampler, Steps, balanced_steps
from seqshard.data.prepare import Tally
from seqshard.data.regrouping import Regrouping
from seqshard.data.stream import LEAST_ROWS, Pass, RowStream, Window

_PARTS = 4
"""A pass shuffles only within so many parts of a source, which keeps a sample's repeats most of a pass apart."""
_OPEN_ROWS = 64
"""A document may fill a gap in one of so many latest rows."""
_FOR_PARTS, _FOR_PASSES, _FOR_FILES = 1, 2, 3
"""With the seed, each gives random numbers of its own."""


class _Block(NamedTuple):
    """Documents that are shuffled among themselves: those of a stored source, or of a stream's buffer."""

    number: int
    """Its place in a pass."""
    members: Sequence[Any]
    lengths: Integers
    samples: int


class _Draw(NamedTuple):
    time: float
    """In samples of the mix."""
    source: int
    starts_part: bool
    members: Sequence[Any]
    """A document, or the sides of a pair."""
    length: int


@dataclass(frozen=True)
class Mix:
    shares: Sequence[float]
    """Of the samples drawn."""
    seed: int
    max_length: int | None
    """None if documents are not packed."""
    row_size: int = 1

    def draws(self, sources: Sequence[Iterable[_Block]]) -> Iterator[_Draw]:
        return heapq.merge(*(self._draws_of(source, blocks) for source, blocks in enumerate(sources)))

    def _draws_of(self, source: int, blocks: Iterable[_Block]) -> Iterator[_Draw]:
        """The pieces and paths of a sample are spread over its block, and together take the time of one sample."""
        random, before, size = np.random.default_rng([self.seed, _FOR_PASSES, source]), 0, self.row_size
        for number, members, lengths, samples in blocks:
            count = len(members) // size
            order = np.random.default_rng([self.seed, _FOR_PARTS, source, number]).permutation(count)
            places = np.arange(count) + random.uniform(0.001, 0.999, count)  # so that rounding moves none over an edge
            times, parts = (before + places * samples / count) / self.shares[source], min(_PARTS, count)
            for part, part_times in zip(np.array_split(order, parts), np.array_split(times, parts), strict=True):
                firsts = random.permutation(part) * size
                shuffled = zip(part_times.data, firsts.data, lengths[firsts].data, strict=True)
                for at, (time, first, length) in enumerate(shuffled):
                    yield _Draw(time, source, at == 0, members[first : first + size], length)
            before += samples

    def rows(self, draws: Iterable[_Draw]) -> Iterator[list[Any]]:
        return (list(draw.members) for draw in draws) if self.max_length is None else _packed(draws, self.max_length)


def _packed(draws: Iterable[_Draw], max_length: int) -> Iterator[list[Any]]:
    """Best fit among the latest rows, but never in one that is older than the start of the document's part."""
    rows, rooms, closed = deque[list[Any]](), deque[int](), 0
    by_room: list[tuple[int, int]] = []
    oldest: dict[int, int] = {}
    for _, source, starts_part, members, length in draws:
        if starts_part:
            oldest[source] = closed + len(rows) - 1
        at, least = bisect_left(by_room, (length,)), oldest.get(source, 0)
        while at < len(by_room) and by_room[at][1] < least:
            at += 1
        if at < len(by_room):
            room, row = by_room.pop(at)
        else:
            room, row = max_length, closed + len(rows)
            rows.append([])
            rooms.append(room)
        rows[row - closed].extend(members)
        rooms[row - closed] = room - length
        insort(by_room, (room - length, row))
        if len(rows) > _OPEN_ROWS:
            del by_room[bisect_left(by_room, (rooms.popleft(), closed))]
            closed += 1
            yield rows.popleft()
    yield from rows


def epoch_samples(samples: Sequence[int], shares: Sequence[float]) -> float:
    """So many are drawn until each source has been read through, as in `datasets`' all_exhausted."""
    return max(count / share for count, share in zip(samples, shares, strict=True))


@dataclass(frozen=True, eq=False)
class StoredMix:
    mix: Mix
    lengths: Integers
    edges: Integers
    """Where each source starts in `lengths`, and where the last one ends."""
    samples: Sequence[int]

    def rounds(self) -> Iterator[Iterator[list[int]]]:
        """Without end, the rows of `epoch_samples` samples each."""
        spans, period = pairwise(self.edges.tolist()), epoch_samples(self.samples, self.mix.shares)
        sources = [
            repeat(_Block(0, range(start, end), self.lengths[start:end], samples))
            for (start, end), samples in zip(spans, self.samples, strict=True)
        ]
        return (self.mix.rows(draws) for _, draws in groupby(self.mix.draws(sources), lambda draw: draw.time // period))

    def first_packing(self, costs: Integers | None = None) -> Packing:
        sizes: list[int] = [0]

        def noted(row: list[int]) -> list[int]:
            sizes.append(len(row))
            return row

        members = np.fromiter(chain.from_iterable(map(noted, next(self.rounds()))), np.int64)
        return Packing(self.lengths, members, np.cumsum(sizes), self.mix.max_length, costs)


@dataclass(frozen=True)
class MixedRows(StoredRows):
    """`packing` is the first epoch. Each later one has as many rows, and goes on where the one before ended."""

    stored: StoredMix

    @classmethod
    def of(cls, documents: Documents, stored: StoredMix) -> "MixedRows":
        return cls(documents, stored.first_packing(documents.attention_costs()), stored)

    def with_separate_paths(self) -> "MixedRows":
        documents, old = self.documents, self.stored
        stored = StoredMix(old.mix, documents.path_lengths, documents.path_edges[old.edges], old.samples)
        return _MixedPaths(documents, stored.first_packing(), stored)

    def order(self, steps: Steps, seed: int, regrouping: Regrouping | None = None) -> RowSampler:
        """`seed` is the mix's own."""
        epochs, costs = _Epochs(self.stored, len(self)), self.packing.costs_of_documents()

        def arrange(epoch: int) -> Iterator[list[int]]:
            rows = balanced_steps(epochs.rows(epoch), lambda row: int(costs[row].sum()), steps)
            return rows if regrouping is None else regrouping(rows, self.documents.outline_reader())

        return RowSampler(arrange, len(self))


class _MixedPaths(MixedRows):
    def _member(self, index: int) -> Document:
        return self.documents.path(index)


@dataclass
class _Epochs:
    stored: StoredMix
    length: int
    _next: dict[int, Iterator[list[int]]] = field(default_factory=dict)
    """What follows the epoch that ended last, so that only a resumed run packs the earlier ones again."""

    def rows(self, epoch: int) -> Iterator[list[int]]:
        endless = self._next.pop(epoch, None)
        endless = endless or islice(chain.from_iterable(self.stored.rounds()), epoch * self.length, None)
        yield from islice(endless, self.length - 1)
        last, self._next = next(endless), {epoch + 1: endless}  # a reader need not ask for more than that
        yield last


class MixedStream(RowStream):
    """With shares it has no end, and each source is shuffled in a buffer of its own. Without, each is read once."""

    def __init__(
        self,
        reads: dict[str, Pass],
        shares: Sequence[float] | None,
        window: Window,
        steps: Steps,
        seed: int,
        say: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(_InTurn(list(reads.values())), window, steps, seed, say)
        self._reads, self._shares = reads, shares

    def _rows(self, random: np.random.Generator) -> tuple[Iterator[Row], dict[str, Tally]]:
        tallies = {name: Tally() for name in self._reads}
        if self._shares is None:
            order, seed = random.permutation(list(tallies)).tolist(), int(random.integers(2**32))
            documents = chain.from_iterable(self._first_pass(name, seed, tallies[name]) for name in order)
            return self._in_windows(documents, random), tallies
        window = self._window
        mix = Mix(self._shares, self._seed, window.max_length if window.packing else None, window.row_size)
        seed = int(np.random.default_rng([self._seed, _FOR_FILES]).integers(2**32))
        rows = mix.rows(mix.draws([self._passes(name, seed, tally) for name, tally in tallies.items()]))
        return balanced_steps(rows, lambda row: sum(one.attention_cost for one in row), self._steps), tallies

    def _first_pass(self, name: str, seed: int, tally: Tally) -> Iterator[Document]:
        samples = 0
        for document in self._reads[name](seed, tally):
            samples += not document.continues
            yield document
        self._tell(f"{name}: read to its end, after {samples:,} samples and {tally.tokens:,} tokens")

    def _passes(self, name: str, seed: int, tally: Tally) -> Iterator[_Block]:
        """Each has the same blocks, so that a sample's repeats stay apart. A source that fits in one is read once."""
        for block in self._blocks(self._first_pass(name, seed, tally)):
            yield block
        while True:
            yield from self._blocks(self._reads[name](seed, Tally())) if block.number else [block]

    def _blocks(self, documents: Iterable[Document]) -> Iterator[_Block]:
        held, number, samples, tokens = list[Document](), 0, 0, 0
        for document in documents:
            if not document.continues and samples >= LEAST_ROWS and tokens >= self._block_tokens:
                yield _Block(number, held, np.array(list(map(len, held))), samples)
                held, number, samples, tokens = [], number + 1, 0, 0
            held += self._as_packed([document])
            samples, tokens = samples + (not document.continues), tokens + len(document)
        yield _Block(number, held, np.array(list(map(len, held))), samples)

    @cached_property
    def _block_tokens(self) -> int:
        window = self._window
        return max(window.tokens, LEAST_ROWS * window.max_length * window.packing) // len(self._reads)


@dataclass(frozen=True)
class _InTurn:
    """A pass whose start has documents of every source, for those who look only at that."""

    reads: list[Pass]

    def __call__(self, seed: int, tally: Tally) -> Iterator[Document]:
        waiting = deque(iter(read(seed, tally)) for read in self.reads)
        while waiting:
            if (document := next(documents := waiting.popleft(), None)) is not None:
                waiting.append(documents)
                yield document
