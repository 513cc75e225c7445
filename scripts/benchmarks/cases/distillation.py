"""Distillation from two models' hidden states, forward and backward, beside its peers and its four bare matmuls."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.head import LIMITS, Inputs, bare_matmuls, make_inputs, measure, step, steps_of
from benchmarks.harness import ranks
from benchmarks.harness.agreement import OURS, admit, require_gpu
from benchmarks.harness.report import Report
from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.distillation import Divergence, TeacherLogits, summed_divergence
from seqshard.loss.fused import HeadSettings

BETAS = {"forward": 0.0, "reverse": 1.0, "jsd": 0.5}


class Teacher(NamedTuple):
    hidden: Tensor
    weight: Tensor
    beta: float


def run(settings: SimpleNamespace, report: Report) -> None:
    """The teacher is as wide as the student, so that each of the four matmuls costs the same."""
    inputs = make_inputs(settings)
    peers = {
        "stock": {"full logits": full_logits},
        "trl": {"TRL": trl},
        "liger": {"Liger, chunked torch path": liger_chunked, "Liger, its kernel": liger_kernel},
    }
    ways = {OURS: fused} | {name: way for peer in settings.against for name, way in peers[peer].items()}
    for divergence in settings.divergences:
        teacher = Teacher(
            torch.randn_like(inputs.hidden), torch.randn_like(inputs.weight).mul_(0.05), BETAS[divergence]
        )
        heads = {name: partial(way, teacher) for name, way in ways.items() if name not in report.record["unmeasured"]}
        errors = admit(report, steps_of(heads, inputs), step(partial(full_logits, teacher), inputs), LIMITS)
        rows = measure(heads, errors, inputs, settings.rounds, {"four bare matmuls": four_matmuls(teacher, inputs)})
        report.comparison(divergence, rows)
        if not ranks.ON_GPU:
            report.target("the MiB beyond the gradients", rows[OURS]["MiB beyond the gradients"], "at most", 128)


def fused(teacher: Teacher, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    taught = TeacherLogits(Projection([Term(teacher.hidden, teacher.weight)]), LogitTransform(), teacher.weight.dtype)
    settings = HeadSettings(select_backend("auto", hidden.device), LogitTransform())
    total = summed_divergence(Projection([Term(hidden, weight)]), taught, targets, settings, Divergence(teacher.beta))
    return total / len(targets)


def full_logits(teacher: Teacher, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    own, other = (F.linear(*pair).float().log_softmax(1) for pair in ((hidden, weight), teacher[:2]))
    kl, beta = partial(F.kl_div, reduction="batchmean", log_target=True), teacher.beta
    if beta in (0, 1):
        return kl(other, own) if beta else kl(own, other)
    mixture = torch.lerp(own.exp(), other.exp(), beta).log()
    return beta * kl(mixture, other) + (1 - beta) * kl(mixture, own)


def trl(teacher: Teacher, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The call that TRL's DistillationTrainer makes."""
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    mask = torch.ones_like(targets)[None]
    return _chunked_divergence_loss(hidden[None], teacher.hidden[None], weight, teacher.weight, mask, teacher.beta)[0]


def liger_chunked(teacher: Teacher, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=teacher.beta, compiled=ranks.ON_GPU)
    return loss(hidden, weight, teacher.hidden, teacher.weight, targets)


def liger_kernel(teacher: Teacher, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    require_gpu()
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    return LigerFusedLinearJSDFunction.apply(hidden, weight, teacher.hidden, teacher.weight, None, teacher.beta)


def four_matmuls(teacher: Teacher, inputs: Inputs) -> Callable[[], object]:
    three, logits = bare_matmuls(inputs), teacher.hidden @ teacher.weight.T
    return lambda: (three(), torch.mm(teacher.hidden, teacher.weight.T, out=logits))
