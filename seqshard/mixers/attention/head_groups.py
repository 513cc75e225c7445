"""Attention for a few heads at a time, which keeps only the kernels' outputs and log-sum-exps for backward.

Its caller projects a group's queries, keys and values, and projects them again in backward. A group of KV heads stays
where it has arrived while its query heads follow in parts, so no key travels twice in a pass. That is UPipe's schedule
for GQA: with 8 KV heads on 8 ranks, each rank keeps one, and attends for one of its query heads at a time.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from seqshard.mixers.attention.all_to_all import Exchange
from seqshard.mixers.attention.exchange import attend_piece, kernel_inputs, plan_exchange
from seqshard.mixers.attention.exchange_plan import ExchangePlan, PieceCall
from seqshard.mixers.attention.fused_sdpa import start_graph
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Layout

MOST_GROUPS = 8
"""With more, a layer's peak would not fall, because it is then the MLP's."""


@dataclass(frozen=True)
class HeadGroup:
    """One of `kv_groups` equal runs of the KV heads, with one of `parts` equal parts of each one's query heads."""

    kv_heads: int
    """Of the layer."""
    kv_groups: int
    parts: int
    kv_group: int
    part: int

    @property
    def is_first(self) -> bool:
        """Of those with the same KV heads."""
        return self.part == 0

    @property
    def is_last(self) -> bool:
        return self.part == self.parts - 1

    def queries(self, values: Tensor, axis: int) -> Tensor:
        """A view of this group's entries, along an axis that has equally many for each query head. It becomes two."""
        by_part = values.unflatten(axis, (self.kv_groups, self.kv_heads // self.kv_groups, self.parts, -1))
        return by_part.select(axis, self.kv_group).select(axis + 1, self.part)

    def keys(self, values: Tensor, axis: int) -> Tensor:
        """The same, for KV heads."""
        return replace(self, parts=1, part=0).queries(values, axis)

    def sinks(self, scoring: Scoring) -> Tensor | None:
        return None if scoring.sinks is None else self.queries(scoring.sinks, 0).flatten()


def head_groups(heads: int, kv_heads: int, ranks: int, wanted: int) -> list[HeadGroup]:
    """The fewest equal groups that are as many as `wanted`, or as the heads allow.

    A run of KV heads is a multiple of the ranks, or else more ranks would need each of them.
    """
    wanted = min(wanted, MOST_GROUPS)
    kv_counts = [count for count in _divisors(kv_heads) if count == 1 or kv_heads // count % ranks == 0]
    part_counts = _divisors(heads // kv_heads)
    # With fewer query heads than ranks, a group would only cut them into shorter pieces.
    options = [pair for pair in product(kv_counts, part_counts) if pair[1] == 1 or heads >= ranks * pair[0] * pair[1]]
    kv_groups, parts = min(options, key=lambda pair: (-min(pair[0] * pair[1], wanted), pair[0] * pair[1], pair[1]))
    return [HeadGroup(kv_heads, kv_groups, parts, *place) for place in product(range(kv_groups), range(parts))]


def _divisors(number: int) -> list[int]:
    return [one for one in range(1, number + 1) if number % one == 0]


class GroupedAttention:
    """One pass of a layer over its groups, in their order. Tensors are [local tokens, a group's heads, dim]."""

    def __init__(self, tapes: "list[Tape] | None" = None, kept: Sequence[Tensor] = ()) -> None:
        """Forward fills `tapes` and `kept`, unless it is given no list. Backward is given both, and empties `kept`."""
        self.tapes, self.kept = tapes, deque(kept)
        self._replays = iter(tapes or ())

    def start(
        self, group: HeadGroup, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring
    ) -> None:
        """Sends the group's queries on their way. Only a first group's keys and values are read."""
        if group.is_first:
            states = list(kernel_inputs(query, key, value, scoring))
            self._plan = _plan_part(layout, query.shape[1], key.shape[1], group.parts, scoring)
            self._keys: list[Sequence[Tensor]] = []
            self._of_keys: dict[int, Sequence[Tensor]] = {}
            self.dtype, self.value_dim = states[0].dtype, value.shape[2]
        else:
            states = [query.to(self.dtype)]
        self._inputs = Exchange(*(self._plan.queries, self._plan.keys, self._plan.keys)[: len(states)])
        self._inputs.start_tokens_to_heads(states)

    def forward(
        self, group: HeadGroup, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring
    ) -> Tensor:
        self.start(group, query, key, value, layout, scoring)
        scoring, outputs = replace(scoring, sinks=group.sinks(scoring)), Exchange(self._plan.queries)
        for index, call in enumerate(self._plan.calls):
            outputs.start_heads_to_tokens(index, [self._attend(index, call, scoring)])
        if group.is_last:
            self._keys.clear()
        return outputs.wait_heads_to_tokens()[0]

    def backward(self, upstream: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """After `start`: the gradients of the group's queries and sinks. Those of keys and values add up in place."""
        arriving, leaving = Exchange(self._plan.queries), Exchange(self._plan.queries)
        arriving.start_tokens_to_heads([upstream])
        of_sinks = None if sinks is None else torch.zeros_like(sinks)
        for index, call in enumerate(self._plan.calls):
            leaving.start_heads_to_tokens(index, [self._differentiate(index, call, arriving, sinks, of_sinks)])
        return leaving.wait_heads_to_tokens()[0], of_sinks

    def key_gradients(self) -> tuple[Tensor, ...]:
        """After the backward of a last group: those of its keys and its values."""
        leaving = Exchange(self._plan.keys, self._plan.keys)
        for index in range(len(self._keys)):
            blocks = self._keys.pop(0)
            leaving.start_heads_to_tokens(index, self._of_keys.pop(index, blocks))  # no call reads an empty block
        return leaving.wait_heads_to_tokens()

    def _wait(self, index: int) -> Tensor:
        queries, *keys_and_values = self._inputs.wait_tokens_to_heads(index)
        if keys_and_values:
            self._keys.append(keys_and_values)
        return queries

    def _attend(self, index: int, call: PieceCall | None, scoring: Scoring) -> Tensor:
        queries = self._wait(index)
        if call is None:
            return queries.new_empty(0, 0, self.value_dim)

        def kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
            return attend_piece(call, query, key, value, replace(scoring, sinks=sinks))

        inputs = [queries, *self._keys[call.keys_round], *_given(scoring.sinks)]
        if self.tapes is None:
            return kernel(*inputs)
        self.tapes.append(tape := Tape())
        return tape.record(kernel, inputs, self.kept)

    def _differentiate(
        self, index: int, call: PieceCall | None, arriving: Exchange, sinks: Tensor | None, of_sinks: Tensor | None
    ) -> Tensor:
        queries, (upstream,) = self._wait(index), arriving.wait_tokens_to_heads(index)
        if call is None:
            return queries
        inputs = [queries, *self._keys[call.keys_round], *_given(sinks)]
        of_queries, *parts = next(self._replays).backward(inputs, self.kept, upstream)
        if of_sinks is not None:
            of_sinks.add_(parts.pop())
        for total, part in zip(self._of_keys.setdefault(call.keys_round, parts), parts, strict=True):
            if total is not part:
                total.add_(part)
        return of_queries


def _plan_part(layout: Layout, heads: int, kv_heads: int, parts: int, scoring: Scoring) -> ExchangePlan:
    """Keys travel once for all parts, so the cost of one part alone would overrate them."""
    if parts > 1 and scoring.exchange == "auto":
        of_all_parts = plan_exchange(layout, heads * parts, kv_heads, scoring)
        if not any(one.travels for one in of_all_parts.queries.rounds):
            scoring = replace(scoring, exchange="keys travel")
    return plan_exchange(layout, heads, kv_heads, scoring)


def _given(sinks: Tensor | None) -> list[Tensor]:
    return [] if sinks is None else [sinks]


class Tape:
    """The graph of one call of any kernel, which holds no tensor. So backward need not run the kernel's forward."""

    def record(self, kernel: Callable[..., Tensor], inputs: list[Tensor], kept: deque[Tensor]) -> Tensor:
        """Gives its output, and appends to `kept` whatever it saves beside its inputs."""
        self._tensors: list[Tensor] = []
        with torch.enable_grad():
            self._tensors += start_graph(*inputs)
            with saved_tensors_hooks(partial(_pack, self._tensors, len(inputs)), partial(_unpack, self._tensors)):
                output = kernel(*self._tensors)
            self._output, *self._inputs = map(get_gradient_edge, (output, *self._tensors[: len(inputs)]))
        self._count = len(self._tensors) - len(inputs)
        kept += self._tensors[len(inputs) :]
        self._tensors.clear()
        return output.detach()

    def backward(self, inputs: list[Tensor], kept: deque[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        """Of the same `inputs`, made in the same way, and so with the same strides."""
        self._tensors += [*inputs, *(kept.popleft() for _ in range(self._count))]
        try:
            return torch.autograd.grad([self._output], self._inputs, [upstream], retain_graph=True)
        finally:
            self._tensors.clear()


def _pack(tensors: list[Tensor], inputs: int, saved: Tensor) -> tuple[int, Any]:
    """Its place among the `tensors`, and if it is a view of an input, which one."""
    for index, one in enumerate(tensors[:inputs]):
        if saved is one or saved._base is one:
            return index, (saved.shape, saved.stride(), saved.storage_offset() - one.storage_offset())
    tensors.append(saved.detach())
    return len(tensors) - 1, None


def _unpack(tensors: list[Tensor], packed: tuple[int, Any]) -> Tensor:
    tensor, view = tensors[packed[0]], packed[1]
    return tensor if view is None else tensor.as_strided(view[0], view[1], tensor.storage_offset() + view[2])
