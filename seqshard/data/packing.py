"""Pack documents into rows, order the rows into steps, and collate them into batches.

A plain shuffle decides which rows make up a step. Only within a step are they arranged, to balance the attention FLOPs
of the data-parallel replicas.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqshard.data.document import Document

ORDER_VERSION = 2
"""Of the rules by which a seed packs and orders the data. A checkpoint's place in the data holds only under its own."""
_REPACKING_TRIES = 16
Row = list[Document]
Integers = NDArray[np.int64]
AnyRow = TypeVar("AnyRow")


@dataclass(frozen=True, eq=False)
class Packing:
    """Which documents make up each row, from their lengths alone."""

    lengths: Integers
    members: Integers
    """Indices of documents, row after row."""
    edges: Integers
    """Where each row starts in `members`, and where the last one ends."""
    max_length: int | None = None
    """None if documents are not packed."""
    document_costs: Integers | None = None
    """Each one's `attention_cost`. None stands for the squares of `lengths`, as without forks."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, row: int) -> list[int]:
        return self.members[self.edges[row] : self.edges[row + 1]].tolist()

    def sizes(self) -> Integers:
        return np.add.reduceat(self.lengths[self.members], self.edges[:-1])

    def costs(self) -> Integers:
        """Attention's work for each row. A document attends only to itself."""
        return np.add.reduceat(self.costs_of_documents()[self.members], self.edges[:-1])

    def costs_of_documents(self) -> Integers:
        return self.lengths**2 if self.document_costs is None else self.document_costs


def pack(
    lengths: Integers, max_length: int | None, row_size: int = 1, random: np.random.Generator | None = None
) -> Packing:
    """Best fit in a shuffled order. Longest first would fill a row with documents of like length, so of one task.

    Without `max_length`, every `row_size` consecutive documents get a row of its own. Without `random`, the seed is 0.
    """
    if max_length is None:
        return Packing(lengths, np.arange(len(lengths)), np.arange(0, len(lengths) + 1, row_size))
    order = (random or np.random.default_rng(0)).permutation(len(lengths))
    # Those that take over half a row cannot share one with each other. They go first, so that others fill their gaps.
    return best_fit(lengths, max_length, order[np.argsort(2 * lengths[order] <= max_length, kind="stable")])


def repack(packing: Packing, random: np.random.Generator) -> Packing:
    """The same documents in other rows, but in as many, because every epoch has the same number of steps.

    If no shuffle fits into so few, the rows stay as they are.
    """
    for _ in range(_REPACKING_TRIES if packing.max_length else 0):
        other = pack(packing.lengths, packing.max_length, random=random)
        if (spare := len(packing) - len(other)) >= 0:
            cuts = random.choice(np.setdiff1d(np.arange(len(other.members)), other.edges), spare, replace=False)
            return replace(packing, members=other.members, edges=np.union1d(other.edges, cuts))
    return packing


def best_fit(lengths: Integers, max_length: int, order: Integers) -> Packing:
    """In this order, each document goes uncut into the fullest row that has room for it."""
    row_of, row_count = np.empty_like(order), 0
    # Rows are kept by their free room, so the work for a document does not grow with their number.
    rooms: list[int] = []
    rows_with: dict[int, list[int]] = {}
    for at, length in enumerate(map(int, lengths[order])):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room, row, row_count = max_length, row_count, row_count + 1
        else:
            row = rows_with[room := rooms[place]].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[place]
        row_of[at] = row
        if room := room - length:
            if room not in rows_with:
                insort(rooms, room)
            rows_with.setdefault(room, []).append(row)
    edges = np.concatenate([[0], np.bincount(row_of).cumsum()])
    return Packing(lengths, order[np.argsort(row_of, kind="stable")], edges, max_length)


def collate_rows(rows: Sequence[Row]) -> dict[str, Tensor]:
    """All rows as one, with no padding. `position_ids` restart at each path of each document."""
    documents = [path for row in rows for document in row for path in document.paths()]
    # An agent trace's paths have millions of tokens, so each column is written once.
    ids = np.concatenate([document.ids for document in documents], dtype=np.int64)
    trained = np.concatenate([document.trained for document in documents])
    positions = np.arange(max(map(len, documents)), dtype=np.int64)
    columns = {
        "input_ids": ids,
        "labels": np.where(trained, ids, -100),
        "position_ids": np.concatenate([positions[: len(document)] for document in documents]),
    }
    return {name: torch.from_numpy(values)[None] for name, values in columns.items()}


@dataclass(frozen=True)
class Steps:
    """A step takes the next `rows` rows. Each micro-batch gives `batch_size` consecutive rows to each replica."""

    rows: int
    replicas: int = 1
    batch_size: int = 1


@dataclass
class RowSampler:
    """A sampler that gives the documents of each row, and arranges them anew for each epoch."""

    arrange: Callable[[int], Iterator[list[int]]]
    rows: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[list[int]]:
        return self.arrange(self.epoch)


def shuffled_steps(packing: Packing, rows: Integers, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
    """The documents of each of `rows`. Steps depend on `steps.rows` alone, so a run can resume on another mesh."""
    shuffled = random.permutation(rows)
    return balanced(packing, (shuffled[at : at + steps.rows] for at in range(0, len(rows), steps.rows)), steps)


def balanced(packing: Packing, groups: Iterable[Integers], steps: Steps) -> Iterator[list[int]]:
    """The documents of each row. Each of `groups` has the rows of one step."""
    costs = packing.costs()
    return (packing[row] for step in groups for row in _balance_step(step, costs, steps))


def balanced_steps(rows: Iterable[AnyRow], cost: Callable[[AnyRow], int], steps: Steps) -> Iterator[AnyRow]:
    """For rows that are in order already. Each stays in its step."""
    source = iter(rows)
    while step := list(islice(source, steps.rows)):
        yield from (step[at] for at in _balance_step(np.arange(len(step)), np.array(list(map(cost, step))), steps))


def _balance_step(step: Integers, costs: Integers, steps: Steps) -> Iterator[int]:
    """Rows of like cost share a micro-batch. In it, the costliest row that is left goes to the least loaded replica."""
    rows, size = step[np.argsort(-costs[step], kind="stable")].tolist(), steps.replicas * steps.batch_size
    if steps.replicas == 1 or steps.batch_size == 1:
        yield from rows
        return
    for forward in (rows[at : at + size] for at in range(0, len(rows), size)):
        places = [min(steps.batch_size, len(forward) - at) for at in range(0, len(forward), steps.batch_size)]
        assigned: list[list[int]] = [[] for _ in places]
        loads = [(0, replica) for replica in range(len(places))]
        for row in forward:
            load, replica = heapq.heappop(loads)
            assigned[replica].append(row)
            if len(assigned[replica]) < places[replica]:
                heapq.heappush(loads, (load + int(costs[row]), replica))
        yield from (row for share in assigned for row in share)
