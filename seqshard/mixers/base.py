"""What all mixers share for prefill and decoding.

`MixerCache` is what a layer calls in place of its training kernel during a rollout, and `LayerState` what it keeps of a
prompt. `Step` and `Grid` describe the rows that one rank decodes: which prompt each continues, and how far it has got.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.compressed import Compression
from seqshard.parallel.devices import Movable, send_ahead

CACHE_ARGUMENT = "seqshard_cache"
WORK_ARGUMENT = "seqshard_work"
"""A function to run in place of the model's forward, and so within its wrappers' hooks and autocast."""

ATTENTION, DELTA_NET, COMPRESSED = "attention", "gated_delta_net", "compressed_attention"
AXES = {
    "keys": ("head", "token", "key_dim"),
    "values": ("head", "token", "value_dim"),
    "convolution": ("token", "channel"),
    "recurrent": ("head", "key_dim", "value_dim"),
    "window": ("token", "key_dim"),
    "pending": ("pending_token", "series", "channel"),
    "blocks": ("block", "channel"),
}
# A prompt joins a block if padding it to the block's longest adds at most this fraction, plus this many tokens.
_PADDING_FRACTION, _PADDING_TOKENS = 0.25, 64


class MixerCache(Protocol):
    """Mixes tokens in the training kernels' place, and keeps state. Layers call it in their order.

    It must not be a dataclass, which FSDP2 would copy on the way into each layer.
    """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """As `ulysses_attention`."""

    def convolve(self, states: Tensor, weight: Tensor, halo: Halo) -> Tensor:
        """As `silu_convolution`. The same layer's `delta_rule` comes next."""

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
    ) -> Tensor:
        """As `gated_delta_rule`."""

    def attend_compressed(
        self, query: Tensor, key: Tensor, compression: Compression | None, plan: BlockPlan, scoring: Scoring
    ) -> Tensor:
        """As `compressed_attention`, for its output alone."""


@dataclass(frozen=True, eq=False)
class LayerState:
    """One layer's KV cache or recurrent state after a prompt. It is never written to, so samples may share it."""

    kind: str
    window: int | None
    """How many tokens the attention or the convolution reads, the newest included. None means all."""
    tensors: dict[str, Tensor]
    """Laid out as `AXES` says. A token axis ends with the latest token, and has only those that are still read."""
    blocking: Blocking | None = None
    """Of a layer that compresses its keys."""

    def lengths(self, tokens: int) -> dict[str, int]:
        """The sizes of the axes that depend on how many `tokens` the state covers."""
        lengths = {"token": tokens_kept(tokens, self.window)}
        if self.blocking is not None:
            lengths |= {"pending_token": tokens_kept(tokens, self.blocking.span), "block": tokens // self.blocking.rate}
        return lengths

    def to(self, device: torch.device | str | None) -> "LayerState":
        """None leaves it where it is."""
        return replace(self, tensors={name: tensor.to(device=device) for name, tensor in self.tensors.items()})


State = list[LayerState]
"""One prompt's, in the order in which the layers run. Empty if no token came before."""


def tokens_kept(tokens: int, window: int | None) -> int:
    """Of a sequence's `tokens`, how many the next one reads."""
    return tokens if window is None else min(tokens, window - 1)


def blocks_of(lengths: list[int]) -> list[list[int]]:
    """Group the prompts, by index, into blocks whose states are padded and stacked. `lengths` descend."""
    blocks: list[list[int]] = []
    for number, length in enumerate(lengths):
        if not length:
            break
        if not blocks or lengths[blocks[-1][0]] > length * (1 + _PADDING_FRACTION) + _PADDING_TOKENS:
            blocks.append([])
        blocks[-1].append(number)
    return blocks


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

    The layers on `device` share its masks. A mask is True where a key is masked out, and None if none is.
    """

    def __init__(self, fed: list[int], width: int, grids: list[Grid], device: torch.device) -> None:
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
