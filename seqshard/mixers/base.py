"""`Mixer`, which is all that seqshard knows of a kind of token mixer, and `Mixing`, by which a layer runs one.

`Step` and `Grid` describe the rows that one rank decodes: which prompt each continues, and how far it has got.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from seqshard.parallel.devices import Movable, send_ahead
from seqshard.parallel.layout import Layout

MIXING_ARGUMENT = "seqshard_mixing"

Tensors = dict[str, Tensor]
"""One layer's state after one prompt, laid out as its mixer's `axes` say."""
Prefilled = tuple[Tensor, dict[str, Sequence[Tensor]]]
"""A layer's output, and under each name of its state a tensor for each document that this rank will decode."""


@dataclass(frozen=True)
class Mixer:
    """A kind of token mixer: its plan, its sharded forward, its prefill and its decode cache.

    An instance has only settings, and the layers with equal ones share a plan. `forward`, `prefill` and the cache's
    `decode` take the same `inputs`, of which the first is a tensor on the layer's device, and give the same output.
    """

    kind: ClassVar[str]
    axes: ClassVar[dict[str, tuple[str, ...]]]
    """Of each tensor of its state. Handoffs store these names and `kind`, so they must not change."""
    is_recurrent: ClassVar[bool] = False
    """Whether decoding overwrites its state. If not, a step may feed several tokens, and take some of them back."""
    keeps_choice: ClassVar[bool] = False
    """Whether it calls `kept_choice`. Its layers' checkpoints then have a `Keeper` even without a memory option."""

    window: int | None
    """How many tokens it reads, the newest included. None means all."""

    def plan(self, layout: Layout) -> Any:
        """What its layers need to know of the batch, worked out on the host, once for a forward and device.

        It must follow `layout.tree`. There `layout.spans` are branches, and `layout.spans.paths` says what comes before
        each, which may be on any earlier rank. `Halo` does so.
        """
        return layout

    def forward(self, plan: Any, *inputs: Any, **options: Any) -> Tensor:
        """[local tokens, ...] -> the same. Every rank must run the same collectives, in backward too."""
        raise NotImplementedError

    def prefill(self, plan: Any, route: "RouteOf", *inputs: Any, **options: Any) -> Prefilled:
        """As `forward`, without gradients or a tree. A `route` takes the state to the ranks that decode."""
        raise NotImplementedError

    def cache(self, starts: list[Tensors | None], blocks: list[list[Tensors]]) -> "LayerCache":
        """`starts` has each row's prompt's state, or None if no token came before. `blocks` has the same states once
        each, in the order of `Step.grids`. They must not be written to.
        """
        raise NotImplementedError

    @property
    def extents(self) -> dict[str, "Extent"]:
        """The axes whose size follows the number of tokens. Each ends with the latest one."""
        return {"token": Extent(self.window)}

    @property
    def header(self) -> dict[str, Any]:
        """What a handoff records of a layer, as JSON. It serves only a model whose layer gives the same."""
        return {"kind": self.kind, "window": self.window}

    def lengths(self, tokens: int) -> dict[str, int]:
        return {axis: tokens_kept(tokens // rate, window) for axis, (window, rate) in self.extents.items()}

    def shared_plan(self, layout: Layout, device: torch.device) -> Any:
        layout = layout.to(device)
        if self not in layout.plans:
            # From a copy, because a plan that held its own holder would wait for the garbage collector.
            layout.plans[self] = self.plan(replace(layout))
        return layout.plans[self]


class Mixing:
    """What each layer of a forward finds under `MIXING_ARGUMENT`. In a rollout, `cached` runs the mixers.

    It must not be a dataclass: FSDP2 would copy it on the way into each layer, and the layout would lose its plans.
    """

    def __init__(self, layout: Layout, cached: Callable[..., Tensor] | None = None) -> None:
        self.layout, self.holes, self._cached = layout, layout.local_holes, cached

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    # A plan differs with each batch's documents, so no graph of it could be used twice.
    @torch.compiler.disable
    def mix(self, mixer: Mixer, *inputs: Any) -> Tensor:
        if self._cached is not None:
            return self._cached(mixer, *inputs)
        return mixer.forward(mixer.shared_plan(self.layout, inputs[0].device), *inputs)


class Extent(NamedTuple):
    """An entry for each `rate` tokens of a document, and of those the ones that a `window` of entries still reads."""

    window: int | None
    rate: int = 1


class Route(Protocol):
    """The one all-to-all that brings an extent of each document to the ranks that decode it."""

    rows: Tensor
    """The local entries to send. One for several tokens is on the rank that holds its last."""

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        """[those rows, ...] -> [its extent, ...] for each document that this rank decodes."""


RouteOf = Callable[[Extent], Route]


class LayerCache(Protocol):
    """One layer's KV cache or recurrent state, for the samples that one rank decodes together. Each is a row."""

    def decode(self, step: "Step", *inputs: Any, **options: Any) -> Tensor:
        """[rows × width, ...] -> the same."""

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        """Drop the other rows. Of each block, only these prompts have rows left."""

    def state(self, fed: int) -> Tensors:
        """Of a lone row, after its prompt and the tokens that it has `fed`. If recurrent, it has no prompt."""


@dataclass(frozen=True, eq=False)
class LayerState:
    """What one layer keeps of a prompt. It is never written to, so samples may share it."""

    mixer: Mixer
    tensors: Tensors


State = list[LayerState]
"""One prompt's, in the order in which the layers run. Empty if no token came before."""


def tokens_kept(tokens: int, window: int | None) -> int:
    """Of a sequence's `tokens`, how many the next one reads."""
    return tokens if window is None else min(tokens, window - 1)


def stack_starts(starts: list[Tensors | None], name: str, like: Tensor, *shape: int) -> Tensor:
    """[rows, *shape]: each row's own copy of that tensor, with zeros in front where its prompt is short."""
    stacked = like.new_zeros(len(starts), *shape)
    for target, start in zip(stacked, starts, strict=True):
        if start is not None:
            target[len(target) - len(start[name]) :] = start[name]
    return stacked


@dataclass(frozen=True, eq=False)
class Grid(Movable):
    """A block's rows as [prompts, samples], so that one matmul serves all the samples of each prompt."""

    rows: slice
    lengths: list[int]
    """Of the prompts' states."""
    spread: Tensor | None
    """If the prompts have unequal numbers of rows: the row in each cell, with repeats to fill the grid."""
    cells: Tensor | None
    """And each row's cell."""

    @classmethod
    def of(cls, block: list[int], owners: list[int], lengths: list[int]) -> "Grid":
        counts = list(map(Counter(owners).__getitem__, block))
        start, most = owners.index(block[0]), max(counts)
        spread = cells = None
        if min(counts) < most:
            firsts = [0, *accumulate(counts)]
            spread = [firsts[at] + min(cell, count - 1) for at, count in enumerate(counts) for cell in range(most)]
            cells = [at * most + cell for at, count in enumerate(counts) for cell in range(count)]
        indices = (None if index is None else torch.tensor(index) for index in (spread, cells))
        return cls(slice(start, start + sum(counts)), [lengths[prompt] for prompt in block], *indices)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.spread is None else self.spread.device

    def _copy_to(self, device: torch.device) -> "Grid":
        spread, cells = (None if index is None else index.to(device) for index in (self.spread, self.cells))
        return replace(self, spread=spread, cells=cells)

    def arrange(self, values: Tensor) -> Tensor:
        """[all rows, ...] -> [prompts, samples, ...]."""
        values = values[self.rows] if self.spread is None else values[self.rows][self.spread]
        return values.unflatten(0, (len(self.lengths), -1))

    def collect(self, values: Tensor) -> Tensor:
        """[prompts, samples, ...] -> [the block's rows, ...]."""
        return values.flatten(0, 1) if self.cells is None else values.flatten(0, 1)[self.cells]


class Step:
    """One forward, in which each row feeds `width` tokens after its `fed` earlier ones.

    The layers on `device` share its masks and `plans`. A mask is True where a key is masked out, and None if none is.
    """

    def __init__(
        self, lengths: list[int], fed: list[int], taken: list[int], width: int, grids: list[Grid], device: torch.device
    ) -> None:
        """For each row, `lengths` has the tokens of its prompt's state, and `taken` those kept of the last step."""
        self.lengths, self.taken, self.plans = lengths, taken, dict[Any, Any]()
        self.rows, self.width, self.grids = len(fed), width, [grid.to(device) for grid in grids]
        self.fed, self.fewest, self.most = fed, min(fed), max(fed)
        self.places = send_ahead(torch.tensor(fed)[:, None] + torch.arange(width), device)
        """[rows, width]: each token's number among those that its row has fed."""
        self._masks: dict[tuple[Grid | None, int | None], Tensor | None] = {}

    @property
    def is_plain(self) -> bool:
        return self.width == 1 and self.fewest == self.most

    def own_keys(self, window: int | None) -> range:
        """The fed tokens that any query reads."""
        return range(self.fewest - tokens_kept(self.fewest, window), self.most + self.width)

    def own_mask(self, window: int | None) -> Tensor | None:
        """[rows, width, keys]."""
        if not self.is_plain and (None, window) not in self._masks:
            keys = self.own_keys(window)
            distances = self.places[..., None] - torch.arange(keys.start, keys.stop, device=self.places.device)
            self._masks[None, window] = distances < 0 if window is None else (distances < 0) | (distances >= window)
        return self._masks.get((None, window))

    def prompt_keys(self, grid: Grid, window: int | None) -> int:
        """How many of the block's last tokens any query reads."""
        return max(tokens_kept(grid.lengths[0] + self.fewest, window) - self.fewest, 0)

    def prompt_mask(self, grid: Grid, window: int | None) -> Tensor | None:
        """[prompts, samples × width or 1, keys]."""
        if (grid, window) not in self._masks:
            count, device, mask = self.prompt_keys(grid, window), self.places.device, None
            slides = window is not None and not self.is_plain
            if slides or grid.lengths[-1] < count:
                back = torch.arange(count, 0, -1, device=device)
                mask = back > send_ahead(torch.tensor(grid.lengths), device)[:, None, None]
                if window is not None and slides:
                    mask = mask | (grid.arrange(self.places).flatten(1)[..., None] + back >= window)
            self._masks[grid, window] = mask
        return self._masks[grid, window]
