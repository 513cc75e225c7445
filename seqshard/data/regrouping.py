"""Regroup a step's packed documents, so that those with a common prefix share a micro-batch, where it counts once.

The step keeps its documents and its number of forwards. So the loss and a checkpoint's place in the data do not depend
on this, nor on the mesh or on `share_prefixes`. Forwards that are no longer needed are left empty.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from seqshard.data.document import Document
from seqshard.data.packing import Integers, Steps, best_fit
from seqshard.prefixes import LEAST_SAVING, depth_first

_FORWARD_COST = 0.1
"""What a forward costs beside its tokens, in kernel launches and gathered weights, as a share of a full one."""
_LEAST_GAIN = 0.04
"""For less, the rows stay as they are, which are also balanced by attention's FLOPs."""
_BISECTIONS = 7

Member = TypeVar("Member")
Batch = list[int]
"""One replica's documents in one forward, by their places in the depth-first order."""


class Outline(NamedTuple):
    """A document moves as a whole, and is known to share with others only what its first path does."""

    first_path: np.ndarray
    """As `Document.content` gives it."""
    distinct: int
    real: int
    """The tokens of all its paths."""

    @classmethod
    def of(cls, document: Document) -> "Outline":
        lengths = document.path_lengths
        return cls(document.content()[: lengths[0]], len(document), sum(lengths))


@dataclass(frozen=True)
class Regrouping:
    """Only for forwards that share prefixes: any other would compute more tokens than its rows have room for."""

    steps: Steps
    max_length: int
    stages: int = 1

    def __call__(self, rows: Iterable[list[Member]], outline: Callable[[Member], Outline]) -> Iterator[list[Member]]:
        """A micro-batch's rows are collated as one, so its first row gets all its documents, and the others none."""
        source = iter(rows)
        while step := list(islice(source, self.steps.rows)):
            yield from self._regroup(step, outline) if len(step) > self.steps.batch_size else step

    @property
    def _capacity(self) -> int:
        return self.steps.batch_size * self.max_length

    def _regroup(self, rows: list[list[Member]], outline: Callable[[Member], Outline]) -> list[list[Member]]:
        members, size, replicas = list(chain(*rows)), self.steps.batch_size, self.steps.replicas
        sequences, distinct, real = zip(*map(outline, members), strict=True)
        order, shared = np.array(depth_first(sequences)).T
        tree = _Tree(np.array(distinct)[order], np.array(real)[order], shared)
        if shared.sum() < LEAST_SAVING * tree.lengths.sum():
            return rows
        places, edges = np.argsort(order), np.cumsum([0, *map(len, rows)])
        given = [places[start:stop].tolist() for start, stop in pairwise([*edges[:-1:size], edges[-1]])]
        forwards = self._forwards(len(given))
        if (batches := self._faster(tree, forwards, (1 - _LEAST_GAIN) * self._time(tree, given))) is None:
            return rows
        # The empty forwards come first, as the last one reduces the gradients and so cannot be skipped.
        batches += [[]] * (forwards * replicas - len(batches))
        firsts = ([members[index] for index in np.sort(order[batch])] for batch in reversed(batches))
        return [row for first in firsts for row in (first, *([] for _ in range(size - 1)))]

    def _faster(self, tree: "_Tree", forwards: int, time: float) -> list[Batch] | None:
        """The fastest batches found for so many forwards, the largest first, if they take less than `time`."""
        distinct, replicas = int(tree.lengths.sum() - tree.shared.sum()), self.steps.replicas
        fewest = self._forwards(-(-distinct // self._capacity))
        if distinct / replicas + fewest * _FORWARD_COST * self._capacity >= time:
            return None
        plans = [tree.batches(self._capacity)]
        if (fewest := self._forwards(len(plans[0]))) > forwards:
            return None
        # Smaller batches may repeat a prefix, but give work to replicas and stages that would wait.
        for count in sorted({fewest, forwards}) if self.stages > 1 else [fewest] * (replicas > 1):
            plans += self._smaller(tree, count * replicas)
        best = min(plans, key=lambda batches: self._time(tree, batches))
        return best if self._time(tree, best) < time else None

    def _smaller(self, tree: "_Tree", count: int) -> Iterator[list[Batch]]:
        """At most `count` batches each time, under ever lower limits."""
        low, high = int(tree.lengths.max()), min(self._capacity, int(tree.lengths.sum() - tree.shared.sum()))
        for _ in range(_BISECTIONS):
            if len(batches := tree.batches(limit := (low + high) // 2)) <= count:
                high = limit
                yield batches
            else:
                low = limit

    def _forwards(self, batches: int) -> int:
        return -(-batches // self.steps.replicas)

    def _time(self, tree: "_Tree", batches: list[Batch]) -> float:
        """In tokens. A forward waits for its slowest replica, and a pipeline must fill."""
        sizes, replicas = list(map(tree.computed, batches)), self.steps.replicas
        times = [max(sizes[at : at + replicas]) for at in range(0, len(sizes), replicas)]
        return sum(times) + (self.stages - 1) * max(times) + len(times) * _FORWARD_COST * self._capacity


class _Part(NamedTuple):
    """Documents that will be in one batch."""

    distinct: int
    places: Batch


@dataclass(frozen=True, eq=False)
class _Tree:
    """A step's documents in depth-first order."""

    lengths: Integers
    real: Integers
    """More than `lengths` where a document has forks."""
    shared: Integers
    """With the document before."""

    def computed(self, batch: Batch) -> int:
        """The tokens that a forward of these documents computes, or with forks at most so many."""
        places = np.sort(batch)
        real = int(self.real[places].sum())
        saved = real - int(self.lengths[places].sum())
        saved += int(np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1).sum())
        return real if saved < LEAST_SAVING * real else real - saved

    def batches(self, limit: int) -> list[Batch]:
        """Each computes at most `limit` tokens. The largest comes first."""
        batches, overfull = list[Batch](), list[_Part]()
        for _, places in self._parts(limit):
            if self.computed(places) <= limit:
                batches.append(places)
            else:  # it saves too little for its forward to share anything
                overfull += [_Part(int(self.real[place]), [place]) for place in places]
        batches += [part.places for part in _join(overfull, 0, limit)] if overfull else []
        return sorted(batches, key=self.computed, reverse=True)

    def _parts(self, limit: int) -> list[_Part]:
        """Packed at each fork from the leaves up, so that the longer a prefix is, the less often it is repeated."""
        forks: list[tuple[int, list[_Part]]] = [(0, [])]
        for place, (length, next_depth) in enumerate(zip(self.lengths, [*self.shared[1:], 0], strict=True)):
            parts = [_Part(int(length), [place])]
            while forks[-1][0] > next_depth:
                depth, earlier = forks.pop()
                parts = _join(earlier + parts, depth, limit)
            if forks[-1][0] < next_depth:
                forks.append((int(next_depth), []))
            forks[-1][1].extend(parts)
        return _join(forks[0][1], 0, limit)


def _join(parts: list[_Part], depth: int, limit: int) -> list[_Part]:
    """Best fit, longest first, of parts that have their first `depth` tokens in common."""
    own = [part.distinct - depth for part in parts]
    groups: Iterable[Iterable[int]] = [range(len(parts))]
    if depth + sum(own) > limit:
        packing = best_fit(lengths := np.array(own), limit - depth, np.argsort(-lengths, kind="stable"))
        groups = [packing[row] for row in range(len(packing))]
    return [
        _Part(depth + sum(own[at] for at in group), [place for at in group for place in parts[at].places])
        for group in groups
    ]
