"""The fused head: the output projection and its loss, with only one chunk of logits in memory at a time.

`summed_loss` takes three matmuls of tokens × hidden × vocabulary, because each chunk's gradient is known while its
logits exist. `token_statistics` gives log-probs to any loss, and takes a fourth to recompute the logits in backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.loss.backends.base import Backend, LogitTransform, RowGradients, RowStatistics
from seqshard.loss.chunks import Chunk, ChunkLoop, Projection
from seqshard.loss.labels import IGNORE_INDEX
from seqshard.loss.targets import Repeats
from seqshard.parallel.precision import accumulator_dtype, matmul_dtype

TokenLosses = Callable[[RowStatistics, Tensor, bool], tuple[Tensor, RowGradients | None]]
"""(statistics, token indices, whether gradients are wanted) of a chunk -> its [rows] losses, and their gradients."""


class TokenScores:
    """This rank's sums for the logged loss, accuracy and entropy, taken while each chunk's logits exist."""

    def __init__(self, device: torch.device, with_entropy: bool = False) -> None:
        self.with_entropy = with_entropy
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)
        """Negative log-probabilities, targets that had the largest logit, entropies, and the count of targets."""

    def add(self, logits: Tensor, targets: Tensor, statistics: RowStatistics, counts: Tensor | None = None) -> None:
        """Scales, caps and temperatures keep the order of `logits`, so these need not have had them.

        `counts` says how many targets each row serves, unless each serves one.
        """

        def total(per_row: Tensor) -> Tensor:
            return (per_row if counts is None else per_row * counts).sum(dtype=torch.float64)

        sums = torch.zeros_like(self.sums, device=logits.device)
        sums[0] -= total(statistics.log_probs)
        sums[1] += total(logits.argmax(1) == targets)
        if statistics.entropy is not None:
            sums[2] += total(statistics.entropy)
        sums[3] += len(targets) if counts is None else counts.sum()
        self.sums += sums.to(self.sums.device)


@dataclass(frozen=True)
class HeadSettings:
    backend: Backend
    transform: LogitTransform
    """A tensor of temperatures is [tokens, 1]."""
    with_entropy: bool = False
    chunk_rows: int | None = None
    scores: TokenScores | None = None
    target_count: int | None = None
    """If the caller knows it. Otherwise the host waits for all that the device has queued, to learn it."""
    repeats: Repeats | None = None
    """If a row may serve several targets. An objective then sees each of them, under its index in `repeats.rows`."""
    predictions: Tensor | None = None
    """[tokens]: where to write the id with the largest logit, for each one that has a target."""


def cross_entropy(statistics: RowStatistics, rows: Tensor, with_gradients: bool) -> tuple[Tensor, RowGradients | None]:
    log_probs = statistics.log_probs
    return -log_probs, RowGradients(torch.full_like(log_probs, -1), None) if with_gradients else None


def summed_loss(
    projection: Projection, targets: Tensor, settings: HeadSettings, objective: TokenLosses = cross_entropy
) -> Tensor:
    """The objective's sum over the tokens that have a target."""
    return _SummedLoss.apply(HeadCall.of(projection, targets, settings), objective, *projection.operands)


def token_statistics(projection: Projection, targets: Tensor, settings: HeadSettings) -> tuple[Tensor, Tensor | None]:
    """Log-probs and, if the settings ask for it, entropy: [tokens], and 0 where there is no target."""
    return _TokenStatistics.apply(HeadCall.of(projection, targets, settings), *projection.operands)


@torch.no_grad()
def predict_(predictions: Tensor, projection: Projection, rows: Tensor) -> None:
    """Write the id with the largest logit for these tokens, which need no target."""
    loop = ChunkLoop(projection, rows, matmul_dtype(*projection.terms[0]), None, [False] * len(projection.operands))
    with torch.autocast(rows.device.type, enabled=False), loop.chunks() as chunks:
        for chunk in chunks:
            predictions[chunk.rows] = chunk.logits.argmax(1)


