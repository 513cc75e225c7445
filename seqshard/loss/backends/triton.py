"""The fused head's row step as two Triton kernels, each one pass over a chunk's logits.

One program takes one row. The row count is only the grid's size, so a new token count compiles nothing.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqshard.loss.backends.base import LogitTransform, RowGradients, RowStatistics
from seqshard.parallel.devices import on_device

INTERPRETED: bool = triton.knobs.runtime.interpret
# A GPU rounds to bf16, but the interpreter cuts the bits off, so there half of the last place is added first.
_TRUNCATES = tl.constexpr(INTERPRETED)
BLOCK = 4096
WARPS = 8


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    # `tl.exp` is the same instruction, with three more around it for results under 1e-38.
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # libdevice's tanh does not run in the interpreter. Near 0 the quotient cancels, so a series serves there.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp(-2 * tl.abs(x))
    quotient = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -quotient, quotient))


@triton.jit
def transformed(logits: tl.tensor, factor: tl.float32, cap: tl.float32, CAPPED: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * factor
    if CAPPED:
        scores = cap * _tanh(scores / cap)
    return scores


@triton.jit
def store_rounded(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if _TRUNCATES and places.dtype.element_ty == tl.bfloat16:
        values = (values.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    tl.store(places, values, mask=mask)


@triton.jit
def _at_temperature(factor: tl.float32, cap: tl.float32, temperature: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return factor / temperature, cap / temperature


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_probs: tl.tensor,
    entropies: tl.tensor,
    normalisers: tl.tensor,
    temperatures: tl.tensor,
    factor: tl.float32,
    cap: tl.float32,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Rows × vocabulary can pass 2**31.
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    if temperatures is not None:
        factor, cap = _at_temperature(factor, cap, tl.load(temperatures + row))
    # Over the scores so far: their peak, the sum of exp(score - peak), and that sum weighted by score - peak.
    # The peak starts finite, so that a block of -inf scores gives no inf - inf.
    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        scores = transformed(tl.load(logits + columns, mask=inside, other=0.0), factor, cap, CAPPED)
        scores = tl.where(inside, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        decay = tl.exp(peak - new_peak)
        weights = fast_exp(scores - new_peak)
        if ENTROPY:
            moment = decay * (moment + total * (peak - new_peak))
            moment += tl.sum(weights * tl.where(weights > 0, scores - new_peak, 0.0), 0)
        total = total * decay + tl.sum(weights, 0)
        peak = new_peak

    log_total = tl.log(total)
    target_score = transformed(tl.load(logits + tl.load(targets + row)), factor, cap, CAPPED)
    tl.store(log_probs + row, target_score - peak - log_total)
    # The log-sum-exp is kept in its two parts: rounded into one, it would cost large logits their low bits.
    tl.store(normalisers + 2 * row, peak)
    tl.store(normalisers + 2 * row + 1, log_total)
    if ENTROPY:
        tl.store(entropies + row, log_total - moment / total)


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    entropies: tl.tensor,
    normalisers: tl.tensor,
    log_prob_gradients: tl.tensor,
    entropy_gradients: tl.tensor,
    temperatures: tl.tensor,
    factor: tl.float32,
    cap: tl.float32,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    if temperatures is not None:
        factor, cap = _at_temperature(factor, cap, tl.load(temperatures + row))
    target = tl.load(targets + row).to(tl.int32)
    peak = tl.load(normalisers + 2 * row)
    log_total = tl.load(normalisers + 2 * row + 1)
    log_prob_weight = tl.load(log_prob_gradients + row) * factor
    if ENTROPY:
        entropy = tl.load(entropies + row)
        entropy_weight = tl.load(entropy_gradients + row) * factor
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        scores = transformed(tl.load(logits + columns, mask=inside, other=0.0), factor, cap, CAPPED)
        log_probs = tl.where(inside, scores - peak - log_total, 0.0)
        probs = fast_exp(log_probs)
        gradient = log_prob_weight * (tl.where(columns == target, 1.0, 0.0) - probs)
        if ENTROPY:
            gradient -= entropy_weight * probs * (tl.where(probs > 0, log_probs, 0.0) + entropy)
        if CAPPED:
            ratio = scores / cap
            gradient *= 1 - ratio * ratio
        store_rounded(logits + columns, gradient, inside)


def statistics(logits: Tensor, targets: Tensor, transform: LogitTransform, with_entropy: bool) -> RowStatistics:
    if logits.dtype == torch.float64:
        raise ValueError("The triton loss backend computes in fp32. Choose the torch backend for fp64.")
    log_probs, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    normaliser = log_probs.new_empty(len(logits), 2)
    with on_device(logits.device):
        statistics_kernel[(len(logits),)](
            logits, targets, log_probs, entropy, normaliser, **_settings(logits, transform, with_entropy)
        )
    return RowStatistics(log_probs, entropy if with_entropy else None, normaliser)


def gradient_(
    logits: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    statistics: RowStatistics,
    upstream: RowGradients,
) -> None:
    with on_device(logits.device):
        gradient_kernel[(len(logits),)](
            logits,
            targets,
            statistics.entropy,
            statistics.normaliser,
            upstream.log_probs.contiguous(),
            None if upstream.entropy is None else upstream.entropy.contiguous(),
            **_settings(logits, transform, upstream.entropy is not None),
        )


def _settings(logits: Tensor, transform: LogitTransform, with_entropy: bool) -> dict[str, Any]:
    temperatures = None
    if isinstance(transform.temperature, Tensor):
        temperatures, transform = transform.temperature.contiguous(), replace(transform, temperature=1.0)
    return {
        "temperatures": temperatures,
        "factor": transform.factor,
        "cap": transform.cap or 1.0,
        "VOCABULARY": logits.shape[1],
        "CAPPED": transform.cap is not None,
        "ENTROPY": with_entropy,
        "BLOCK": min(BLOCK, triton.next_power_of_2(logits.shape[1])),
        "num_warps": WARPS,
    }
