"""The token mixers in a prefill: sharded as in training, with each layer's state sent to the ranks that decode."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.base import Extent, LayerState, Mixer, State, tokens_kept
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.layout import Layout


class PrefillCache:
    """Mixes tokens as training does, and sends each layer's state off as soon as it exists.

    `wanted` has, for each SP rank, the numbers of the documents whose state it gets. This rank's end up in `states`.
    """

    def __init__(self, layout: Layout, wanted: list[list[int]], to_host: bool) -> None:
        self._layout, self._wanted, self._home = layout, wanted, "cpu" if to_host else None
        self._routes: dict[tuple[Extent, torch.device], _Route] = {}
        self.states: list[State] = [[] for _ in wanted[layout.mesh.sp_rank]]

    @property
    def received_bytes(self) -> int:
        """From the other ranks."""
        return sum(route.received_bytes for route in self._routes.values())

    def mix(self, mixer: Mixer, *inputs: Any) -> Tensor:
        device = inputs[0].device
        output, arrived = mixer.prefill(mixer.shared_plan(self._layout, device), partial(self._route, device), *inputs)
        for number, state in enumerate(self.states):
            tensors = {name: parts[number].contiguous().to(device=self._home) for name, parts in arrived.items()}
            state.append(LayerState(mixer, tensors))
        return output

    def _route(self, device: torch.device, extent: Extent) -> "_Route":
        if (key := (extent, device)) not in self._routes:
            self._routes[key] = _Route(self._layout, self._wanted, *key)
        return self._routes[key]


class _Route:
    def __init__(self, layout: Layout, wanted: list[list[int]], extent: Extent, device: torch.device) -> None:
        window, rate = extent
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
