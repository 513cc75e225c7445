"""Both sparse mixers across ranks, without a model: their results, their balance, and what they send and save."""

import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from seqshard import prefixes
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Mixing
from seqshard.mixers.sparse import choice, tiles
from seqshard.mixers.sparse.blocks import Blocking
from seqshard.mixers.sparse.compressed import Compression
from seqshard.mixers.sparse.indexer import Index
from seqshard.mixers.sparse.mixer import CompressedAttention, IndexedAttention
from seqshard.mixers.sparse.selection import Selection
from seqshard.parallel import prefix_tree
from seqshard.parallel.layout import with_filler
from seqshard.plan.meta_model import lone_mesh
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.cases import exhaustive_except
from tests.support.trees import branching

HEADS, DIM, INDEX_HEADS, SCALE = 4, 3, 12, 0.4


def drawn_tree(draw, mesh, freedom):
    """Forks at any depth, often close together, with copies and beginnings. It may be too small for every rank."""
    forks = [(0, 0, draw.randint(1, draw.choice([2, 20, 120])))]
    for _ in range(draw.randint(1, draw.choice([1, 3, 14]))):
        source = draw.randrange(len(forks))
        length, near = sum(forks[source][1:]), forks[source][1] + draw.randint(1, 3)
        kept = min(draw.choice([length, near, draw.randint(1, length)]), length)
        forks.append((source, kept, draw.randint(0, draw.choice([1, 9, 40]))))
        forks += [(0, 0, draw.randint(1, 30))] * (draw.random() < 0.2)
    with patch.object(prefixes, "SHORTEST_PREFIX", 1), patch.object(prefix_tree, "LEAST_SAVING", 0):
        return tree_layout_of(branching(*forks, seed=draw.randrange(1000)), mesh, freedom)


def drawn_layout(draw, mesh, forked):
    freedom = draw.choice(["none", "order"])
    lengths = [draw.randint(1, draw.choice([2, 9, 150])) for _ in range(draw.randint(1, 5))]
    return drawn_tree(draw, mesh, freedom) if forked else layout_of(lengths, mesh, freedom)


def documents_of(layout):
    """Each one's computed tokens."""
    nodes = layout.places(torch.arange(len(layout.slots))) if layout.tree is None else layout.nodes
    return nodes.split(layout.documents.lengths)


