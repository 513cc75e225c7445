"""Attention on a prefix tree as varlen problems, in which every score is computed once and no mask is dense.

Without a window, each run of tokens between forks attends to itself causally, and to the runs before it on its path
with no mask. With one, each branch is given the end of its path in front of its own keys.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from seqshard.parallel.branches import Branches, Runs
from seqshard.parallel.layout import Spans
from seqshard.parallel.prefix_tree import NO_PARENT

GATHERED_KEYS = 2**14
"""A windowed call gathers this many keys, or as many as the tree has. That bounds the memory of many short branches."""


class Document(NamedTuple):
    """Of a varlen call. Both count from the first key."""

    queries: list[range]
    keys: list[range]


class Level(NamedTuple):
    """Documents with no query in common. The causal levels come first, and have each query once, in order."""

    documents: list[Document]
    causal: bool


def plan_levels(spans: Spans, window: int | None) -> list[Level]:
    assert spans.branches is not None
    if window:
        return list(_windowed_levels(spans.branches, spans.past_keys, window))
    runs = spans.branches.runs(spans.past_keys)
    own = [[range(start, stop)] for start, stop in pairwise(runs.edges) if start >= spans.past_keys]
    return [Level([Document(run, run) for run in own], True), *_unmasked_levels(runs, spans.past_keys)]


def _windowed_levels(branches: Branches, first_query: int, window: int) -> Iterator[Level]:
    documents: list[Document] = []
    gathered, most = 0, max(GATHERED_KEYS, branches.edges[-1])
    for start, stop in pairwise(branches.edges):
        if queries := range(max(start, first_query), stop):
            keys = [queries, *branches.path(queries.start, window - 1)][::-1]
            if gathered + (count := sum(map(len, keys))) > most:
                yield Level(documents, True)
                documents, gathered = [], 0
            documents.append(Document([queries], keys))
            gathered += count
    yield Level(documents, True)


def _unmasked_levels(runs: Runs, first_query: int) -> list[Level]:
    """A level for each depth would pass over the queries of a chat with 1,000 turns 1,000 times. These do so 10 times.

    The runs of a chain are grouped as in a Fenwick tree: a query that descends from its first 11 runs attends to
    runs 1 to 8 in one level, to 9 and 10 in another, and to 11 in a third.
    """
    levels: dict[int, list[Document]] = defaultdict(list)
    next_level = {NO_PARENT: 0}
    for chain in _chains(runs, first_query):
        level = next_level[runs.parents[chain[0]]]
        keys = [range(runs.edges[run], runs.edges[run + 1]) for run in chain]
        descendants = [range(max(runs.edges[run + 1], first_query), runs.ends[run]) for run in chain]
        for count, seeing in enumerate(descendants, 1):
            size = count & -count
            queries = [seeing]
            if count + size <= len(chain):
                deeper = descendants[count + size - 1]
                queries = [range(seeing.start, deeper.start), range(deeper.stop, seeing.stop)]
            if any(queries):
                levels[level + size.bit_length()].append(Document(queries, keys[count - size : count]))
        next_level.update(dict.fromkeys(chain, level + len(chain).bit_length()))
    return [Level(levels[level], False) for level in sorted(levels)]


def _chains(runs: Runs, first_query: int) -> Iterator[list[int]]:
    """The runs from which queries descend, as a heavy path decomposition: a path meets only a few of these chains."""
    inner = [run for run, end in enumerate(runs.ends) if end > max(runs.edges[run + 1], first_query)]
    weights: dict[int, int] = defaultdict(int)
    heaviest: dict[int, int] = {}
    for run in reversed(inner):
        weights[run] += 1
        if (parent := runs.parents[run]) != NO_PARENT:
            weights[parent] += weights[run]
            heaviest[parent] = max(heaviest.get(parent, run), run, key=weights.__getitem__)
    for run in inner:
        if heaviest.get(runs.parents[run]) != run:
            chain = [run]
            while chain[-1] in heaviest:
                chain.append(heaviest[chain[-1]])
            yield chain
