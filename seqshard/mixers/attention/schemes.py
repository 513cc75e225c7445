"""The cost model, which chooses a scheme for each batch and kind of layer.

It reads only the layout and the mesh, so ranks agree without talking. Work is counted in scores, and traffic in rows,
of which a token has one for each head. A score's FLOPs and a row's bytes both grow with the head size, which drops out.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, groupby, pairwise
from math import gcd, inf
from typing import NamedTuple

import numpy as np

from seqshard.mixers.attention.partition import IDLE, Block, Partition, Rounds, Scheme, group_sizes
from seqshard.parallel.arrangement import TOLERANCE
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.ranges import Ranges, common, count, merged, without

# These are round figures: for 400 TFLOP/s in bf16 beside 200 GB/s, and for a core beside gloo on loopback.
# The scores that a rank computes, forward and backward, in the time that a row and its gradient travel within a node.
CPU_SCORES_PER_ROW, ACCELERATOR_SCORES_PER_ROW = 64, 1024
# The rows that could travel in the time that it takes to launch one more round.
CPU_ROWS_PER_ROUND, ACCELERATOR_ROWS_PER_ROUND = 2**8, 2**15
_SLOWER_BETWEEN_NODES = 8
# A little over 4/3, which common head counts meet exactly, so that one token more does not change the scheme.
MEMORY_BOUND = 1.35
"""No rank keeps or sends more than so many times the queries, keys and values that Ulysses gives its fullest rank."""
# No bytes are spent on the imbalance that the layout has accepted, or on one of its size.
_EVEN_ENOUGH = 1 + 3 * TOLERANCE


class Load(NamedTuple):
    """Of one rank in one layer."""

    scores: int
    local_scores: int
    """Those that need nothing from another rank."""
    received: int
    """Rows from other ranks."""
    from_other_nodes: int
    sent: int
    to_other_nodes: int
    rounds: int
    """Those in which it receives."""
    held: int
    """Rows that attention keeps for backward."""

    @property
    def link(self) -> int:
        """The time that its link is busy, in rows within a node."""
        slower = _SLOWER_BETWEEN_NODES - 1
        return max(self.received + slower * self.from_other_nodes, self.sent + slower * self.to_other_nodes)


def ulysses(partition: Partition) -> Scheme:
    return Scheme((range(partition.paths.edges[-1]),), (range(len(partition.shards)),))


def _cut_documents_pooled(partition: Partition) -> Scheme:
    cut = merged(partition.document_at(tokens.start) for queries in partition.dependent for tokens in queries)
    return Scheme(cut, ulysses(partition).groups)


FORCED = {"keys travel": lambda _: Scheme(), "split by heads": _cut_documents_pooled}
"""Internal values of `exchange`, by which `verify`'s short batches take the schemes that long ones may choose."""


def plan_rounds(partition: Partition, mesh: Mesh, exchange: str) -> Rounds:
    if exchange in FORCED:
        return partition.rounds(FORCED[exchange](partition))
    if exchange == "all_to_all":
        return partition.rounds(ulysses(partition))
    return _Search(partition, mesh).cheapest()


def node_groups(mesh: Mesh) -> tuple[range, ...]:
    """The SP ranks, by the node that they are on."""
    runs = (list(run) for _, run in groupby(range(mesh.sp_size), (mesh.sp_nodes or [0] * mesh.sp_size).__getitem__))
    return tuple(range(run[0], run[-1] + 1) for run in runs)


