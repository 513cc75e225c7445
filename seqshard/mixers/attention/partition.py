"""Which rank attends for which heads and tokens: each rank's share of a layer's attention, under one scheme.

A query is attended on the rank that holds it, unless its document is pooled. That rank fetches the keys and values
that it lacks, which under a sliding window are only a halo. Where its shard ends within a block of tokens that
attend both ways, they include the rest of that block.

Pooled queries are split by heads among a group of ranks, as in Ulysses, so that the ranks' FLOPs come out even. That
works for any head count: with 9 heads on 2 ranks, each rank gets four full heads and part of the ninth head's queries.
A query costs as many keys as it attends to, so the cut is not at the middle token.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from seqshard.parallel.blocks import Blocks, block_at
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import even_split
from seqshard.parallel.ranges import Ranges, common, count, merged, stretches, without
from seqshard.parallel.scores import Scores

# Heads are sent in groups, so that one group's all-to-all overlaps another's attention. A group of fewer queries than
# this leaves a GPU's last wave of thread blocks too empty.
GROUP_QUERIES = 2**17
_MOST_GROUPS = 4
# Less than a hundredth of a rank's work is not worth one more kernel call.
_SLIVERS = 100


@dataclass(frozen=True)
class Block:
    """Some heads of some tokens. Tokens count from the start of the layout's `spans`."""

    heads: range
    tokens: Ranges

    @property
    def rows(self) -> int:
        return len(self.heads) * count(self.tokens)


NOTHING = Block(range(0), ())


class Piece(NamedTuple):
    """One call of an attention kernel. Each of its KV heads serves equally many of its query heads."""

    queries: Block
    keys: Block
    """Several pieces of a rank may have the same. The queries' tokens are one stretch of these."""


IDLE = Piece(NOTHING, NOTHING)
Rounds = list[Sequence[Piece]]
"""`rounds[i][r]` is the piece that SP rank `r` attends to in round `i`."""


class Scheme(NamedTuple):
    pooled: Ranges = ()
    """Full documents."""
    groups: tuple[range, ...] = ()
    """Of ranks. Each splits the pooled queries that it holds, so only keys and values pass between two groups."""
    key_groups: int = 1
    """The other queries' keys travel in so many groups of heads, so that one group's attention overlaps the next."""


