"""Distillation's row step as one Triton kernel. torch_divergence.py has the formulas.

One program takes one row of both models: it finds their normalisers, then the divergence, and then its gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqshard.loss.backends.base import Logits
from seqshard.loss.backends.triton import WARPS, fast_exp, store_rounded, transformed
from seqshard.parallel.devices import on_device

BLOCK = 2048
# Finite, so that a token which a bias of -inf forbids adds 0 × log 0 = 0.
_LOG_OF_ZERO = tl.constexpr(-1e30)
_SMALLEST = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def _scores(
    row: tl.tensor, columns: tl.tensor, factor: tl.float32, cap: tl.float32, WIDTH: tl.constexpr, CAPPED: tl.constexpr
) -> tl.tensor:
    scores = transformed(tl.load(row + columns, mask=columns < WIDTH, other=0.0), factor, cap, CAPPED)
    return tl.where((columns >= WIDTH) | (scores < _LOG_OF_ZERO), _LOG_OF_ZERO, scores)


@triton.jit
def _normaliser(
    row: tl.tensor, factor: tl.float32, cap: tl.float32, WIDTH: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp in its two parts: rounded into one, it would cost large logits their low bits."""
    peak = tl.full((), _LOG_OF_ZERO, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        scores = _scores(row, start + tl.arange(0, BLOCK), factor, cap, WIDTH, CAPPED)
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        total = total * tl.exp(peak - new_peak) + tl.sum(fast_exp(scores - new_peak), 0)
        peak = new_peak
    return peak, tl.log(total)


@triton.jit
def _log_mixture(p: tl.tensor, q: tl.tensor, beta: tl.float32) -> tl.tensor:
    return tl.log(tl.maximum(beta * q + (1 - beta) * p, _SMALLEST))


@triton.jit
def divergence_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    losses: tl.tensor,
    weights: tl.tensor,
    factor: tl.float32,
    cap: tl.float32,
    teacher_factor: tl.float32,
    teacher_cap: tl.float32,
    beta: tl.float32,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Rows × vocabulary can pass 2**31.
    row = tl.program_id(0).to(tl.int64)
    student += row * STRIDE
    teacher += row * WIDTH
    peak, log_total = _normaliser(student, factor, cap, WIDTH, CAPPED, BLOCK)
    teacher_peak, teacher_log_total = _normaliser(teacher, teacher_factor, teacher_cap, WIDTH, TEACHER_CAPPED, BLOCK)

    # The KL divergences from the student's side and from the teacher's.
    of_student = tl.zeros((), tl.float32)
    of_teacher = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_p = _scores(student, columns, factor, cap, WIDTH, CAPPED) - peak - log_total
        log_q = _scores(teacher, columns, teacher_factor, teacher_cap, WIDTH, TEACHER_CAPPED)
        log_q = log_q - teacher_peak - teacher_log_total
        p, q = fast_exp(log_p), fast_exp(log_q)
        if KIND == "forward":
            of_teacher += tl.sum(q * (log_q - log_p), 0)
        elif KIND == "reverse":
            of_student += tl.sum(p * (log_p - log_q), 0)
        else:
            log_m = _log_mixture(p, q, beta)
            of_student += tl.sum(p * (log_p - log_m), 0)
            of_teacher += tl.sum(q * (log_q - log_m), 0)
    if KIND == "mixture":
        tl.store(losses + row, beta * of_teacher + (1 - beta) * of_student)
    else:
        tl.store(losses + row, of_teacher + of_student)

    if weights is not None:
        weight = tl.load(weights + row) * factor
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            scores = _scores(student, columns, factor, cap, WIDTH, CAPPED)
            log_p = scores - peak - log_total
            log_q = _scores(teacher, columns, teacher_factor, teacher_cap, WIDTH, TEACHER_CAPPED)
            log_q = log_q - teacher_peak - teacher_log_total
            p = fast_exp(log_p)
            if KIND == "forward":
                gradient = p - fast_exp(log_q)
            elif KIND == "reverse":
                gradient = p * (log_p - log_q - of_student)
            else:
                gradient = (1 - beta) * p * (log_p - _log_mixture(p, fast_exp(log_q), beta) - of_student)
            if CAPPED:
                ratio = tl.where(columns < WIDTH, scores / cap, 0.0)
                gradient *= 1 - ratio * ratio
            store_rounded(student + columns, gradient * weight, columns < WIDTH)


def divergence_(student: Logits, teacher: Logits, beta: float, weights: Tensor | None) -> Tensor:
    (logits, own), other = student, teacher.transform
    if torch.float64 in (logits.dtype, teacher.values.dtype):
        raise ValueError("The triton loss backend computes in fp32. Choose the torch backend for fp64.")
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    with on_device(logits.device):
        divergence_kernel[(len(logits),)](
            logits,
            teacher.values,
            losses,
            weights,
            factor=own.factor,
            cap=own.cap or 1.0,
            teacher_factor=other.factor,
            teacher_cap=other.cap or 1.0,
            beta=float(beta),
            WIDTH=logits.shape[1],
            STRIDE=logits.stride(0),
            CAPPED=own.cap is not None,
            TEACHER_CAPPED=other.cap is not None,
            KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixture",
            BLOCK=min(BLOCK, triton.next_power_of_2(logits.shape[1])),
            num_warps=WARPS,
        )
    return losses
