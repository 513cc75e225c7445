"""Objectives on plain tensors, against full logits in fp64."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from seqshard import BatchError
from seqshard.loss import Objective, PolicyObjective, linear_log_probs, linear_objective
from seqshard.loss.objectives import AGGREGATIONS
from tests.loss.test_fused import assert_same, full_logits, make_head
from tests.support.objectives import Response, objective_loss
from tests.support.reference import relative_error
from tests.support.steps import both_backends

# Not in order, and sequence 5 has no target.
SEQUENCE_IDS = torch.tensor([7, 5, 7, 7, 2, 2, 2, 7, 7, 9, 9, 9, 9, 2, 2, 2, 2, 2, 2, 2])
BONUSES = {"kl_coefficient": 0.3, "entropy_coefficient": 0.2}


def make_rollout(leaves, targets, **transform):
    """Host tensors, with NaN where there is no target."""
    log_probs = full_logits(*leaves, targets, **transform)[0].detach().float().cpu()
    noise = torch.randn(3, len(targets), generator=torch.Generator().manual_seed(1))
    noise[:, targets.cpu() == -100] = torch.nan
    return {
        "advantages": noise[0],
        "old_log_probs": log_probs + 0.6 * noise[1],
        "reference_log_probs": log_probs + 0.5 * noise[2],
    }


def full_objective(leaves, targets, tensors, transform=None, **settings):
    log_probs, entropy = full_logits(*leaves, targets, **(transform or {}))
    masks = [(SEQUENCE_IDS.to(targets) == number) & (targets != -100) for number in (2, 7, 9)]
    tensors = {name: values.to(log_probs) for name, values in tensors.items()}
    responses = [Response(log_probs[mask], entropy[mask], {n: tensors[n][mask] for n in tensors}) for mask in masks]
    return objective_loss(responses, **settings)


def fused(leaves, targets, objective, **options):
    options = {"bias": leaves[2], "sequence_ids": SEQUENCE_IDS, "chunk_rows": 4, **options}
    return linear_objective(*leaves[:2], targets, objective, **options)


@both_backends
@pytest.mark.parametrize(
    "settings",
    [
        *({**BONUSES, "aggregation": name, "length_norm": 9 if "norm" in name else None} for name in AGGREGATIONS),
        {"clip_low": 0.1, "clip_high": 0.4, "log_entropy": True},
        {"clip_low": 1.0, "clip_high": math.inf},
        {"max_ratio": 1.25},
        {"kl_coefficient": 0.3, "kl_estimator": "k1"},
        {"kl_coefficient": 0.3, "kl_estimator": "k2"},
        {**BONUSES, "ratio": "sequence", "weighted_kl": True, "clip_low": 0.05, "clip_high": 0.05},
    ],
    ids=lambda settings: ",".join(map(str, settings.values())),
)
@pytest.mark.slow
def test_the_policy_objective_and_its_metrics_are_exact(device, backend, settings):
    leaves, targets = make_head(device, tokens=20)
    transform = {"logit_scale": 1.9, "softcap": 3.0, "temperature": 1.4}
    tensors = make_rollout(leaves, targets, **transform)
    loss, metrics = fused(leaves, targets, PolicyObjective(**tensors, **settings), backend=backend, **transform)
    expected, sums = full_objective(leaves, targets, tensors, transform, **settings)
    assert_same([loss], [expected], leaves)
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(sums, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "is_on_policy"),
    [
        (BONUSES, False),
        ({"max_importance_weight": 1.1}, True),
        ({"max_importance_weight": None, "ratio": "sequence"}, False),
    ],
)
def test_truncated_importance_weights_scale_only_the_policy_gradient(device, settings, is_on_policy):
    leaves, targets = make_head(device, tokens=20)
    tensors = make_rollout(leaves, targets)
    tensors["sampler_log_probs"] = tensors["old_log_probs"] + 0.8 * tensors["advantages"].abs() - 1.2
    if is_on_policy:
        del tensors["old_log_probs"]
    loss, metrics = fused(leaves, targets, PolicyObjective(**tensors, **settings))
    expected, sums = full_objective(leaves, targets, tensors, **settings)
    assert_same([loss], [expected], leaves)
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(sums, rel=1e-5)
    assert (0 < sums["truncated_weights"] < sums["targets"]) == ("ratio" not in settings)


@both_backends
@pytest.mark.parametrize(
    "function",
    [
        lambda log_probs, entropy, weights: weights * entropy,
        lambda log_probs, entropy, weights: log_probs.mul_(weights).add(entropy.mul_(2)),
        lambda log_probs, entropy, weights: log_probs.double().exp() * weights,
    ],
    ids=["entropy alone", "in place", "fp64"],
)
def test_a_function_of_ones_own_is_exact(device, backend, function):
    leaves, targets = make_head(device, tokens=20)
    tensors = {"weights": torch.arange(20) % 4}
    loss, metrics = fused(leaves, targets, Objective(function, tensors, with_entropy=True), backend=backend)
    expected, _ = full_objective(
        leaves, targets, tensors, token_losses=lambda one: (function(one.log_probs, one.entropy, **one.tensors), {})
    )
    assert_same([loss], [expected], leaves)
    assert metrics == {"targets": 14}


@both_backends
@pytest.mark.parametrize(
    ("kind", "trains", "matmuls"),
    [
        ("ppo", "both", 3),
        ("own", "both", 3),
        ("on-policy gspo", "both", 3),
        ("gspo", "both", 4),
        ("ppo", "hidden", 2),
        ("ppo", "nothing", 1),
        ("gspo", "nothing", 1),
    ],
)
@pytest.mark.slow
def test_the_matmuls_are_as_few_as_designed_and_cover_only_target_rows(device, backend, kind, trains, matmuls):
    leaves, targets = make_head(device, tokens=20)
    tensors = make_rollout(leaves, targets)
    objective = {
        "ppo": PolicyObjective(**tensors, **BONUSES, aggregation="seq-mean-token-mean"),
        "own": Objective(lambda log_probs, entropy: log_probs * entropy, with_entropy=True),
        "on-policy gspo": PolicyObjective(tensors["advantages"], ratio="sequence"),
        "gspo": PolicyObjective(**tensors, ratio="sequence"),
    }[kind]
    leaves[1].requires_grad_(trains != "hidden")
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with (
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
        torch.set_grad_enabled(trains != "nothing"),
    ):
        loss, _ = fused(leaves, targets, objective, backend=backend)
        if trains != "nothing":
            loss.backward()
    assert counter.get_total_flops() == matmuls * 2 * 14 * leaves[1].numel()


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_evaluation_and_a_second_backward_give_the_same_again(device, ratio):
    leaves, targets = make_head(device, tokens=20)
    objective = PolicyObjective(**make_rollout(leaves, targets), **BONUSES, ratio=ratio)
    loss, metrics = fused(leaves, targets, objective)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), first, rtol=0, atol=0)
    with torch.inference_mode():
        assert fused(leaves, targets, objective) == (loss, metrics)


def test_equal_rewards_give_no_loss_no_gradient_and_no_clip(device):
    leaves, targets = make_head(device, tokens=20)
    objective = PolicyObjective(torch.zeros(20), make_rollout(leaves, targets)["old_log_probs"])
    loss, metrics = fused(leaves, targets, objective)
    assert loss == metrics["clipped"] == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, leaves))


def test_a_clipped_ratio_beyond_fp32_has_a_zero_gradient(device):
    leaves, targets = make_head(device, tokens=20)
    advantages = torch.tensor([1.0, 0.0, -1.0, 1.0] * 5)
    loss, _ = fused(leaves, targets, PolicyObjective(advantages, torch.full((20,), -200.0), max_ratio=3))
    expected = torch.tensor([-1.2, 0.0, 3.0, -1.2] * 5)[targets.cpu() != -100].mean()
    assert loss.item() == pytest.approx(expected.item())
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, leaves))


@both_backends
def test_the_first_pass_over_a_rollout_has_ratios_of_exactly_one(device, backend):
    leaves, targets = make_head(device, tokens=20)
    old = linear_log_probs(*leaves[:2], targets, bias=leaves[2], backend=backend, chunk_rows=4)[0].detach()
    objective = PolicyObjective(torch.linspace(-1, 1, 20), old, clip_low=0, clip_high=0, log_entropy=True)
    assert fused(leaves, targets, objective, backend=backend)[1]["clipped"] == 0


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_full_logits(device, backend, dtype):
    leaves, targets = make_head(device, tokens=20)
    tensors = make_rollout(leaves, targets)
    with torch.autocast(device.type, dtype):
        loss, _ = fused(leaves, targets, PolicyObjective(**tensors, **BONUSES), backend=backend)
    stock, exact = (
        full_objective(leaves, targets, tensors, {"dtype": d}, **BONUSES)[0] for d in (dtype, torch.float64)
    )
    assert loss.item() == pytest.approx(stock.item(), abs=1e-5)
    for ours, theirs, wanted in zip(*(torch.autograd.grad(one, leaves) for one in (loss, stock, exact)), strict=True):
        assert relative_error(ours, wanted) <= 1.5 * relative_error(theirs, wanted)


def test_the_mean_over_a_long_sequence_does_not_underflow_in_fp16(device):
    leaves, targets = make_head(device, tokens=9000)
    objective = PolicyObjective(torch.full((9000,), 0.01), aggregation="seq-mean-token-mean")
    gradients = []
    for enabled in (True, False):
        with torch.autocast(device.type, torch.float16, enabled=enabled):
            loss, _ = fused(leaves, targets, objective, sequence_ids=torch.zeros(9000), chunk_rows=None)
        gradients.append(torch.autograd.grad(loss, leaves[0])[0])
    assert relative_error(*gradients) < 2e-3


ONES, TRAINED = torch.ones(20), torch.ones((), requires_grad=True)
REFUSALS = {
    "Pass a seqshard.loss.PolicyObjective": torch.neg,
    r"advantages has shape \[20, 1\], but the log-probs are \[20\]": PolicyObjective(ONES[:, None]),
    "advantages is not a tensor": PolicyObjective(None),
    "advantages holds nan at a target": PolicyObjective(ONES * torch.nan),
    "old_log_probs holds -inf": PolicyObjective(ONES, -ONES * torch.inf),
    "old_log_probs requires a gradient": PolicyObjective(ONES, ONES * TRAINED),
    "no aggregation 'mean'": PolicyObjective(ONES, aggregation="mean"),
    "length_norm, which is None": PolicyObjective(ONES, aggregation="seq-mean-token-sum-norm"),
    "length_norm, which is 0": PolicyObjective(ONES, aggregation="seq-mean-token-sum-norm", length_norm=0),
    "length_norm has no effect": PolicyObjective(ONES, length_norm=8),
    "no ratio 'group'": PolicyObjective(ONES, ratio="group"),
    "clip_low is -0.2": PolicyObjective(ONES, clip_low=-0.2),
    "clip_high is None": PolicyObjective(ONES, clip_high=None),
    "max_ratio is 1.1": PolicyObjective(ONES, max_ratio=1.1),
    "entropy_coefficient is nan": PolicyObjective(ONES, entropy_coefficient=math.nan),
    "without reference_log_probs": PolicyObjective(ONES, kl_coefficient=0.1),
    "no KL estimator 'k4'": PolicyObjective(ONES, kl_estimator="k4"),
    "a function, then a dict": Objective(torch.mul, ONES),
    "other than 'targets'": Objective(torch.mul, metrics=["targets"]),
    r"its losses with shape \[\]": Objective(lambda log_probs, _: log_probs.sum()),
    "its losses as no tensor": Objective(lambda log_probs, _: None),
    r"its size with shape \[\]": Objective(lambda log_probs, _: (log_probs, {"size": ONES[0]}), metrics=["size"]),
    "metrics that were declared": Objective(lambda log_probs, _: (log_probs, {"size": log_probs})),
    "have no gradient": Objective(lambda log_probs, _: log_probs.detach()),
    "uses a tensor that requires a gradient": Objective(lambda log_probs, _: log_probs * TRAINED),
    "another loss when it saw fewer targets": Objective(lambda log_probs, _: log_probs - log_probs.mean()),
    "would depend on the mesh": Objective(lambda log_probs, _: log_probs.cumsum(0)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_objective_is_refused(device, message):
    with pytest.raises(BatchError, match=message):
        fused(*make_head(device, tokens=20), REFUSALS[message])


@pytest.mark.parametrize("settings", [{"aggregation": "seq-mean-token-sum"}, {"ratio": "sequence"}])
def test_whatever_looks_at_sequences_needs_their_ids(device, settings):
    leaves, targets = make_head(device, tokens=20)
    assert fused(leaves, targets, PolicyObjective(ONES), sequence_ids=None)[0] == -1
    with pytest.raises(ValueError, match="sequence_ids must tell"):
        fused(leaves, targets, PolicyObjective(ONES, ONES, **settings), sequence_ids=None)
