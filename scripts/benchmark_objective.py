"""Time the fused PPO objective with an entropy bonus, forward and backward, beside the ways that recompute logits.

Run it with .venv/bin/python after `scripts/setup.sh dev`. It uses a GPU if there is one, else one CPU thread.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from benchmark_head import DEVICE, DTYPE, ON_CPU, bare_products, compare_memory, make_inputs, seconds, step
from torch import Tensor

from seqshard.loss import PolicyObjective, linear_log_probs, linear_objective

CLIP, KL, BONUS = 0.2, 0.04, 0.01
Rollout = tuple[Tensor, Tensor, Tensor]
"""Advantages, old log-probs and the reference's."""


def fused(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    objective = PolicyObjective(*rollout, clip_low=CLIP, clip_high=CLIP, kl_coefficient=KL, entropy_coefficient=BONUS)
    return linear_objective(hidden, weight, targets, objective)[0]


def ppo(rollout: Rollout, log_probs: Tensor, entropy: Tensor) -> Tensor:
    advantages, old, reference = rollout
    ratio, gap = (log_probs - old).exp(), reference - log_probs
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (losses + KL * (gap.exp() - gap - 1) - BONUS * entropy).mean()


def recomputing(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return ppo(rollout, *linear_log_probs(hidden, weight, targets, entropy=True))


def trl(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The call that TRL's `add_fused_lm_head` makes, for log-probs and entropy alone."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as columns

    outputs = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, columns, None, 1.0, ("entropy",))
    return ppo(rollout, *outputs[:2])


def stock(rollout: Rollout, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    log_probs = F.linear(hidden, weight).float().log_softmax(1)
    return ppo(rollout, log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1))


@torch.no_grad()
def make_rollout(hidden: Tensor, weight: Tensor, targets: Tensor) -> Rollout:
    """Ratios either side of the clip, but not so near it that rounding could decide whether they are clipped."""
    log_probs = linear_log_probs(hidden, weight, targets)[0]
    drift = torch.tensor([-0.4, -0.05, 0.0, 0.05, 0.4], device=DEVICE)[torch.randint(5, targets.shape)]
    return torch.randn_like(log_probs), log_probs + drift, log_probs + 0.3 * torch.randn_like(log_probs)


def compare_speed(ways: dict[str, Callable[..., Tensor]], inputs: tuple[Tensor, Tensor, Tensor], rounds: int) -> None:
    rollout = make_rollout(*inputs)
    work = {name: partial(step, partial(way, rollout), *inputs) for name, way in ways.items()}
    # This also warms each one up.
    expected = step(partial(stock, rollout), *inputs)
    for name, run in work.items():
        for actual, wanted in zip(run(), expected, strict=True):
            error = ((actual - wanted).float().norm() / wanted.float().norm()).item()
            if not error < (1e-4 if ON_CPU else 2e-2):
                raise SystemExit(f"{name} differs from the result on whole logits by {error:.1e}.")

    work["three bare products"] = bare_products(*inputs)
    # Taking turns within each round lets a busy machine slow them all alike.
    times = [{name: seconds(run) for name, run in work.items()} for _ in range(rounds)]
    print(f"  {'':24}{'ms':>9}{'time / fused':>15}{'range':>14}")
    for name in work:
        ratios = [turn[name] / turn["fused"] for turn in times]
        milliseconds = 1e3 * statistics.median(turn[name] for turn in times)
        print(f"  {name:24}{milliseconds:9.1f}{statistics.median(ratios):15.2f}{min(ratios):9.2f}-{max(ratios):.2f}")


def with_blank_rollout(way: Callable[..., Tensor], hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    blank = torch.zeros(len(targets), device=DEVICE)
    return way((blank, blank, blank), hidden, weight, targets)


def main() -> None:
    ways = {"fused": fused, "recomputing": recomputing, "trl": trl, "stock": stock}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against", nargs="+", choices=[*ways][1:], default=[*ways][1:])
    parser.add_argument("--memory", action="store_true", help="measure memory, and not time")
    options = parser.parse_args()
    sizes = (options.rows, options.hidden, options.vocabulary)
    torch.set_num_threads(1)
    ways = {name: ways[name] for name in ("fused", *options.against)}
    if not find_spec("trl") and ways.pop("trl", None):
        print("TRL is not installed, so it is not measured.")

    print("{} rows, hidden {}, vocabulary {}".format(*sizes), f"in {DTYPE} on {DEVICE}, torch {torch.__version__}")
    if not options.memory:
        print(f"Medians of {options.rounds} rounds")
        compare_speed(ways, make_inputs(*sizes, 0), options.rounds)
        return
    compare_memory({name: partial(with_blank_rollout, way) for name, way in ways.items()}, sizes)


if __name__ == "__main__":
    main()
