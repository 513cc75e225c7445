"""Cut a step's responses into forwards that keep each group together, so that its prompt is computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice, repeat
from typing import Protocol, TypeVar

import numpy as np

from seqshard.prefixes import LEAST_SAVING, depth_first

Item = TypeVar("Item")


class Tokens(Protocol):
    """A document, or a response with its prompt."""

    def __len__(self) -> int: ...

    def content(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Batching:
    """What one forward of a replica may hold. A group is the `group_size` responses to one prompt."""

    group_size: int
    groups: int
    samples: int | None = None
    """A response counts by the share of its tokens that is computed, so this many of the longest bound the tokens."""
    tokens: int | None = None
    """Those that are computed. A longer response goes alone."""

    def sizes(self, documents: Sequence[Tokens], shares_prefixes: bool, is_kept: Sequence[bool] = ()) -> list[int]:
        """How many of the `documents` go into each forward, in their order. Only a group that fits in none is split.

        With `is_kept`, the others go into none.
        """
        forwards: list[list[Tokens]] = []
        for start in range(0, len(documents), self.group_size):
            part = slice(start, start + self.group_size)
            if not (group := list(compress(documents[part], is_kept[part] or repeat(True)))):
                continue
            if forwards and self._fits(forwards[-1] + group, shares_prefixes):
                forwards[-1] += group
            elif self._fits(group, shares_prefixes):
                forwards.append(group)
            else:
                forwards.append(group[:1])
                for document in group[1:]:
                    if self._fits([*forwards[-1], document], shares_prefixes):
                        forwards[-1].append(document)
                    else:
                        forwards.append([document])
        return list(map(len, forwards))

    def _fits(self, documents: list[Tokens], shares_prefixes: bool) -> bool:
        if len(documents) > self.groups * self.group_size:
            return False
        if self.samples is None and self.tokens is None:
            return True
        lengths = np.array(list(map(len, documents)))
        computed = lengths - _shared_lengths(documents) if shares_prefixes else lengths
        if (lengths - computed).sum() < LEAST_SAVING * lengths.sum():
            computed = lengths
        samples = (computed / lengths.clip(min=1)).sum()
        return samples <= (self.samples or math.inf) and computed.sum() <= (self.tokens or math.inf)


def in_forwards(items: Sequence[Item], sizes: list[int], count: int) -> list[list[Item]]:
    """`count` is the most forwards that any replica needs. The others end with empty ones, to stay in step."""
    source = iter(items)
    return [list(islice(source, size)) for size in sizes + [0] * (count - len(sizes))]


def _shared_lengths(documents: list[Tokens]) -> np.ndarray:
    """How many tokens each takes from another."""
    return np.array([length for _, length in sorted(depth_first([document.content() for document in documents]))])
