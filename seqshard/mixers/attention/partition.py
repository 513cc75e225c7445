"""Which rank attends for which heads and tokens.

Attention FLOPs are split evenly for any head count. With 9 heads on 2 ranks, each rank gets four full heads and part
of the ninth head's queries. A query costs as many keys as it attends to, so the cut is not at the middle token.
A rank has full heads, and at most one partial head at either end of them. In a prefix tree a query attends to
the keys on its path, so it costs its depth.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from seqshard.mixers.attention.kernels import CUDNN_KEYS
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import even_split

# Heads are sent in groups, so that one group's all-to-all overlaps another's attention. A group of fewer queries than
# this leaves a GPU's last wave of thread blocks too empty.
GROUP_QUERIES = 2**17
_MOST_GROUPS = 4
# A document this long is cut where cuDNN can take the keys before the cut. That moves at most 0.2% of its FLOPs.
_LONG_DOCUMENT = 2**16


@dataclass(frozen=True)
class Block:
    """Some heads of some tokens. Tokens count from the start of the unsharded sequence."""

    heads: range
    tokens: range


@dataclass(frozen=True)
class Piece:
    """One call of an attention kernel. Each of its KV heads serves equally many of its query heads."""

    queries: Block
    keys: Block


def partition_attention(
    lengths: list[int], heads: int, kv_heads: int, window: int | None, ranks: int, branches: Branches | None = None
) -> list[list[Piece]]:
    """Each rank's pieces, the largest first. Two pieces of a rank have the same KV heads, or none in common."""
    cost = _HeadCost(lengths, window, branches)
    cuts = [(rank * heads // ranks, cost.token_at(rank * heads % ranks, ranks)) for rank in range(ranks + 1)]
    group_size = heads // kv_heads
    pieces_by_rank = []
    for start, stop in pairwise(cuts):
        blocks = _blocks_between(start, stop, cost.tokens, group_size)
        blocks.sort(key=lambda block: -len(block.heads) * len(block.tokens))
        pieces_by_rank.append([Piece(block, _keys_for(block, group_size, cost)) for block in blocks])
    return pieces_by_rank


def group_sizes(units: int, queries: int) -> tuple[int, ...]:
    """Split `units` (heads, or GQA groups) into groups to send. `queries` counts those of all their heads."""
    return even_split(units, max(min(queries // GROUP_QUERIES, units, _MOST_GROUPS), 1))


class _HeadCost:
    """What one head's queries cost, counted in attention scores."""

    def __init__(self, lengths: list[int], window: int | None, branches: Branches | None) -> None:
        self.tokens, self._branches = sum(lengths), branches
        self._depths = np.array(branches.depths) if branches else np.zeros(len(lengths), np.int64)
        self._lengths = np.array(lengths, dtype=np.int64)
        self._starts = self._lengths.cumsum() - self._lengths
        self._window = min(window or self.tokens, self.tokens)

    def _cost(self, queries: Any) -> Any:
        """The scores of a document's first `queries`, for one count or an array of them."""
        beyond = (queries > self._window) * (queries - self._window)
        return (queries * (queries + 1) - beyond * (beyond + 1)) // 2

    @cached_property
    def _cost_before(self) -> np.ndarray:
        return np.concatenate([[0], (self._cost(self._depths + self._lengths) - self._cost(self._depths)).cumsum()])

    def token_at(self, part: int, parts: int) -> int:
        """The first token that has at least `part / parts` of the cost before it, or one near it."""
        if not part:
            return 0
        wanted = -(-int(self._cost_before[-1]) * part // parts)
        document = int(np.searchsorted(self._cost_before, wanted)) - 1
        length, depth = int(self._lengths[document]), int(self._depths[document])
        wanted += self._cost(depth) - int(self._cost_before[document])
        within = bisect_left(range(depth, depth + length + 1), wanted, key=self._cost)
        if _LONG_DOCUMENT <= length <= self._window:
            within = min(round(within / CUDNN_KEYS) * CUDNN_KEYS, length)
        return int(self._starts[document]) + within

    def first_key(self, queries: range) -> int:
        token = queries.start
        if self._branches:
            return min((keys.start for keys in self._branches.seen_before(queries, self._window)), default=token)
        start = self._starts[np.searchsorted(self._starts, token, side="right") - 1]
        return max(int(start), token - self._window + 1)


def _blocks_between(start: tuple[int, int], stop: tuple[int, int], tokens: int, group_size: int) -> list[Block]:
    """`start` and `stop` are each a head and a token of it."""
    (first, first_token), (last, last_token) = start, stop
    if first == last:
        blocks = [Block(range(first, first + 1), range(first_token, last_token))]
    else:
        full = range(first + bool(first_token), last)
        blocks = [
            Block(range(first, full.start), range(first_token, tokens)),
            *(Block(heads, range(tokens)) for heads in _head_groups(full, tokens, group_size)),
            Block(range(last, last + 1), range(last_token)),
        ]
    return [block for block in blocks if block.heads and block.tokens]


def _head_groups(heads: range, tokens: int, group_size: int) -> list[range]:
    """A GQA group that is only partly on this rank is kept apart from the others, so that no KV head is repeated."""
    inner_start = min(-(-heads.start // group_size) * group_size, heads.stop)
    inner_stop = max(heads.stop // group_size * group_size, inner_start)
    edges = [heads.start]
    for start, stop in pairwise((heads.start, inner_start, inner_stop, heads.stop)):
        unit = group_size if stop - start > group_size else 1
        sizes = group_sizes((stop - start) // unit, (stop - start) * tokens)
        edges += [start + unit * count for count in accumulate(sizes)]
    return [range(*pair) for pair in pairwise(edges)]


def _keys_for(queries: Block, group_size: int, cost: _HeadCost) -> Block:
    heads = range(queries.heads[0] // group_size, queries.heads[-1] // group_size + 1)
    return Block(heads, range(cost.first_key(queries.tokens), queries.tokens.stop))