def group_sizes(units: int, queries: int) -> tuple[int, ...]:
    """Split `units` (heads, or GQA groups) into groups to send. `queries` counts those of all their heads."""
    return even_split(units, max(min(queries // GROUP_QUERIES, units, _MOST_GROUPS), 1))


class Partition:
    """Of one kind of layer on one layout."""

    def __init__(
        self,
        paths: Branches,
        shards: list[Ranges],
        heads: int,
        kv_heads: int,
        window: int | None,
        both_ways: Blocks = (),
        beyond_window: bool = False,
    ) -> None:
        """A query also sees the later tokens of its block in `both_ways`, and with `beyond_window` all of it."""
        self._both_ways, self._beyond_window = both_ways, beyond_window
        self.paths, self.shards, self.heads, self.kv_heads, self.window = paths, shards, heads, kv_heads, window
        self.scores, self._group_size = Scores(paths, window), heads // kv_heads
        self._keys: dict[Ranges, Ranges] = {}
        self.dependent = [self._dependent(shard) for shard in shards]
        """Each rank's queries that attend to fetched keys, which are all that are not a slice of its shard."""

    def document_at(self, token: int) -> range:
        """In a tree, all that has the token's root."""
        after = bisect_right(self.paths.root_edges, token)
        return range(*self.paths.root_edges[after - 1 : after + 1])

    def keys_of(self, queries: Ranges) -> Ranges:
        if queries not in self._keys:
            earlier = (keys for one in queries for keys in self.paths.seen_before(one, self.window))
            self._keys[queries] = merged([*map(self._with_blocks, queries), *earlier])
        return self._keys[queries]

    def _with_blocks(self, queries: range) -> range:
        if not self._both_ways:
            return queries
        first = block_at(self._both_ways, queries.start) if self._beyond_window else queries
        return range(first.start, block_at(self._both_ways, queries[-1]).stop)

    def rounds(self, scheme: Scheme) -> Rounds:
        """Queries that need nothing come first, so that they overlap the transfers, and in backward their return."""
        rest = without((range(self.paths.edges[-1]),), scheme.pooled)
        kept = [common(shard, rest) for shard in self.shards]
        staying = list(map(common, self.dependent, kept))
        local = list(map(stretches, map(without, kept, staying), self.shards))
        # Pooled queries' outputs have to return, so half of the local work waits to overlap that.
        waits = scheme.pooled and self.kv_heads > 1 and self.scores.of(rest) * _SLIVERS > self.scores.of(scheme.pooled)
        first, *last = self._kv_groups(even_split(self.kv_heads, 2 if waits else 1))
        phases = [[self._local(first, own) for own in local]]
        for heads in self._kv_groups(even_split(self.kv_heads, min(scheme.key_groups, self.kv_heads))):
            phases.append([self._pieces([Block(heads, queries)]) for queries in staying])
        if scheme.pooled:
            phases.append([pieces for ranks in scheme.groups for pieces in self._split(ranks, kept)])
        phases += [[self._local(heads, own) for own in local] for heads in last]
        return [pieces for phase in phases for pieces in zip_longest(*phase, fillvalue=IDLE)]

    def _dependent(self, shard: Ranges) -> Ranges:
        """With any range that is among their keys, such as a document's first zigzag slice, so that it is held once."""
        queries = merged([*map(self._looking_back, shard), *map(self._looking_ahead, shard)])
        return merged([*queries, *(one for one in common(shard, self.keys_of(queries)) if one in shard)])

    def _looking_back(self, tokens: range) -> range:
        is_in_block = self._with_blocks(tokens).start < tokens.start
        if not (is_in_block or self.paths.seen_before(tokens, self.window)):
            return range(0)
        stop = min(self.document_at(tokens.start).stop, tokens.stop)
        if self.window and not self.paths.has_forks and tokens.start + 2 * self.window <= stop:
            block_stop = min(block_at(self._both_ways, tokens.start).stop, stop) if is_in_block else 0
            stop = max(tokens.start + self.window - 1, block_stop)
        return range(tokens.start, stop)

    def _looking_ahead(self, tokens: range) -> range:
        """Those in a block that goes on after them. If they see much of their document, all of it, to hold it once."""
        if (block := block_at(self._both_ways, tokens[-1])).stop == tokens.stop:
            return range(0)
        start = max(self.document_at(block.start).start, tokens.start)
        return range(block.start if self.window and start + 2 * self.window <= block.start else start, tokens.stop)

    def _kv_groups(self, sizes: Sequence[int]) -> list[range]:
        """The query heads of so many KV heads each."""
        return [range(start * self._group_size, stop * self._group_size) for start, stop in _edges(sizes)]

    def _kv_heads(self, heads: range) -> range:
        return range(heads[0] // self._group_size, heads[-1] // self._group_size + 1)

    def _local(self, heads: range, slices: list[Ranges]) -> list[Piece]:
        """Each has keys of its own, which are a slice of the shard."""
        return [piece for queries in slices for piece in self._pieces([Block(heads, queries)])]

    def _pieces(self, blocks: list[Block]) -> list[Piece]:
        """Of one rank's queries. Those with the same KV heads share their keys, which then travel once."""
        needed: dict[range, Ranges] = {}
        for block in blocks:
            heads = self._kv_heads(block.heads)
            needed[heads] = merged([*needed.get(heads, ()), *self.keys_of(block.tokens)])
        pieces = []
        for block in blocks:
            keys = Block(heads := self._kv_heads(block.heads), needed[heads])
            pieces += [Piece(Block(block.heads, tokens), keys) for tokens in stretches(block.tokens, keys.tokens)]
        return pieces

    def _split(self, ranks: range, kept: list[Ranges]) -> list[list[Piece]]:
        """Each of these ranks' pieces, the largest first. It gets full heads, and at most a partial one at each end."""
        queries = merged(tokens for rank in ranks for tokens in without(self.shards[rank], kept[rank]))
        if not (per_head := self.scores.of(queries)):
            return [[] for _ in ranks]
        loads = [self.heads * self.scores.of(kept[rank]) for rank in ranks]
        sliver = (sum(loads) + self.heads * per_head) // (len(ranks) * _SLIVERS)
        cuts = []
        for before in accumulate(_levelled(loads, self.heads * per_head), initial=0):
            head, rest = divmod(before, per_head)
            if min(rest, per_head - rest) <= sliver:
                head, rest = head + (2 * rest > per_head), 0
            cuts.append((head, self.scores.token_at(queries, rest) if rest else 0))
        by_rank = (self._blocks_between(start, stop, queries) for start, stop in pairwise(cuts))
        return [self._pieces(sorted(blocks, key=lambda block: -block.rows)) for blocks in by_rank]

    def _blocks_between(self, start: tuple[int, int], stop: tuple[int, int], queries: Ranges) -> list[Block]:
        """`start` and `stop` are each a head and a token of it."""
        (first, first_token), (last, last_token) = start, stop
        if first == last:
            parts = [(range(first, first + 1), range(first_token, last_token))]
        else:
            full, end = range(first + bool(first_token), last), queries[-1].stop
            parts = [
                (range(first, full.start), range(first_token, end)),
                *((heads, range(end)) for heads in _head_groups(full, count(queries), self._group_size)),
                (range(last, last + 1), range(last_token)),
            ]
        blocks = (Block(heads, common(queries, (tokens,))) for heads, tokens in parts)
        return [block for block in blocks if block.rows]


def _edges(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(sizes)]))


def _levelled(loads: list[int], work: int) -> list[int]:
    """Each rank's part of `work`, which fills up the least loaded ones to one level."""
    lowest = sorted(range(len(loads)), key=loads.__getitem__)
    total = work + sum(loads)
    while loads[lowest[-1]] * len(lowest) > total:
        total -= loads[lowest.pop()]
    levels = dict(zip(reversed(lowest), even_split(total, len(lowest)), strict=True))
    return [levels.get(rank, load) - load for rank, load in enumerate(loads)]


def _head_groups(heads: range, tokens: int, group_size: int) -> list[range]:
    """A GQA group that is only partly on this rank is kept apart from the others, so that no KV head is repeated."""
    inner_start = min(-(-heads.start // group_size) * group_size, heads.stop)
    inner_stop = max(heads.stop // group_size * group_size, inner_start)
    edges = [heads.start]
    for start, stop in pairwise((heads.start, inner_start, inner_stop, heads.stop)):
        unit = group_size if stop - start > group_size else 1
        sizes = group_sizes((stop - start) // unit, (stop - start) * tokens)
        edges += [start + unit * size for size in accumulate(sizes)]
    return [range(*pair) for pair in pairwise(edges)]
