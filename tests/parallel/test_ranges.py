"""Ranges of tokens, their scores and parts of trees, against sets and token-by-token paths."""

import random
from itertools import pairwise

import numpy as np

from seqshard.parallel.branches import Branches
from seqshard.parallel.ranges import common, count, merged, rows_of, stretches, without
from seqshard.parallel.scores import Scores
from tests.parallel.common import tokens_of
from tests.support.tree_shapes import draw_tree, paths_of


def ranges_of(tokens):
    starts, lasts = ([token for token in sorted(tokens) if token + step not in tokens] for step in (-1, 1))
    return tuple(range(start, last + 1) for start, last in zip(starts, lasts, strict=True))


def draw_tokens(rng, total):
    starts = [rng.randrange(total) for _ in range(rng.randint(1, 6))]
    return {token for start in starts for token in range(total)[start : start + rng.choice([1, 3, 15])]}


def test_ranges_behave_as_sets():
    rng = random.Random(0)
    for _ in range(300):
        first, second = draw_tokens(rng, 30), rng.choice([set(), *[draw_tokens(rng, 30)] * 5])
        one, other, union = ranges_of(first), ranges_of(second), sorted(first | second)
        assert count(one) == len(first)
        within = merged([*one, range(7, 7), *other])
        assert within == ranges_of(first | second)
        assert common(one, other) == common(other, one) == ranges_of(first & second)
        assert (without(one, other), without(other, one)) == (ranges_of(first - second), ranges_of(second - first))
        assert [union[row] for row in tokens_of(rows_of(one, within))] == sorted(first)
        slices = ranges_of({union.index(token) for token in first})
        assert stretches(one, within) == [ranges_of({union[row] for row in rows}) for rows in slices]


def test_a_query_costs_the_keys_that_it_sees():
    rng = random.Random(0)
    for _ in range(200):
        tree, window = draw_tree(rng), rng.choice([None, 1, 4, 10**6])
        paths, costs = Branches(*tree), [len(path[-(window or 0) :]) for path in paths_of(*tree)]
        scores, queries = Scores(paths, window), sorted(draw_tokens(rng, len(costs)))
        ranges, total = ranges_of(set(queries)), sum(costs[query] for query in queries)
        assert scores.of(ranges) == total
        wanted = rng.randint(1, total)
        token = scores.token_at(ranges, wanted)
        assert sum(costs[one] for one in queries if one < token - 1) < wanted
        assert sum(costs[one] for one in queries if one < token) >= wanted

        roots = [(at, a, b - a, sum(costs[a:b])) for at, (a, b) in enumerate(pairwise(paths.root_edges))]
        ranking = scores.ranking(np.array(paths.root_edges))
        assert list(zip(*ranking, strict=True)) == sorted(roots, key=lambda root: -root[3] / root[2])


def paths_among(tree, tokens):
    """Of only these tokens, numbered in this order."""
    rows, paths = {token: row for row, token in enumerate(tokens)}, paths_of(*tree)
    return [[rows[token] for token in paths[last] if token in rows] for last in tokens]


def test_a_part_of_a_tree_keeps_the_paths_among_its_tokens():
    rng = random.Random(0)
    for _ in range(300):
        tree = draw_tree(rng)
        tokens = draw_tokens(rng, sum(tree[0]))
        part = Branches(*tree).part(ranges_of(tokens))
        assert paths_of(part.lengths, part.parents) == paths_among(tree, sorted(tokens))


def test_trees_keep_their_paths_in_any_order():
    rng = random.Random(0)
    for _ in range(200):
        tree = rng.choice([draw_tree(rng), ([3, 1, 7, 2], [-1] * 4)])
        paths = paths_of(*tree)
        roots = sorted({path[0] for path in paths})
        order = rng.sample(range(len(roots)), len(roots))
        moved = Branches(*tree).in_order(order)
        tokens = [path[-1] for at in order for path in paths if path[0] == roots[at]]
        assert paths_of(moved.lengths, moved.parents) == paths_among(tree, tokens)
        assert moved.token_depths.tolist() == [len(paths[token]) - 1 for token in tokens]
