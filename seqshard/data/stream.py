"""Rows that are packed and shuffled as the data is read, with no cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from seqshard.data.document import Document
from seqshard.data.packing import ORDER_VERSION, Integers, Row, Steps, pack, shuffled_steps
from seqshard.data.prepare import CHANGES, Tally
from seqshard.data.regrouping import Outline, Regrouping

LEAST_ROWS, _LEAST_STEPS = 64, 4
_WELL_FILLED = 0.99
_WAITING_SHARE = 1 / 16
"""At most this share of a window's rows wait for being too empty. They may be of one task, which steps then lack."""


@dataclass(frozen=True)
class Window:
    """Documents are read until they have `tokens` tokens, and are then packed and shuffled among themselves."""

    tokens: int
    max_length: int
    packing: bool
    row_size: int = 1
    """Without packing, so many consecutive documents make up a row."""


Pass = Callable[[int, Tally], Iterable[Document]]
"""Reads all documents, given a seed for the order of the files."""
Arrangement = tuple[Iterable[list[int]], list[int]]
"""The documents of each row that is due, and those that wait for the next window."""


def arrange_window(
    lengths: Integers, costs: Integers, window: Window, steps: Steps, is_last: bool, random: np.random.Generator
) -> Arrangement:
    """Only full steps. The emptiest rows wait for the next window, which may fill them, and so do some at random."""
    packing = pack(lengths, window.max_length if window.packing else None, window.row_size, random)
    rows, count = random.permutation(len(packing)), len(packing)
    if not is_last:
        if window.packing:
            sizes = packing.sizes()[rows]
            emptiest = np.argsort(sizes, kind="stable")[: int(_WAITING_SHARE * count)]
            emptiest = emptiest[sizes[emptiest] < _WELL_FILLED * window.max_length]
            rows, count = np.concatenate([np.delete(rows, emptiest), rows[emptiest]]), count - len(emptiest)
        count -= count % steps.rows
    waiting = [index for row in rows[count:] for index in packing[row]]
    return shuffled_steps(replace(packing, document_costs=costs), rows[:count], steps, random), waiting


def stream_rows(
    documents: Iterable[Document],
    window: Window,
    steps: Steps,
    random: np.random.Generator,
    arrange: Callable[[Integers, Integers, Window, Steps, bool, np.random.Generator], Arrangement] = arrange_window,
) -> Iterator[Row]:
    least_rows = max(LEAST_ROWS, _LEAST_STEPS * steps.rows)
    least_tokens = max(window.tokens, least_rows * window.max_length if window.packing else 0)
    source, is_last, size = iter(documents), False, window.row_size
    held: list[Document] = []
    while not is_last:
        tokens = sum(map(len, held))
        while tokens < least_tokens or len(held) < least_rows * size or len(held) % size:
            if (document := next(source, None)) is None:
                is_last = True
                break
            held.append(document)
            tokens += len(document)
        if not held:
            return
        held = [held[run * size + at] for run in random.permutation(len(held) // size) for at in range(size)]
        lengths, costs = np.array([(len(one), one.attention_cost) for one in held]).T
        rows, waiting = arrange(lengths, costs, window, steps, is_last, random)
        for row in rows:
            yield [held[index] for index in row]
        held = [held[index] for index in waiting]


class RowStream(IterableDataset[Row]):
    """Every rank and DataLoader worker reads all of it and finds the same rows. A worker then keeps its batches."""

    def __init__(
        self,
        read: Pass,
        window: Window,
        steps: Steps,
        seed: int,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """`say` gets the tally's notes, perhaps in a worker."""
        self._read, self._window, self._steps, self._seed, self._say = read, window, steps, seed, say
        self.arrange, self.order_version = arrange_window, ORDER_VERSION
        self.regrouping: Regrouping | None = None
        self.separate_paths: str | None = None
        """If each path is to be packed as a document: the note that says why."""
        # A worker has its own copy of all else.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._changes = torch.zeros(len(CHANGES), dtype=torch.int64).share_memory_()
        self._has_forks, self._was_read_through = torch.zeros(2, dtype=torch.bool).share_memory_()

    @property
    def has_forks(self) -> bool:
        """Among the samples read so far."""
        return bool(self._has_forks)

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def changes(self) -> dict[str, int]:
        """Of the samples read so far. Another pass over them does not count them again."""
        return dict(zip(CHANGES, self._changes.tolist(), strict=True))

    def documents(self) -> Iterator[Document]:
        """A pass that fills no window, and counts nothing."""
        return iter(self._read(self._seed, Tally()))

    def _rows(self, random: np.random.Generator) -> tuple[Iterator[Row], dict[str, Tally]]:
        """With the tally that they fill for each source, by the name that its notes are to have."""
        return self._in_windows(self._read(int(random.integers(2**32)), tally := Tally()), random), {"": tally}

    def _in_windows(self, documents: Iterable[Document], random: np.random.Generator) -> Iterator[Row]:
        return stream_rows(self._as_packed(documents), self._window, self._steps, random, self.arrange)

    def _as_packed(self, documents: Iterable[Document]) -> Iterable[Document]:
        return documents if self.separate_paths is None else (path for one in documents for path in one.paths())

    def __iter__(self) -> Iterator[Row]:
        rows, tallies = self._rows(np.random.default_rng([self._seed, int(self._epoch)]))
        if self.regrouping is not None:
            rows = self.regrouping(rows, Outline.of)
        worker, forward_rows = get_worker_info(), self._steps.replicas * self._steps.batch_size
        is_first, said = worker is None or worker.id == 0, set[str]()
        for at, row in enumerate(rows):
            if any(tally.forks for tally in tallies.values()):
                self._has_forks.fill_(True)
            if is_first:
                counts = [sum(getattr(tally, key) for tally in tallies.values()) for key in CHANGES]
                self._changes.clamp_(min=torch.tensor(counts))
                self._say_new_notes(tallies, said)
            # The DataLoader takes a batch from each worker in turn.
            if worker is None or at // forward_rows % worker.num_workers == worker.id:
                yield row
        if is_first:
            self._was_read_through.fill_(True)

    def _say_new_notes(self, tallies: dict[str, Tally], said: set[str]) -> None:
        """Each when it is first met, since a run may never reach the stream's end."""
        notes = {
            name + kind: f"Streamed so far{name and f' from {name}'}: {note}"
            for name, tally in tallies.items()
            for kind, note in tally.notes_by_kind().items()
        }
        if self.separate_paths is not None and any(tally.forks for tally in tallies.values()):
            notes[self.separate_paths] = self.separate_paths
        for kind in (kind for kind in notes if kind not in said):
            said.add(kind)
            self._tell(notes[kind])

    def _tell(self, note: str) -> None:
        """In the first epoch, and from one worker."""
        worker = get_worker_info()
        if self._say is not None and not self._was_read_through and (worker is None or worker.id == 0):
            self._say(note)
