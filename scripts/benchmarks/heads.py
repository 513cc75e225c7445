"""What the cases on the head share: inputs, the bare products, and the table."""

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import ranks
from benchmarks.agreement import OURS, Limits, Outcome
from benchmarks.allocation import MIB, peak_bytes
from benchmarks.report import Rows
from benchmarks.timing import Spread, milliseconds, take_turns

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
LIMITS = Limits(1e-2, 5e-2) if ranks.ON_GPU else Limits(1e-5, 1e-4)
PRODUCTS = "three bare products"


class Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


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


def bare_products(inputs: Inputs) -> Callable[[], object]:
    """The three products on the target rows, unchunked, into memory that is already there."""
    hidden, weight = inputs.hidden.detach()[inputs.targets != -100], inputs.weight.detach()
    logits, hidden_gradient, weight_gradient = hidden @ weight.T, hidden.clone(), weight.clone()
    return lambda: (
        torch.mm(hidden, weight.T, out=logits),
        torch.mm(logits, weight, out=hidden_gradient),
        torch.mm(logits.T, hidden, out=weight_gradient),
    )


def measure(heads: Mapping[str, Head], errors: dict[str, float], inputs: Inputs, rounds: int) -> Rows:
    """Of the heads that have run, and so have an error."""
    work = steps_of({name: heads[name] for name in errors}, inputs)
    gradients = inputs.hidden.nbytes + inputs.weight.nbytes
    extra = {name: round((peak_bytes(run) - gradients) / MIB) for name, run in work.items()}
    (products := bare_products(inputs))()
    times = {name: turns[:, 0] for name, turns in take_turns(work | {PRODUCTS: products}, rounds).items()}
    return {
        name: {
            **milliseconds(own),
            "time / seqshard's": Spread.of(own / times[OURS]),
            "time / products'": Spread.of(own / times[PRODUCTS]),
            "MiB beyond the gradients": extra.get(name),
            "worst gradient": errors.get(name),
        }
        for name, own in times.items()
    }
