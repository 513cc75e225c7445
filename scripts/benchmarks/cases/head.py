"""The fused head, forward and backward from hidden states, beside its peers and its three bare matmuls."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import ranks
from benchmarks.harness.agreement import OURS, Limits, Outcome, Unavailable, admit, require_gpu
from benchmarks.harness.counters import MIB, peak_bytes
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, take_turns
from seqshard.loss import PolicyObjective, linear_cross_entropy, linear_log_probs, linear_objective
from seqshard.loss.backends.select import check_liger

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
LIMITS = Limits(1e-2, 5e-2) if ranks.ON_GPU else Limits(1e-5, 1e-4)
MATMULS = "three bare matmuls"

CLIP, KL, BONUS = 0.2, 0.04, 0.01
REFERENCE_ROWS = 2048


class Rollout(NamedTuple):
    """Each is [tokens]."""

    advantages: Tensor
    old: Tensor
    reference: Tensor


class Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


def run_head(settings: SimpleNamespace, report: Report) -> None:
    """The mean cross-entropy from hidden states, forward and backward."""
    if any(settings.masked):
        report.note("With masked tokens, torch, TRL and Liger are given only the target rows.")
    for masked in settings.masked:
        heads, inputs = choose_heads(settings.against, masked > 0), make_inputs(settings, masked)
        heads = {name: head for name, head in heads.items() if name not in report.record["unmeasured"]}
        errors = admit(report, steps_of(heads, inputs), step(stock_cross_entropy, inputs), LIMITS)
        rows = measure(heads, errors, inputs, settings.rounds)
        report.comparison(f"{masked:.0%} masked", rows)
        if ranks.ON_GPU and not masked:
            report.target("the time in ms (the target is an H200's)", rows[OURS]["ms"], "at most", 17.3)


def run_objective(settings: SimpleNamespace, report: Report) -> None:
    """A PPO objective with a KL penalty and an entropy bonus, from hidden states, forward and backward."""
    inputs = make_inputs(settings)
    rollout = make_rollout(inputs)
    peers = {
        "recomputing": {f"{OURS}, recomputing": recomputing},
        "stock": {"stock": stock_ppo},
        "trl": {"TRL": trl_ppo},
        "liger": {"Liger, chunked torch path": liger_chunked, "Liger, its kernel": liger_kernel},
    }
    ways = {OURS: fused_ppo} | {
        name: way for peer in peers if peer in settings.against for name, way in peers[peer].items()
    }
    heads = {name: partial(way, rollout) for name, way in ways.items()}
    errors = admit(report, steps_of(heads, inputs), reference_outcome(rollout, inputs), LIMITS)
    rows = measure(heads, errors, inputs, settings.rounds)
    report.comparison("PPO", rows)
    if ranks.ON_GPU:
        report.target("the time in ms (the target is an H100's)", rows[OURS]["ms"], "at most", 85)


def stock_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def torch_chunked(chunk_rows: int, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"torch {torch.__version__} has no F.linear_cross_entropy.")
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows)
    return F.linear_cross_entropy(hidden, weight, targets, options=options)


def trl_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -trl_statistics(hidden, weight, targets)[0].mean()


def liger(chunks: int | None, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """By default a chunk is as large as the hidden states. It sums the weight's gradient in bf16, and ours in fp32."""
    require_gpu()
    from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as function

    budget = 1 if chunks is None else math.ceil(len(weight) / hidden.shape[1] / chunks)
    plain = (None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None)
    return function.apply(hidden, weight, targets, *plain, budget)[0]


