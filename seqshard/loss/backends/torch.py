"""The fused head's row step in plain torch, for any device.

It calls torch's own softmax, so its rounding is the stock model's. On a CPU that is also faster than `exp`.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from seqshard.loss.backends.base import LogitTransform, RowGradients, RowStatistics
from seqshard.parallel.precision import accumulator_dtype

# A chunk is worked through in strips, so that its fp32 temporaries stay small: on a CPU, within the cache.
_CPU_STRIP_ELEMENTS = 2**18
_ACCELERATOR_STRIP_ELEMENTS = 2**25
_LOG_OF_ZERO = -1000.0


def statistics(logits: Tensor, targets: Tensor, transform: LogitTransform, with_entropy: bool) -> RowStatistics:
    log_probs = logits.new_empty(len(logits), dtype=accumulator_dtype(logits.dtype))
    entropy = torch.empty_like(log_probs) if with_entropy else None
    spare = None  # one for all strips, because a CPU pays for each fresh page
    for rows in strips(logits):
        scores = transformed(logits[rows], transform.at(rows))
        spare = torch.empty_like(scores) if spare is None else spare[: len(scores)]
        all_log_probs = torch.log_softmax(scores, 1, out=spare)
        log_probs[rows] = all_log_probs.gather(1, targets[rows, None])[:, 0]
        if entropy is not None:
            entropy[rows] = -_probabilities_(all_log_probs).mul_(all_log_probs).sum(1)
    return RowStatistics(log_probs, entropy, None)


def gradient_(
    logits: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    statistics: RowStatistics,
    upstream: RowGradients,
) -> None:
    target_weights = upstream.log_probs[:, None] * transform.factor
    for rows in strips(logits):
        scores = transformed(logits[rows], own := transform.at(rows))
        cap_derivatives = None if (cap := own.cap) is None else 1 - (scores / cap).square_()
        # d log-prob = one-hot - p, and d entropy = -p (log p + entropy).
        if upstream.entropy is None or statistics.entropy is None:
            gradient = torch.softmax(scores, 1, out=scores).mul_(-target_weights[rows])
        else:
            all_log_probs = torch.log_softmax(scores, 1, out=scores)
            probabilities = _probabilities_(all_log_probs)
            weights = all_log_probs.add_(statistics.entropy[rows, None])
            weights.mul_(-own.factor * upstream.entropy[rows, None]).sub_(target_weights[rows])
            gradient = probabilities.mul_(weights)
        gradient.scatter_add_(1, targets[rows, None], target_weights[rows])
        if cap_derivatives is not None:
            gradient *= cap_derivatives
        logits[rows] = gradient  # nothing to copy where all of it was done in place


def strips(logits: Tensor) -> Iterator[slice]:
    elements = _CPU_STRIP_ELEMENTS if logits.device.type == "cpu" else _ACCELERATOR_STRIP_ELEMENTS
    # Softmax gives each thread whole rows.
    height = max(elements // logits.shape[1], 1) * (torch.get_num_threads() if logits.is_cpu else 1)
    return (slice(start, start + height) for start in range(0, len(logits), height))


def transformed(logits: Tensor, transform: LogitTransform) -> Tensor:
    scores = logits.to(accumulator_dtype(logits.dtype))
    if (cap := transform.cap) is not None:
        return (scores * (transform.factor / cap)).tanh_().mul_(cap)
    return scores if transform.is_identity else scores * transform.factor


def _probabilities_(log_probs: Tensor) -> Tensor:
    """It also makes `log_probs` finite: a token that a bias of -inf forbids adds 0 × log 0 = 0 to the entropy."""
    # On a CPU `exp2` takes a third of the time of `exp`, and `clamp` a tenth of that of a mask.
    return (log_probs.clamp_(min=_LOG_OF_ZERO) * math.log2(math.e)).exp2_()
