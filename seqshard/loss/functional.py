"""The fused head on plain tensors, without a model."""

import torch
from torch import Tensor

from seqshard.loss.aggregation import Sequences, item_count, loss_divisor, objective_divisor
from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.labels import IGNORE_INDEX, count_targets
from seqshard.loss.local_objective import LocalObjective
from seqshard.loss.objectives import Objective, checked


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    backend: str = "auto",
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
) -> Tensor:
    """The mean cross-entropy of `hidden @ weight.T + bias`, with `chunk_rows` rows of logits alive at a time.

    `hidden` is [tokens, hidden], `weight` [vocabulary, hidden] and `targets` [tokens], with -100 for no
    target. Logits are multiplied by `logit_scale`, soft-capped, and divided by `temperature`, in that order.
    `temperature` may be [tokens]. With no target at all, the loss and its gradients are 0.
    """
    _check(hidden, weight, targets, bias, chunk_rows)
    transform = _transform(logit_scale, softcap, temperature, targets)
    settings = HeadSettings(select_backend(backend, hidden.device), transform, chunk_rows=chunk_rows)
    divisor = loss_divisor(count_targets(targets), None)
    return summed_loss(Projection([Term(hidden, weight)], bias), targets.long(), settings) / divisor


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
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
    transform = _transform(logit_scale, softcap, temperature, targets)
    settings = HeadSettings(select_backend(backend, hidden.device), transform, entropy, chunk_rows)
    return token_statistics(Projection([Term(hidden, weight)], bias), targets.long(), settings)


def linear_objective(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    objective: Objective,
    *,
    sequence_ids: Tensor | None = None,
    bias: Tensor | None = None,
    backend: str = "auto",
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    chunk_rows: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The objective's aggregate over the targets, and the sums of its metrics. It talks to no other rank.

    The objective's tensors are [tokens]. So is `sequence_ids`, which is equal for the tokens of one sequence, and
    needed for a mean or a ratio over sequences. The other arguments are those of `linear_cross_entropy`.
    """
    _check(hidden, weight, targets, bias, chunk_rows)
    objective = checked(objective, targets.shape)
    sequences = Sequences(_documents(sequence_ids, objective, len(targets)), (targets != IGNORE_INDEX).cpu())
    tensors = {name: sequences.at_targets(name, values.cpu()) for name, values in objective.tensors.items()}
    local = LocalObjective(objective, tensors, sequences, slice(None), targets.long())
    transform = _transform(logit_scale, softcap, temperature, targets)
    settings = HeadSettings(select_backend(backend, hidden.device), transform, objective.with_entropy, chunk_rows)
    count = count_targets(targets)
    total, sums = local.fused_sum(targets.long(), settings, Projection([Term(hidden, weight)], bias)), local.close()
    if local.error is not None:
        raise local.error
    metrics = {"targets": sums.new_full((), count), **dict(zip(objective.metrics, sums, strict=True))}
    return total / objective_divisor(objective, item_count(objective, count, sequences.count), None), metrics


def _transform(scale: float, softcap: float | None, temperature: float | Tensor, targets: Tensor) -> LogitTransform:
    if not isinstance(temperature, Tensor) or temperature.numel() == 1:
        return LogitTransform(scale, softcap, float(temperature))
    if temperature.shape != targets.shape or temperature.requires_grad:
        raise ValueError(f"temperature must be a number, or a detached tensor of {len(targets)}, one for each token.")
    temperature = temperature.to(targets.device)
    if not (temperature.isfinite() & (temperature > 0))[targets != IGNORE_INDEX].all():
        raise ValueError("temperature must be a finite number above 0 wherever there is a target.")
    return LogitTransform(scale, softcap, temperature[:, None])


def _documents(sequence_ids: Tensor | None, objective: Objective, tokens: int) -> Tensor:
    if sequence_ids is None and not objective.is_mean_of_sequences and not objective.has_sequence_ratio:
        return torch.zeros(tokens, dtype=torch.long, device="cpu")
    if not isinstance(sequence_ids, Tensor) or sequence_ids.shape != (tokens,):
        raise ValueError(
            f"sequence_ids must tell the objective which sequence each token is in. Pass {tokens} integers, "
            "equal for the tokens of one sequence."
        )
    return sequence_ids.cpu().unique(return_inverse=True)[1]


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
