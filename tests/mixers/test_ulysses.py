"""How attention is shared among ranks, and what travels for it."""

import random
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqshard.mixers.attention import partition, ulysses
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import partition_attention
from seqshard.mixers.attention.ulysses import ulysses_attention
from tests.mixers.test_attention import dense_attention, draw_case
from tests.parallel.common import layout_of
from tests.support.steps import assert_close


def keys_seen(lengths, window):
    return [min(place + 1, window or length) for length in lengths for place in range(length)]


def test_the_ranks_pieces_cover_each_query_once_and_have_equal_work(monkeypatch):
    for seed in range(300):
        rng = random.Random(seed)
        monkeypatch.setattr(partition, "GROUP_QUERIES", rng.choice([1, 50, 10**6]))
        lengths = [rng.choice([1, 2, 9, 40, 90]) for _ in range(rng.randint(1, 5))]
        kv_heads, group, ranks, window = rng.randint(1, 6), rng.randint(1, 5), rng.randint(1, 9), rng.choice([None, 7])
        seen = keys_seen(lengths, window)
        covered = Counter()
        for pieces in partition_attention(lengths, kv_heads * group, kv_heads, window, ranks):
            work = sum(len(piece.queries.heads) * seen[token] for piece in pieces for token in piece.queries.tokens)
            assert abs(work - kv_heads * group * sum(seen) / ranks) <= max(seen), "within one query of the mean"
            for piece in pieces:
                queries, keys = piece.queries, piece.keys
                covered.update((head, token) for head in queries.heads for token in queries.tokens)
                first = queries.tokens.start
                assert keys.tokens == range(first + 1 - seen[first], queries.tokens.stop)
                served = Counter(head // group for head in queries.heads)
                assert list(served) == list(keys.heads) and len(set(served.values())) == 1
            key_runs = {piece.keys.heads for piece in pieces}
            assert sum(map(len, key_runs)) == len(set().union(*key_runs))
        assert len(covered) == covered.total() == kv_heads * group * sum(lengths)
        assert max(covered) == (kv_heads * group - 1, sum(lengths) - 1)


def exchange_drawn_cases(mesh):
    for seed in range(40):
        states, lengths, scoring, leaves, upstream = draw_case(seed, mesh.device)
        layout = layout_of(lengths, mesh)
        with mock.patch.object(partition, "GROUP_QUERIES", [1, 10**6][seed % 2]):
            local = ulysses_attention(*(layout.shard(full[None]) for full in states), layout, scoring)
        gradients = torch.autograd.grad(local, leaves, layout.shard(upstream[None]))
        for gradient in gradients:
            dist.all_reduce(gradient)
        expected = dense_attention(*states, lengths, scoring)
        assert_close(layout.gather(local)[0], expected)
        assert_close(gradients, torch.autograd.grad(expected, leaves, upstream))


@pytest.mark.parametrize("sp", [2, 3, 4])
@pytest.mark.slow
def test_ulysses_equals_dense_attention_for_any_heads_and_lengths(ranks, sp):
    ranks(sp).run(exchange_drawn_cases)


@contextmanager
def recorded():
    """Each exchange's start, the wait for it, and each kernel call, with the tensors involved."""
    events, exchange, attend = [], dist.all_to_all_single, ulysses.attend

    def start(received, sent, *args, **kwargs):
        events.append(("start", received, sent))
        work = exchange(received, sent, *args, **kwargs)
        return mock.Mock(wait=lambda: (events.append(("wait", received)), work.wait()))

    def kernel(query, key, value, *args):
        output = attend(query, key, value, *args)
        events.append(("attend", query, key, value, output))
        output.register_hook(lambda _: events.append(("attend backward",)))
        return output

    with mock.patch.object(dist, "all_to_all_single", start), mock.patch.object(ulysses, "attend", kernel):
        yield events


def record_a_layer(mesh, heads, kv_heads, group_queries):
    """Values are of another size than keys, to tell their messages apart."""
    layout = layout_of([64], mesh)
    shapes = [(heads, 8), (kv_heads, 8), (kv_heads, 16 if group_queries is None else 8)]
    states = [torch.randn(layout.local_count, *shape, device=mesh.device, requires_grad=True) for shape in shapes]
    with recorded() as events, mock.patch.object(partition, "GROUP_QUERIES", group_queries or 1):
        output = ulysses_attention(*states, layout, Scoring(1.0))
        forward = list(events)
        output.sum().backward()
    return forward, events[len(forward) :]


def values_received(mesh):
    forward, _ = record_a_layer(mesh, 9, 3, None)
    before_attention = forward[: [event[0] for event in forward].index("wait")]
    return sum(len(event[1]) for event in before_attention if event[1].shape[1] == 16)


def test_a_kv_head_reaches_a_rank_once(ranks):
    # Each rank has four and a half query heads, in five kernel calls, over two KV heads.
    assert ranks(2).run(values_received) == [2 * 64] * 2


def check_overlap_and_views(mesh):
    forward, backward = record_a_layer(mesh, 4, 4, 64)
    there, back = ["start"] * 3, ["wait"] * 3
    assert [event[0] for event in forward] == there * 2 + [*back, "attend", "start"] * 2 + ["wait"] * 2
    assert [event[0] for event in backward] == ["start"] * 2 + ["wait", "attend backward", *there] * 2 + back * 2

    messages = {tensor.data_ptr() for kind, *tensors in forward if kind == "start" for tensor in tensors}
    operands = {tensor.data_ptr() for kind, *tensors in forward if kind == "attend" for tensor in tensors}
    assert len(operands) == 8 and operands <= messages


def test_groups_of_heads_are_exchanged_while_others_attend_and_kernels_work_on_the_messages(ranks):
    ranks(2).run(check_overlap_and_views)
