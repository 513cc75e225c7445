"""`Step` and `Grid` describe the rows that one rank decodes: which prompt each continues, and how far it has got."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from seqshard.parallel.devices import Movable, send_ahead

Tensors = dict[str, Tensor]
"""One layer's state after one prompt, laid out as its mixer's `axes` say."""


def tokens_kept(tokens: int, window: int | None) -> int:
    """Of a sequence's `tokens`, how many the next one reads."""
    return tokens if window is None else min(tokens, window - 1)


@dataclass(eq=False)
class Block:
    """Prompts of similar lengths, whose shared states are padded and stacked."""

    length: int
    prompts: list[int | None]
    """The one in each place of the stack, or None where it is free."""


@dataclass(frozen=True, eq=False)
class Grid(Movable):
    """A block's rows in a step, as [prompts, samples], so that one matmul serves all the samples of each prompt."""

    block: Block
    places: slice | Tensor
    """Those of the block that it covers. Some may have no row, and nothing reads their results."""
    lengths: list[int]
    """Of their prompts' states."""
    samples: int
    """The most rows that one of them has."""
    rows: slice | Tensor
    spread: Tensor | None
    """Unless `rows` are the cells in order: the row in each cell, with repeats to fill the grid."""
    cells: Tensor | None
    """And the cell of each of `rows`."""

    @classmethod
    def of(cls, block: Block, rows: dict[int, list[int]], lengths: dict[int, int]) -> "Grid":
        """Both are by prompt, and have only those that the step reads."""
        read = {place: prompt for place, prompt in enumerate(block.prompts) if prompt in rows}
        first, last = min(read), max(read)
        # Picking prompts out of the stack copies them, which is worth it only to skip most.
        is_dense = 3 * len(read) > last - first
        prompts = [read.get(place, read[first]) for place in (range(first, last + 1) if is_dense else read)]
        places = slice(first, last + 1) if is_dense else torch.tensor(list(read))
        most, own = max(len(rows[prompt]) for prompt in prompts), [lengths[prompt] for prompt in prompts]
        spread = [row for prompt in prompts for row in (rows[prompt] * most)[:most]]
        cells = {row: cell for cell, row in reversed(list(enumerate(spread)))}  # the first, as the others are fillers
        order = sorted(cells)
        is_run = order[-1] - order[0] + 1 == len(order)
        covered = slice(order[0], order[-1] + 1) if is_run else torch.tensor(order)
        if spread == order:
            return cls(block, places, own, most, covered, None, None)
        return cls(block, places, own, most, covered, torch.tensor(spread), torch.tensor([cells[row] for row in order]))

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    def _indices(self) -> Tensors:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def device(self) -> torch.device:
        return next((index.device for index in self._indices.values()), torch.device("cpu"))

    def _copy_to(self, device: torch.device) -> "Grid":
        moved: dict[str, Any] = {name: send_ahead(index, device) for name, index in self._indices.items()}
        return replace(self, **moved)

    def arrange(self, values: Tensor) -> Tensor:
        """[all rows, ...] -> [prompts, samples, ...]."""
        return values[self.rows if self.spread is None else self.spread].unflatten(0, (len(self.lengths), -1))

    def collect(self, values: Tensor) -> Tensor:
        """[prompts, samples, ...] -> [its rows, ...]."""
        return values.flatten(0, 1) if self.cells is None else values.flatten(0, 1)[self.cells]


class Step:
    """One forward, in which each row feeds `width` tokens after its `fed` earlier ones.

    The layers on `device` share its masks and `plans`. A mask is True where a key is masked out, and None if none is.
    """

    def __init__(
        self,
        lengths: list[int],
        fed: list[int],
        rejected: list[int],
        width: int,
        grids: list[Grid],
        new_rows: dict[int, Tensor],
        device: torch.device,
        *,
        slots: int,
        widest: int,
        drafts: int,
    ) -> None:
        """For each row, `lengths` has the tokens of its prompt's state, and `rejected` those that it takes back.

        `new_rows` start in this step, and are given by prompt. The keywords are the limits of the `DecodeCache`.
        """
        self.lengths, self.rejected, self.new_rows, self.plans = lengths, rejected, new_rows, dict[Any, Any]()
        self.rows, self.width, self.grids, self.device = len(fed), width, grids, device
        self.fed, self.fewest, self.most = fed, min(fed), max(fed)
        self.slots, self.widest, self.drafts = slots, widest, drafts
        self._masks: dict[tuple[Grid | None, int | None], Tensor | None] = {}

    @cached_property
    def places(self) -> Tensor:
        """[rows, width]: each token's number among those that its row has fed."""
        return send_ahead(torch.tensor(self.fed)[:, None] + torch.arange(self.width), self.device)

    @property
    def is_plain(self) -> bool:
        return self.width == 1 and self.fewest == self.most

    def ring(self, window: int | None) -> int | None:
        """With a window, a row's keys go round in so many columns. No step overwrites one that is still to be read."""
        return None if window is None else window - 1 + self.widest

    def own_keys(self, window: int | None) -> int:
        """The columns that any query reads."""
        return min(self.most + self.width, self.ring(window) or self.most + self.width)

    def columns(self, window: int | None) -> Tensor:
        """[rows, width]: where each token's key goes."""
        if (ring := self.ring(window)) is None or self.most + self.width <= ring:
            return self.places
        if (key := (Step.columns, ring)) not in self.plans:
            self.plans[key] = self.places % ring
        return self.plans[key]

    def own_distances(self, window: int) -> Tensor:
        """[rows, width, keys]: how far each key is behind the query. For one that is not, that is `window` or more."""
        places, ring = self.places[..., None], window - 1 + self.widest
        distances = (places - torch.arange(self.own_keys(window), device=self.device)) % ring
        return distances.masked_fill_(distances > places, window)

    def own_mask(self, window: int | None) -> Tensor | None:
        """[rows, width, keys]."""
        count = self.own_keys(window)
        if not (self.is_plain and count <= (window or count)) and (None, window) not in self._masks:
            if window is None:
                self._masks[None, window] = self.places[..., None] < torch.arange(count, device=self.device)
            else:
                self._masks[None, window] = self.own_distances(window) >= window
        return self._masks.get((None, window))

    def prompt_keys(self, grid: Grid, window: int | None) -> int:
        """How many of the block's last tokens any query reads."""
        return max(tokens_kept(grid.longest + self.fewest, window) - self.fewest, 0)

    def prompt_mask(self, grid: Grid, window: int | None) -> Tensor | None:
        """[prompts, samples × width or 1, keys]."""
        if (grid, window) not in self._masks:
            count, mask = self.prompt_keys(grid, window), None
            slides = window is not None and not self.is_plain
            if slides or min(grid.lengths) < count:
                back = torch.arange(count, 0, -1, device=self.device)
                mask = back > send_ahead(torch.tensor(grid.lengths), self.device)[:, None, None]
                if window is not None and slides:
                    mask = mask | (grid.arrange(self.places).flatten(1)[..., None] + back >= window)
            self._masks[grid, window] = mask
        return self._masks[grid, window]
