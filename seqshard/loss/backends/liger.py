"""The fused head's row step by Liger's cross-entropy kernel.

That kernel knows no temperature, entropy or weight for each row, so torch adds those around it. It is launched
directly, because Liger's own wrapper makes the host wait for the device.
"""

import torch
import triton
from liger_kernel.ops.cross_entropy import MAX_FUSED_SIZE, liger_cross_entropy_kernel
from torch import Tensor

from seqshard.loss.backends import torch as torch_backend
from seqshard.loss.backends.base import LogitTransform, RowGradients, RowStatistics
from seqshard.loss.labels import IGNORE_INDEX
from seqshard.parallel.devices import on_device

_STRIP_ELEMENTS = 2**26
_WARPS = 16 if torch.version.hip else 32


def statistics(logits: Tensor, targets: Tensor, transform: LogitTransform, with_entropy: bool) -> RowStatistics:
    if logits.dtype == torch.float64:
        raise ValueError("The liger loss backend computes in fp32. Choose the torch backend for fp64.")
    if _needs_no_copy(logits, transform):
        losses = _cross_entropy(logits, targets)
    else:
        losses = torch.cat(
            [_cross_entropy(_scores(logits[rows], transform.at(rows)), targets[rows]) for rows in _strips(logits)]
        )
    entropy = torch_backend.statistics(logits, targets, transform, True).entropy if with_entropy else None
    return RowStatistics(-losses, entropy, None)


def gradient_(
    logits: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    statistics: RowStatistics,
    upstream: RowGradients,
) -> None:
    loss_weights = upstream.log_probs[:, None] * -transform.factor
    if upstream.entropy is None and _needs_no_copy(logits, transform):
        _cross_entropy(logits, targets, leaves_gradient=True)
        logits.mul_(loss_weights)
        return
    for rows in _strips(logits):
        gradient = _scores(logits[rows], own := transform.at(rows))
        weights = loss_weights[rows]
        if (cap := own.cap) is not None:
            weights = (1 - (gradient / cap).square_()).mul_(weights)
        _cross_entropy(gradient, targets[rows], leaves_gradient=True)
        gradient *= weights
        if upstream.entropy is not None and statistics.entropy is not None:
            of_entropy = logits[rows].to(torch.float32, copy=True)
            known = RowStatistics(statistics.log_probs[rows], statistics.entropy[rows], None)
            entropy_alone = RowGradients(torch.zeros_like(known.log_probs), upstream.entropy[rows])
            torch_backend.gradient_(of_entropy, targets[rows], own, known, entropy_alone)
            gradient += of_entropy
        logits[rows] = gradient


def _needs_no_copy(logits: Tensor, transform: LogitTransform) -> bool:
    """In fp16 small probabilities would vanish before a loss scale reaches them. The interpreter cannot round bf16."""
    is_wide = logits.dtype == torch.float32 or (logits.dtype == torch.bfloat16 and not logits.is_cpu)
    return is_wide and transform.is_identity


def _strips(logits: Tensor) -> list[slice]:
    height = max(_STRIP_ELEMENTS // logits.shape[1], 1)
    return [slice(start, start + height) for start in range(0, len(logits), height)]


def _scores(logits: Tensor, transform: LogitTransform) -> Tensor:
    """A transformed copy in fp32."""
    scores = logits.to(torch.float32, copy=True)
    if (cap := transform.cap) is None:
        return scores.mul_(transform.factor)
    return scores.mul_(transform.factor / cap).tanh_().mul_(cap)


def _cross_entropy(scores: Tensor, targets: Tensor, leaves_gradient: bool = False) -> Tensor:
    """Each row's loss. With `leaves_gradient`, its gradient takes the place of the row."""
    losses = scores.new_empty(len(scores), dtype=torch.float32)
    # The kernel's running maximum must be finite after its first block, whichever tokens a bias forbids.
    scores[:, 0].clamp_(min=torch.finfo(scores.dtype).min)
    with on_device(scores.device):
        liger_cross_entropy_kernel[(len(scores),)](
            X_ptr=scores,
            X_stride=scores.stride(0),
            Y_ptr=targets,
            Y_stride=targets.stride(0),
            weight_ptr=None,
            loss_ptr=losses,
            z_loss_ptr=None,
            loss_stride=1,
            token_accuracy_ptr=None,
            token_accuracy_stride=0,
            predicted_tokens_ptr=None,
            predicted_tokens_stride=0,
            n_cols=scores.shape[1],
            # Only a mean reads these three. Constants keep a new token count from compiling anything.
            n_non_ignore=0,
            sum_non_ignore_weight=0,
            weight_sum=0.0,
            ignore_index=IGNORE_INDEX,
            lse_square_scale=0.0,
            label_smoothing=0.0,
            reduction="none",
            softcap=None,
            RETURN_Z_LOSS=False,
            RETURN_TOKEN_ACCURACY=False,
            RETURN_PREDICTED_TOKENS=False,
            BLOCK_SIZE=min(MAX_FUSED_SIZE, triton.next_power_of_2(scores.shape[1])),
            HAS_WEIGHT=False,
            HAS_SOFTCAPPING=False,
            HAS_GRADIENTS=leaves_gradient,
            num_warps=_WARPS,
        )
    return losses
