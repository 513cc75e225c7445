"""Distillation in the fused head: the divergence between two models' logits, with one chunk of each in memory.

It takes four matmuls of tokens × hidden × vocabulary: each model's logits, and the student's two gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.loss.backends.base import Logits, LogitTransform, RowGradients
from seqshard.loss.backends.select import divergence_step
from seqshard.loss.chunks import Chunk, ChunkLoop, Projection, Term, default_chunk_rows
from seqshard.loss.fused import HeadCall, HeadSettings, scaled_


@dataclass(frozen=True)
class Divergence:
    """A target's loss is `(1 - cross_entropy_weight) * divergence + cross_entropy_weight * cross-entropy`."""

    beta: float = 0.0
    """As in TRL: 0 is KL(teacher ‖ student), 1 is KL(student ‖ teacher), and between them the generalised JSD."""
    temperature: float = 1.0
    """It divides both models' logits in the divergence, and not in the cross-entropy."""
    cross_entropy_weight: float = 0.0


class TeacherLogits(NamedTuple):
    """All that they are computed from."""

    projection: Projection
    transform: LogitTransform
    dtype: torch.dtype
    """Of its matmuls."""


def summed_divergence(
    student: Projection, teacher: TeacherLogits, targets: Tensor, settings: HeadSettings, divergence: Divergence
) -> Tensor:
    """The sum over the tokens that have a target. The divergence covers the ids that both heads have."""
    width, bias = len(student.terms[0].weight), teacher.projection.bias
    terms = [Term(features, weight[:width]) for features, weight in teacher.projection.terms]
    narrowed = Projection(terms, None if bias is None else bias[:width])
    call = _Call(HeadCall.of(student, targets, settings), divergence, teacher.transform, teacher.dtype)
    return _SummedDivergence.apply(call, len(student.operands), *student.operands, *narrowed.operands)


@dataclass(frozen=True, eq=False)
class _Call:
    student: HeadCall
    divergence: Divergence
    teacher_transform: LogitTransform
    teacher_dtype: torch.dtype

    def run(self, operands: Sequence[Any], wanted: Sequence[bool]) -> tuple[Tensor, list[Tensor | None]]:
        """The sum, and the gradients that are `wanted` of the student's operands. The teacher's follow those."""
        call, (student, teacher) = self.student, _projections(operands, len(wanted))
        height = call.settings.chunk_rows or default_chunk_rows(student.terms[0].weight, call.dtype)
        loop = ChunkLoop(student, call.rows, call.dtype, height, wanted)
        teacher_loop = ChunkLoop(teacher, call.rows, self.teacher_dtype, height, [False] * len(teacher.operands))
        losses = call.token_zeros()
        with call.without_autocast(), loop.chunks() as chunks, teacher_loop.chunks() as teacher_chunks:
            for chunk, teacher_chunk in zip(chunks, teacher_chunks, strict=True):
                repeats = call.settings.repeats
                counts = torch.ones_like(chunk.rows) if repeats is None else repeats.counts[chunk.rows]
                losses[chunk.rows] = self._losses_(chunk, teacher_chunk.logits, counts.to(losses.dtype), any(wanted))
                if any(wanted):
                    loop.accumulate(chunk)
        return losses.sum(), loop.gradients()

    def _losses_(self, chunk: Chunk, teacher: Tensor, counts: Tensor, with_gradient: bool) -> Tensor:
        """Of rows that serve so many targets each. `with_gradient`, that takes the place of the chunk's logits."""
        call, share, width = self.student, self.divergence.cross_entropy_weight, teacher.shape[1]
        statistics = call.statistics(chunk) if share or call.settings.scores is not None else None
        of_labels = None
        if statistics is not None and share and with_gradient:
            of_labels = chunk._replace(logits=chunk.logits.clone())
            call.gradient_(of_labels, statistics, RowGradients(-share * counts, None))

        weights, temperature = (1 - share) * counts, self.divergence.temperature
        losses = weights * divergence_step(call.settings.backend)(
            Logits(chunk.logits[:, :width], replace(call.settings.transform, temperature=temperature)),
            Logits(teacher, replace(self.teacher_transform, temperature=temperature)),
            self.divergence.beta,
            weights if with_gradient else None,
        )
        if width < chunk.logits.shape[1]:
            chunk.logits[:, width:] = 0
        if of_labels is not None:
            chunk.logits.add_(of_labels.logits)
        return losses - share * counts * statistics.log_probs if statistics is not None and share else losses


def _projections(operands: Sequence[Any], count: int) -> tuple[Projection, Projection]:
    return Projection.from_operands(*operands[:count]), Projection.from_operands(*operands[count:])


class _SummedDivergence(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, and leaves backward only the scaling."""

    @staticmethod
    def forward(ctx: Any, call: _Call, count: int, *operands: Tensor | None) -> Tensor:
        """The first `count` operands are the student's."""
        student = call.student
        # `needs_input_grad` is true under `no_grad` too.
        ctx.wanted = [student.grad_enabled and needed for needed in ctx.needs_input_grad[2 : 2 + count]]
        total, ctx.gradients = call.run(operands, ctx.wanted)
        ctx.call = replace(call, student=replace(student, settings=replace(student.settings, scores=None)))
        ctx.dtypes = [None if operand is None else operand.dtype for operand in operands[:count]]
        ctx.save_for_backward(*operands)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Working in place and letting go saves a copy of the weight's gradient.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:  # a second backward through a retained graph
            _, gradients = ctx.call.run(ctx.saved_tensors, ctx.wanted)
        scaled = [scaled_(*pair, upstream) for pair in zip(gradients, ctx.dtypes, strict=True)]
        return None, None, *scaled, *[None] * (len(ctx.needs_input_grad) - 2 - len(scaled))
