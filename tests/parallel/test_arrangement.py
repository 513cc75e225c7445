"""Which rank gets which tokens: any arrangement is the same batch, and a chosen one is balanced and cuts little."""

import random
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from seqshard.parallel import layout as layout_module
from seqshard.parallel.arrangement import arrange
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import even_split
from seqshard.parallel.ranges import count, merged, without
from tests.parallel.common import layout_of, tokens_of, tree_layout_of
from tests.properties.draws import draw_forks, naming, seeds
from tests.support.tree_shapes import paths_of
from tests.support.trees import branching


def layouts_of(rng, freedom):
    """Each rank's, of one batch, which may be too small for them all."""
    sp, lengths = rng.choice([2, 3, 4, 7]), [rng.choice([1, 2, 5, 12, 13, 60]) for _ in range(rng.randint(1, 12))]
    trees = [branching(*draw_forks(rng), seed=rng.randrange(1000)) for _ in range(rng.choice([0, 0, 1, 3]))]
    cut, batch = (tree_layout_of, [one for tree in trees for one in tree]) if trees else (layout_of, lengths)
    meshes = [SimpleNamespace(sp_size=sp, sp_rank=rank, device=torch.device("cpu")) for rank in range(sp)]
    return [cut(batch, mesh, freedom) for mesh in meshes]


@pytest.mark.parametrize("freedom", ["order", "zigzag"])
@seeds(1, 30)
def test_shards_hold_each_token_once_on_its_own_path_and_gather_puts_it_back(freedom, seed):
    rng = random.Random(seed)
    for _ in range(30):
        first, *_ = layouts = layouts_of(rng, freedom)
        assert all(layout.shards == first.shards and torch.equal(layout.slots, first.slots) for layout in layouts)
        held, paths = [token for shard in first.shards for token in tokens_of(shard)], first.spans.paths
        assert sorted(held) == list(range(paths.edges[-1])) and (freedom == "zigzag" or held == sorted(held))
        assert first.shards == list(map(merged, first.shards))
        assert tuple(map(count, first.shards)) == even_split(len(held), len(layouts))

        nodes = torch.arange(first.counts.total) if first.tree is None else first.tree.nodes
        shards = [layout.shard(nodes[None]) for layout in layouts]
        with mock.patch.object(layout_module, "gather_rows", return_value=torch.cat(shards)):
            assert torch.equal(first.gather(shards[0])[0], nodes)
        assert torch.equal(torch.cat(shards)[first.places(nodes)], nodes)

        along, in_spans = paths_of(paths.lengths, paths.parents), torch.tensor(held)[first.places(nodes)]
        assert all(along[one[-1]] == one.tolist() for one in in_spans.split(first.documents.lengths))


def arranged(lengths, sp, freedom="zigzag", parents=None, window=None):
    """The busiest rank's scores over the mean, the keys that ranks lack over all tokens, and the shards."""
    paths = Branches(lengths, parents or [-1] * len(lengths))
    order, shards = arrange(paths, even_split(sum(lengths), sp), freedom)
    assert merged(one for shard in shards for one in shard) == (range(sum(lengths)),)
    paths = paths.in_order(order) if order else paths
    costs = np.minimum(paths.token_depths + 1, window or sum(lengths))
    loads = [sum(int(costs[one.start : one.stop].sum()) for one in shard) for shard in shards]
    seen = [merged(keys for one in shard for keys in paths.seen_before(one, window)) for shard in shards]
    lacking = sum(map(count, map(without, seen, shards)))
    return SimpleNamespace(busiest=max(loads) * sp / sum(loads), fetched=lacking / sum(lengths), shards=shards)


def filled(total, draw):
    lengths = []
    while total:
        lengths.append(min(max(int(draw()), 1), total))
        total -= lengths[-1]
    return lengths


