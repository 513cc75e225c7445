"""The ids of the tokens just before each one, within its document, across shard edges and through forks."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf, Step, Tensors
from seqshard.mixers.recurrent.conv import WindowCache, slide_within
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.layout import Layout


@dataclass(frozen=True)
class NGrams(Mixer):
    """Ids [tokens] -> [tokens, window], with the token's own first.

    All that comes before a document's start, or before an earlier `eos`, reads as `eos`. So ids travel and are kept
    less `eos`, and a convolution's padding with zeros serves here too.
    """

    kind = "ngrams"
    axes: ClassVar = {"ids": ("token",)}
    is_recurrent = True
    window: int
    eos: int

    @property
    def header(self) -> dict[str, Any]:
        return super().header | {"eos": self.eos}

    def plan(self, layout: Layout) -> Halo:
        return Halo(layout, self.window - 1)

    def forward(self, halo: Halo, ids: Tensor) -> Tensor:
        def windows(column: Tensor) -> Tensor:
            return column.squeeze(1).unfold(0, self.window, 1)

        extended = halo.extend(ids[:, None] - self.eos)
        return self.read_back(halo.own(slide_within(halo.pieces_with_halo, extended, halo.reach, windows)))

    def prefill(self, halo: Halo, route: RouteOf, ids: Tensor) -> Prefilled:
        send = route(Extent(self.window))
        return self.forward(halo, ids), {"ids": send(ids[send.rows] - self.eos)}

    def cache(self, starts: list[Tensors | None], blocks: list[list[Tensors]]) -> "NGramCache":
        return NGramCache(self, starts)

    def read_back(self, windows: Tensor) -> Tensor:
        newest_first = windows.flip(1)
        newest_first[:, 1:] *= (newest_first[:, 1:] != 0).cumprod(1)
        return newest_first + self.eos


class NGramCache(WindowCache):
    def __init__(self, mixer: NGrams, starts: list[Tensors | None]) -> None:
        super().__init__("ids", mixer.window, starts)
        self._mixer = mixer

    def decode(self, step: Step, ids: Tensor) -> Tensor:
        return self._mixer.read_back(self.slide(ids - self._mixer.eos))
