"""A plain shuffle decides which rows make up a step. Only within it are they arranged to balance the replicas."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from seqshard.data.packing import Integers, Packing

ORDER_VERSION = 2
"""Of the rules by which a seed packs and orders the data. A checkpoint's place in the data holds only under its own."""


@dataclass(frozen=True)
class Steps:
    """A step takes the next `rows` rows. Each of its forwards gives `batch_size` in a run to each replica."""

    rows: int
    replicas: int = 1
    batch_size: int = 1


def shuffled_steps(packing: Packing, rows: Integers, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
    """The documents of each of `rows`. Steps depend on `steps.rows` alone, so a run can resume on another mesh."""
    shuffled = random.permutation(rows)
    return balanced(packing, (shuffled[at : at + steps.rows] for at in range(0, len(rows), steps.rows)), steps)


def balanced(packing: Packing, groups: Iterable[Integers], steps: Steps) -> Iterator[list[int]]:
    """The documents of each row. Each of `groups` has the rows of one step."""
    costs = packing.costs()
    return (packing[row] for step in groups for row in _balance_step(step, costs, steps))


def _balance_step(step: Integers, costs: Integers, steps: Steps) -> Iterator[int]:
    """Rows of like cost share a forward. In it, the dearest row that is left goes to the least loaded replica."""
    rows, size = step[np.argsort(-costs[step], kind="stable")].tolist(), steps.replicas * steps.batch_size
    if steps.replicas == 1 or steps.batch_size == 1:
        yield from rows
        return
    for forward in (rows[at : at + size] for at in range(0, len(rows), size)):
        places = [min(steps.batch_size, len(forward) - at) for at in range(0, len(forward), steps.batch_size)]
        hands: list[list[int]] = [[] for _ in places]
        loads = [(0, replica) for replica in range(len(places))]
        for row in forward:
            load, replica = heapq.heappop(loads)
            hands[replica].append(row)
            if len(hands[replica]) < places[replica]:
                heapq.heappush(loads, (load + int(costs[row]), replica))
        yield from (row for hand in hands for row in hand)


@dataclass
class RowSampler:
    """A sampler that gives the documents of each row, and arranges them anew for each epoch."""

    arrange: Callable[[np.random.Generator], Iterator[list[int]]]
    rows: int
    seed: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[list[int]]:
        return self.arrange(np.random.default_rng([self.seed, self.epoch]))
