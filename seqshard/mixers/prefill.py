"""The token mixers in a prefill: sharded as in training, with each layer's state sent to the ranks that decode."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.base import Extent, LayerState, Mixer, State
from seqshard.mixers.step import tokens_kept
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout


class PrefillCache:
    """Mixes tokens as training does, and sends each layer's state off as soon as it exists.

    `wanted` has, for each SP rank, the numbers of the documents whose state it gets. This rank's end up in `states`.
    With `striped`, of an extent that has no window, SP rank `r` gets only the entries `r`, `r + sp`, and so on.
    """

    def __init__(self, layout: Layout, wanted: list[list[int]], to_host: bool, striped: bool = False) -> None:
        self._layout, self._wanted, self._home = layout, wanted, "cpu" if to_host else None
        self._striped = striped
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
            self._routes[key] = _Route(self._layout, self._wanted, *key, self._striped and extent.window is None)
        return self._routes[key]


class _Route:
    """Entries are numbered in the batch's order, whatever order the layout has given the tokens."""

    def __init__(
        self, layout: Layout, wanted: list[list[int]], extent: Extent, device: torch.device, striped: bool
    ) -> None:
        window, rate = extent
        self.mesh = layout.mesh
        rank, size = self.mesh.sp_rank, self.mesh.sp_size
        edges = pairwise([0, *accumulate(length // rate for length in layout.documents.lengths)])
        kept = [(stop - tokens_kept(stop - start, window), stop) for start, stop in edges]
        holders, rows = _find_entries(layout, rate)

        entries = (holders == rank).nonzero().flatten()
        bounds = torch.searchsorted(entries, torch.tensor(kept, dtype=torch.long)).tolist()

        def rows_for(receiver: int, document: int) -> Tensor:
            held = slice(*bounds[document])
            return rows[held][(entries[held] - kept[document][0]) % size == receiver] if striped else rows[held]

        outgoing = [[rows_for(receiver, document) for document in own] for receiver, own in enumerate(wanted)]
        self.rows = send_ahead(torch.cat([rows[:0], *chain.from_iterable(outgoing)]), device)
        self.sent = [sum(map(len, own)) for own in outgoing]

        parts = [holders[slice(*kept[document])] for document in wanted[rank]]
        parts = [part[rank::size] for part in parts] if striped else parts
        senders, self.lengths = torch.cat([holders[:0], *parts]), list(map(len, parts))
        self.received = senders.bincount(minlength=self.mesh.sp_size).tolist()
        is_in_order = (senders.diff() >= 0).all()
        self._sorting = None if is_in_order else send_ahead(senders.argsort(stable=True).argsort(), device)
        self.received_bytes = 0

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        if self.mesh.sp_size > 1:
            rows = all_to_all(rows, self.sent, self.received, self.mesh)
            self.received_bytes += rows[self.received[self.mesh.sp_rank] :].nbytes
        # Rows arrive by sender, which is the order of their tokens only if the batch was cut as given.
        return (rows if self._sorting is None else rows.index_select(0, self._sorting)).split(self.lengths)


def _find_entries(layout: Layout, rate: int) -> tuple[Tensor, Tensor]:
    """The SP rank that holds each entry's last token, and for this rank's entries their rows among its own."""
    depths = layout.documents.offsets(at_holes=0)
    places = layout.places(((depths + 1) % rate == 0).nonzero()[:, 0])
    holders = layout.counts.holders(places)
    return holders, places[holders == layout.mesh.sp_rank].argsort().argsort()
