"""The cost model, which chooses a scheme for each batch and kind of layer.

It reads only the layout and the mesh, so ranks agree without talking. Work is counted in scores, and traffic in rows,
of which a token has one for each head. A score's FLOPs and a row's bytes both grow with the head size, which drops out.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from seqshard.mixers.attention.partition import Partition, Rounds, Scheme
from seqshard.parallel.arrangement import TOLERANCE
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.ranges import Ranges, common, count, merged, without

# The scores that a rank computes, forward and backward, in the time that a row and its gradient travel within a node.
# These are round figures: for 400 TFLOP/s in bf16 beside 200 GB/s, and for a core beside gloo on loopback.
CPU_SCORES_PER_ROW, ACCELERATOR_SCORES_PER_ROW = 64, 1024
_SLOWER_BETWEEN_NODES = 8
MEMORY_BOUND = 2
"""No rank holds more than so many times the queries, keys and values that Ulysses gives its fullest rank."""
# No bytes are spent on the imbalance that the layout has accepted, or on one of its size.
_EVEN_ENOUGH = 1 + 3 * TOLERANCE


class Load(NamedTuple):
    """Of one rank in one layer."""

    scores: int
    received: int
    """Rows from other ranks."""
    from_other_nodes: int
    held: int
    """Rows that attention keeps for backward."""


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
    plain = partition.rounds(ulysses(partition))
    if exchange == "all_to_all":
        return plain
    nodes = node_groups(mesh)
    rate = CPU_SCORES_PER_ROW if mesh.device.type == "cpu" else ACCELERATOR_SCORES_PER_ROW
    options = [plain, *map(partition.rounds, candidates(partition, nodes))]
    costs = [loads(partition, rounds, nodes) for rounds in options]
    most_held = MEMORY_BOUND * max(load.held for load in costs[0])
    allowed = [index for index, own in enumerate(costs) if max(load.held for load in own) <= most_held]
    return options[min(allowed, key=lambda index: _time(costs[index], rate))]


def node_groups(mesh: Mesh) -> tuple[range, ...]:
    """The SP ranks, by the node that they are on."""
    runs = (list(run) for _, run in groupby(range(mesh.sp_size), (mesh.sp_nodes or [0] * mesh.sp_size).__getitem__))
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def candidates(partition: Partition, nodes: tuple[range, ...]) -> Iterator[Scheme]:
    """Beside Ulysses. They pool no document, those whose keys would cost more than that, or all that are cut."""
    yield Scheme()
    fetched: Counter[range] = Counter()
    for shard, dependent in zip(partition.shards, partition.dependent, strict=True):
        for keys in without(partition.keys_of(dependent), shard):
            fetched[partition.document_at(keys.start)] += len(keys) * partition.kv_heads
    plain = ulysses(partition)
    by_heads = (partition.heads + partition.kv_heads) * (1 - 1 / len(partition.shards))
    costly = merged(document for document, rows in fetched.items() if rows > by_heads * len(document))
    for groups in dict.fromkeys([plain.groups, nodes]):
        for pooled in dict.fromkeys([costly, merged(fetched), plain.pooled]):
            if pooled and Scheme(pooled, groups) != plain:
                yield Scheme(pooled, groups)


def loads(partition: Partition, rounds: Rounds, nodes: tuple[range, ...]) -> list[Load]:
    by_rank = []
    for ranks in nodes:
        on_node = merged(tokens for rank in ranks for tokens in partition.shards[rank])
        by_rank += [_load(partition, rounds, rank, on_node) for rank in ranks]
    return by_rank


def _load(partition: Partition, rounds: Rounds, rank: int, on_node: Ranges) -> Load:
    shard, queries = partition.shards[rank], [pieces[rank].queries for pieces in rounds]
    received = from_other_nodes = copied = 0
    keeps_shard = False
    for block in (*queries, *{pieces[rank].keys for pieces in rounds}):
        if lacking := block.rows - len(block.heads) * count(common(block.tokens, shard)):
            received, copied = received + lacking, copied + block.rows
            from_other_nodes += block.rows - len(block.heads) * count(common(block.tokens, on_node))
        elif block.rows:  # a view
            keeps_shard = True
    scores = sum(len(block.heads) * partition.scores.of(block.tokens) for block in queries)
    kept = keeps_shard * count(shard) * (partition.heads + partition.kv_heads)
    return Load(scores, received, from_other_nodes, copied + kept)


def _time(by_rank: list[Load], scores_per_row: int) -> float:
    """In scores, and as if nothing overlapped."""
    scores = [load.scores for load in by_rank]
    rows = max(load.received + (_SLOWER_BETWEEN_NODES - 1) * load.from_other_nodes for load in by_rank)
    return max(*scores, _EVEN_ENOUGH * sum(scores) / len(scores)) + scores_per_row * rows
