"""Blocks, their exchanges and attention over them, without a model."""

import random
from itertools import accumulate

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse import blocks, indexer, kernel
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.indexer import Index, choose_blocks
from seqshard.mixers.sparse.kernel import shared_key_attention
from seqshard.parallel import precision
from tests.parallel.common import layout_of
from tests.support.cases import exhaustive_except
from tests.support.reference import relative_error


def plan_of(lengths, mesh):
    return BlockPlan(layout_of(lengths, mesh))


def check_tables(mesh, seed):
    """Each token carries its own number through the exchanges, and each query must find what a plain loop gives it."""
    draw = random.Random(seed)
    lengths = [draw.randint(1, draw.choice([2, 9, 150])) for _ in range(draw.randint(0, 5))]
    window, rate, series = draw.randint(1, 12), draw.randint(1, 9), draw.randint(1, 2)
    plan = plan_of(lengths, mesh)
    tables = plan.tables(window, Blocking(rate, series), mesh.device)
    local = plan.layout.shard(torch.arange(sum(lengths), device=mesh.device)[None], filler=-1)
    tokens = torch.cat([tables.halo.exchange(local), local])
    rows = (tokens[:, None] * series + torch.arange(series, device=mesh.device)).flatten()
    own = torch.cat([tables.numbers[:, None], rows[tables.members]], 1)[: tables.own_blocks]
    fetched = tables.fetch(own).cpu()

    starts = [start for start, length in zip(accumulate([0, *lengths]), lengths, strict=False) for _ in range(length)]
    queries, read = iter(local.tolist()), set()
    for tile in tables.visibility.tiles:
        token_masks, block_masks = tables.visibility.token_mask(tile).cpu(), tables.visibility.block_mask(tile).cpu()
        assert tile.most_blocks == (~block_masks).sum(1).max()
        for tokens_mask, blocks_mask, query in zip(token_masks, block_masks, queries, strict=False):
            start = starts[query] if query >= 0 else query
            seen = tokens.cpu()[tile.window.start : tile.window.stop][~tokens_mask]
            assert seen.tolist() == list(range(max(start, query - window + 1), query + 1)), seed
            expected = []
            for number, first in enumerate(range(start, query - rate + 2, rate)):
                before = range(first - rate, first) if number else [first + rate - 1] * rate
                members = [token * 2 for token in before] if series == 2 else []
                expected.append([number, *members, *((token + 1) * series - 1 for token in range(first, first + rate))])
            assert fetched[tile.blocks.start : tile.blocks.stop][~blocks_mask].tolist() == expected, seed
            read |= {tuple(block) for block in expected}
    assert next(queries, None) is None and len(read) == len(fetched), seed


def check_seeds(mesh, seeds):
    for seed in seeds:
        check_tables(mesh, seed)


@pytest.mark.slow
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 1, 3))
def test_each_query_sees_its_window_and_its_documents_finished_blocks(ranks, sp):
    ranks(sp).run(check_seeds, range(100 * sp, 100 * sp + 60))


