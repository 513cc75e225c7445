"""The delta rule on chunks, in plain torch: all are solved at once in terms of their first states, which a scan gives.

A token's error is its value less what its key reads of the state, and it writes `rate · k errorᵀ`. What it reads
includes the writes of the chunk's earlier tokens, so the errors solve a triangular system. Backward is written out,
which spares it a third of autograd's matmuls and most of its saved tensors.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.recurrent.decays import add_score_gradients_, decayed_scores, edge_decays, sums_to_end
from seqshard.mixers.recurrent.scan import Recurrence

_NORM_EPSILON = 1e-6


class Scan(Protocol):
    """A `Recurrence` over [chunks, heads, rows, columns], through all ranks."""

    def forward(self, recurrence: Recurrence) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each chunk's first state, its `values + reads · S`, and the factors that `backward` needs."""

    def backward(self, recurrence: Recurrence, factors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The same from the other end, where the state is the gradient of the one that a chunk leaves."""


class Chunks(NamedTuple):
    """Each is [chunks, heads, a power of two of tokens, ...]. A token of zeros leaves the state alone."""

    query_key: Tensor
    """[..., 2, key dim], for each QK head."""
    value: Tensor
    log_decay: Tensor
    """[..., 1 or key dim]."""
    rate: Tensor
    """[..., 1]."""


def solve_chunks(chunks: Chunks, scan: Scan) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and without gradients each chunk's first state and each token's error."""
    return _DeltaRule.apply(*chunks, scan)


def states_after(chunks: Chunks, states: Tensor, errors: Tensor, places: Tensor) -> Tensor:
    """[chunks, heads, key dim, value dim], after the token at each chunk's place."""
    query_key, _, log_decay, rate = chunks
    is_later = (torch.arange(rate.shape[2], device=places.device) > places[:, None])[:, None, :, None]
    _, columns = _rows_and_columns(query_key * inverse_norm(query_key), rate.masked_fill(is_later, 0))
    from_start, to_end = edge_decays(log_decay.masked_fill(is_later, 0).flatten(0, 1))
    kept = states.flatten(0, 1) * from_start[:, -1:].mT
    return kept.baddbmm_((columns * to_end).mT, errors.flatten(0, 1)).view_as(states)


def inverse_norm(states: Tensor) -> Tensor:
    return (states.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _rows_and_columns(units: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """What reads a state (the query and the key), and what writes to it, for each of chunks × value heads."""
    rows = units[:, :, None].expand(-1, -1, rate.shape[1] // units.shape[1], -1, -1, -1).contiguous().flatten(0, 2)
    return rows, rows[:, :, 1] * rate.flatten(0, 1)


def _by_chunk(heads: int, *tensors: Tensor) -> list[Tensor]:
    return [tensor.unflatten(0, (-1, heads)) for tensor in tensors]


def _dot(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """For each channel, or over them all if `like` has one."""
    return (left * right).sum(-1, keepdim=True) if like.shape[-1] == 1 else left * right


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query_key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, scan: Scan
    ) -> tuple[Tensor, Tensor, Tensor]:
        (_, heads, size, _), scale = value.shape, query_key.shape[4] ** -0.5
        norms = inverse_norm(query_key)
        units, log_decay = query_key * norms, log_decay.flatten(0, 1)
        rows, columns = _rows_and_columns(units, rate)
        query, key = rows.unbind(2)
        scores, system = decayed_scores(rows, columns, log_decay).unbind(2)
        identity = torch.eye(size, dtype=value.dtype, device=value.device)
        solver = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        scores = torch.addcmul(scores, identity, (query * columns).sum(2, keepdim=True))
        del system

        from_start, to_end = edge_decays(log_decay)
        operands = solver @ (key * -from_start), columns.mul_(to_end), from_start[:, -1:].mT
        states, errors, factors = scan.forward(Recurrence(*_by_chunk(heads, *operands, solver @ value.flatten(0, 1))))
        del operands, columns
        output = scores @ errors.flatten(0, 1)
        output.baddbmm_(query * from_start, states.flatten(0, 1), beta=scale, alpha=scale)

        ctx.save_for_backward(units, norms, log_decay, rate, scores, solver, states, errors, *factors)
        ctx.mark_non_differentiable(states, errors)
        ctx.set_materialize_grads(False)
        ctx.scan, ctx.scale = scan, scale
        return output.view_as(value), states, errors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        with torch.autocast(of_output.device.type, enabled=False):
            return *_gradients((of_output * ctx.scale).flatten(0, 1), ctx.scan, *ctx.saved_tensors), None


def _gradients(of_output: Tensor, scan: Scan, *saved: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    units, norms, log_decay, rate, scores, solver, states, errors, *factors = saved
    heads, states, errors = rate.shape[1], states.flatten(0, 1), errors.flatten(0, 1)
    rows, columns = _rows_and_columns(units, rate)
    (query, key), (from_start, to_end) = rows.unbind(2), edge_decays(log_decay)

    operands = columns * to_end, solver @ (key * -from_start), from_start[:, -1:].mT
    reverse = Recurrence(*_by_chunk(heads, *operands, scores.mT @ of_output, (query * from_start).mT @ of_output))
    after, of_errors = (part.flatten(0, 1) for part in scan.backward(reverse, factors))
    del operands, reverse
    of_value = solver.mT @ of_errors
    of_columns = (errors @ after.mT).mul_(to_end)
    of_whole_decay = _dot(columns, of_columns, log_decay).sum(1, keepdim=True)
    of_whole_decay.addcmul_((after * states).sum(2)[:, None].sum_to_size(of_whole_decay.shape), from_start[:, -1:])
    del after, of_errors

    # What a query reads adds to the output, and what a key reads comes off the value.
    of_reads = torch.stack([of_output, -of_value], 2).flatten(1, 2)
    of_rows = (of_reads @ states.mT).view_as(rows).mul_(from_start[:, :, None])
    of_scores = (of_reads @ errors.mT).unflatten(1, (-1, 2))
    of_own_scores = of_scores[:, :, 0].diagonal(dim1=1, dim2=2)[..., None].clone()
    del of_reads
    add_score_gradients_(of_rows, of_columns, of_scores, rows, columns, log_decay)
    del of_scores

    # The running sum of the log decays scales its token's rows by its exponential, and its column by the inverse.
    of_sums = _dot(rows, of_rows, log_decay).sum(2).sub_(_dot(columns, of_columns, log_decay))
    of_log_decay = sums_to_end(of_sums).add_(of_whole_decay)
    # A token's score with itself has no decay. Any earlier, its rounding would drown the gradient of a strong one.
    of_rows[:, :, 0].addcmul_(of_own_scores, columns)
    of_columns.addcmul_(of_own_scores, query)

    of_rate = (of_columns * key).sum(2, keepdim=True)
    of_rows[:, :, 1].addcmul_(of_columns, rate.flatten(0, 1))
    of_units = of_rows.view(*units.shape[:2], -1, *units.shape[2:])
    of_units = of_units.sum(2) if of_units.shape[2] > 1 else of_units.squeeze(2)
    of_units.addcmul_(units, (units * of_units).sum(4, keepdim=True), value=-1).mul_(norms)
    of_value, of_log_decay, of_rate = _by_chunk(heads, of_value, of_log_decay, of_rate)
    return of_units, of_value, of_log_decay, of_rate
