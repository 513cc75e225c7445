"""Blocks of tokens that attend to each other both ways, against attention written out with a dense mask."""

import random
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqshard.mixers.attention import blockwise, exchange_plan, kernels, partition
from seqshard.mixers.attention.block_plan import block_scores
from seqshard.mixers.attention.exchange import attend_across_shards, attend_in_groups
from seqshard.mixers.attention.exchange_plan import ExchangePlan
from seqshard.mixers.attention.holes import hide_holes
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import Scheme
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import Layout, Spans
from tests.mixers.test_attention import TREE_LAYERS, compare_with_dense, draw_states
from tests.mixers.test_exchange import draw_layout
from tests.mixers.test_partition import draw_scheme, mesh_of
from tests.parallel.common import layout_of, tokens_of, tree_layout_of
from tests.support.cases import exhaustive_except
from tests.support.memory_options import LargestTensor, LiveActivations
from tests.support.steps import assert_close
from tests.support.tree_shapes import draw_tree, paths_of
from tests.support.trees import group

MODES = ["in window", "whole"]
CPU = torch.device("cpu")


def dense_mask(tree, blocks, window, mode):
    """[tokens, tokens]: whether a query sees a key. Documents without a fork are a tree of roots."""
    paths = paths_of(*tree)
    seen = torch.zeros(len(paths), len(paths), dtype=torch.bool)
    for token, path in enumerate(paths):
        seen[token, path[-(window or 0) :]] = True
    for block in blocks if mode else ():
        for token in block:
            seen[token, (block.start if mode == "whole" else token) : block.stop] = True
    return seen


def masked_attention(query, key, value, seen, scoring):
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~seen.to(query.device), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.to(scores.dtype)[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def roots(lengths):
    return lengths, [-1] * len(lengths)


def draw_blocks(rng, edges):
    """Between these edges. They often touch an edge or each other, and may have one token, or all between two."""
    blocks = []
    for start, stop in pairwise(sorted(edges)):
        while start < stop:
            end = min(start + rng.choice([1, 2, 3, 8, 21, 60]), stop)
            if rng.random() < 0.6:
                blocks.append(range(start, end))
            start = end
    return blocks


def forks_of(lengths, parents):
    return {*accumulate(lengths), 0, *(parent + 1 for parent in parents)}


def piece_of(tree, blocks, queries, window, mode, device):
    """The spans of these queries, and their keys: from the first to the last that any of them sees."""
    columns = dense_mask(tree, blocks, window, mode)[queries.start : queries.stop].any(0).nonzero()
    paths, first = Branches(*tree), int(columns[0])
    spans = Spans.of(tree[0], device, 0, paths if paths.has_forks else None, tuple(blocks))
    return spans.part(len(queries), (range(first, queries.stop),)), slice(first, int(columns[-1]) + 1)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["auto", "blockwise"])
def test_any_stretch_of_documents_or_of_a_tree_equals_dense_attention(device, monkeypatch, kernel):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 7)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 7)
    for seed in range(100):
        rng = random.Random(seed)
        tree = draw_tree(rng, 6) if seed % 2 else roots([rng.choice([1, 2, 7, 30]) for _ in range(rng.randint(1, 4))])
        tokens, blocks = sum(tree[0]), draw_blocks(rng, forks_of(*tree))
        (query, key, value), scoring, leaves, upstream = draw_states(tokens, rng, seed, device)
        scoring = replace(scoring, kernel=kernel) if kernel != "auto" else replace(scoring, window=None, softcap=None)
        scoring = replace(scoring, blocks=rng.choice([*MODES, *MODES, None]))
        start, stop = sorted(rng.sample(range(tokens + 1), 2)) if seed % 3 else (0, tokens)
        spans, keys = piece_of(tree, blocks, range(start, stop), scoring.window, scoring.blocks, device)
        seen = dense_mask(tree, blocks, scoring.window, scoring.blocks)
        outputs = (
            kernels.attend(query[start:stop], key[keys], value[keys], spans, scoring),
            masked_attention(query, key, value, seen, scoring)[start:stop],
        )
        assert_close(*((output, *torch.autograd.grad(output, leaves, upstream[start:stop])) for output in outputs))
        causal = dense_mask(tree, blocks, scoring.window, None)
        assert block_scores(spans, scoring) == (seen & ~causal)[start:stop].sum()


def with_blocks(layout, blocks, freedom):
    """`blocks` count the real tokens."""
    pairs = torch.tensor([(block.start, block.stop) for block in blocks], dtype=torch.long).view(-1, 2)
    return Layout.cut(replace(layout.documents, blocks=pairs), layout.mesh, layout.device, layout.tree, freedom)


