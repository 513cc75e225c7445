"""Attention on a prefix tree, against dense attention on each of its documents alone."""

import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from seqshard import UnsupportedModelError
from seqshard.mixers.attention import blockwise, flash_attn, kernels, partition, tree_plan
from seqshard.mixers.attention.exchange import attend_across_shards, attend_in_groups
from seqshard.mixers.attention.holes import hide_holes
from seqshard.mixers.attention.kernels import Workload
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.tree_plan import plan_levels
from tests.mixers.test_attention import dense_attention, draw_states
from tests.parallel.common import tree_layout_of
from tests.support.batches import make_documents
from tests.support.cases import exhaustive_except
from tests.support.cuda_attention import FlashAttnVarlen
from tests.support.models import tiny
from tests.support.reference import relative_error
from tests.support.steps import assert_close, assert_within_bf16_limit
from tests.support.tree_shapes import comb, draw_tree, groups, on_each_path, paths_of, spans_of
from tests.support.trees import assert_shared_step_matches_reference, branching, forest, group


def piece_of(tree, queries, window, device="cpu"):
    """The spans of these queries, and their keys: from the first that any of them sees."""
    paths = paths_of(*tree)
    keys = range(min(paths[token][-(window or 0) :][0] for token in queries), queries.stop)
    return spans_of(*tree, device).part(len(queries), (keys,)), slice(keys.start, keys.stop)


@pytest.mark.parametrize("kernel", ["auto", "blockwise"])
@pytest.mark.slow
def test_any_stretch_of_a_tree_attends_as_its_documents_do_alone(device, monkeypatch, kernel):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 7)
    monkeypatch.setattr(blockwise, "ACCELERATOR_BLOCK", 7)
    for seed in range(60):
        rng = random.Random(seed)
        tree = draw_tree(rng)
        tokens = sum(tree[0])
        (query, key, value), scoring, leaves, upstream = draw_states(tokens, rng, seed, device)
        scoring = replace(scoring, kernel=kernel) if kernel != "auto" else replace(scoring, window=None, softcap=None)
        start, stop = sorted(rng.sample(range(tokens + 1), 2)) if seed % 3 else (0, tokens)
        spans, keys = piece_of(tree, range(start, stop), scoring.window, device)
        outputs = (
            kernels.attend(query[start:stop], key[keys], value[keys], spans, scoring),
            on_each_path(dense_attention, query, key, value, tree, scoring)[start:stop],
        )
        assert_close(*((output, *torch.autograd.grad(output, leaves, upstream[start:stop])) for output in outputs))


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"softcap": 2.0}], ids=str)
def test_no_branch_attends_to_a_hole_in_its_prefix(options):
    """The run of tokens 4 to 6 is all holes, so one of a query's calls has nothing to attend to."""
    tree, holes = ([9, 3, 2, 4], [-1, 6, 9, 3]), torch.tensor([2, 4, 5, 6, 9])
    is_hole, scoring = torch.zeros(18, dtype=torch.bool).index_fill_(0, holes, True), Scoring(0.5, **options)
    states = [torch.randn(18, 1, 8, requires_grad=True) for _ in range(3)]
    actual = kernels.attend(*hide_holes(*states, is_hole, 0.5), spans_of(*tree), replace(scoring, has_holes=True))
    expected = []
    for token, path in enumerate(paths_of(*tree)):
        if token not in holes:
            seen = [one for one in path[-(scoring.window or 0) :] if one not in holes]
            expected.append(dense_attention(*(one[seen] for one in states), [len(seen)], scoring)[-1])
    outputs = actual[~is_hole], torch.stack(expected)
    assert_close(*((output, *torch.autograd.grad(output.square().sum(), states)) for output in outputs))


@pytest.fixture
def package(monkeypatch):
    """Host tensors go to a stand-in for flash-attn 2. Gives the storages of the keys and outputs of its calls."""
    workload, storages = Workload("cuda", torch.bfloat16, 8, (8, 0), installed={2: frozenset()}), []

    def function(*states, **named):
        output = FlashAttnVarlen.apply(*states, named)
        storages.extend(StorageWeakRef(one.untyped_storage()) for one in (states[1], output))
        return output

    monkeypatch.setattr(Workload, "of", lambda *_: workload)
    monkeypatch.setattr(flash_attn, "_varlen_function", lambda _: function)
    return storages


@pytest.mark.parametrize("window", [None, 20])
def test_a_soft_cap_stays_on_flash_attn_which_keeps_no_copy_of_a_prefix(package, window):
    tree, scoring = groups(2), Scoring(0.5, window, softcap=2.0)
    *states, upstream = (torch.randn(sum(tree[0]), 2, 8).bfloat16().requires_grad_() for _ in range(4))
    output = kernels.attend(*states, spans_of(*tree), scoring)
    held = {StorageWeakRef(one.untyped_storage()) for one in (states[1], output)}
    assert package and all(storage.expired() or storage in held for storage in package)

    def results(output):
        return output, *torch.autograd.grad(output, states, upstream.to(output.dtype), retain_graph=True)

    exact = results(on_each_path(dense_attention, *(one.double() for one in states), tree, scoring))
    rounded = results(on_each_path(dense_attention, *states, tree, scoring))
    recomputed = checkpoint(kernels.attend, *states, spans_of(*tree), scoring, use_reentrant=False)
    for ours in map(results, (output, output, recomputed)):
        for own, stock, right in zip(ours, rounded, exact, strict=True):
            assert relative_error(own, right) <= 1.5 * relative_error(stock, right)
    with torch.inference_mode():
        assert torch.equal(kernels.attend(*(one.clone() for one in states), spans_of(*tree), scoring), output)


