"""Sparse attention's torch kernels against dense masks, for each way of laying out keys and values."""

import pytest
import torch

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse import indexer, kernel, tiles
from seqshard.mixers.sparse.indexer import Index, choose_blocks
from seqshard.mixers.sparse.tiles import Bounds, Visibility
from tests.support.sparse import sparse_attention

# KV heads, keys of a block, key dim, width, and a row's value.
LAYOUTS = {
    "shared": (1, 1, 4, 4, slice(0, 4)),
    "latent": (1, 1, 6, 6, slice(0, 4)),
    "side by side": (2, 3, 4, 7, slice(4, 7)),
}
QUERIES, TOKENS, BLOCKS, HEADS = 31, 40, 26, 4


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(tiles, f"{name}_TILE", 6)
        monkeypatch.setattr(indexer, f"{name}_SCORES", 200)
        monkeypatch.setattr(kernel, f"{name}_GATHERED", 150)


def drawn_visibility(is_tree, device):
    """Queries in no order, of which some see no token, no block or nothing. Also what each sees of each kind."""
    first_tokens, first_blocks = torch.randint(TOKENS - 4, (QUERIES,)), torch.randint(4, (QUERIES,))
    counts = (torch.arange(QUERIES) - 7).clamp(0, BLOCKS - 4) * (torch.rand(QUERIES) < 0.8)
    bounds = [first_tokens, first_tokens + torch.arange(QUERIES) % 5, first_blocks, first_blocks + counts]
    tree = [torch.randint(20, (QUERIES,)), torch.randint(50, (TOKENS,)), torch.randint(50, (BLOCKS,))]
    seen = []
    for starts, stops, ends in zip(bounds[::2], bounds[1::2], tree[1:], strict=True):
        keys = torch.arange(len(ends))
        seen.append((starts[:, None] <= keys) & (keys < stops[:, None]) & ((tree[0][:, None] < ends) | (not is_tree)))
    visibility = Visibility(Bounds(*bounds, seen[1].sum(1)), tree if is_tree else None, 4, device)
    return visibility, *(mask.to(device) for mask in seen)


def drawn(*shape, device):
    return torch.randn(shape, dtype=torch.float64).to(device)


@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(("members", "rectified"), [(1, True), (3, False)])
def test_a_query_keeps_its_best_blocks_and_of_equal_ones_the_earliest(device, is_tree, members, rectified):
    torch.manual_seed(0)
    visibility, _, seen = drawn_visibility(is_tree, device)
    index = Index(drawn(QUERIES, 2, 5, device=device), drawn(QUERIES, 2, device=device), 9, rectified)
    keys = drawn(BLOCKS, members, 5, device=device)
    scores = torch.einsum("qhd,bmd->qbmh", index.queries, keys)
    scores = ((scores.relu() if rectified else scores) * index.weights[:, None, None]).sum(3).amax(2)
    best, blocks = scores.masked_fill(~seen, -torch.inf).sort(descending=True, stable=True)
    expected = blocks.masked_fill(best.isinf(), -1)[:, : index.budget]
    assert choose_blocks(index, keys, visibility).sort().values.tolist() == expected.sort().values.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_tree", [False, True])
@pytest.mark.parametrize(
    ("budget", "has_sinks"), [(1, False), (7, True), (99, False)], ids=["gathered", "masked", "all"]
)
def test_attention_and_its_gradients_are_those_under_a_dense_mask(device, layout, is_tree, budget, has_sinks):
    torch.manual_seed(1)
    groups, size, dim, width, values = LAYOUTS[layout]
    visibility, seen_tokens, seen_blocks = drawn_visibility(is_tree, device)
    index = Index(drawn(QUERIES, 9, 5, device=device), drawn(QUERIES, 9, device=device), budget)
    if (chosen := choose_blocks(index, drawn(BLOCKS, 1, 5, device=device), visibility)) is not None:
        seen_blocks = (chosen[..., None] == torch.arange(BLOCKS, device=device)).any(1)
    shapes = [(QUERIES, HEADS, dim), (TOKENS, groups, width), (BLOCKS, size, groups, width), (HEADS,)]
    query, tokens, blocks, sinks = inputs = [drawn(*shape, device=device).requires_grad_() for shape in shapes]
    scoring = Scoring(0.3, sinks=sinks if has_sinks else None)
    actual = sparse_attention(query, tokens, blocks, chosen, visibility, scoring, values)

    rows = torch.cat([tokens, blocks.flatten(0, 1)]).repeat_interleave(HEADS // groups, 1)
    seen = torch.cat([seen_tokens, seen_blocks.repeat_interleave(size, 1)], 1)
    assert not seen.any(1).all()
    scores = (0.3 * torch.einsum("qhd,khd->qhk", query, rows[..., :dim])).masked_fill(~seen[:, None], -torch.inf)
    last = (sinks if has_sinks else torch.full_like(sinks, -1e9)).expand(QUERIES, -1)[..., None]
    expected = torch.einsum("qhk,khd->qhd", torch.cat([scores, last], 2).softmax(2)[..., :-1], rows[..., values])
    gradients = [torch.autograd.grad(output.sin().sum(), inputs[: 3 + has_sinks]) for output in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))


@pytest.mark.parametrize("seed", range(3))
def test_of_equal_scores_the_earliest_block_is_chosen(seed):
    generator = torch.Generator().manual_seed(seed)
    scores, mask = (
        torch.randint(-2, 3, (2, 5, 40), generator=generator) / 3,
        torch.rand(5, 40, generator=generator) < 0.5,
    )
    expected = scores.masked_fill(mask, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :19]
    assert torch.equal(indexer.best_blocks(scores, mask, 19).sort().values, expected.sort().values)
