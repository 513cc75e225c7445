"""Distillation on full logits, with torch's own KL divergence. Shares no code with seqshard."""

import math

import torch
import torch.nn.functional as F

from tests.support.methods import balance
from tests.support.reference import stock_inputs


def target_losses(student, teacher, targets, beta=0, temperature=1, cross_entropy_weight=0):
    """[targets], from each model's [targets, its vocabulary] of logits."""
    width = min(student.shape[1], teacher.shape[1])
    own, other = (F.log_softmax(logits[:, :width] / temperature, 1) for logits in (student, teacher))

    def kl(first, second):
        return F.kl_div(second, first, reduction="none", log_target=True).sum(1)

    if beta in (0, 1):
        divergence = kl(own, other) if beta else kl(other, own)
    else:
        mixture = torch.logaddexp(own + math.log(1 - beta), other + math.log(beta))
        divergence = beta * kl(other, mixture) + (1 - beta) * kl(own, mixture)
    return divergence.lerp(F.cross_entropy(student, targets, reduction="none"), cross_entropy_weight)


def document_losses(student, teacher, document, **settings):
    def logits(model):
        output = model(**stock_inputs(model, document), use_cache=False, output_router_logits=False)
        return output.logits[0, :-1][document.labels[1:] != -100].double()

    with torch.no_grad():
        taught = logits(teacher)
    return target_losses(logits(student), taught, document.labels[1:][document.labels[1:] != -100], **settings)


def distillation_loss(student, teacher, documents, forwards=None, **settings):
    """The mean over targets. Each of the `forwards`, by default one, has a load-balancing loss."""
    losses = torch.cat([document_losses(student, teacher, one, **settings) for one in documents])
    forwards = [documents] if forwards is None else forwards
    return losses.sum() / max(len(losses), 1) + sum(balance(student, some) / len(forwards) for some in forwards)