@dataclass(frozen=True, eq=False)
class HeadCall:
    """What is settled before autograd takes over, and holds for backward too."""

    settings: HeadSettings
    targets: Tensor
    rows: Tensor
    dtype: torch.dtype
    grad_enabled: bool

    @classmethod
    def of(cls, projection: Projection, targets: Tensor, settings: HeadSettings) -> "HeadCall":
        is_target, count = targets != IGNORE_INDEX, settings.target_count
        rows = (is_target.nonzero() if count is None else is_target.nonzero_static(size=count))[:, 0]
        dtype = matmul_dtype(*projection.terms[0])
        if isinstance(temperature := settings.transform.temperature, Tensor):
            transform = replace(
                settings.transform, temperature=temperature.to(targets.device, accumulator_dtype(dtype))
            )
            settings = replace(settings, transform=transform)
        return cls(settings, targets, rows, dtype, torch.is_grad_enabled())

    def loop(self, operands: Sequence[Any], wanted: Sequence[bool]) -> ChunkLoop:
        projection = Projection.from_operands(*operands)
        return ChunkLoop(projection, self.rows, self.dtype, self.settings.chunk_rows, wanted)

    def statistics(self, chunk: Chunk) -> RowStatistics:
        settings, targets, scores = self.settings, self.targets[chunk.rows], self.settings.scores
        with_entropy = settings.with_entropy or (scores is not None and scores.with_entropy)
        statistics = settings.backend.statistics(chunk.logits, targets, settings.transform.at(chunk.rows), with_entropy)
        if scores is not None:
            counts = None if settings.repeats is None else settings.repeats.counts[chunk.rows]
            scores.add(chunk.logits, targets, statistics, counts)
        if settings.predictions is not None:
            settings.predictions[chunk.rows] = chunk.logits.argmax(1)
        return statistics if settings.with_entropy else statistics._replace(entropy=None)

    def losses(
        self, objective: TokenLosses, chunk: Chunk, statistics: RowStatistics, with_gradients: bool
    ) -> tuple[Tensor, RowGradients | None]:
        """A row's loss and gradients are the sums over the targets that it serves."""
        if (repeats := self.settings.repeats) is None:
            return objective(statistics, chunk.rows, with_gradients)
        first, stop = repeats.edges[[chunk.start, chunk.start + len(chunk.rows)]].tolist()
        rows, (log_probs, entropy, _) = repeats.rows[first:stop] - chunk.start, statistics

        def summed(values: Tensor) -> Tensor:
            return values.new_zeros(len(chunk.rows)).index_add_(0, rows, values)

        served = RowStatistics(log_probs[rows], None if entropy is None else entropy[rows], None)
        losses, gradients = objective(served, torch.arange(first, stop, device=rows.device), with_gradients)
        if gradients is not None:
            of_entropy = None if gradients.entropy is None else summed(gradients.entropy)
            gradients = RowGradients(summed(gradients.log_probs), of_entropy)
        return summed(losses), gradients

    def gradient_(self, chunk: Chunk, statistics: RowStatistics, row_gradients: RowGradients) -> None:
        settings = self.settings
        settings.backend.gradient_(
            chunk.logits, self.targets[chunk.rows], settings.transform.at(chunk.rows), statistics, row_gradients
        )

    def token_zeros(self) -> Tensor:
        return self.targets.new_zeros(len(self.targets), dtype=accumulator_dtype(self.dtype))

    def without_autocast(self) -> torch.autocast:
        return torch.autocast(self.targets.device.type, enabled=False)