class _Search:
    """For each way to group the ranks, it pools more and more documents, until the work is even and memory suffices."""

    def __init__(self, partition: Partition, mesh: Mesh) -> None:
        self._partition, self._nodes, on_cpu = partition, node_groups(mesh), mesh.device.type == "cpu"
        self._scores_per_row = CPU_SCORES_PER_ROW if on_cpu else ACCELERATOR_SCORES_PER_ROW
        self._rows_per_round = CPU_ROWS_PER_ROUND if on_cpu else ACCELERATOR_ROWS_PER_ROUND
        self._even, self._most_held = _even_scores(partition), MEMORY_BOUND * _held_by_ulysses(partition)
        self._plans: dict[Scheme, tuple[Rounds, list[Load]]] = {}

    def cheapest(self) -> Rounds:
        partition, best, least = self._partition, ulysses(self._partition), inf
        pools = _pools(partition)
        for groups in _groupings(partition, self._nodes):
            for pooled in pools:
                scheme = Scheme(pooled, groups if pooled else ())
                if self._least_time(scheme) >= least:
                    break
                if not self._fits(scheme):
                    continue
                by_rank = self._plan(scheme)[1]
                if (time := self._time(by_rank)) < least:
                    best, least = scheme, time
                is_hidden = sum(map(self._exposed, by_rank)) <= self._rows_per_round * len(by_rank)
                if max(load.scores for load in by_rank) <= self._even and (pooled or is_hidden):
                    break
        rounds, by_rank = self._plan(best)
        # A second group of heads hides half of the transfer, for one more round.
        if best.pooled or max(map(self._exposed, by_rank)) <= 2 * self._rows_per_round:
            return rounds
        queries = partition.heads * max(len(tokens) for own in partition.dependent for tokens in own)
        return partition.rounds(Scheme(key_groups=max(len(group_sizes(partition.kv_heads, queries)), 2)))

    def _plan(self, scheme: Scheme) -> tuple[Rounds, list[Load]]:
        if scheme not in self._plans:
            rounds = self._partition.rounds(scheme)
            self._plans[scheme] = rounds, loads(self._partition, rounds, self._nodes)
        return self._plans[scheme]

    def _memory(self, scheme: Scheme) -> int:
        """What a rank sends is also in buffers, and so is its gradient."""
        return max(max(load.held, load.sent) for load in self._plan(scheme)[1])

    def _fits(self, scheme: Scheme) -> bool:
        """Where heads are cut, Ulysses itself may hold more than the bound on its least."""
        memory = self._memory(scheme)
        return memory <= self._most_held or (bool(scheme.pooled) and memory <= self._memory(ulysses(self._partition)))

    def _exposed(self, load: Load) -> float:
        """The rows that a rank's local attention does not overlap."""
        return max(load.link - load.local_scores / self._scores_per_row, 0)

    def _time(self, by_rank: list[Load]) -> float:
        """In rows, beyond that of even work. Hidden traffic counts half, as links may be shared or slower than this."""
        late = max((load.scores - self._even) / self._scores_per_row + self._exposed(load) / 2 for load in by_rank)
        traffic = sum(load.link for load in by_rank) / len(by_rank) / 2
        return max(late, 0) + traffic + self._rows_per_round * max(load.rounds for load in by_rank)

    def _least_time(self, scheme: Scheme) -> float:
        """By its pooled queries alone. That rules out most schemes, and spares the host their plans."""
        if not scheme.pooled:
            return 0
        partition, size, node = self._partition, min(map(len, scheme.groups)), max(map(len, self._nodes))
        away = 1 - 1 / size + (_SLOWER_BETWEEN_NODES - 1) * max(1 - node / size, 0)
        return partition.heads * count(scheme.pooled) * away / len(partition.shards) / 2 + self._rows_per_round


def _groupings(partition: Partition, nodes: tuple[range, ...]) -> list[tuple[range, ...]]:
    """Groups in which no two ranks need the same KV head, nodes, and all ranks."""
    size = gcd(partition.kv_heads, *map(len, nodes))
    small = tuple(node[at : at + size] for node in nodes for at in range(0, len(node), size))
    return list(dict.fromkeys([small if size > 1 else nodes, nodes, ulysses(partition).groups]))