def up_to_half_a_shard(rng):
    """For 4 ranks. Few distinct lengths, all long, leave the least choice."""
    shard = rng.choice([16, 17, 24, 100, 1024])
    shortest = rng.choice([1, shard // 4, shard // 3, shard * 9 // 20])
    lengths = [rng.randint(shortest, shard // 2) for _ in range(rng.choice([1, 2, 3, 50]))]
    return filled(4 * shard + rng.randrange(4), lambda: rng.choice(lengths))


def log_normal(rng, sp, shard=4096):
    return filled(sp * shard, lambda: min(shard / 32 * rng.lognormvariate(0, 0.7), shard / 4))


@seeds(1, 50)
def test_documents_of_up_to_half_a_shard_are_balanced_for_a_tenth_of_ulysses_bytes(seed):
    """With 32 heads and 8 KV heads on 4 ranks, Ulysses moves 30 rows for a token, and a fetched key is 8."""
    rng, costs = random.Random(seed), []
    for _ in range(200):
        with naming(lengths=(lengths := up_to_half_a_shard(rng))):
            result = arranged(lengths, 4)
            costs.append(result.fetched * 8 / 30)
            assert result.busiest <= 1.1 and costs[-1] <= 0.15
    assert np.mean(costs) <= 0.055


@pytest.mark.parametrize("freedom", ["order", "zigzag"])
@pytest.mark.parametrize("sp", [2, 8])
def test_many_short_documents_give_balanced_contiguous_shards_that_cut_next_to_nothing(freedom, sp):
    rng = random.Random(0)
    batches = [log_normal(rng, sp) for _ in range(20)]
    results = [arranged(lengths, sp, freedom) for lengths in batches]
    assert max(one.busiest for one in results) <= 1.1 and np.mean([one.busiest for one in results]) <= 1.03
    assert np.mean([one.fetched for one in results]) <= 0.005
    assert np.mean([len(shard) for one in results for shard in one.shards]) <= 1.1
    assert np.mean([arranged(lengths, sp, freedom, window=128).busiest for lengths in batches]) <= 1.05


@pytest.mark.parametrize("freedom", ["order", "zigzag"])
def test_documents_stay_whole_where_they_fit_and_in_their_order_where_that_is_balanced(freedom):
    assert arranged([30, 30, 21, 21, 9, 9], 2, freedom).fetched == 0
    assert arrange(Branches([9, 30, 21, 30, 21, 9], [-1] * 6), [60, 60], freedom).order is None


def test_the_rank_that_ends_a_long_document_gets_the_cheapest_others():
    paths = Branches([130, 35, 35, 35, 35, *[5] * 26], [-1] * 31)
    moved = paths.in_order(arrange(paths, [100] * 4, "order").order)
    assert moved.lengths[:15] == [130, *[5] * 14]


@pytest.mark.parametrize("sp", [2, 3, 16])
def test_long_documents_among_short_ones_are_balanced_in_few_ranges(sp):
    rng = random.Random(sp)
    for _ in range(30):
        lengths = [rng.randint(200, 800 * sp) for _ in range(rng.randint(1, 3))]
        lengths += [rng.randint(1, 100) for _ in range(rng.choice([0, 5, 100]))]
        with naming(lengths=lengths):
            result = arranged(lengths, sp)
            assert result.busiest <= 1.05 and sum(map(len, result.shards)) <= 4 * sp


def test_one_document_is_balanced_under_a_window_too():
    assert arranged([4096], 4).busiest <= 1.01 and arranged([4096], 4, window=128).busiest <= 1.03


@pytest.mark.parametrize(("prompt", "response"), [(100, 2000), (2000, 100), (1000, 1000)])
@pytest.mark.parametrize("groups", [1, 3])
def test_responses_to_shared_prompts_are_balanced(prompt, response, groups):
    rng = random.Random(0)
    for sp in (2, 4, 8, 16):
        lengths, parents = [], []
        for _ in range(groups):
            parents += [-1, *[sum(lengths) + prompt - 1] * 7]
            lengths += [rng.randint(1, response) + prompt * (not number) for number in range(8)]
        assert arranged(lengths, sp, parents=parents).busiest <= 1.1


@pytest.mark.parametrize("lengths", [[2**24], [2**23, 3, 2**22 - 3, 2**22], [2**20 + 1, 2**20 - 1] * 8])
def test_sixteen_million_tokens_overflow_nothing(lengths):
    paths = Branches(lengths, [-1] * len(lengths))
    order, shards = arrange(paths, even_split(2**24, 5), "zigzag")
    edges = paths.in_order(order).edges
    parts = [[(one, *pair) for one in shard for pair in pairwise(edges)] for shard in shards]
    loads = [
        sum(
            (min(one.stop, b) - a) ** 2 - max(one.start - a, 0) ** 2
            for one, a, b in own
            if a < one.stop and one.start < b
        )
        for own in parts
    ]
    assert tuple(map(count, shards)) == even_split(2**24, 5) and max(loads) <= 1.04 * sum(loads) / 5