def check_exchange(layout, blocks, states, scoring, leaves, upstream, attend=attend_across_shards):
    """The reference has each document alone. `states` are of the distinct tokens."""
    tokens = torch.arange(len(layout.documents.slots))
    nodes, sources = (tokens, tokens) if layout.tree is None else (layout.tree.nodes, layout.tree.sources)
    local = attend(*(layout.shard(full[nodes][None]) for full in states), layout, scoring)
    gradients = torch.autograd.grad(local, leaves, layout.shard(upstream[nodes][None]))
    for gradient in gradients if layout.mesh.sp_size > 1 else ():
        dist.all_reduce(gradient)
    seen = dense_mask(roots(layout.documents.lengths), blocks, scoring.window, scoring.blocks)
    expected = masked_attention(*(full[nodes] for full in states), seen, scoring)
    assert_close(layout.gather(local)[0], expected)
    assert_close(gradients, torch.autograd.grad(expected[sources], leaves, upstream))


def draw_layout_with_blocks(rng, mesh):
    plain = draw_layout(rng, mesh)
    if (tree := plain.tree) is None:
        blocks = draw_blocks(rng, forks_of(*roots(plain.documents.lengths)))
    else:
        ends = tree.nodes[[stop - 1 for stop in accumulate(plain.documents.lengths)]] + 1
        distinct = {
            one.start: len(one) for one in draw_blocks(rng, forks_of(tree.lengths, tree.parents) | {*ends.tolist()})
        }
        blocks = [range(at, at + distinct[node]) for at, node in enumerate(tree.nodes.tolist()) if node in distinct]
    return with_blocks(plain, blocks, rng.choice(["none", "order", "zigzag", "zigzag"])), blocks


def exchange_drawn_cases(mesh, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        layout, blocks = draw_layout_with_blocks(rng, mesh)
        states, scoring, *others = draw_states(layout.counts.total, rng, seed, mesh.device)
        drawn = draw_scheme(rng, layout.spans.paths, mesh.sp_size) if mesh.sp_size > 1 else "auto"
        scheme = rng.choice(["auto", "auto", "all_to_all", "keys travel", "split by heads", drawn, drawn])
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(partition, "GROUP_QUERIES", rng.choice([1, 10**6])))
            if isinstance(scheme, Scheme):
                stack.enter_context(
                    mock.patch.object(exchange_plan, "plan_rounds", lambda of, *_, s=scheme: of.rounds(s))
                )
            else:
                scoring = replace(scoring, exchange=scheme)
            # Layers of each kind share the layout, and so its plans.
            for mode in rng.sample([*MODES, None], 2):
                attend = rng.choice([attend_across_shards, attend_in_groups])
                check_exchange(layout, blocks, states, replace(scoring, blocks=mode), *others, attend)


@pytest.mark.slow
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 2, 3))
def test_every_scheme_equals_dense_attention_for_any_blocks_documents_windows_and_heads(ranks, sp):
    ranks(sp).run(exchange_drawn_cases, range(100 * sp, 100 * sp + 40))


EDGES = {
    "over one edge": [range(10, 22)],
    "over two edges": [range(15, 33)],
    "on an edge": [range(9, 16), range(16, 25)],
    "a token over an edge": [range(8, 17), range(31, 40)],
    "one token": [range(15, 16), range(32, 33)],
    "at the documents' starts and ends": [range(5), range(30, 40), range(40, 43), range(44, 48)],
    "everything": [range(40), range(40, 48)],
}


def exchange_at_edges(mesh):
    for seed, blocks in enumerate(EDGES.values()):
        layout = with_blocks(layout_of([40, 8], mesh), blocks, "none")
        states, scoring, *others = draw_states(48, random.Random(seed), seed, mesh.device)
        for window, mode in [(None, "in window"), (1, "whole"), (4, "in window"), (4, "whole")]:
            own = replace(scoring, window=window, softcap=None, blocks=mode, exchange="keys travel")
            check_exchange(layout, blocks, states, own, *others)


@pytest.mark.slow
def test_a_block_is_exact_wherever_shards_of_16_tokens_cut_it(ranks):
    ranks(3).run(exchange_at_edges)


def test_a_rank_fetches_only_keys_that_its_queries_see():
    for seed in range(100):
        rng = random.Random(seed)
        sp, lengths = rng.randint(2, 5), [rng.choice([5, 23, 90]) for _ in range(rng.randint(1, 4))]
        mesh, window, mode = mesh_of(sp, rng.randrange(sp)), rng.choice([None, 1, 4]), rng.choice([*MODES, None])
        blocks = draw_blocks(rng, forks_of(*roots(lengths)))
        layout = with_blocks(layout_of(lengths, mesh), blocks, rng.choice(["none", "zigzag"]))
        seen = dense_mask(roots(layout.spans.lengths), layout.spans.blocks, window, mode)
        pieces = ExchangePlan(layout, 2, 1, window, "keys travel", mode).pieces
        own = tokens_of(layout.shards[mesh.sp_rank])
        fetched = [token for keys in {piece.keys for piece in pieces} for token in tokens_of(keys.tokens)]
        needed = seen[own].any(0).nonzero()[:, 0].tolist()
        assert sorted(token for token in fetched if token not in own) == [one for one in needed if one not in own]


