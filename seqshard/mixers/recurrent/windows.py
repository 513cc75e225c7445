"""The tokens just before each one, within its document, across shard edges and through forks."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf
from seqshard.mixers.recurrent.conv import WindowCache, slide_within
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.step import Step
from seqshard.mixers.store import Store
from seqshard.parallel.layout import Layout


class Windows(Mixer):
    """[tokens, channels] -> [tokens, channels, window], with the token's own last and zeros before a document."""

    kind = "windows"
    axes: ClassVar = {"latest": ("token", "channel")}
    is_recurrent = True
    window: int

    def plan(self, layout: Layout) -> Halo:
        return Halo(layout, self.window - 1)

    def forward(self, halo: Halo, states: Tensor) -> Tensor:
        def unfold(rows: Tensor) -> Tensor:
            return rows.unfold(0, self.window, 1)

        return halo.own(slide_within(halo.pieces_with_halo, halo.extend(states), halo.reach, unfold))

    def prefill(self, halo: Halo, route: RouteOf, states: Tensor) -> Prefilled:
        send = route(Extent(self.window))
        return self.forward(halo, states), {"latest": send(states[send.rows])}

    def cache(self, store: Store) -> "_Cache":
        return _Cache(store, "latest", self.window)


@dataclass(frozen=True)
class NGrams(Windows):
    """Windows of token ids less `eos`, so that all before a document's start reads as that token."""

    kind = "ngrams"
    eos: int

    @property
    def header(self) -> dict[str, Any]:
        return super().header | {"eos": self.eos}


class _Cache(WindowCache):
    def decode(self, step: Step, states: Tensor) -> Tensor:
        return self.slide(states).mT
