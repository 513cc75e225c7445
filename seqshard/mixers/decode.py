"""The token mixers in decoding: every layer's KV cache or state, for the samples that one rank decodes together."""

from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.base import Grid, LayerCache, LayerState, Mixer, State, Step, Tensors

# A prompt joins a block if padding it to the block's longest adds at most this fraction, plus this many tokens.
_PADDING_FRACTION, _PADDING_TOKENS = 0.25, 64


class DecodeCache:
    """Its rows are samples. `owners` has each row's prompt, ascending, and `lengths` descend.

    It has no device of its own. `states` may be anywhere, and each layer takes its part to where that layer runs.
    """

    def __init__(self, states: list[State], lengths: list[int], owners: list[int]) -> None:
        # Each layer takes its part out of these, which frees a state that no one else holds once it is stacked.
        self._states = [state[::-1] for state in states]
        self._lengths, self._owners = lengths, owners
        self._blocks = _blocks_of(lengths)
        self._grids = self._arrange()
        self._layers: list[tuple[Mixer, LayerCache, torch.device]] = []
        self._steps: dict[torch.device, Step] = {}
        self._fed, self._current = [0] * len(owners), -1

    @classmethod
    def blank(cls) -> "DecodeCache":
        """One row without a prompt, ready for one token."""
        return cls([[]], [0], [0]).advance([0], 1)

    def advance(self, fed: list[int], width: int) -> "DecodeCache":
        """Before each forward. What a row fed beyond its count in `fed` is forgotten."""
        self._taken = [now - before for now, before in zip(fed, self._fed, strict=True)]
        self._fed, self._width, self._steps, self._current = fed, width, {}, -1
        return self

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the prompts that only they read."""
        self._owners, self._fed = [self._owners[row] for row in rows], [self._fed[row] for row in rows]
        owners, devices = set(self._owners), {device for _, _, device in self._layers}
        indices = {device: torch.tensor(rows, dtype=torch.long, device=device) for device in devices}
        places = [[place for place, prompt in enumerate(block) if prompt in owners] for block in self._blocks]
        for _, layer, device in self._layers:
            layer.keep(indices[device], places)
        self._blocks = [kept for block in self._blocks if (kept := [prompt for prompt in block if prompt in owners])]
        self._grids = self._arrange()

    def state(self) -> State:
        """Of a lone row, after all that it has fed."""
        return [LayerState(mixer, layer.state(max(self._fed) + self._width)) for mixer, layer, _ in self._layers]

    def mix(self, mixer: Mixer, *inputs: Any) -> Tensor:
        """The layers call it in their order."""
        self._current, device = self._current + 1, inputs[0].device
        if self._current == len(self._layers):
            self._layers.append((mixer, self._next_cache(mixer, device), device))
        if device not in self._steps:
            lengths = [self._lengths[prompt] for prompt in self._owners]
            self._steps[device] = Step(lengths, self._fed, self._taken, self._width, self._grids, device)
        _, layer, _ = self._layers[self._current]
        return layer.decode(self._steps[device], *inputs)

    def _next_cache(self, mixer: Mixer, device: torch.device) -> LayerCache:
        def take(prompt: int) -> Tensors:
            return {name: tensor.to(device) for name, tensor in self._states[prompt].pop().tensors.items()}

        starts = {prompt: take(prompt) for block in self._blocks for prompt in block}
        blocks = [[starts[prompt] for prompt in block] for block in self._blocks]
        return mixer.cache([starts.get(prompt) for prompt in self._owners], blocks)

    def _arrange(self) -> list[Grid]:
        return [Grid.of(block, self._owners, self._lengths) for block in self._blocks]


def _blocks_of(lengths: list[int]) -> list[list[int]]:
    """Group the prompts, by index, into blocks whose states are padded and stacked. `lengths` descend."""
    blocks: list[list[int]] = []
    for number, length in enumerate(lengths):
        if not length:
            break
        if not blocks or lengths[blocks[-1][0]] > length * (1 + _PADDING_FRACTION) + _PADDING_TOKENS:
            blocks.append([])
        blocks[-1].append(number)
    return blocks