class _KeptChunk(NamedTuple):
    logits: Tensor
    statistics: RowStatistics
    row_gradients: RowGradients


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, and leaves backward only the scaling.

    A lone bf16 chunk is kept for backward instead. There the scale is known, so the weight's gradient is written
    once, in its own dtype. fp16 has too little range to take the scale in before the matmuls.
    """

    @staticmethod
    def forward(ctx: Any, call: HeadCall, objective: TokenLosses, *operands: Tensor | None) -> Tensor:
        # `needs_input_grad` is true under `no_grad` too.
        loop = call.loop(operands, wanted := [call.grad_enabled and needed for needed in ctx.needs_input_grad[2:]])
        if call.dtype == torch.bfloat16 and loop.logits_are_smaller_than_gradient:
            total, ctx.prepared = _sum_and_chunk(call, objective, loop)
        else:
            total, ctx.prepared = _sum_and_gradients(call, objective, loop, any(wanted))
        ctx.call, ctx.objective = (
            replace(call, settings=replace(call.settings, scores=None, predictions=None)),
            objective,
        )
        ctx.dtypes = [None if operand is None else operand.dtype for operand in operands]
        ctx.save_for_backward(*operands)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Working in place and letting go saves a copy of the weight's gradient.
        call, wanted, prepared, ctx.prepared = ctx.call, ctx.needs_input_grad[2:], ctx.prepared, None
        if isinstance(prepared, _KeptChunk):
            return None, None, *_chunk_gradients(call, call.loop(ctx.saved_tensors, wanted), prepared, upstream)
        if prepared is None:  # a second backward through a retained graph
            _, prepared = _sum_and_gradients(call, ctx.objective, call.loop(ctx.saved_tensors, wanted), True)
        return None, None, *(scaled_(*pair, upstream) for pair in zip(prepared, ctx.dtypes, strict=True))


def _sum_and_gradients(
    call: HeadCall, objective: TokenLosses, loop: ChunkLoop, with_gradients: bool
) -> tuple[Tensor, list[Tensor | None]]:
    losses = call.token_zeros()
    with call.without_autocast(), loop.chunks() as chunks:
        for chunk in chunks:
            statistics = call.statistics(chunk)
            losses[chunk.rows], row_gradients = call.losses(objective, chunk, statistics, with_gradients)
            if row_gradients is not None:
                call.gradient_(chunk, statistics, row_gradients)
                loop.accumulate(chunk)
    return losses.sum(), loop.gradients()


def _sum_and_chunk(call: HeadCall, objective: TokenLosses, loop: ChunkLoop) -> tuple[Tensor, _KeptChunk]:
    with call.without_autocast():
        chunk = loop.only_chunk()
        statistics = call.statistics(chunk)
        losses, row_gradients = call.losses(objective, chunk, statistics, True)
    assert row_gradients is not None
    return losses.sum(), _KeptChunk(chunk.logits, statistics, row_gradients)


def _chunk_gradients(call: HeadCall, loop: ChunkLoop, kept: _KeptChunk, scale: Tensor) -> list[Tensor | None]:
    chunk, (of_log_probs, of_entropy) = loop.only_chunk(kept.logits), kept.row_gradients
    row_gradients = RowGradients(of_log_probs * scale, None if of_entropy is None else of_entropy * scale)
    with call.without_autocast():
        call.gradient_(chunk, kept.statistics, row_gradients)
        loop.accumulate(chunk, is_final=True)
    return loop.gradients()


def scaled_(gradient: Tensor | None, dtype: torch.dtype, scale: Tensor) -> Tensor | None:
    """One pass both scales and rounds."""
    if gradient is None:
        return None
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


class _TokenStatistics(torch.autograd.Function):
    """Keeps each row's statistics, and computes the logits again in backward."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, *operands: Tensor | None) -> tuple[Tensor, Tensor | None]:
        log_probs = call.token_zeros()
        entropy = call.token_zeros() if call.settings.with_entropy else None
        ctx.statistics = []
        with call.without_autocast(), call.loop(operands, [False] * len(operands)).chunks() as chunks:
            for chunk in chunks:
                statistics = call.statistics(chunk)
                ctx.statistics.append(statistics)
                log_probs[chunk.rows] = statistics.log_probs
                if entropy is not None and statistics.entropy is not None:
                    entropy[chunk.rows] = statistics.entropy
        ctx.call = call
        ctx.save_for_backward(*operands)
        return log_probs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, log_probs: Tensor, entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        call: HeadCall = ctx.call
        loop = call.loop(ctx.saved_tensors, ctx.needs_input_grad[1:])
        with call.without_autocast(), loop.chunks() as chunks:
            for chunk, statistics in zip(chunks, ctx.statistics, strict=True):
                upstream = RowGradients(log_probs[chunk.rows], None if entropy is None else entropy[chunk.rows])
                call.gradient_(chunk, statistics, upstream)
                loop.accumulate(chunk)
        return None, *loop.gradients()
