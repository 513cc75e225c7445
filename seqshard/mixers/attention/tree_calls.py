"""Run the levels of a prefix tree, and those of blocks, on a fused kernel, and merge the results by their log-sum-exp.

Unlike the calls of `fused_sdpa.py`, these share queries and keys in any way. Rows that are not neighbours are gathered
for one call, and again in backward: only the distinct tokens are saved.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.attention.fused_sdpa import Call, Kernel, add_sinks_, joined, sinks_gradient
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.tree_plan import Level
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Spans

Index = slice | Tensor


class Rows:
    """Some ranges of tokens, end to end, counted from `first`. They all ascend, or all descend."""

    def __init__(self, ranges: Iterable[range], first: int, device: torch.device) -> None:
        spans: list[list[int]] = []
        for tokens in filter(None, ranges):
            self._step = tokens.step
            if spans and spans[-1][1] == tokens.start - first:
                spans[-1][1] = tokens.stop - first
            else:
                spans.append([tokens.start - first, tokens.stop - first])
        self._slice, self._table = slice(*spans[0]), None
        if len(spans) > 1 or self._step < 0:
            lengths = [abs(stop - start) for start, stop in spans]
            shifts = [stop - self._step * end for (_, stop), end in zip(spans, accumulate(lengths), strict=True)]
            self._count, self._table = sum(lengths), send_ahead(torch.tensor([shifts, lengths], device="cpu"), device)

    def index(self) -> Index:
        """Not kept, as the indices of all calls together could outgrow the keys."""
        if self._table is None:
            return self._slice
        shifts = self._table[0].repeat_interleave(self._table[1], output_size=self._count)
        return shifts.add_(torch.arange(self._count, device=shifts.device), alpha=self._step)


class TreeCall(NamedTuple):
    queries: Rows
    keys: Rows
    call: Call
    is_within_block: bool = False

    @property
    def is_first(self) -> bool:
        """Those that are come before the others, and have each query once, in order."""
        return self.call.causal and not self.is_within_block

    def scoring(self, of_layer: Scoring) -> Scoring:
        return replace(of_layer, window=None) if self.is_within_block else of_layer


def as_tree_calls(calls: list[Call], device: torch.device) -> Iterator[TreeCall]:
    """Those of documents without a fork."""
    for call in sorted(calls, key=lambda call: not call.causal):
        queries, keys = (Rows([range(rows.start, rows.stop)], 0, device) for rows in (call.queries, call.keys))
        yield TreeCall(queries, keys, call)


def plan_tree_calls(spans: Spans, levels: list[Level], plan: Callable[[Spans, bool], list[Call]]) -> Iterator[TreeCall]:
    """`plan` groups documents into a kernel's calls, given whether they are causal."""
    device = spans.offsets.device
    for documents, causal in levels:
        lengths, key_lengths = ([sum(map(len, ranges)) for ranges in side] for side in zip(*documents, strict=True))
        document_at = {offset: index for index, offset in enumerate(accumulate(lengths, initial=0))}
        key_offsets = list(accumulate(key_lengths, initial=0))
        for call in plan(Spans.with_keys(lengths, key_lengths, device), causal):
            first = document_at[call.queries.start]
            own = documents[first : document_at[call.queries.stop]]
            queries = Rows((tokens for one in own for tokens in one.queries), spans.past_keys, device)
            keys = _sliced((tokens for one in own for tokens in one.keys), key_offsets[first], call.keys)
            yield TreeCall(queries, Rows(keys, 0, device), call)


def _sliced(ranges: Iterable[range], offset: int, part: slice) -> Iterator[range]:
    """That `part` of the ranges, which lie end to end from `offset`. A call may take only some of a document's keys."""
    for tokens in ranges:
        yield tokens[max(part.start - offset, 0) : max(part.stop - offset, 0)]
        offset += len(tokens)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    calls: Sequence[TreeCall],
    scoring: Scoring,
    kernels: Mapping[str, Kernel],
    dtype: torch.dtype,
) -> Tensor:
    """The calls' results are summed in `dtype`."""
    return _OnTree.apply(query, key, value, scoring.sinks, calls, scoring, kernels, dtype)


class _OnTree(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        calls: Sequence[TreeCall],
        scoring: Scoring,
        kernels: Mapping[str, Kernel],
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.calls, ctx.scoring, ctx.kernels, ctx.dtype, ctx.kept = calls, scoring, kernels, dtype, []

        def run(one: TreeCall, rows: Index) -> tuple[Tensor, Tensor]:
            columns = one.keys.index()
            states = _take(query, rows), _take(key, columns), _take(value, columns)
            output, lse, kept = kernels[one.call.kernel].forward(states, one.call, one.scoring(scoring))
            ctx.kept.append(kept)
            return output, lse.T

        causal = (run(one, one.queries.index()) for one in calls if one.is_first)
        output, lse = (joined(list(parts)) for parts in zip(*causal, strict=True))
        for one in calls[len(ctx.kept) :]:
            output, rows = output.to(dtype), one.queries.index()
            (more, more_lse), so_far = run(one, rows), _take(lse, rows)
            weight = (more_lse - so_far).sigmoid_()[..., None]
            _put(output, rows, _take(output, rows).to(lse.dtype).lerp_(more.to(lse.dtype), weight))
            _put(lse, rows, torch.logaddexp(so_far, more_lse, out=so_far))
        lse, output = add_sinks_(output, lse.T, sinks), output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, lse)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = ctx.saved_tensors
        sums: list[Tensor] = []

        def add(one: TreeCall, kept: Any) -> None:
            rows, columns = one.queries.index(), one.keys.index()
            states = _take(query, rows), _take(key, columns), _take(value, columns)
            gradients = ctx.kernels[one.call.kernel].backward(
                states,
                one.call,
                one.scoring(ctx.scoring),
                _take(output, rows),
                _take(lse.T, rows).T,
                kept,
                _take(upstream, rows),
            )
            for at, (index, gradient) in enumerate(zip((rows, columns, columns), gradients, strict=True)):
                if at == len(sums):
                    shape = (query, key, value)[at].shape
                    if isinstance(index, slice) and gradient.shape == shape:
                        sums.append(gradient.to(ctx.dtype))
                        continue
                    sums.append(gradient.new_zeros(shape, dtype=ctx.dtype))
                if isinstance(index, slice):
                    sums[at][index].add_(gradient)
                else:
                    sums[at].index_add_(0, index, gradient.to(ctx.dtype))

        for one, kept in zip(ctx.calls, ctx.kept, strict=True):
            add(one, kept)
        return *(one.to(query.dtype) for one in sums), sinks_gradient(sinks, output, lse, upstream), *[None] * 4


def _take(states: Tensor, index: Index) -> Tensor:
    return states[index] if isinstance(index, slice) else states.index_select(0, index)


def _put(states: Tensor, index: Index, changed: Tensor) -> None:
    """What `_take` gave, after a cast or none, and a change in place."""
    if not isinstance(index, slice):
        states.index_copy_(0, index, changed.to(states.dtype))
    elif changed.dtype != states.dtype:
        states[index] = changed