def test_a_flash_attn_that_saves_other_tensors_is_refused(package, monkeypatch):
    monkeypatch.setattr(flash_attn, "_varlen_function", lambda _: lambda query, *_, **__: query.sin())
    states = torch.zeros(88, 1, 8, dtype=torch.bfloat16)
    with pytest.raises(UnsupportedModelError, match="does not save what attention to a shared prefix needs"):
        kernels.attend(states, states, states, spans_of(*groups(1)), Scoring(1.0, softcap=2.0))


def test_the_levels_have_each_score_once(monkeypatch):
    monkeypatch.setattr(tree_plan, "GATHERED_KEYS", 1)
    for seed in range(150):
        rng = random.Random(seed)
        tree, window = draw_tree(rng, 30), rng.choice([None, None, 1, 6, 20])
        paths = paths_of(*tree)
        queries = range(rng.randrange(len(paths)), len(paths))
        spans, keys = piece_of(tree, queries, window)
        if not spans.branches:
            continue
        seen = {token: [] for token in queries}
        for documents, causal in plan_levels(spans, window):
            sides = [[[keys.start + token for run in side for token in run] for side in one] for one in documents]
            assert set(Counter(token for rows, _ in sides for token in rows).values()) == {1}
            assert sum(len(columns) for _, columns in sides) <= keys.stop - keys.start, "no more than are held"
            for rows, columns in sides:
                for place, token in enumerate(rows, len(columns) - len(rows) + 1):
                    seen[token] += columns[:place][-(window or 0) :] if causal else columns
        assert all(sorted(seen[token]) == paths[token][-(window or 0) :] for token in queries)


@pytest.mark.parametrize(
    ("tree", "most"), [(groups(1), 4), (groups(1250), 4), (comb(1000, 0.0), 11), (comb(1000, 0.5), 11)]
)
def test_the_levels_are_few_for_any_number_of_groups_and_of_turns(tree, most):
    assert len(plan_levels(spans_of(*tree), None)) <= most


@pytest.mark.parametrize("options", [{}, {"window": 30}], ids=str)
def test_only_the_distinct_tokens_are_saved(options):
    tree, saved = groups(2), []
    states = [torch.randn(sum(tree[0]), 2, 8, requires_grad=True) for _ in range(3)]
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.numel()), lambda _: None):
        kernels.attend(*states, spans_of(*tree), Scoring(1.0, **options))
    assert sum(saved) == sum(tree[0]) * 2 * (4 * 8 + 1)


def test_blockwise_skips_the_tiles_of_other_branches_and_those_beyond_the_window(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 8)
    tree, window = ([200, *[40] * 7], [-1, *[159] * 7]), 64
    states, tiles, scores = torch.zeros(480, 1, 8), [], blockwise._Tiles.scores
    monkeypatch.setattr(blockwise._Tiles, "scores", lambda *args: tiles.append(scores(*args)) or tiles[-1])
    kernels.attend(states, states, states, spans_of(*tree), Scoring(1.0, window))
    assert sum(map(torch.numel, tiles)) <= sum(min(len(path), window) + 8 for path in paths_of(*tree))


def exchange_drawn_trees(mesh):
    for seed in range(20):
        rng, forks = random.Random(seed), [(0, 0, 24)]
        for _ in range(rng.randint(1, 6)):
            source = rng.randrange(len(forks))
            forks.append((source, rng.randint(16, sum(forks[source][1:])), rng.choice([0, 1, 5, 12])))
        layout = tree_layout_of(branching(*forks, (0, 0, 3), seed=seed), mesh)
        nodes, sources = layout.tree.nodes, layout.tree.sources
        states, scoring, leaves, upstream = draw_states(len(sources), rng, seed, mesh.device)
        with mock.patch.object(partition, "GROUP_QUERIES", [1, 10**6][seed % 2]):
            attend = attend_in_groups if seed % 3 else attend_across_shards
            local = attend(*(full[layout.local_range] for full in states), layout, scoring)
        gradients = torch.autograd.grad(local, leaves, upstream[layout.local_range])
        for gradient in gradients if mesh.sp_size > 1 else ():
            dist.all_reduce(gradient)
        expected = dense_attention(*(full[nodes] for full in states), layout.documents.lengths, scoring)
        assert_close(layout.gather(local)[0], expected)
        assert_close(gradients, torch.autograd.grad(expected[sources], leaves, upstream))


@pytest.mark.slow
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_the_exchange_on_a_tree_equals_dense_attention_for_any_heads(ranks, sp):
    ranks(sp).run(exchange_drawn_trees)


@pytest.mark.slow
@pytest.mark.parametrize("sp", [3, 2])
@pytest.mark.parametrize("model_type", ["gpt_oss", "gemma2", "mistral", "deepseek_v3"])
@pytest.mark.exhaustive
def test_windows_sinks_soft_caps_and_narrow_values_are_exact_in_a_model(ranks, model_type, sp):
    assert_shared_step_matches_reference(ranks(sp), tiny(model_type), forest())


@pytest.mark.slow
def test_a_step_on_trees_in_bf16_is_within_the_limit(ranks):
    batches = [group(24, [9, 4, 7], seed) + forest(seed)[:5] + make_documents([5], seed=seed) for seed in range(8)]
    assert_within_bf16_limit(ranks(2), tiny("llama"), batches)
