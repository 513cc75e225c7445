"""On a GPU, Gated DeltaNet runs the branches of a prefix tree as one batch."""

import copy
from unittest import mock

import pytest
import torch

from seqshard.mixers.recurrent import delta_rule, fla
from seqshard.mixers.recurrent.halo import Halo
from tests.mixers.test_recurrence import draw_rule_inputs, silu_convolution
from tests.parallel.common import tree_layout_of
from tests.support import fla_stand_in
from tests.support.batches import collate
from tests.support.cases import exhaustive_except
from tests.support.models import tiny
from tests.support.reference import reference_step, relative_error
from tests.support.simulated_cuda import counted
from tests.support.steps import sharded_step
from tests.support.trees import assert_shared_step_matches_reference, branching, forest, group

pytestmark = pytest.mark.slow


def one_launch(q, k, v, g, beta, *, initial_state, cu_seqlens, **_):
    """In place of fla's kernel, of which only the calls count."""
    last = v.new_zeros(len(cu_seqlens) - 1, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32) + q.sum()
    return v + (q.sum() if initial_state is None else initial_state.sum()), last


def launches(mesh, kernel, documents):
    """Of the convolution and the delta rule, with the work that the first layer plans. The host waits for none."""
    layout = tree_layout_of(documents, mesh)
    query, _, _, *gates = (part.float() for part in draw_rule_inputs(layout.local_count, 1, 1, 4, 4, mesh.device))
    states = query.flatten(1).requires_grad_()
    with (
        mock.patch.object(fla_stand_in, "chunk_gated_delta_rule", one_launch),
        fla_stand_in.fla_installed(),
        counted() as counts,
    ):
        halo, rule = Halo(layout, 3), fla.fla_delta_rule_on_tree if kernel == "fla" else delta_rule.gated_delta_rule
        mixed = silu_convolution(states, states.new_ones(4, 4), halo)[:, None]
        rule(mixed, mixed, mixed, *gates, halo).sum().backward()
    assert not counts.syncs
    return counts.launches.total()


def groups(count, responses):
    """Every other response forks from the one before, after one to three tokens."""
    forks = [(index - 1, 33 + index % 3, 8) if index % 2 else (0, 32, 8) for index in range(1, responses)]
    return [document for seed in range(count) for document in branching((0, 0, 40), *forks, seed=seed)]


def turns(count):
    """Each document forks from the one before, further on."""
    return branching((0, 0, 24), *((index, 20 + 4 * index, 8) for index in range(count - 1)))


@pytest.mark.parametrize("kernel", ["torch", "fla"])
def test_launches_hardly_grow_with_the_number_of_branches_or_their_depth(cuda_ranks, kernel):
    for few, many in [(groups(1, 8), groups(1, 64)), (groups(1, 8), groups(24, 8)), (turns(8), turns(64))]:
        before, after = (max(cuda_ranks(sp=2).run(launches, kernel, documents)) for documents in (few, many))
        assert after < 1.5 * before


def test_a_long_prompt_takes_launches_by_the_root_of_its_length(cuda_ranks):
    short, long = (max(cuda_ranks(sp=2).run(launches, "torch", group(size, [32] * 8))) for size in (2**13, 2**15))
    assert long < 2 * short and long < 1000


@pytest.mark.parametrize("sp", exhaustive_except([1, 2], 2))
def test_a_hybrid_model_takes_a_tree(cuda_ranks, sp):
    assert_shared_step_matches_reference(cuda_ranks(sp=sp), tiny("qwen3_5_text"), forest())


def step_on_fla(mesh, model, batch):
    with fla_stand_in.fla_installed() as spy:
        return sharded_step(mesh, model, [batch])[1], spy.call_count


def test_in_bf16_a_tree_takes_flash_linear_attention(cuda_ranks):
    model, documents = tiny("qwen3_5_text", num_hidden_layers=1, layer_types=["linear_attention"]), group(17, [3, 4, 2])
    half = copy.deepcopy(model).bfloat16()
    (gradients, first_calls), (_, last_calls) = cuda_ranks(sp=2).run(step_on_fla, half, collate(documents)[0])
    # The first rank holds only the prompt's start. The last one works out the map of its end, and then runs all.
    assert (first_calls, last_calls) == (1, 2)
    steps = gradients, reference_step(half, documents)[1], reference_step(model, documents)[1]
    ours, stock, exact = (torch.cat([one.flatten().float() for one in step.values()]) for step in steps)
    assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
