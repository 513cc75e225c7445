"""Distillation's row step in plain torch, for any device. With the student's p and the teacher's q:

| `beta` | Divergence | Its gradient with respect to the student's scores |
|---|---|---|
| 0 | KL(q ‖ p) | p - q |
| 1 | KL(p ‖ q) | p (log p - log q - KL(p ‖ q)) |
| Between | β KL(q ‖ m) + (1 - β) KL(p ‖ m), with m = β q + (1 - β) p | (1 - β) p (log p - log m - KL(p ‖ m)) |
"""

import math

import torch
from torch import Tensor

from seqshard.loss.backends.base import Logits
from seqshard.loss.backends.torch import strips, transformed
from seqshard.parallel.precision import accumulator_dtype

# Finite, so that a token which a bias of -inf forbids adds 0 × log 0 = 0.
_LOG_OF_ZERO = -1e30


def divergence_(student: Logits, teacher: Logits, beta: float, weights: Tensor | None) -> Tensor:
    logits, transform = student
    losses = logits.new_empty(len(logits), dtype=accumulator_dtype(logits.dtype))
    for rows in strips(logits):
        scores = transformed(logits[rows], transform)
        cap_derivatives = None if transform.cap is None else 1 - (scores / transform.cap).square_()
        log_p = _log_softmax_(scores)
        log_q = _log_softmax_(transformed(teacher.values[rows], teacher.transform).to(losses.dtype))
        losses[rows], gradient = _forward_kl_(log_p, log_q) if beta == 0 else _toward_mixture_(log_p, log_q, beta)
        if weights is not None:
            if cap_derivatives is not None:
                gradient *= cap_derivatives
            torch.mul(gradient, weights[rows, None] * transform.factor, out=logits[rows])
    return losses


def _forward_kl_(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    q = _exp(log_q)
    losses = log_q.sub_(log_p).mul_(q).sum(1)
    return losses, _exp(log_p, out=log_p).sub_(q)


def _toward_mixture_(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """In the reverse KL the teacher stands in the mixture's place."""
    p = _exp(log_p)
    if beta == 1:
        return _kl_(p, log_p, log_q)
    q = _exp(log_q)
    log_m = torch.lerp(p, q, beta).clamp_(min=torch.finfo(p.dtype).tiny).log_()
    of_student, gradient = _kl_(p, log_p, log_m)
    return torch.lerp(of_student, log_q.sub_(log_m).mul_(q).sum(1), beta), gradient.mul_(1 - beta)


def _kl_(p: Tensor, log_p: Tensor, log_other: Tensor) -> tuple[Tensor, Tensor]:
    terms = log_p.sub_(log_other).mul_(p)
    losses = terms.sum(1)
    return losses, terms.addcmul_(p, losses[:, None], value=-1)


def _log_softmax_(scores: Tensor) -> Tensor:
    scores = scores.contiguous()
    return torch.log_softmax(scores, 1, out=scores).clamp_(min=_LOG_OF_ZERO)


def _exp(values: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mul(values, math.log2(math.e), out=out).exp2_()  # on a CPU, in a third of the time of `exp`