def make_inputs(lengths, device, window=5, budget=3, rate=2):
    torch.manual_seed(0)
    visibility = plan_of(lengths, seqshard.init_mesh()).tables(window, Blocking(rate, 1), device).visibility
    count, block_count = sum(lengths), sum(length // rate for length in lengths)
    shapes = [(count, 3, 4), (count, 4), (block_count, 4), (3,), (count, 20, 6), (count, 20), (block_count, 6)]
    *inputs, queries, weights, keys = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    return visibility, [part.requires_grad_() for part in inputs], Index(queries, weights, budget), keys


def plain_attention(query, tokens, compressed, sinks, index, keys):
    """One document, with `make_inputs`' window and rate."""
    outputs = []
    for at, heads in enumerate(query):
        scores = index.weights[at] @ (index.queries[at] @ keys[: (at + 1) // 2].T).relu()
        seen = torch.cat([tokens[max(at - 4, 0) : at + 1], compressed[scores.argsort(descending=True)[: index.budget]]])
        outputs.append(torch.cat([0.3 * heads @ seen.T, sinks[:, None]], 1).softmax(1)[:, :-1] @ seen)
    return torch.stack(outputs)


@pytest.fixture
def small_tiles(monkeypatch):
    """With a budget of 3, a document's first tile then needs no choice, its second masks, and later ones gather."""
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(blocks, f"{name}_TILE", 6)
        monkeypatch.setattr(indexer, f"{name}_SCORES", 500)


def test_attention_and_its_gradients_are_those_of_a_plain_loop(small_tiles, device):
    lengths = [29, 1, 14]
    visibility, inputs, index, keys = make_inputs(lengths, device)
    query, tokens, compressed, sinks = inputs
    chosen = choose_blocks(index, keys, visibility)
    actual = shared_key_attention(query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks))

    by_token = (part.split(lengths) for part in (query, tokens, index.queries, index.weights))
    by_block = (part.split([length // 2 for length in lengths]) for part in (compressed, keys))
    expected = [
        plain_attention(one, own_tokens, own_blocks, sinks, Index(queries, weights, index.budget), own_keys)
        for one, own_tokens, queries, weights, own_blocks, own_keys in zip(*by_token, *by_block, strict=True)
    ]
    results = [(output, torch.autograd.grad(output.sin().sum(), inputs)) for output in (actual, torch.cat(expected))]
    torch.testing.assert_close(*results)


@pytest.fixture
def half_operands(monkeypatch, device):
    """On a CPU too, matmuls take half precision and give fp32, as cuBLAS's do."""
    bmm = torch.bmm

    def like_cublas(left, right, out_dtype=None):
        assert left.dtype == right.dtype
        return bmm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype))

    if device.type == "cpu":
        monkeypatch.setattr(torch, "bmm", like_cublas)
        for module in (precision, indexer, kernel):
            monkeypatch.setattr(module, "as_operand", lambda states: states)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_operands_change_no_choice_and_cost_only_their_rounding(small_tiles, half_operands, device, dtype):
    visibility, inputs, index, keys = make_inputs([29, 1, 14], device)
    rounded = [part.detach().to(dtype) for part in (*inputs, index.queries, index.weights, keys)]

    def run(parts):
        *inputs, queries, weights, keys = parts
        query, tokens, compressed, sinks = (part.requires_grad_() for part in inputs)
        chosen = choose_blocks(Index(queries, weights, index.budget), keys, visibility)
        output = shared_key_attention(query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks))
        return output, *torch.autograd.grad(output, inputs, query.detach())

    for expected, actual in zip(run([part.double() for part in rounded]), run(rounded), strict=True):
        assert actual.dtype == dtype and relative_error(actual, expected) < torch.finfo(dtype).eps


def test_dropout_keeps_the_mean_and_backward_drops_what_forward_dropped(small_tiles, device):
    visibility, inputs, index, keys = make_inputs([20], device)
    chosen = choose_blocks(index, keys, visibility)

    def attend(query, tokens, compressed, sinks, seed=0, dropout=0.3):
        torch.manual_seed(seed)
        scoring = Scoring(0.3, sinks=sinks, dropout=dropout)
        return shared_key_attention(query, tokens, compressed, chosen, visibility, scoring)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)
    errors = torch.stack([attend(*inputs, seed) for seed in range(100)]) - attend(*inputs, dropout=0.0)
    assert errors.mean(0).norm() < 0.13 * errors[0].norm()


def test_of_blocks_that_score_zero_the_earliest_are_chosen(small_tiles, device):
    visibility, _, index, keys = make_inputs([9, 60], device)
    # The second document's blocks are 4 to 33. Only block 20 scores above 0, and block 4 below.
    queries, weights, keys = torch.zeros_like(index.queries), torch.ones_like(index.weights), torch.zeros_like(keys)
    queries[:, 0, 0] = queries[:, 1, 1] = keys[20, 0] = keys[4, 1] = 1e-6
    weights[:, 1] = -1
    for dtype in (torch.float32, torch.bfloat16):
        chosen = choose_blocks(Index(queries.to(dtype), weights.to(dtype), 3), keys.to(dtype), visibility).sort().values
        assert chosen[20:42].tolist() == [[5, 6, 7]] * 22 and chosen[42:].tolist() == [[5, 6, 20]] * 27


def test_sparse_attention_costs_the_same_for_each_token_at_any_length(small_tiles, device):
    def cost(length):
        visibility, (query, tokens, compressed, sinks), index, keys = make_inputs([length], device)
        chosen = choose_blocks(index, keys, visibility)
        with FlopCounterMode(display=False) as counter:
            shared_key_attention(
                query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks)
            ).sum().backward()
        return counter.get_total_flops()

    short, medium, long = map(cost, (30, 60, 90))
    assert long - medium == medium - short > 0
