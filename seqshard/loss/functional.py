"""The fused head on plain tensors, without a model."""

import torch
from torch import Tensor

from seqshard.loss.chunks import Projection, Term
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.labels import IGNORE_INDEX, count_targets
from seqshard.loss.normalisation import loss_divisor
from seqshard.loss.rows import LogitTransform, select_backend


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
) -> Tensor:
    """The mean cross-entropy of `hidden @ weight.T + bias`, with `chunk_rows` rows of logits alive at a time.

    `hidden` is [tokens, hidden], `weight` [vocabulary, hidden] and `targets` [tokens], with -100 for no
    target. Logits are multiplied by `logit_scale`, soft-capped, and divided by `temperature`, in that order.
    With no target at all, the loss and its gradients are 0.
    """
    _check(hidden, weight, targets, bias, chunk_rows)
    transform = LogitTransform(logit_scale, softcap, temperature)
    settings = HeadSettings(select_backend(backend, hidden.device), transform, chunk_rows=chunk_rows)
    divisor = loss_divisor(count_targets(targets), None)
    return summed_loss(Projection([Term(hidden, weight)], bias), targets.long(), settings) / divisor


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    backend: str = "auto",
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability and, if asked for, the entropy there: [tokens], fp32, differentiable.

    Both are 0 where the target is -100. The other arguments are those of `linear_cross_entropy`.
    """
    _check(hidden, weight, targets, bias, chunk_rows)
    transform = LogitTransform(logit_scale, softcap, temperature)
    settings = HeadSettings(select_backend(backend, hidden.device), transform, entropy, chunk_rows)
    return token_statistics(Projection([Term(hidden, weight)], bias), targets.long(), settings)


def _check(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, chunk_rows: int | None) -> None:
    if hidden.ndim != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        raise ValueError(
            "Pass hidden as [tokens, hidden], weight as [vocabulary, hidden] and targets as [tokens], not "
            f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {list(bias.shape)}. Pass one value for each of {len(weight)} tokens.")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise ValueError(f"targets are {targets.dtype}. Pass token ids as integers.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}.")
    outside = targets[(targets != IGNORE_INDEX) & ((targets < 0) | (targets >= len(weight)))]
    if len(outside):
        raise ValueError(
            f"Target {int(outside[0])} is outside the vocabulary of {len(weight)}. Use -100 for no target."
        )
