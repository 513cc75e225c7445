"""Which sequences begin alike, and for how long. The layout and the trainers' batching follow this one rule."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

SHORTEST_PREFIX = 16
"""Sequences that part sooner share nothing. Any others share all that they have in common."""
LEAST_SAVING = 0.04
"""A batch that would save a smaller share of its tokens shares nothing, as forks cost kernel calls of their own."""


def alike_groups(sequences: Sequence[np.ndarray]) -> list[list[int]]:
    """The indices of the sequences that share a prefix, in the order of each group's first. A group may be of one."""
    groups: dict[bytes | int, list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        groups[sequence[:SHORTEST_PREFIX].tobytes() if len(sequence) >= SHORTEST_PREFIX else index].append(index)
    return list(groups.values())


def depth_first(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """The order in which a walk of their prefix tree meets them: each one's index, and how many tokens it shares with
    the one before. No earlier one shares more with it.

    A sequence is [tokens], or [tokens, marks] if equal tokens must agree in several things. All have one dtype.
    """
    walk = []
    for group in alike_groups(sequences):
        if len(group) > 1:
            group.sort(key=lambda index: sequences[index].tobytes())
        walk.append((group[0], 0))
        walk += [(index, _common_length(sequences[before], sequences[index])) for before, index in pairwise(group)]
    return walk


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    place = int(differs.argmax())
    return place * length // len(differs) if differs[place] else length
