"""Put rows into steps at random, but so that the replicas of one forward have about equal work."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seqshard.data.packing import Integers

_POOL_STEPS = 64
"""Rows of like cost are sought among so many steps. More would balance better, and mix less."""


@dataclass(frozen=True)
class Steps:
    """A step takes the next `rows` rows. Each of its forwards gives `batch_size` in a run to each replica."""

    rows: int
    replicas: int = 1
    batch_size: int = 1


def balanced_order(costs: Integers, steps: Steps, random: np.random.Generator) -> list[int]:
    """Which rows make up a step depends on `steps.rows` alone, so a run can resume on another mesh."""
    shuffled = random.permutation(len(costs))
    count = len(costs) // steps.rows
    whole, rest = np.split(shuffled, [count * steps.rows])
    # With one pool, every epoch would have the same steps.
    pool = max(min(_POOL_STEPS, (count + 1) // 2), 1) * steps.rows
    by_cost = whole[np.lexsort((costs[whole], np.arange(len(whole)) // pool))]
    groups = [*random.permutation(by_cost.reshape(count, steps.rows)), rest]
    return [row for group in groups for row in _dealt(group, costs, steps)]


def _dealt(step: Integers, costs: Integers, steps: Steps) -> Iterator[int]:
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


class RowOrder:
    """A sampler, with another order for each epoch."""

    def __init__(self, costs: Integers, steps: Steps, seed: int) -> None:
        self._costs, self._steps, self._seed, self._epoch = costs, steps, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._costs)

    def __iter__(self) -> Iterator[int]:
        return iter(balanced_order(self._costs, self._steps, np.random.default_rng([self._seed, self._epoch])))
