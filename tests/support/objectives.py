"""Objectives in one process, on the stock model's full logits of each document alone. Shares no code with seqshard."""

from dataclasses import dataclass

import torch

from tests.support.reference import document_statistics


@dataclass
class Response:
    """One sequence: the entries of its targets alone."""

    log_probs: torch.Tensor
    entropy: torch.Tensor
    tensors: dict


def target_mask(document):
    """[length]: whether the next token is a target."""
    return torch.cat([document.labels[1:] != -100, torch.tensor([False])])


def responses_of(model, documents, tensors, temperature=1.0):
    """`tensors` has a dict of [length] tensors for each document. Documents without a target are left out."""
    responses = []
    for document, own in zip(documents, tensors, strict=True):
        if (mask := target_mask(document)).any():
            log_probs, entropy, _ = document_statistics(model, document, temperature)
            responses.append(Response(log_probs[mask], entropy[mask], {name: own[name][mask] for name in own}))
    return responses


def policy_losses(
    response,
    clip_low=0.2,
    clip_high=0.2,
    max_ratio=None,
    ratio="token",
    kl_coefficient=0.0,
    kl_estimator="k3",
    weighted_kl=False,
    entropy_coefficient=0.0,
    log_entropy=False,
    max_importance_weight=2,
):
    """A sequence's per-token losses and metrics."""
    log_probs, advantages = response.log_probs, response.tensors["advantages"]
    log_ratios = log_probs - response.tensors.get("old_log_probs", log_probs.detach())
    if ratio == "token":
        ratios = log_ratios.exp()
    elif (advantages == advantages[0]).all():
        ratios = log_ratios.mean().exp().expand_as(log_probs)
    else:  # GSPO-token
        ratios = log_ratios.mean().exp().detach() * log_probs.exp() / log_probs.exp().detach()
    unclipped = -advantages * ratios
    losses = torch.maximum(unclipped, -advantages * ratios.clamp(1 - clip_low, 1 + clip_high))
    if max_ratio is not None:
        losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * max_ratio), losses)
    metrics = {"clipped": losses != unclipped}
    if (sampled := response.tensors.get("sampler_log_probs")) is not None:
        gaps = response.tensors.get("old_log_probs", log_probs.detach()) - sampled
        weights = gaps.exp().clamp(max=max_importance_weight) if max_importance_weight else torch.ones_like(gaps)
        metrics |= {"sampler_mismatch": gaps.abs(), "importance_weight": weights}
        metrics["truncated_weights"] = gaps.exp() > (max_importance_weight or torch.inf)
        losses = losses * weights

    if (reference := response.tensors.get("reference_log_probs")) is not None:
        kl = {
            "k1": log_probs - reference,
            "k2": 0.5 * (log_probs - reference) ** 2,
            "k3": ((reference - log_probs).exp() - (reference - log_probs) - 1).clamp(max=10),
        }[kl_estimator]
        metrics["kl"] = kl * log_ratios.exp() if weighted_kl else kl
        losses = losses + kl_coefficient * metrics["kl"]
    if entropy_coefficient or log_entropy:
        metrics["entropy"] = response.entropy
    return losses - entropy_coefficient * response.entropy, metrics


def aggregate(losses, aggregation="token-mean", length_norm=None):
    """`losses` has a [targets] tensor for each sequence."""
    if not losses:
        return torch.zeros((), requires_grad=True)
    sums = torch.stack([part.sum() for part in losses])
    return {
        "token-mean": lambda: torch.cat(losses).mean(),
        "token-sum": lambda: torch.cat(losses).sum(),
        "seq-mean-token-sum": lambda: sums.mean(),
        "seq-mean-token-sum-norm": lambda: sums.mean() / length_norm,
        "seq-mean-token-mean": lambda: torch.stack([part.mean() for part in losses]).mean(),
    }[aggregation]()


def objective_loss(responses, token_losses=policy_losses, aggregation=None, length_norm=None, **settings):
    """The loss, and the sums of the metrics."""
    aggregation = aggregation or ("seq-mean-token-mean" if settings.get("ratio") == "sequence" else "token-mean")
    results = [token_losses(response, **settings) for response in responses]
    sums = {"targets": sum(len(response.log_probs) for response in responses)}
    for _, metrics in results:
        for name, values in metrics.items():
            sums[name] = sums.get(name, 0) + values.detach().double().sum().item()
    return aggregate([losses for losses, _ in results], aggregation, length_norm), sums


@torch.no_grad()
def rollout_tensors(model, documents, temperature=1.0):
    """For each document, advantages and the log-probs of two nearby policies, with NaN where there is no target.

    Whole sequences drift too, so that ratios of tokens and of sequences alike fall on either side of the clip.
    """
    generator, tensors = torch.Generator().manual_seed(0), []
    for index, document in enumerate(documents):
        log_probs = document_statistics(model, document, temperature)[0].float()
        noise = torch.randn(3, len(document), generator=generator)
        own = {
            "advantages": noise[0],
            "old_log_probs": log_probs + 0.3 * noise[1] + (0.4, 0.0, -0.5)[index % 3],
            "reference_log_probs": log_probs + 0.5 * noise[2],
        }
        tensors.append({name: values.masked_fill(~target_mask(document), torch.nan) for name, values in own.items()})
    return tensors


def laid_out(tensors, places, shape, names):
    """The documents' tensors as [batch, length], at the places that `collate` gave, with NaN at padding."""
    whole = {name: torch.full(shape, torch.nan) for name in names}
    for own, (row, column) in zip(tensors, places, strict=True):
        for name in names:
            whole[name][row, column : column + len(own[name])] = own[name]
    return whole
