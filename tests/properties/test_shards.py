"""With no process: mixed markers on many ranks, and head shares at the sizes of real runs."""

import random
from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch

from seqshard import compute_rolled_labels
from seqshard.loss.labels import has_target
from seqshard.mixers.attention.schemes import plan_rounds
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.ranges import merged
from tests.mixers.test_partition import mesh_of, partition_of, shares_of
from tests.properties.draws import draw_replica, naming, seeds


def check_shards(replica, sp):
    batch, ids = replica.batch, replica.batch["input_ids"]
    labels, shifted = batch.get("labels"), batch.get("shift_labels")
    found = find_documents(
        tuple(ids.shape), **{n: one for n, one in batch.items() if n != "input_ids" and "labels" not in n}
    )
    assert found.lengths == list(map(len, replica.documents))
    tokens = [
        list(token)
        for one in replica.documents
        for token in zip(one.ids.tolist(), range(len(one)), [*one.labels.tolist()[1:], -100], strict=True)
    ]
    assert has_target(found, labels, shifted).tolist() == [target != -100 for _, _, target in tokens]

    held = []
    for rank in range(sp):
        layout = Layout.cut(found, SimpleNamespace(sp_rank=rank, sp_size=sp), ids.device)
        targets = compute_rolled_labels(ids, labels, "torch", layout=layout, shift_labels=shifted)
        shard = torch.stack([layout.shard(ids), layout.local_positions, targets], 1).tolist()
        assert 1 <= len(shard) <= max(-(-len(tokens) // sp), 1)
        assert all(target == -100 for _, _, target in shard[layout.local_count :]), "a filler has no target"
        held += shard[: layout.local_count]
    assert held == tokens


@pytest.mark.slow
@seeds(1, 20)
def test_any_mix_of_markers_gives_each_token_its_position_and_target(seed):
    for case in range(1000 * seed, 1000 * (seed + 1)):
        rng = random.Random(case)
        replica, sp = draw_replica(rng, longest=9), rng.choice([1, 2, 2, 3, 3, 4, rng.randint(5, 16)])
        with naming(case=case, sp=sp, replica=replica):
            check_shards(replica, sp)


def check_shares(lengths, kv_heads, group, window, ranks, freedom, exchange):
    partition = partition_of(lengths, ranks, kv_heads * group, kv_heads, window, freedom)
    lengths = partition.paths.lengths
    starts = [0, *accumulate(lengths)]
    reach = min(window or starts[-1], max(lengths))

    def scores(queries):
        """Those of a document's first `queries`: a triangle, less the one that has left the window."""
        beyond = max(queries - reach, 0)
        return (queries * (queries + 1) - beyond * (beyond + 1)) // 2

    earlier = [0, *accumulate(map(scores, lengths))]

    def scores_before(token):
        document = bisect_right(starts, token) - 1
        return earlier[document] + scores(token - starts[document])

    runs = defaultdict(list)
    shares = shares_of(plan_rounds(partition, mesh_of(ranks, node=8, device="cuda"), exchange))
    assert len(shares) == ranks
    for share in shares:
        work, needed = 0, defaultdict(list)
        for queries, keys in share:
            each = len(queries.heads) // len(keys.heads)
            assert [head // group for head in queries.heads] == [key for key in keys.heads for _ in range(each)]
            for tokens in queries.tokens:
                work += len(queries.heads) * (scores_before(tokens.stop) - scores_before(tokens.start))
                first_key = max(starts[bisect_right(starts, tokens.start) - 1], tokens.start - reach + 1)
                needed[keys].append(range(first_key, tokens.stop))
                for head in queries.heads:
                    runs[head].append((tokens.start, tokens.stop))
        assert all(keys.tokens == merged(tokens) for keys, tokens in needed.items())
        if exchange == "all_to_all":  # a cut may move by a query, or by a hundredth of the mean to spare a head
            mean = kv_heads * group * earlier[-1] / ranks
            assert abs(work - mean) <= mean / 50 + reach
    assert sorted(runs) == list(range(kv_heads * group))
    for parts in map(sorted, runs.values()):
        assert parts == list(pairwise([0, *(stop for _, stop in parts)])) and parts[-1][1] == starts[-1]


@seeds(1, 20)
def test_long_documents_on_many_ranks_are_shared_once_and_evenly(seed):
    for case in range(100 * seed, 100 * (seed + 1)):
        rng = random.Random(case)
        drawn = {
            "lengths": [int(2 ** rng.uniform(0, 17)) for _ in range(rng.randint(1, 6))],
            "kv_heads": rng.randint(1, 12),
            "group": rng.randint(1, 16),
            "window": rng.choice([None, int(2 ** rng.uniform(0, 14))]),
            "freedom": rng.choice(["none", "order", "zigzag"]),
            "exchange": rng.choice(["auto", "all_to_all"]),
        }
        drawn["ranks"] = min(int(2 ** rng.uniform(0, 6)), sum(drawn["lengths"]))
        with naming(case=case, **drawn):
            check_shares(**drawn)
