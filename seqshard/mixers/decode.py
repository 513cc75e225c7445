"""The token mixers in decoding: every layer's KV cache or state, for the samples that one rank decodes together."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.base import LayerCache, LayerState, Mixer, State
from seqshard.mixers.step import Block, Grid, Step
from seqshard.mixers.store import Store
from seqshard.parallel.devices import send_ahead

# A prompt joins a block if padding it to the block's length adds at most this fraction, plus this many tokens.
_PADDING_FRACTION, _PADDING_TOKENS = 0.25, 64


@dataclass(eq=False)
class _Prompt:
    state: State
    """What the layers have yet to take, the first one's last. Taking it frees a state that no one else holds."""
    length: int
    unstarted: int
    unfinished: int
    block: Block | None = None


@dataclass(eq=False)
class _Row:
    prompt: int
    end: int | None = None
    """How many tokens it had fed after its last step, rejected drafts included. None before its first."""


class DecodeCache:
    """Its rows are samples, each in a slot. A step runs any of them, which it first moves to the front.

    It has no device of its own. States may be anywhere, and each layer takes its part to where that layer runs.
    """

    def __init__(self, widest: int = 1, drafts: int = 0) -> None:
        """In one step, a row feeds at most `widest` tokens, of which it may take `drafts` back."""
        self._widest, self._drafts = widest, drafts
        self._prompts: dict[int, _Prompt] = {}
        self._rows: dict[Hashable, _Row] = {}
        self._slots: list[Hashable | None] = []
        self._blocks: list[Block] = []
        self._layers: list[tuple[Mixer, Store, LayerCache]] = []
        self._grids: list[Grid] | None = None
        self._owners: list[int] = []
        self._new_rows: dict[int, list[int]] = {}
        self.order: list[Any] = []
        """The rows of this step, in the order in which it takes their tokens."""

    @classmethod
    def lone(cls, state: State, length: int, widest: int = 1) -> "DecodeCache":
        """Of one row, whose name is 0."""
        cache = cls(widest)
        cache.open(0, state, length, samples=1)
        cache.add(0, 0)
        return cache

    @classmethod
    def blank(cls) -> "DecodeCache":
        """One row without a prompt, ready for one token."""
        return cls.lone([], 0).advance({0: 0}, 1)

    def open(self, prompt: int, state: State, length: int, samples: int) -> None:
        """The `state` of a prompt's first `length` tokens. It is held until so many rows have come and gone."""
        self._prompts[prompt] = _Prompt(state[::-1], length, samples, samples)

    def add(self, row: Hashable, prompt: int) -> None:
        self._rows[row] = _Row(prompt)
        if None in self._slots:
            self._slots[self._slots.index(None)] = row
        else:
            self._slots.append(row)

    def drop(self, row: Hashable) -> None:
        self._slots[self._slots.index(row)] = None
        prompt = self._prompts[number := self._rows.pop(row).prompt]
        prompt.unfinished -= 1
        if not prompt.unfinished:
            self._close(number)

    def advance(self, fed: dict[Any, int], width: int) -> "DecodeCache":
        """Before each forward, with the rows that run in it. What a row fed beyond its count here is forgotten."""
        self._free_starts()
        self._move_to_front(fed)
        self.order = self._slots[: len(fed)]
        rows = [self._rows[row] for row in self.order]
        self._fed, self._width = [fed[row] for row in self.order], width
        self._rejected, self._new_rows = [], {}
        for slot, (row, count) in enumerate(zip(rows, self._fed, strict=True)):
            if row.end is None:
                self._new_rows.setdefault(row.prompt, []).append(slot)
                self._prompts[row.prompt].unstarted -= 1
            self._rejected.append(0 if row.end is None else row.end - count)
            row.end = count + width
        self._arrivals = self._place_prompts()
        owners = [row.prompt for row in rows]
        if self._grids is None or self._arrivals or owners != self._owners:
            self._owners, self._grids = owners, self._arrange(owners)
        self._steps: dict[torch.device, Step] = {}
        self._current = -1
        return self

    def mix(self, mixer: Mixer, *inputs: Any) -> Tensor:
        """The layers call it in their order."""
        self._current, device = self._current + 1, inputs[0].device
        if self._current == len(self._layers):
            self._layers.append((mixer, store := Store(mixer.shared_axes, device), mixer.cache(store)))
        _, store, layer = self._layers[self._current]
        for block, numbers in self._arrivals.items():
            store.receive(block, {number: self._prompts[number].state.pop().tensors for number in numbers})
        if device not in self._steps:
            self._steps[device] = self._step_on(device)
        store.step = self._steps[device]
        return layer.decode(store.step, *inputs)

    def state(self) -> State:
        """Of a lone row, after all that it has fed."""
        return [LayerState(mixer, layer.state()) for mixer, _, layer in self._layers]

    def _step_on(self, device: torch.device) -> Step:
        lengths = [self._prompts[number].length for number in self._owners]
        new_rows = {number: send_ahead(torch.tensor(rows), device) for number, rows in self._new_rows.items()}
        grids = [grid.to(device) for grid in self._grids or ()]
        limits = {"slots": len(self._slots), "widest": self._widest, "drafts": self._drafts}
        return Step(lengths, self._fed, self._rejected, self._width, grids, new_rows, device, **limits)

    def _move_to_front(self, running: dict[Any, int]) -> None:
        slots, count = self._slots, len(running)
        behind = [slot for slot in range(count, len(slots)) if slots[slot] in running]
        free = [slot for slot in range(count) if slots[slot] not in running]
        moves = []
        for back, front in zip(behind, free, strict=True):
            for source, target in ((back, front), (front, back)):
                if (row := slots[source]) is not None and self._rows[row].end is not None:
                    moves.append((source, target))
            slots[back], slots[front] = slots[front], slots[back]
        while slots[-1] is None:
            slots.pop()
        devices = {store.device for _, store, _ in self._layers} if moves else ()
        indices = {device: send_ahead(torch.tensor(moves), device).T for device in devices}
        for _, store, _ in self._layers:
            store.arrange(len(slots), indices.get(store.device))

    def _place_prompts(self) -> dict[Block, list[int]]:
        """Those that this step is the first to read, by the blocks that they join."""
        arrivals: dict[Block, list[int]] = {}
        for number in sorted(self._new_rows, key=lambda number: -self._prompts[number].length):
            if (prompt := self._prompts[number]).block is not None or not prompt.length:
                continue
            longest = prompt.length * (1 + _PADDING_FRACTION) + _PADDING_TOKENS
            block = next((block for block in self._blocks if prompt.length <= block.length <= longest), None)
            if block is None:
                self._blocks.append(block := Block(prompt.length, []))
            if None in block.prompts:
                block.prompts[block.prompts.index(None)] = number
            else:
                block.prompts.append(number)
            prompt.block = block
            arrivals.setdefault(block, []).append(number)
        return arrivals

    def _arrange(self, owners: list[int]) -> list[Grid]:
        rows: dict[int, list[int]] = {}
        for row, number in enumerate(owners):
            rows.setdefault(number, []).append(row)
        lengths = {number: self._prompts[number].length for number in rows}
        return [Grid.of(block, rows, lengths) for block in self._blocks if not rows.keys().isdisjoint(block.prompts)]

    def _free_starts(self) -> None:
        for number in self._new_rows:
            if number not in self._prompts or not self._prompts[number].unstarted:
                for _, store, _ in self._layers:
                    store.starts.pop(number, None)

    def _close(self, number: int) -> None:
        if (block := self._prompts.pop(number).block) is None:
            return
        block.prompts[block.prompts.index(number)] = None
        places = [place for place, prompt in enumerate(block.prompts) if prompt is not None]
        if 2 * len(places) <= len(block.prompts):
            for _, store, _ in self._layers:
                store.keep(block, places)
            block.prompts, self._grids = [block.prompts[place] for place in places], None
            if not places:
                self._blocks.remove(block)