def liger_hopper(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    require_gpu()
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

    return liger_fused_linear_cross_entropy_sm90(hidden, weight, targets)


def with_liger_backend(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    try:
        check_liger(hidden.device)
    except ValueError as error:  # which would otherwise count as a fault of seqshard's
        raise Unavailable(str(error)) from None
    return linear_cross_entropy(hidden, weight, targets, backend="liger")


def on_target_rows(head: Head, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    rows = (targets != -100).nonzero()[:, 0]
    return head(hidden[rows], weight, targets[rows])


def choose_heads(against: list[str], masked: bool) -> dict[str, Head]:
    ours: dict[str, Head] = {OURS: linear_cross_entropy} | (
        {"stock": stock_cross_entropy} if "stock" in against else {}
    )
    peers: dict[str, Head] = {}
    if "torch" in against:
        sizes = (2048, 4096) if ranks.ON_GPU else (128, 256, 512, 1024)
        peers |= {f"torch, chunks of {rows}": partial(torch_chunked, rows) for rows in sizes}
    if "trl" in against:
        peers["TRL"] = trl_cross_entropy
    if "liger" in against:
        peers["Liger"] = partial(liger, None)
    if "liger" in against and ranks.ON_GPU:
        peers |= {"Liger, two chunks": partial(liger, 2), "Liger, one chunk": partial(liger, 1)}
        peers["Liger, Hopper kernel"] = liger_hopper
        ours[f"{OURS}, Liger backend"] = with_liger_backend
    return ours | {name: partial(on_target_rows, head) if masked else head for name, head in peers.items()}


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


def fused_ppo(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    objective = PolicyObjective(*rollout, clip_low=CLIP, clip_high=CLIP, kl_coefficient=KL, entropy_coefficient=BONUS)
    return linear_objective(hidden, weight, targets, objective)[0]


def recomputing(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    log_probs, entropy = linear_log_probs(hidden, weight, targets, entropy=True)
    assert entropy is not None
    return ppo(rollout, log_probs, entropy)


def trl_ppo(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return ppo(rollout, *trl_statistics(hidden, weight, targets, "entropy")[:2])


def stock_ppo(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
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
        part = step(partial(stock_ppo, Rollout(*rest)), Inputs(hidden.requires_grad_(), inputs.weight, targets))
        share = len(targets) / len(inputs.targets)
        loss += share * part.loss
        parts.append(share * part.gradients[0].float())
        weight_gradient.add_(part.gradients[1], alpha=share)
    return Outcome(loss, [torch.cat(parts), weight_gradient])


def make_inputs(sizes: SimpleNamespace, masked: float = 0) -> Inputs:
    torch.manual_seed(0)
    hidden = torch.randn(sizes.tokens, sizes.hidden, device=ranks.DEVICE, dtype=ranks.DTYPE)
    weight = torch.randn(sizes.vocabulary, sizes.hidden, device=ranks.DEVICE, dtype=ranks.DTYPE).mul_(0.05)
    targets = torch.randint(sizes.vocabulary, (sizes.tokens,), device=ranks.DEVICE)
    targets[torch.randperm(sizes.tokens)[: min(round(masked * sizes.tokens), sizes.tokens - 1)]] = -100
    return Inputs(hidden.requires_grad_(), weight.requires_grad_(), targets)


def step(head: Head, inputs: Inputs) -> Outcome:
    loss = head(*inputs)
    return Outcome(loss.detach(), list(torch.autograd.grad(loss, inputs[:2])))


def steps_of(heads: Mapping[str, Head], inputs: Inputs) -> dict[str, Callable[[], Outcome]]:
    return {name: partial(step, head, inputs) for name, head in heads.items()}


def trl_statistics(hidden: Tensor, weight: Tensor, targets: Tensor, *extras: str) -> tuple[Tensor, ...]:
    """The call that TRL's `add_fused_lm_head` makes. Log-probs come first."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as columns

    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, columns, None, 1.0, extras)


def bare_matmuls(inputs: Inputs) -> Callable[[], object]:
    """The three matmuls on the target rows, unchunked, into memory that is already there."""
    hidden, weight = inputs.hidden.detach()[inputs.targets != -100], inputs.weight.detach()
    logits, hidden_gradient, weight_gradient = hidden @ weight.T, hidden.clone(), weight.clone()
    return lambda: (
        torch.mm(hidden, weight.T, out=logits),
        torch.mm(logits, weight, out=hidden_gradient),
        torch.mm(logits.T, hidden, out=weight_gradient),
    )


def measure(
    heads: Mapping[str, Head],
    errors: dict[str, float],
    inputs: Inputs,
    rounds: int,
    floor: dict[str, Callable[[], object]] | None = None,
) -> Rows:
    """Of the heads that have run, and so have an error. `floor` names other matmuls than the usual three."""
    work = steps_of({name: heads[name] for name in errors}, inputs)
    gradients = inputs.hidden.nbytes + inputs.weight.nbytes
    extra = {name: round((peak_bytes(run) - gradients) / MIB) for name, run in work.items()}
    ((least, matmuls),) = (floor or {MATMULS: bare_matmuls(inputs)}).items()
    matmuls()
    times = {name: turns[:, 0] for name, turns in take_turns(work | {least: matmuls}, rounds).items()}
    return {
        name: {
            **milliseconds(own),
            "time / seqshard's": Spread.of(own / times[OURS]),
            "time / matmuls'": Spread.of(own / times[least]),
            "MiB beyond the gradients": extra.get(name),
            "worst gradient": errors.get(name),
        }
        for name, own in times.items()
    }
