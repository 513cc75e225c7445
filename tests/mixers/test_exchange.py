"""How attention is shared among ranks, and what travels for it."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqshard.mixers.attention import exchange, exchange_plan, partition
from seqshard.mixers.attention.exchange import attend_across_shards
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.partition import Scheme
from tests.mixers.test_attention import dense_attention, draw_states
from tests.mixers.test_partition import draw_scheme
from tests.parallel.common import layout_of, tree_layout_of
from tests.support.cases import exhaustive_except
from tests.support.steps import assert_close
from tests.support.trees import branching


def draw_layout(rng, mesh):
    freedom = rng.choice(["none", "order", "zigzag", "zigzag"])
    if rng.random() < 0.6:
        return layout_of([rng.choice([1, 2, 7, 16, 23, 60]) for _ in range(rng.randint(1, 6))], mesh, freedom)
    forks = [(0, 0, 24)]
    for _ in range(rng.randint(1, 6)):
        source = rng.randrange(len(forks))
        forks.append((source, rng.randint(16, sum(forks[source][1:])), rng.choice([0, 1, 5, 12])))
    others = [(0, 0, rng.choice([1, 3, 30])) for _ in range(rng.randint(0, 2))]
    return tree_layout_of(branching(*forks, *others, seed=rng.randrange(1000)), mesh, freedom)


def exchange_drawn_cases(mesh, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        layout = draw_layout(rng, mesh)
        tokens = torch.arange(len(layout.documents.slots))
        nodes, sources = (tokens, tokens) if layout.tree is None else (layout.tree.nodes, layout.tree.sources)
        states, scoring, leaves, upstream = draw_states(len(sources), rng, seed, mesh.device)
        scheme = rng.choice(["auto", "all_to_all", *[draw_scheme(rng, layout.spans.paths, mesh.sp_size)] * 3])
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(partition, "GROUP_QUERIES", rng.choice([1, 10**6])))
            if isinstance(scheme, Scheme):
                stack.enter_context(
                    mock.patch.object(exchange_plan, "plan_rounds", lambda of, *_, s=scheme: of.rounds(s))
                )
            else:
                scoring = replace(scoring, exchange=scheme)
            local = attend_across_shards(*(layout.shard(full[nodes][None]) for full in states), layout, scoring)
        gradients = torch.autograd.grad(local, leaves, layout.shard(upstream[nodes][None]))
        for gradient in gradients:
            dist.all_reduce(gradient)
        expected = dense_attention(*(full[nodes] for full in states), layout.documents.lengths, scoring)
        assert_close(layout.gather(local)[0], expected)
        assert_close(gradients, torch.autograd.grad(expected[sources], leaves, upstream))


@pytest.mark.parametrize("sp", exhaustive_except([2, 3, 4], 2, 4))
@pytest.mark.slow
def test_every_scheme_equals_dense_attention_for_any_documents_windows_and_heads(ranks, sp):
    ranks(sp).run(exchange_drawn_cases, range(100 * sp, 100 * sp + 50))


@contextmanager
def recorded():
    """Each exchange's start, the wait for it, and each kernel call, with the tensors involved."""
    events, all_to_all, attend = [], dist.all_to_all_single, exchange.attend

    def start(received, sent, *args, **kwargs):
        events.append(("start", received, sent))
        work = all_to_all(received, sent, *args, **kwargs)
        return mock.Mock(wait=lambda: (events.append(("wait", received)), work.wait()))

    def kernel(query, key, value, *args):
        output = attend(query, key, value, *args)
        events.append(("attend", query, key, value, output))
        output.register_hook(lambda _: events.append(("attend backward",)))
        return output

    with mock.patch.object(dist, "all_to_all_single", start), mock.patch.object(exchange, "attend", kernel):
        yield events


def record_a_layer(mesh, heads, kv_heads, group_queries):
    """Values are of another size than keys, to tell their messages apart."""
    layout = layout_of([64], mesh)
    shapes = [(heads, 8), (kv_heads, 8), (kv_heads, 16 if group_queries is None else 8)]
    states = [torch.randn(layout.local_count, *shape, device=mesh.device, requires_grad=True) for shape in shapes]
    with recorded() as events, mock.patch.object(partition, "GROUP_QUERIES", group_queries or 1):
        output = attend_across_shards(*states, layout, Scoring(1.0, exchange="all_to_all"))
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


def attends_during_transfers(mesh, lengths, heads, kv_heads):
    """In forward and in backward: whether a kernel ran between some transfer's start and the wait for it."""
    layout = layout_of(lengths, mesh, "zigzag")
    shapes = [(layout.local_count, count, 8) for count in (heads, kv_heads, kv_heads)]
    states = [torch.randn(shape, device=mesh.device, requires_grad=True) for shape in shapes]
    with recorded() as events:
        output = attend_across_shards(*states, layout, Scoring(1.0))
        forward = len(events)
        output.sum().backward()
    overlaps = []
    for own in (events[:forward], events[forward:]):
        in_flight = accumulate((kind == "start") - (kind == "wait") for kind, *_ in own)
        overlaps.append(
            any(count and kind.startswith("attend") for count, (kind, *_) in zip(in_flight, own, strict=True))
        )
    return overlaps


@pytest.mark.parametrize("lengths", [[90, *[7] * 20], [512]], ids=["packed", "one document"])
def test_attention_runs_while_keys_and_their_gradients_travel(ranks, lengths):
    assert ranks(2).run(attends_during_transfers, lengths, 32, 4) == [[True, True]] * 2
