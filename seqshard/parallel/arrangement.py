"""Choose each rank's tokens so that most documents are inside one shard, and attention's work is balanced.

The documents of a prefix tree that have one root count as one document here. Ranks must reach the same result on any
machine, so all sums are of integers, and floats are only multiplied or divided, which IEEE 754 rounds one way.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from seqshard.parallel.branches import Branches
from seqshard.parallel.ranges import Ranges, merged
from seqshard.parallel.scores import Scores
from seqshard.parallel.shard_packing import Packing
from seqshard.parallel.zigzag import zigzag

Freedom = Literal["none", "order", "zigzag"]
"""What the mixers allow: contiguous shards of the batch as given, or of its documents in any order, or any shards."""

TOLERANCE = 0.015
"""Of a rank's mean scores. To spare a cut, the first ranks together may have so many too many or too few."""


class Arrangement(NamedTuple):
    order: list[int] | None
    """Of the documents, if it is not the batch's."""
    shards: list[Ranges]
    """Each rank's tokens, counted in that order."""


def contiguous(sizes: Sequence[int]) -> list[Ranges]:
    return [(range(*pair),) for pair in pairwise([0, *accumulate(sizes)])]


def arrange(paths: Branches, sizes: Sequence[int], freedom: Freedom) -> Arrangement:
    """Rank `r` gets `sizes[r]` tokens. Zigzag shards serve only where contiguous ones stay unbalanced."""
    as_given = Arrangement(None, contiguous(sizes))
    if freedom == "none" or len(sizes) == 1:
        return as_given
    scores, edges = Scores(paths), np.array(paths.root_edges)
    mean = scores.before(paths.edges[-1]) // len(sizes)
    slack = int(mean * TOLERANCE)
    most = mean + 2 * slack

    def busiest(shards: Sequence[Sequence[range]]) -> int:
        return max(map(scores.of, shards))

    if set(paths.root_edges).issuperset(accumulate(sizes)) and busiest(as_given.shards) <= most:
        return as_given
    documents = scores.ranking(edges)
    if freedom == "order" or documents.costs.max() <= most:
        packing = Packing(scores, documents, sizes, slack)
        if freedom == "order" or max(packing.loads()) <= most:
            return Arrangement(documents.numbers[packing.order].tolist(), as_given.shards)
    shards = zigzag(scores, documents, sizes, slack)
    if paths.has_forks and busiest(shards) > most:
        # A tree's costliest tokens need not be its last. Its branches then count as documents, which fetches more.
        starts, large = np.array(paths.edges[:-1]), documents.numbers[documents.lengths > sizes[0]]
        edges = np.union1d(edges, starts[np.isin(edges.searchsorted(starts, "right") - 1, large)])
        shards = min(shards, zigzag(scores, scores.ranking(edges), sizes, slack), key=busiest)
    return _in_order_taken(paths.root_edges, shards)


def _in_order_taken(edges: list[int], shards: list[list[range]]) -> Arrangement:
    """So a rank's uncut documents are one range, and one kernel call."""
    shifts, end, moved = dict[int, int](), 0, []
    for shard in shards:
        own = []
        for tokens in shard:
            if (document := bisect_right(edges, tokens.start) - 1) not in shifts:
                shifts[document], end = end - edges[document], end + edges[document + 1] - edges[document]
            own.append(range(tokens.start + shifts[document], tokens.stop + shifts[document]))
        moved.append(merged(own))
    return Arrangement(list(shifts), moved)
