"""Attention over a window and compressed blocks on one rank, without a model."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse import indexer, kernel, tiles
from seqshard.mixers.sparse.blocks import Blocking
from seqshard.mixers.sparse.indexer import Index, choose_blocks
from seqshard.mixers.sparse.mixer import CompressedAttention
from seqshard.parallel import precision
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.reference import relative_error
from tests.support.sparse import sparse_attention
from tests.support.trees import branching, forest, group


def layout_for(batch):
    """Of documents, or of their lengths if they share nothing."""
    return (layout_of if isinstance(batch[0], int) else tree_layout_of)(batch, seqshard.init_mesh())


def make_inputs(batch, device, window=5, budget=3, rate=2):
    torch.manual_seed(0)
    plan = CompressedAttention(window, Blocking(rate, 1), False).plan(layout := layout_for(batch).to(device))
    visibility, count, block_count = plan.attention(None).visibility, len(layout.slots), plan.pooling.own_blocks
    shapes = [(count, 3, 4), (count, 4), (block_count, 4), (3,), (count, 20, 6), (count, 20), (block_count, 6)]
    *inputs, queries, weights, keys = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    return visibility, [part.requires_grad_() for part in inputs], Index(queries, weights, budget), keys


def shared_key_attention(query, tokens, compressed, *settings):
    return sparse_attention(query, tokens[:, None], compressed[:, None, None], *settings, slice(0, tokens.shape[1]))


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
        monkeypatch.setattr(tiles, f"{name}_TILE", 6)
        monkeypatch.setattr(indexer, f"{name}_SCORES", 500)


def each_document(batch):
    """Its tokens and its blocks, among the computed ones. With `make_inputs`' rate."""
    layout = layout_for(batch)
    nodes = torch.arange(len(layout.slots)) if layout.tree is None else layout.tree.nodes
    documents = nodes.split(layout.documents.lengths)
    last_tokens = torch.cat([document[1::2] for document in documents]).unique()
    return [(document, torch.searchsorted(last_tokens, document[1::2].clone())) for document in documents]


@pytest.mark.parametrize(
    ("batch", "budget"), [([29, 1, 14], 3), (forest(), 3), (forest(), 11)], ids=["packed", "gathered", "masked"]
)
def test_attention_and_its_gradients_are_those_of_a_plain_loop(small_tiles, device, batch, budget):
    visibility, inputs, index, keys = make_inputs(batch, device, budget=budget)
    query, tokens, compressed, sinks = inputs
    chosen = choose_blocks(index, keys[:, None], visibility)
    actual = shared_key_attention(query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks))

    pairs = []
    for rows, blocks in each_document(batch):
        own = Index(index.queries[rows], index.weights[rows], budget)
        expected = plain_attention(query[rows], tokens[rows], compressed[blocks], sinks, own, keys[blocks])
        pairs.append(torch.stack([actual[rows], expected]))
    outputs = torch.cat(pairs, 1)
    gradients = [torch.autograd.grad(output.sin().sum(), inputs, retain_graph=True) for output in outputs]
    torch.testing.assert_close(*zip(outputs, gradients, strict=True))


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
        chosen = choose_blocks(Index(queries, weights, index.budget), keys[:, None], visibility)
        output = shared_key_attention(query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks))
        return output, *torch.autograd.grad(output, inputs, query.detach())

    for expected, actual in zip(run([part.double() for part in rounded]), run(rounded), strict=True):
        assert actual.dtype == dtype and relative_error(actual, expected) < torch.finfo(dtype).eps


def test_dropout_keeps_the_mean_and_backward_drops_what_forward_dropped(small_tiles, device):
    visibility, inputs, index, keys = make_inputs([20], device)
    chosen = choose_blocks(index, keys[:, None], visibility)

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
        chosen = (
            choose_blocks(Index(queries.to(dtype), weights.to(dtype), 3), keys[:, None].to(dtype), visibility)
            .sort()
            .values
        )
        assert chosen[20:42].tolist() == [[5, 6, 7]] * 22 and chosen[42:].tolist() == [[5, 6, 20]] * 27


def test_among_ties_a_branch_chooses_what_its_document_alone_does(small_tiles, device):
    visibility, _, index, keys = make_inputs(forest(), device)
    # One head, whose ReLU cuts off half of the blocks. Where its weight is negative, those are the best.
    queries, weights, keys = index.queries[:, :1].float(), index.weights[:, :1].float(), keys.float()
    chosen = choose_blocks(Index(queries, weights, 3), keys[:, None], visibility).cpu()
    for rows, blocks in each_document(forest()):
        alone = choose_blocks(
            Index(queries[rows], weights[rows], 3), keys[blocks, None], make_inputs([len(rows)], device)[0]
        )
        # The queries before have no more blocks than they may keep.
        assert chosen[rows[7:]].sort().values.tolist() == blocks[alone[7:].cpu()].sort().values.tolist()


def flops_of(batch, device):
    visibility, (query, tokens, compressed, sinks), index, keys = make_inputs(batch, device)
    with FlopCounterMode(display=False) as counter:
        chosen = choose_blocks(index, keys[:, None], visibility)
        shared_key_attention(query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks)).sum().backward()
    return counter.get_total_flops(), visibility.tiles


def test_short_branches_share_tiles_and_cost_no_more_than_one_document_of_the_distinct_tokens(device):
    (flops, tree_tiles), (most, chain_tiles) = flops_of(group(101, [6] * 40), device), flops_of([341], device)
    assert len(tree_tiles) == len(chain_tiles) and flops <= most


def test_forks_that_lie_far_apart_do_not_widen_a_tile_without_bound(small_tiles, device):
    documents = branching((0, 0, 140), *((0, kept, 1) for kept in range(20, 140, 10)))
    assert max(tile.window.size for tile in make_inputs(documents, device)[0].tiles) <= 2 * (6 + 5)


def test_sparse_attention_costs_the_same_for_each_token_at_any_length(small_tiles, device):
    def cost(length):
        visibility, (query, tokens, compressed, sinks), index, keys = make_inputs([length], device)
        chosen = choose_blocks(index, keys[:, None], visibility)
        with FlopCounterMode(display=False) as counter:
            shared_key_attention(
                query, tokens, compressed, chosen, visibility, Scoring(0.3, sinks=sinks)
            ).sum().backward()
        return counter.get_total_flops()

    short, medium, long = map(cost, (90, 120, 150))
    assert long - medium == medium - short > 0