def _pools(partition: Partition) -> list[Ranges]:
    """The documents that may be pooled, the fewest first, and at last all."""
    fetched: Counter[range] = Counter()
    for shard, dependent in zip(partition.shards, partition.dependent, strict=True):
        for keys in without(partition.keys_of(dependent), shard):
            fetched[partition.document_at(keys.start)] += len(keys) * partition.kv_heads
    # Those whose keys would cost more bytes than pooling, or much of the memory to spare, or anything at all.
    rows = partition.heads + partition.kv_heads
    costly, large, cut = (
        merged(document for document in fetched if fetched[document] > limit * rows * len(document))
        for limit in (1 - 1 / len(partition.shards), (MEMORY_BOUND - 1) / 2, 0)
    )
    uneven = merged([*large, *_surplus_documents(partition)])
    return sorted(dict.fromkeys([costly, large, uneven, cut, ulysses(partition).pooled]), key=count)


def _even_scores(partition: Partition) -> float:
    """The most that a rank has while the work counts as even."""
    return _EVEN_ENOUGH * partition.heads * partition.scores.before(partition.paths.edges[-1]) / len(partition.shards)


def _surplus_documents(partition: Partition) -> Iterator[range]:
    """Each rank's costliest, until the others are no more than its even share."""
    edges, even = partition.paths.root_edges, _even_scores(partition) / partition.heads
    for shard in partition.shards:
        if (left := partition.scores.of(shard)) <= even:
            continue
        costs: Counter[range] = Counter()
        for tokens in shard:
            inner = edges[bisect_right(edges, tokens.start) : bisect_left(edges, tokens.stop)]
            for start, stop in pairwise([tokens.start, *inner, tokens.stop]):
                costs[partition.document_at(start)] += partition.scores.of((range(start, stop),))
        for document, cost in costs.most_common():
            if left > even:
                left -= cost
                yield document


def _held_by_ulysses(partition: Partition) -> float:
    """The least that its fullest rank holds, in whatever order the documents are."""
    ranks, paths = len(partition.shards), partition.paths
    shard, longest = paths.edges[-1] / ranks, min(paths.longest_path(0), partition.window or inf)
    return shard * partition.heads + max(shard * max(partition.kv_heads, min(partition.heads, ranks)), longest)


def loads(partition: Partition, rounds: Rounds, nodes: tuple[range, ...]) -> list[Load]:
    ranks = len(partition.shards)
    starts, holders = np.array(sorted((one.start, rank) for rank in range(ranks) for one in partition.shards[rank])).T
    edges = np.append(starts, partition.paths.edges[-1])

    @cache
    def by_holder(tokens: Ranges) -> np.ndarray:
        """[ranks]: how many of these tokens each holds."""
        points = [edge for one in tokens for edge in (one.start, one.stop)]
        before = np.interp(edges, points, sorted(2 * [0, *accumulate(map(len, tokens))])[1:-1])
        return np.bincount(holders, before[1:] - before[:-1], ranks).astype(np.int64)

    scores_of = cache(partition.scores.of)
    traffic = np.zeros((ranks, ranks), np.int64)  # [receiver, sender]
    scores, local_scores, receiving, held = ([0] * ranks for _ in range(4))
    for rank, shard in enumerate(partition.shards):
        seen: set[Block] = set()
        for queries, keys in (pieces[rank] for pieces in rounds if pieces[rank] != IDLE):
            blocks = [queries] if keys in seen else [queries, keys]
            seen.add(keys)
            own = len(queries.heads) * scores_of(queries.tokens)
            scores[rank] += own
            held[rank] += sum(block.rows for block in blocks)
            if common(keys.tokens, shard) == keys.tokens:
                local_scores[rank] += own
            elif lacking := [block for block in blocks if common(block.tokens, shard) != block.tokens]:
                receiving[rank] += 1
                traffic[rank] += sum(len(block.heads) * by_holder(block.tokens) for block in lacking)
    np.fill_diagonal(traffic, 0)
    node = np.repeat(np.arange(len(nodes)), [len(one) for one in nodes])
    crossing = traffic * (node[:, None] != node)
    moved = (rows.sum(axis).tolist() for axis in (1, 0) for rows in (traffic, crossing))
    return list(map(Load, scores, local_scores, *moved, receiving, held))
