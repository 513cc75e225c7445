"""Mamba2's scan on shards and trees, against a token-by-token loop over each document."""

import random
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from seqshard.mixers.recurrent import state_space
from seqshard.mixers.recurrent.state_space import StateSpace
from tests.mixers.test_recurrence import draw_lengths, draw_tree, freedom_of, looped, on_tree, sharded
from tests.parallel.common import layout_of
from tests.support.cases import exhaustive_except
from tests.support.simple_gla_stand_in import simple_gla_installed

pytestmark = pytest.mark.slow
both_kernels = pytest.mark.parametrize("kernel", ["torch", "fla"])
TOLERANCES = {"torch": {}, "fla": {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}}


def looped_scan(query, key, value, log_decay, rate, lengths, states=None):
    """The state after each token is added to `states`."""
    query, key = (part.repeat_interleave(value.shape[1] // key.shape[1], 1) for part in (query, key))
    starts, outputs = {0, *accumulate(lengths)}, []
    for token, (q, k, v, g, r) in enumerate(zip(query, key, value, log_decay, rate, strict=True)):
        if token in starts:
            state = v.new_zeros(*v.shape, k.shape[1])
        state = state * g.exp()[:, None, None] + (r[:, None] * v)[..., None] * k[:, None]
        outputs.append((state * q[:, None]).sum(2))
        if states is not None:
            states.append(state)
    return torch.stack(outputs)


def draw_operands(rng, tokens, device, kernel="torch"):
    groups = rng.randint(1, 2)
    heads, dtype = groups * rng.randint(1, 3), torch.float32 if kernel == "fla" else torch.float64
    shapes = [(groups, 6), (groups, 6), (heads, 4), (heads,), (heads,)]
    *states, decay, rate = (torch.randn(tokens, *shape, dtype=dtype).to(device) for shape in shapes)
    # From a head that barely forgets to one that forgets at once.
    return [*states, -F.softplus(decay) * torch.logspace(-3, 1.5, heads, device=device), F.softplus(rate)]


def drawn(kernel, count):
    for seed in range(count):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        with (
            simple_gla_installed(takes_fp32=True) if kernel == "fla" else nullcontext() as spy,
            mock.patch.object(state_space, "CHUNK", rng.choice([1, 4, 4, 64])),
        ):
            yield rng, freedom_of(seed)
        assert kernel != "fla" or 1 <= spy.call_count <= 2


def scan_of(layout):
    return partial(StateSpace().forward, StateSpace().plan(layout))


def scan_drawn_cases(mesh, kernel):
    for rng, freedom in drawn(kernel, 20):
        lengths = draw_lengths(rng)
        operands, layout = draw_operands(rng, sum(lengths), mesh.device, kernel), layout_of(lengths, mesh, freedom)
        upstream = torch.randn_like(operands[2]).double()
        actual = sharded(scan_of(layout), layout, operands, upstream=upstream)
        torch.testing.assert_close(actual, looped(looped_scan, operands, lengths, upstream), **TOLERANCES[kernel])


@both_kernels
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_the_scan_equals_each_document_alone_for_any_lengths_and_chunks(ranks, sp, kernel):
    ranks(sp).run(scan_drawn_cases, kernel)


def scan_drawn_trees(mesh, kernel):
    for rng, freedom in drawn(kernel, 16):
        layout = draw_tree(rng, mesh, freedom)
        operands = draw_operands(rng, layout.counts.total, mesh.device, kernel)
        torch.testing.assert_close(*on_tree(scan_of(layout), looped_scan, layout, operands), **TOLERANCES[kernel])


@both_kernels
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_the_scan_forks_its_state_in_any_tree(ranks, sp, kernel):
    ranks(sp).run(scan_drawn_trees, kernel)


@torch.no_grad()
def prefill_drawn_cases(mesh, kernel):
    for rng, freedom in drawn(kernel, 16):
        lengths, states = draw_lengths(rng), []
        operands, layout = draw_operands(rng, sum(lengths), mesh.device, kernel), layout_of(lengths, mesh, freedom)
        expected = looped_scan(*operands, lengths, states)
        places = layout.places(torch.arange(sum(lengths))) - sum(layout.counts.real[: mesh.sp_rank])
        # In another order than the tokens', and each twice, as when two ranks want it.
        ends = [end - 1 for end in accumulate(lengths) if 0 <= places[end - 1] < layout.counts.real[mesh.sp_rank]]
        ends = ends[::-1] * 2
        send = mock.Mock(rows=places[ends].to(mesh.device), side_effect=lambda rows: rows[:, None])
        local = (layout.shard(part[None]) for part in operands)
        output, last = StateSpace().prefill(StateSpace().plan(layout), mock.Mock(return_value=send), *local)
        torch.testing.assert_close(layout.gather(output)[0], expected, **TOLERANCES[kernel])
        torch.testing.assert_close(last["recurrent"], [states[end] for end in ends], **TOLERANCES[kernel])


@both_kernels
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_a_prefill_gives_the_state_after_each_document(ranks, sp, kernel):
    ranks(sp).run(prefill_drawn_cases, kernel)


def numbers_received(mesh):
    layout = layout_of([64 * mesh.sp_size], mesh)
    operands = [leaf.requires_grad_() for leaf in draw_operands(SimpleNamespace(randint=max), 64, mesh.device)]
    with mock.patch.object(dist, "all_to_all_single", side_effect=dist.all_to_all_single) as spy:
        scan_of(layout)(*operands).sum().backward()
    return [call.args[0].numel() for call in spy.call_args_list]


def test_one_exchange_each_way_brings_a_state_and_one_decay_for_each_head(ranks):
    one_map = 6 * (4 * 6 + 1)
    assert ranks(3).run(numbers_received) == [[0, 2 * one_map], [one_map, one_map], [2 * one_map, 0]]
