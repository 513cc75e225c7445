"""A kind of token mixer that the package does not know, a causal moving average, needs only a `Mixer` and a family."""

import weakref
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaForCausalLM, LlamaModel

import seqshard
from seqshard.mixers.base import MIXING_ARGUMENT, Extent, Mixer
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.store import Latest
from seqshard.patches.activations.recompute import enable_checkpointing
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.state import stock_mixer_forward
from seqshard.rollout import prefill
from tests.parallel.common import layout_of
from tests.rollout.common import arguments_of, assert_same_samples, assert_stock_log_probs, parallel, roll_out
from tests.support.batches import collate, make_documents
from tests.support.models import randomise, tiny_config
from tests.support.reference import reference_step
from tests.support.sharding import fsdp_steps
from tests.support.steps import assert_matches_reference, assert_same_step, sharded_step
from tests.support.trees import assert_shared_step_matches_reference, forest

WINDOW = 4


class Averaging(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, width)

    def forward(self, hidden_states, **_):
        return F.avg_pool1d(F.pad(self.project(hidden_states).mT, (WINDOW - 1, 0)), WINDOW, 1).mT, None


class AveragingModel(LlamaModel):
    def forward(self, *args, **kwargs):
        """A family vouches for the classes in the file that has its decoder's forward."""
        return super().forward(*args, **kwargs)


class AveragingForCausalLM(LlamaForCausalLM):
    """A layer of attention between two that average."""

    def __init__(self):
        super().__init__(config := tiny_config("llama", num_hidden_layers=3, use_cache=False))
        self.model = AveragingModel(config)
        for layer in self.model.layers[::2]:
            layer.self_attn = Averaging(config.hidden_size)
        randomise(self)


class MovingAverage(Mixer):
    kind = "moving_average"
    axes = {"latest": ("token", "channel")}  # noqa: RUF012
    is_recurrent = True

    def plan(self, layout):
        return Halo(layout, self.window - 1)

    def forward(self, halo, states):
        pieces = halo.extend(states).split(halo.pieces_with_halo.lengths)
        padded = (F.pad(piece, (0, 0, self.window - 1, 0)) for piece in pieces)
        return halo.own(torch.cat([piece.unfold(0, self.window, 1).mean(2) for piece in padded]))

    def prefill(self, halo, route, states):
        send = route(Extent(self.window))
        return self.forward(halo, states), {"latest": send(states[send.rows])}

    def cache(self, store):
        return LatestTokens(store, self.window)


class LatestTokens:
    def __init__(self, store, window):
        self.latest, self.window = Latest(store, "latest", window), window

    def decode(self, step, states):
        return self.latest.slide(states).unfold(1, self.window, 1).mean(3).flatten(0, 1)

    def state(self):
        return {"latest": self.latest.state()}


class AveragingFamily(seqshard.Family):
    mixers = (MovingAverage,)

    def mixer_forward(self, module):
        return averaging_forward if isinstance(module, Averaging) else None


def averaging_forward(module, /, hidden_states, **kwargs):
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(module, hidden_states, **kwargs)
    return mixing.mix(MovingAverage(WINDOW), module.project(hidden_states)[0])[None], None


def registered(mesh, *args, run=sharded_step, **options):
    """Only for this call, as the ranks go on to other tests."""
    with patch.dict(FAMILIES, llama=AveragingFamily):
        return run(mesh, *args, **options)


def test_it_trains_on_shards(ranks):
    assert_matches_reference(ranks(sp=2), AveragingForCausalLM(), make_documents([9, 1, 12, 3]), step=registered)


def test_it_trains_on_a_prefix_tree(ranks):
    assert_shared_step_matches_reference(ranks(sp=2), AveragingForCausalLM(), forest(), step=registered)


def steps_and_plans(mesh, model, steps):
    enable_checkpointing(model)
    with patch.object(MovingAverage, "plan", autospec=True, side_effect=MovingAverage.plan) as spy:
        return fsdp_steps(mesh, model, steps), spy.call_count


@pytest.mark.slow
def test_its_layers_share_one_plan_under_fsdp2_and_recomputation(ranks):
    model, documents = AveragingForCausalLM(), make_documents([9, 14])
    expected = reference_step(model, documents)
    for (step,), plans in ranks(sp=2).run(registered, model, [[collate(documents)[0]]], run=steps_and_plans):
        assert_same_step(step, expected)
        assert plans == 1


def test_a_plan_that_holds_the_layout_is_freed_with_it():
    layout = layout_of([5], seqshard.init_mesh())
    plan = weakref.ref(Mixer(WINDOW).shared_plan(layout, layout.device))
    assert plan() is not None
    del layout
    assert plan() is None


def rollouts(mesh, model, documents):
    """From a prefill, and from its handoffs. Samples stop at different steps."""
    options = {"num_samples": 3, "seed": 1, "stop_tokens": range(0, 67, 5), "weights_version": 1}
    handoffs = prefill(parallel(mesh, model), **arguments_of(documents), weights_version=1)
    return roll_out(model, documents, **options)[0], *roll_out(model, documents, handoffs=handoffs, **options), handoffs


def test_it_rolls_out_and_hands_its_state_off(ranks):
    model, documents = AveragingForCausalLM(), make_documents([9, 1, 2, 12])
    samples, handed, counters, handoffs = ranks(sp=2).run(registered, model, documents, run=rollouts)[0]
    assert_stock_log_probs(model, documents, samples)
    assert_same_samples(handed, samples)
    assert (counters.reused_tokens, counters.prefilled_tokens) == (20, 0)
    kinds = [layer["kind"] for layer in handoffs[0].header["layers"]]
    assert kinds == ["moving_average", "attention", "moving_average"]
