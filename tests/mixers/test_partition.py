"""With no process: what holds for the shares of every scheme, counted token by token."""

import random
from collections import Counter, defaultdict
from itertools import pairwise
from types import SimpleNamespace

import torch

from seqshard.mixers.attention import partition
from seqshard.mixers.attention.exchange_plan import ExchangePlan
from seqshard.mixers.attention.partition import IDLE, Partition, Scheme
from seqshard.mixers.attention.schemes import loads, node_groups, plan_rounds
from seqshard.parallel.arrangement import arrange
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import even_split
from seqshard.parallel.ranges import merged
from tests.parallel.common import layout_of
from tests.support.tree_shapes import draw_tree, paths_of


def mesh_of(sp, rank=0, node=None, device="cpu"):
    nodes = tuple(one // (node or sp) for one in range(sp))
    return SimpleNamespace(sp_size=sp, sp_rank=rank, sp_nodes=nodes, device=torch.device(device))


def partition_of(lengths, sp, heads, kv_heads, window=None, freedom="zigzag", parents=None):
    paths = Branches(lengths, parents or [-1] * len(lengths))
    order, shards = arrange(paths, even_split(sum(lengths), sp), freedom)
    return Partition(paths.in_order(order) if order else paths, shards, heads, kv_heads, window)


def draw_scheme(rng, paths, sp):
    """Any documents are pooled, among any groups of neighbouring ranks."""
    chance = rng.choice([0, 0.5, 1])
    pooled = merged(range(*pair) for pair in pairwise(paths.root_edges) if rng.random() < chance)
    cuts = sorted({0, sp, *rng.sample(range(sp), rng.randint(0, 2))})
    return Scheme(pooled, tuple(range(*pair) for pair in pairwise(cuts)), key_groups=rng.randint(1, 3))


def drawn_partitions(monkeypatch, count):
    """Each with its random source, and the keys that each token attends to."""
    for seed in range(count):
        rng = random.Random(seed)
        monkeypatch.setattr(partition, "GROUP_QUERIES", rng.choice([1, 50, 10**6]))
        lengths, parents = draw_tree(rng) if seed % 2 else ([rng.choice([2, 9, 40]) for _ in range(seed % 5 + 1)], None)
        kv_heads, group, window = rng.randint(1, 5), rng.randint(1, 4), rng.choice([None, 1, 3, 7])
        sp, freedom = min(rng.randint(2, 9), sum(lengths)), rng.choice(["none", "order", "zigzag"])
        drawn = partition_of(lengths, sp, kv_heads * group, kv_heads, window, freedom, parents)
        yield rng, drawn, [path[-(window or 0) :] for path in paths_of(drawn.paths.lengths, drawn.paths.parents)]


def tokens_of(ranges):
    return [token for one in ranges for token in one]


def shares_of(rounds):
    return [[piece for piece in pieces if piece != IDLE] for pieces in zip(*rounds, strict=True)]


def test_each_query_is_attended_once_by_a_rank_that_gets_only_the_keys_that_it_needs(monkeypatch):
    for rng, drawn, seen in drawn_partitions(monkeypatch, 200):
        sp, group = len(drawn.shards), drawn.heads // drawn.kv_heads
        paths = paths_of(drawn.paths.lengths, drawn.paths.parents)
        chosen = plan_rounds(drawn, mesh_of(sp, node=rng.choice([2, 3, 8])), rng.choice(["auto", "all_to_all"]))
        for rounds in (chosen, drawn.rounds(draw_scheme(rng, drawn.paths, sp))):
            covered = Counter()
            for share in shares_of(rounds):
                needed = defaultdict(set)
                for queries, keys in share:
                    covered.update((head, token) for head in queries.heads for token in tokens_of(queries.tokens))
                    needed[keys].update(key for token in tokens_of(queries.tokens) for key in seen[token])
                    each = len(queries.heads) // len(keys.heads)
                    assert [head // group for head in queries.heads] == [one for one in keys.heads for _ in range(each)]
                for keys, tokens in needed.items():
                    assert tokens <= set(tokens_of(keys.tokens))
                    # Between the windows of two branches, the rest of their path comes too.
                    spare = set(tokens_of(keys.tokens)) - tokens
                    assert not spare or (drawn.window and drawn.paths.has_forks)
                    assert spare <= {key for one in tokens for key in paths[one]}
            assert len(covered) == covered.total() == drawn.heads * len(seen)
            assert max(covered) == (drawn.heads - 1, len(seen) - 1)


def test_pooled_queries_level_the_work_of_a_group(monkeypatch):
    for rng, drawn, seen in drawn_partitions(monkeypatch, 200):
        scheme = draw_scheme(rng, drawn.paths, len(drawn.shards))
        pooled = set(tokens_of(scheme.pooled))
        work = [
            sum(len(queries.heads) * len(seen[token]) for queries, _ in share for token in tokens_of(queries.tokens))
            for share in shares_of(drawn.rounds(scheme))
        ]
        own = [
            drawn.heads * sum(len(seen[one]) for one in tokens_of(shard) if one not in pooled) for shard in drawn.shards
        ]
        for ranks in scheme.groups:
            level = sum(work[rank] for rank in ranks) / len(ranks)
            for rank in ranks:
                assert own[rank] <= work[rank] <= max(own[rank], 1.02 * level + max(map(len, seen)))


def test_all_ranks_derive_the_same_rounds():
    for seed in range(25):
        rng = random.Random(seed)
        lengths = [rng.choice([1, 9, 40, 900]) for _ in range(rng.randint(1, 6))]
        sp, node, freedom = rng.randint(2, 6), rng.choice([2, 8]), rng.choice(["none", "order", "zigzag"])
        kind = (12, rng.choice([1, 3, 12]), rng.choice([None, 7]))
        layouts = [layout_of(lengths, mesh_of(sp, rank, node), freedom) for rank in range(sp)]
        first = layouts[0]
        rounds = plan_rounds(Partition(first.spans.paths, first.shards, *kind), first.mesh, "auto")
        plans = [ExchangePlan(layout, *kind) for layout in layouts]
        assert [tuple(plan.pieces) for plan in plans] == list(zip(*rounds, strict=True))
        collectives = {tuple(one.travels for one in (*plan.queries.rounds, *plan.keys.rounds)) for plan in plans}
        assert len(collectives) == 1


def test_keys_that_local_attention_hides_travel_in_one_round():
    rng, mesh = random.Random(0), mesh_of(8, device="cuda")
    packed = partition_of([rng.randint(100, 30_000) for _ in range(35)], 8, 32, 8)
    assert max(load.rounds for load in loads(packed, plan_rounds(packed, mesh, "auto"), node_groups(mesh))) == 1


def test_contiguous_shards_pool_only_the_documents_that_unbalance_them():
    drawn, mesh = partition_of([3000, *[100] * 130], 4, 16, 2, freedom="order"), mesh_of(4)
    by_rank = loads(drawn, plan_rounds(drawn, mesh, "auto"), node_groups(mesh))
    assert max(load.scores for load in by_rank) <= 1.05 * sum(load.scores for load in by_rank) / 4
    assert sum(load.received for load in by_rank) <= 0.25 * 16_000 * (16 + 2) * 3 / 4


def test_local_attention_is_halved_around_a_pooled_document_only_if_it_is_long_enough_to_hide_something():
    for short, calls in ((4, 1), (60, 2)):
        drawn = partition_of([short, 400], 2, 4, 4, freedom="none")
        first = [pieces[0] for pieces in drawn.rounds(Scheme((range(short, short + 400),), (range(2),)))]
        assert sum(piece.queries.tokens == (range(short),) for piece in first) == calls
