"""A PPO objective with a KL penalty and an entropy bonus, from hidden states, forward and backward."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import ranks
from benchmarks.agreement import OURS, Outcome, admit, require_gpu
from benchmarks.heads import LIMITS, Inputs, make_inputs, measure, step, steps_of, trl_statistics
from benchmarks.report import Report
from seqshard.loss import PolicyObjective, linear_log_probs, linear_objective

CLIP, KL, BONUS = 0.2, 0.04, 0.01
REFERENCE_ROWS = 2048


class Rollout(NamedTuple):
    """Each is [tokens]."""

    advantages: Tensor
    old: Tensor
    reference: Tensor


@torch.no_grad()
def make_rollout(inputs: Inputs) -> Rollout:
    """Ratios either side of the clip, but not so near it that rounding could decide whether they are clipped."""
    log_probs = linear_log_probs(*inputs)[0]
    drift = torch.tensor([-0.4, -0.05, 0.0, 0.05, 0.4])[torch.randint(5, log_probs.shape)].to(log_probs)
    return Rollout(torch.randn_like(log_probs), log_probs + drift, log_probs + 0.3 * torch.randn_like(log_probs))


def ppo(rollout: Rollout, log_probs: Tensor, entropy: Tensor) -> Tensor:
    ratio, gap = (log_probs - rollout.old).exp(), rollout.reference - log_probs
    losses = -torch.minimum(ratio * rollout.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * rollout.advantages)
    return (losses + KL * (gap.exp() - gap - 1) - BONUS * entropy).mean()


def fused(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    objective = PolicyObjective(*rollout, clip_low=CLIP, clip_high=CLIP, kl_coefficient=KL, entropy_coefficient=BONUS)
    return linear_objective(hidden, weight, targets, objective)[0]


def recomputing(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    log_probs, entropy = linear_log_probs(hidden, weight, targets, entropy=True)
    assert entropy is not None
    return ppo(rollout, log_probs, entropy)


def trl(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return ppo(rollout, *trl_statistics(hidden, weight, targets, "entropy")[:2])


def stock(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    log_probs = F.linear(hidden, weight).float().log_softmax(1)
    return ppo(rollout, log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1))


def liger_kernel(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The kernel that Liger chooses for this GPU."""
    require_gpu()
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction

    losses, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets, return_entropy=True)
    return ppo(rollout, -losses, entropy)


def liger_chunked(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """What it runs on a GPU that it has no kernel for."""
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import _FusedLinearPPOFallbackFunction

    losses, entropy = _FusedLinearPPOFallbackFunction.apply(hidden, weight, targets, 1.0, -100, True)
    return ppo(rollout, -losses, entropy)


def reference_outcome(rollout: Rollout, inputs: Inputs) -> Outcome:
    """The stock way, on few enough rows at a time to fit any GPU."""
    loss, parts = torch.zeros((), device=ranks.DEVICE), []
    weight_gradient = torch.zeros_like(inputs.weight, dtype=torch.float32)
    columns = (values.split(REFERENCE_ROWS) for values in (inputs.hidden.detach(), inputs.targets, *rollout))
    for hidden, targets, *rest in zip(*columns, strict=True):
        part = step(partial(stock, Rollout(*rest)), Inputs(hidden.requires_grad_(), inputs.weight, targets))
        share = len(targets) / len(inputs.targets)
        loss += share * part.loss
        parts.append(share * part.gradients[0].float())
        weight_gradient.add_(part.gradients[1], alpha=share)
    return Outcome(loss, [torch.cat(parts), weight_gradient])


def run(settings: SimpleNamespace, report: Report) -> None:
    inputs = make_inputs(settings)
    rollout = make_rollout(inputs)
    peers = {
        "recomputing": {f"{OURS}, recomputing": recomputing},
        "stock": {"stock": stock},
        "trl": {"TRL": trl},
        "liger": {"Liger, chunked torch path": liger_chunked, "Liger, its kernel": liger_kernel},
    }
    ways = {OURS: fused} | {
        name: way for peer in peers if peer in settings.against for name, way in peers[peer].items()
    }
    heads = {name: partial(way, rollout) for name, way in ways.items()}
    errors = admit(report, steps_of(heads, inputs), reference_outcome(rollout, inputs), LIMITS)
    rows = measure(heads, errors, inputs, settings.rounds)
    report.comparison("PPO", rows)
    if ranks.ON_GPU:
        report.target("the time in ms (the target is an H100's)", rows[OURS]["ms"], "at most", 85)