def best(queries, weights, keys, counts, budget):
    """[tokens, blocks]: of its first `counts` blocks, those that each query keeps."""
    scores = (torch.einsum("qhd,bmd->qbmh", queries, keys).relu() * weights[:, None, None]).sum(3).amax(2)
    is_past = torch.arange(len(keys)) < counts[:, None]
    order = scores.masked_fill(~is_past, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return is_past & (order.argsort(1) < budget)


def masked_attention(query, rows, seen, values):
    rows = rows.repeat_interleave(HEADS // rows.shape[1], 1)
    scores = (SCALE * torch.einsum("qhd,khd->qhk", query, rows[..., :DIM])).masked_fill(~seen[:, None], -torch.inf)
    return torch.einsum("qhk,khd->qhd", scores.softmax(2), rows[..., values])


def assert_as_each_document_alone(layout, shapes, sharded, alone, seed):
    """Both get a tensor of each of `shapes` for their tokens, and give an output."""
    generator, local, device = torch.Generator().manual_seed(seed), layout.local_range, layout.device
    inputs = [torch.randn(len(layout.slots), *one, dtype=torch.float64, generator=generator) for one in shapes]
    own = [part[local].to(device).requires_grad_() for part in inputs]
    actual = sharded(*(with_filler(part, 0) for part in own))[: layout.local_count]
    actual.sin().sum().backward()

    expected = torch.zeros(len(layout.slots), *actual.shape[1:], dtype=torch.float64)
    for tokens in documents_of(layout):
        expected = expected.index_copy(0, tokens, alone(*(part.requires_grad_()[tokens] for part in inputs)))
    expected.sin().sum().backward()
    pairs = [(actual, expected)] + [(one.grad, other.grad) for one, other in zip(own, inputs, strict=True)]
    for ours, theirs in pairs:
        if theirs is not None:
            torch.testing.assert_close(ours.cpu(), theirs[local], msg=lambda text: f"Seed {seed}: {text}")


def check_compressed(draw, layout, seed):
    window, rate, series = draw.randint(1, 12), draw.randint(1, 9), draw.randint(1, 2)
    budget = draw.choice([None, 1, 2, 7])
    # Position ids that lag behind, or that run ahead where nothing is shared.
    shift = draw.choice([0, 0, -draw.randint(1, 20), draw.randint(1, 20) * (layout.tree is None)])
    layout.documents = replace(layout.documents, positions=(layout.documents.positions + shift).clamp(min=0))

    def compress(members, numbers):
        places = torch.arange(1, rate * series + 1, device=members.device)
        exists = (numbers[:, None] > 0) | (places > rate * (series - 1))
        return ((places * exists)[..., None] * members).mean(1).add(numbers[:, None]).sin()

    def sharded(query, key, rows, queries, weights):
        compression = Compression(rate, rows, compress, budget and Index(queries, weights, budget))
        mixer = CompressedAttention(window, compression.blocking, by_position=shift != 0)
        return Mixing(layout).mix(mixer, query, key, compression, Scoring(SCALE))

    def alone(query, key, rows, queries, weights):
        offsets, numbers = torch.arange(len(key)), torch.arange(len(key) // rate)
        members = rows[: len(numbers) * rate].unflatten(0, (len(numbers), rate))
        members = torch.cat([members[:, :, 0].roll(1, 0)] * (series - 1) + [members[:, :, -1]], 1)
        blocks, counts = compress(members, numbers), ((offsets + shift).clamp(min=0) + 1) // rate
        chosen = best(queries, weights, blocks[:, None, DIM:], counts, budget or len(key))
        back = offsets[:, None] - offsets
        seen = torch.cat([(back >= 0) & (back < window), chosen], 1)
        return masked_attention(query, torch.cat([key, blocks[:, :DIM]])[:, None], seen, slice(DIM))

    shapes = [(HEADS, DIM), (DIM,), (series, DIM + 5), (INDEX_HEADS, 5), (INDEX_HEADS,)]
    assert_as_each_document_alone(layout, shapes, sharded, alone, seed)


def check_indexed(draw, layout, seed):
    """A second layer takes the first one's choice."""
    rate, budget, local_blocks = draw.choice([1, 1, 2, 5]), draw.choice([1, 2, 7, 40]), draw.choice([0, 0, 1, 3])
    mixer = IndexedAttention(rate=rate, has_tail=rate > 1, local_blocks=local_blocks)
    groups, values = draw.choice([(1, slice(0, DIM)), (2, slice(DIM, 2 * DIM))])
    pool = draw.choice([None, lambda members: members.cumsum(1).mean(1).sin()])

    def sharded(query, states, rows, queries, weights):
        mixing, first = Mixing(layout), Selection(Index(queries, weights, budget), rows, pool)
        query = mixing.mix(mixer, query, states, values, first, Scoring(SCALE))
        assert first.chosen.shape == (len(query), choice.choice_width(mixer.pattern(layout), budget))
        return mixing.mix(mixer, query, states.cos(), values, Selection(None, None, None, first.chosen), Scoring(SCALE))

    def alone(query, states, rows, queries, weights):
        offsets = torch.arange(len(rows))
        members = rows[: len(rows) // rate * rate].unflatten(0, (len(rows) // rate, rate))
        counts = offsets // rate + 1 - local_blocks if local_blocks else (offsets + 1) // rate
        chosen = best(queries, weights, pool(members)[:, None] if pool else members, counts, budget)
        seen = (offsets >= counts[:, None] * rate) & (offsets <= offsets[:, None])
        seen[:, : len(members) * rate] |= chosen.repeat_interleave(rate, 1)
        return masked_attention(masked_attention(query, states, seen, values), states.cos(), seen, values)

    shapes = [(HEADS, DIM), (groups, 2 * DIM), (5,), (INDEX_HEADS, 5), (INDEX_HEADS,)]
    assert_as_each_document_alone(layout, shapes, sharded, alone, seed)


def check_seeds(mesh, check, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        layout, size = drawn_layout(draw, mesh, forked=seed % 2), draw.choice([8, 64])
        with (
            patch.multiple(tiles, CPU_TILE=size, ACCELERATOR_TILE=size),
            patch.object(choice, "LOW_BITS", draw.choice([3, 16])),
        ):
            check(draw, layout, seed)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_compressed, check_indexed])
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_drawn_documents_and_trees_give_what_each_document_gives_alone(ranks, sp, check):
    ranks(sp).run(check_seeds, check, range(100 * sp, 100 * sp + 30))


@pytest.mark.parametrize("seed", range(10))
def test_a_rank_gets_each_key_that_its_queries_see_once_and_no_other(seed):
    draw = random.Random(seed)
    layout = drawn_layout(draw, lone_mesh(3, seed % 3), forked=seed % 2)
    window, rate = draw.randint(1, 12), draw.randint(1, 5)
    plan = CompressedAttention(window, Blocking(rate, 1), by_position=False).plan(layout)
    paths = {
        token: path[: at + 1]
        for one in documents_of(layout)
        for path in [one.tolist()]
        for at, token in enumerate(path)
    }
    for share in (plan.indexer(2), plan.attention(2)):
        own = [paths.get(query, [query]) for query in share.queries.rows]
        last_tokens = {token for path in own for token in path[rate - 1 :: rate]}
        assert plan.pattern.last_tokens[share.blocks.rows].tolist() == sorted(last_tokens)
    assert share.window.rows.tolist() == sorted({token for path in own for token in path[-window:]})


@pytest.mark.parametrize("budget", [3, 4])
def test_a_choice_tells_blocks_apart_beyond_sixteen_bits(budget):
    layout = layout_of([140_000], lone_mesh())
    pattern, blocks = IndexedAttention().pattern(layout), np.arange(140_000)
    choices = choice.Choices(layout, pattern, blocks[-2:], blocks, budget)
    chosen = torch.tensor([[139_000, 65_535, 40_000, 65_536], [3, 131_072, 32_768, 1]], dtype=torch.int32)[:, :budget]
    packed = choices.packed(chosen)
    assert packed.nbytes == 2 * (2 * budget + 8) and choice.budget_of(packed, pattern) == budget
    assert choices.unpacked(packed).tolist() == chosen.sort().values.tolist()


LAYERS = {
    "tokens": (IndexedAttention(), [16, 512, 2048]),
    "blocks": (IndexedAttention(rate=4, has_tail=True), [4, 512]),
    "compressed": (CompressedAttention(128, Blocking(4, 2), by_position=False), [16, 512, 1024]),
    "heavily compressed": (CompressedAttention(128, Blocking(128, 1), by_position=False), [None]),
}
BATCHES = {
    "4K": ([4096], 2),
    "1M": ([2**20], 8),
    "one long among short": ([300] * 40 + [20_000] + [7] * 100, 4),
    "packed": ([int(random.Random(seed).lognormvariate(7.5, 1.5)) + 1 for seed in range(30)], 8),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("batch", [pytest.param(name, marks=[pytest.mark.slow] * (name == "1M")) for name in BATCHES])
def test_the_busiest_rank_has_at_most_1_15_times_the_mean_work(layer, batch):
    (mixer, budgets), (lengths, sp) = LAYERS[layer], BATCHES[batch]
    pattern, tokens = (
        mixer.pattern(layout_of(lengths, lone_mesh(sp), "order")),
        np.concatenate([np.arange(n) + 1 for n in lengths]),
    )
    blocks = tokens // pattern.rate
    for budget in budgets:
        indexer, attention = pattern.work(budget)
        rest = tokens % pattern.rate if mixer.window is None else tokens.clip(0, mixer.window)
        assert sum(attention) == (rest + blocks.clip(0, budget) * getattr(mixer, "rate", 1)).sum()
        assert sum(indexer) == ((budget and blocks[blocks > budget].sum()) or 0)
        assert max(indexer) <= 1.15 * np.mean(indexer) and max(attention) <= 1.15 * np.mean(attention)


def test_only_the_indexers_queries_move_in_a_long_document_and_as_few_as_balance_it():
    plan = IndexedAttention().plan(layout_of([2**16], lone_mesh(2, 1)))
    assert not plan.attention(2048).queries.crosses
    # The last rank keeps 9/16 of the scores, which reach up to token sqrt(1/4 + 9/16) of the document.
    assert len(plan.indexer(2048).queries.rows) == pytest.approx(2**16 * (13**0.5 / 4 - 0.5), abs=100)


def costs(mesh, lengths, budget):
    """The exchanges of forward and of backward, and the bytes saved over those of the inputs and the output."""
    layout, saved = layout_of(lengths, mesh), {}
    shapes = [(2, 16), (2, 32), (5,), (2, 5), (2,)]
    query, states, rows, queries, weights = (
        torch.randn(layout.local_count, *one, device=mesh.device) for one in shapes
    )

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = query.requires_grad_(), states.requires_grad_(), slice(16, 32)
    selection = Selection(Index(queries, weights, budget), rows, None)
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = Mixing(layout).mix(IndexedAttention(), *inputs, selection, Scoring(SCALE))
        in_forward = spy.call_count
        output.sum().backward()
    return in_forward, spy.call_count - in_forward, sum(saved.values()) / (query.nbytes + states.nbytes + output.nbytes)


@pytest.mark.slow
def test_a_balanced_batch_of_uncut_documents_sends_nothing(ranks):
    assert [cost[:2] for cost in ranks(sp=2).run(costs, [50, 14, 49, 15], 4)] == [(0, 0)] * 2


@pytest.mark.slow
def test_no_rank_saves_the_keys_of_others(ranks):
    for *exchanges, saved in ranks(sp=2).run(costs, [256], 4):
        # The index's keys, queries and weights, the choice, and the keys. Then the keys again, and their gradients.
        assert exchanges == [5, 2] and saved < 1.05
