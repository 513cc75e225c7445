"""The token mixers in decoding: every layer's KV cache or state, for the samples that one rank decodes together."""

import torch
from torch import Tensor

from seqshard.mixers.attention.kv_cache import KVCache
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Grid, LayerState, State, Step, blocks_of
from seqshard.mixers.recurrent.cache import RecurrentCache
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.sparse.blocks import Blocking, BlockPlan
from seqshard.mixers.sparse.cache import BlockStep, CompressedCache
from seqshard.mixers.sparse.compressed import Compression


class DecodeCache:
    """A `MixerCache` whose rows are samples. `owners` has each row's prompt, ascending, and `lengths` descend.

    It has no device of its own. `states` may be anywhere, and each layer takes its part to where that layer runs.
    """

    def __init__(self, states: list[State], lengths: list[int], owners: list[int]) -> None:
        # Each layer takes its part out of these, which frees a state that no one else holds once it is stacked.
        self._states = [state[::-1] for state in states]
        self._lengths, self._owners = lengths, owners
        self._blocks = blocks_of(lengths)
        self._grids = self._arrange()
        self._layers: list[KVCache | CompressedCache | RecurrentCache] = []
        self._devices: list[torch.device] = []
        self._steps: dict[torch.device, Step] = {}
        self._block_steps: dict[tuple[torch.device, int, Blocking | None], BlockStep] = {}
        self._fed, self._current = [0] * len(owners), -1

    @classmethod
    def blank(cls) -> "DecodeCache":
        """One row without a prompt, ready for one token."""
        return cls([[]], [0], [0]).advance([0], 1)

    def advance(self, fed: list[int], width: int) -> "DecodeCache":
        """Before each forward. What a row fed beyond its count in `fed` is forgotten."""
        self._taken = [now - before for now, before in zip(fed, self._fed, strict=True)]
        self._fed, self._width, self._steps, self._block_steps, self._current = fed, width, {}, {}, -1
        return self

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the prompts that only they read."""
        self._owners, self._fed = [self._owners[row] for row in rows], [self._fed[row] for row in rows]
        owners = set(self._owners)
        indices = {device: torch.tensor(rows, dtype=torch.long, device=device) for device in set(self._devices)}
        places = [[place for place, prompt in enumerate(block) if prompt in owners] for block in self._blocks]
        for layer, device in zip(self._layers, self._devices, strict=True):
            layer.keep(indices[device], places)
        self._blocks = [kept for block in self._blocks if (kept := [prompt for prompt in block if prompt in owners])]
        self._grids = self._arrange()

    def state(self) -> State:
        """Of a lone row, after all that it has fed."""
        return [layer.state(max(self._fed) + self._width) for layer in self._layers]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if (starts := self._next_layer(query.device)) is not None:
            blocks = [[starts[prompt] for prompt in block] for block in self._blocks]
            self._layers.append(KVCache(blocks, scoring.window))
        layer = self._layers[self._current]
        assert isinstance(layer, KVCache)
        return layer.attend(query, key, value, scoring, self._step(query.device))

    def attend_compressed(
        self, query: Tensor, key: Tensor, compression: Compression | None, plan: BlockPlan, scoring: Scoring
    ) -> Tensor:
        assert scoring.window is not None
        kind = (scoring.window, compression.blocking if compression else None)
        if (starts := self._next_layer(query.device)) is not None:
            blocks = [[starts[prompt] for prompt in block] for block in self._blocks]
            self._layers.append(CompressedCache([starts.get(prompt) for prompt in self._owners], blocks, *kind))
        if (query.device, *kind) not in self._block_steps:
            lengths = [self._lengths[prompt] for prompt in self._owners]
            self._block_steps[query.device, *kind] = BlockStep(self._step(query.device), lengths, self._taken, *kind)
        layer = self._layers[self._current]
        assert isinstance(layer, CompressedCache)
        return layer.attend(query, key, compression, scoring, self._block_steps[query.device, *kind])

    def convolve(self, states: Tensor, weight: Tensor, halo: Halo) -> Tensor:
        if (starts := self._next_layer(states.device)) is not None:
            self._layers.append(RecurrentCache([starts.get(prompt) for prompt in self._owners], weight.shape[1]))
        return self._recurrent().convolve(states, weight)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
    ) -> Tensor:
        return self._recurrent().delta_rule(query, key, value, log_decay, rate)

    def _step(self, device: torch.device) -> Step:
        if device not in self._steps:
            self._steps[device] = Step(self._fed, self._width, self._grids, device)
        return self._steps[device]

    def _next_layer(self, device: torch.device) -> dict[int, LayerState] | None:
        """In the first step, that layer's state for each prompt that has one, on the layer's `device`."""
        self._current += 1
        if self._current < len(self._layers):
            return None
        self._devices.append(device)
        return {prompt: self._states[prompt].pop().to(device) for block in self._blocks for prompt in block}

    def _recurrent(self) -> RecurrentCache:
        layer = self._layers[self._current]
        assert isinstance(layer, RecurrentCache)
        return layer

    def _arrange(self) -> list[Grid]:
        return [Grid.of(block, self._owners, self._lengths) for block in self._blocks]
