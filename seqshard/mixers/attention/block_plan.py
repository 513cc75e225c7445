"""The scores that blocks add to causal attention, as varlen problems in which each is computed once.

A query's later keys in its block form a triangle, which is causal once queries and keys are both reversed. The earlier
ones that a window hides form another, which is causal as it is. Where the queries are only a part of their block, a
rectangle with no mask lies beside each triangle. Triangles are square, as kernels align any other mask differently.
"""

from collections.abc import Iterator
from itertools import accumulate, groupby

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.tree_plan import Document, Level
from seqshard.parallel.layout import Spans

GATHERED_QUERIES = 2**15
"""A call takes about this many. Most tokens of a long video are in blocks, and one call would copy them all at once."""


def plan_block_levels(spans: Spans, scoring: Scoring) -> list[Level]:
    """None of them has a window."""
    later, after, earlier, before = levels = [Level([], causal) for causal in (True, False, True, False)]

    def add(level: Level, queries: range, keys: range) -> None:
        if queries and keys:
            level.documents.append(Document([queries], [keys]))

    end, window = spans.past_keys + sum(spans.lengths), scoring.window
    for block in spans.blocks if scoring.blocks else ():
        queries = range(max(block.start, spans.past_keys), min(block.stop, end))
        add(later, queries[:-1][::-1], queries[1:][::-1])
        add(after, queries, range(queries.stop, block.stop))
        if window and scoring.blocks == "whole":
            far = range(max(queries.start, block.start + window), queries.stop)
            add(earlier, far, range(far.start - window, far.stop - window))
            add(before, far, range(block.start, far.start - window))
    return [part for level in levels for part in _bounded(level)]


def _bounded(level: Level) -> Iterator[Level]:
    starts = accumulate((len(one.queries[0]) for one in level.documents), initial=0)
    for _, part in groupby(zip(starts, level.documents, strict=False), lambda pair: pair[0] // GATHERED_QUERIES):
        yield Level([document for _, document in part], level.causal)


def block_scores(spans: Spans, scoring: Scoring) -> int:
    """Of one head."""
    return sum(
        len(queries) * (len(keys) + 1) // 2 if causal else len(queries) * len(keys)
        for documents, causal in plan_block_levels(spans, scoring)
        for (queries,), (keys,) in documents
    )