def test_under_a_window_only_the_queries_near_an_edge_wait_for_other_ranks():
    blocks = [range(90, 120), range(140, 160), range(195, 210)]
    layout = with_blocks(layout_of([300], mesh_of(3, 1)), blocks, "none")
    for mode, first in [("in window", 107), ("whole", 120)]:
        local = ExchangePlan(layout, 2, 1, 8, "keys travel", mode).pieces[0]
        assert local.queries.tokens == (range(first, 195),)
        assert local.keys.tokens == (range(first - 7, 195),)


@pytest.mark.parametrize("blocks", [[range(20, 26)], [range(27, 31)], [range(2, 9), range(30 + 2, 30 + 12)]], ids=str)
def test_a_block_with_a_fork_or_a_documents_start_inside_is_refused(blocks):
    """The last has a shared prefix in which the documents' blocks differ."""
    layout = tree_layout_of(group(24, [6, 6]), mesh_of(1))
    with pytest.raises(ValueError, match="no document may start or fork within one"):
        with_blocks(layout, blocks, "none")


@pytest.mark.parametrize("options", [{}, {"window": 3}, {"softcap": 2.0}], ids=str)
def test_no_token_attends_to_a_hole_in_its_block(options):
    """All the later keys of token 7 are holes."""
    blocks, is_hole = (range(2, 10),), torch.zeros(12, dtype=torch.bool).index_fill_(0, torch.tensor([4, 8, 9]), True)
    scoring = Scoring(0.5, **options, has_holes=True, blocks="whole")
    states = [torch.randn(12, 1, 8, requires_grad=True) for _ in range(3)]
    seen = dense_mask(roots([12]), blocks, scoring.window, "whole") & ~is_hole
    outputs = (
        kernels.attend(*hide_holes(*states, is_hole, 0.5), Spans.of([12], CPU, blocks=blocks), scoring),
        masked_attention(*states, seen, scoring),
    )
    assert_close(*((output, *torch.autograd.grad(output.square().sum(), states)) for output in outputs))


def test_dropout_keeps_its_mask_for_backward(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 3)
    scoring, spans = Scoring(0.5, 2, dropout=0.4, blocks="whole"), Spans.of([7, 3], CPU, blocks=(range(1, 7),))

    def seeded(*states):
        torch.manual_seed(0)
        return kernels.attend(*states, spans, scoring)

    states = [torch.randn(10, heads, 2, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(seeded, states, fast_mode=True)


@pytest.mark.parametrize("options", [{}, {"window": 300}, {"softcap": 5.0}], ids=str)
def test_no_length_by_length_tensor_is_built_nor_one_of_a_block(options):
    states = [torch.randn(1500, heads, 8, requires_grad=True) for heads in (2, 1, 1)]
    spans = Spans.of([1500], CPU, blocks=(range(100, 1220), range(1220, 1476)))
    with LargestTensor() as largest:
        kernels.attend(*states, spans, Scoring(1.0, **options, blocks="whole")).sum().backward()
    assert 1500 <= largest.elements < 1120**2 / 8


def test_a_small_block_adds_little_to_the_peak_of_a_long_document():
    def peak(mode):
        states = [torch.randn(1024, 2, 16).bfloat16().requires_grad_() for _ in range(3)]
        with LiveActivations(0) as live:
            output = kernels.attend(*states, Spans.of([1024], CPU, blocks=(range(9, 25),)), Scoring(1.0, blocks=mode))
            torch.autograd.grad(output, states, output)
        return live.peak

    assert peak(None) < peak("in window") < 1.1 * peak(None)


def compare_gpu_kernels_on_blocks(device, layer, mode, on_tree):
    """The queries start and end within blocks that outgrow the window, and leave cuDNN 128 keys to take unmasked."""
    tree = [290, 1, 40, 300], [-1, 285, 279, -1] if on_tree else [-1] * 4
    blocks, queries = [range(3, 270), range(270, 272), range(291, 331), range(335, 631)], range(135, 500)

    def ours(query, key, value, scoring):
        spans, keys = piece_of(tree, blocks, queries, scoring.window, mode, device)
        rows = slice(queries.start, queries.stop)
        return kernels.attend(query[rows], key[keys], value[keys], spans, replace(scoring, blocks=mode))

    def dense(query, key, value, scoring):
        seen = dense_mask(tree, blocks, scoring.window, mode)
        return masked_attention(query, key, value, seen, scoring)[queries.start : queries.stop]

    return compare_with_dense(device, layer, sum(tree[0]), ours, dense)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "on_tree"), [("in window", False), ("whole", False), ("whole", True)])
@pytest.mark.parametrize("layer", TREE_LAYERS)
def test_each_gpu_kernel_is_as_accurate_on_blocks(device, layer, mode, on_tree):
    assert compare_gpu_kernels_on_blocks(device, layer, mode, on_tree)
