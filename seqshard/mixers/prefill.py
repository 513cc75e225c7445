"""The token mixers in a prefill: sharded as in training, with each layer's state sent to the ranks that decode."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.ulysses import ulysses_attention
from seqshard.mixers.base import ATTENTION, COMPRESSED, DELTA_NET, LayerState, State, tokens_kept
from seqshard.mixers.recurrent.conv import silu_convolution
from seqshard.mixers.recurrent.delta_rule import delta_rule_with_states
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.sparse.blocks import BlockPlan
from seqshard.mixers.sparse.compressed import Compression, compressed_attention
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype


class PrefillCache:
    """A `MixerCache` that mixes tokens as training does, and sends each layer's state off as soon as it exists.

    `wanted` has, for each SP rank, the numbers of the documents whose state it gets. This rank's end up in `states`.
    """

    def __init__(self, layout: Layout, wanted: list[list[int]], to_host: bool) -> None:
        self._layout, self._wanted, self._home = layout, wanted, "cpu" if to_host else None
        self._routes: dict[tuple[int | None, torch.device, int], _Route] = {}
        self.states: list[State] = [[] for _ in wanted[layout.mesh.sp_rank]]

    @property
    def received_bytes(self) -> int:
        """From the other ranks."""
        return sum(route.received_bytes for route in self._routes.values())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        dtype, route = matmul_dtype(query, key, value), self._route(scoring.window, query.device)
        arrived = route(torch.cat([key.to(dtype)[route.rows], value.to(dtype)[route.rows]], 2))
        for state, both in zip(self.states, arrived, strict=True):
            keys, values = both.transpose(0, 1).split([key.shape[2], value.shape[2]], 2)
            tensors = {"keys": keys.contiguous(), "values": values.contiguous()}
            state.append(LayerState(ATTENTION, scoring.window, tensors).to(self._home))
        return ulysses_attention(query, key, value, self._layout.to(query.device), scoring)

    def attend_compressed(
        self, query: Tensor, key: Tensor, compression: Compression | None, plan: BlockPlan, scoring: Scoring
    ) -> Tensor:
        output, own_blocks = compressed_attention(query, key, compression, plan, scoring)
        blocking = compression.blocking if compression else None
        parts = {"window": (key.to(output.dtype), self._route(scoring.window, query.device))}
        if compression is not None:
            parts["pending"] = (compression.rows, self._route(compression.blocking.span, query.device))
            parts["blocks"] = (own_blocks, self._route(None, query.device, compression.rate))
        arrived = [route(rows[route.rows]) for rows, route in parts.values()]
        for state, *tensors in zip(self.states, *arrived, strict=True):
            layer = LayerState(COMPRESSED, scoring.window, dict(zip(parts, tensors, strict=True)), blocking)
            state.append(layer.to(self._home))
        return output

    def convolve(self, states: Tensor, weight: Tensor, halo: Halo) -> Tensor:
        route = self._route(weight.shape[1], states.device)
        for state, inputs in zip(self.states, route(states[route.rows]), strict=True):
            state.append(LayerState(DELTA_NET, weight.shape[1], {"convolution": inputs}).to(self._home))
        return silu_convolution(states, weight, halo)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
    ) -> Tensor:
        # The state belongs to a document's last token, and so travels as a window of one earlier token does.
        route = self._route(2, query.device)
        output, last = delta_rule_with_states(query, key, value, log_decay, rate, halo, route.rows)
        for state, recurrent in zip(self.states, route(last), strict=True):
            state[-1].tensors["recurrent"] = recurrent[0].to(device=self._home)
        return output

    def _route(self, window: int | None, device: torch.device, rate: int = 1) -> "_Route":
        if (key := (window, device, rate)) not in self._routes:
            self._routes[key] = _Route(self._layout, self._wanted, *key)
        return self._routes[key]


class _Route:
    """The one all-to-all that brings each document's last tokens to the ranks that want it.

    With a `rate` above 1 it brings blocks of that many tokens, each from the rank that holds its last.
    """

    def __init__(
        self, layout: Layout, wanted: list[list[int]], window: int | None, device: torch.device, rate: int
    ) -> None:
        self.mesh = layout.mesh
        rank = self.mesh.sp_rank
        documents = list(pairwise([0, *accumulate(layout.documents.lengths)]))
        edges = pairwise([0, *accumulate((stop - start) // rate for start, stop in documents)])
        kept = [range(stop - tokens_kept(stop - start, window), stop) for start, stop in edges]
        before = [
            sum((min(edge, stop) - start) // rate for start, stop in documents if start < edge)
            for edge in accumulate(layout.counts.real)
        ]
        shards = list(pairwise([0, *before]))

        def held(document: int, by: int) -> range:
            start, stop = shards[by]
            return range(max(kept[document].start, start) - start, min(kept[document].stop, stop) - start)

        parts = [held(document, rank) for own in wanted for document in own]
        rows = torch.cat([torch.arange(0), *(torch.arange(part.start, part.stop) for part in parts if part)])
        self.rows = rows.to(device)
        """The local tokens to send, in order."""
        self.sent = [sum(len(held(document, rank)) for document in own) for own in wanted]
        self.received = [sum(len(held(document, by)) for document in wanted[rank]) for by in range(len(shards))]
        self.lengths = [len(kept[document]) for document in wanted[rank]]
        self.received_bytes = 0

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        """Shards and documents both ascend, so what arrives is in token order."""
        if self.mesh.sp_size > 1:
            rows = all_to_all(rows, self.sent, self.received, self.mesh)
            self.received_bytes += rows[self.received[self.mesh.sp_rank] :].nbytes
        return rows.split(self.lengths)
