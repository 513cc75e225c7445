"""Decode a batch of samples on one rank, from their prompts' states."""

import math
from collections import Counter
from dataclasses import dataclass, field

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
from seqshard.notices import say_once
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling

# What rollouts did, for logs and tests.


@dataclass(kw_only=True)
class Counters:
    """Calls add to the one that they are given. Prompts that are equal within a call count once."""

    prefilled_tokens: int = 0
    """Prompt tokens that this SP group computed before decoding."""
    reused_tokens: int = 0
    """Prompt tokens whose state came from handoffs."""
    rejections: Counter[str] = field(default_factory=Counter)
    """The handoffs that were not used, by reason."""
    received_bytes: int = 0
    """State that the other ranks of the SP group sent to this one."""
    decode_steps: int = 0
    """This rank's forwards that gave tokens."""


# All layers' memories of the samples that one rank decodes together.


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


_LOOKUP_LENGTHS = (3, 2)
_EXTENSION_TOKENS = 256
_EXTENSION_SCORES = 2**22  # for each head, in a step


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The new tokens, with the stop token if there is one."""
    log_probs: list[float]
    """At the temperature, or at 1 if greedy, and before `top_k`, `top_p` and `suppress_tokens`."""
    stopped: bool
    """Whether a stop token ended it, and not `max_new_tokens`."""


class Row:
    """A sample in the making."""

    def __init__(self, prompt: Prompt, number: int, sampling: Sampling) -> None:
        self.prompt, self.number, self._sampling = prompt, number, sampling
        self.stream = prompt.stream + f"{number},".encode()
        self.first_position = prompt.last_position
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        # As a string, the tokens can be searched at the speed of C.
        self._text = "".join(map(chr, prompt.tokens)) if sampling.speculative_tokens else ""

    @property
    def stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._sampling.stop_tokens

    @property
    def failed(self) -> bool:
        return bool(self.tokens) and not math.isfinite(self.log_probs[-1])

    @property
    def is_done(self) -> bool:
        return self.stopped or self.failed or len(self.tokens) == self._sampling.max_new_tokens

    def inputs(self) -> list[int]:
        """The latest token, then a draft: what followed when the last few tokens occurred before."""
        latest = (self.tokens or self.prompt.tokens)[-1]
        room = min(self._sampling.speculative_tokens, self._sampling.max_new_tokens - len(self.tokens) - 1)
        for length in _LOOKUP_LENGTHS if room else ():
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return [latest, *map(ord, self._text[found + length : found + length + room])]
        return [latest]

    def take(self, inputs: list[int], tokens: list[int], log_probs: list[float]) -> None:
        """A draft counts as far as it is what would have been sampled anyway, so it never changes a sample."""
        for drafted, token, log_prob in zip([*inputs[1:], None], tokens, log_probs, strict=False):
            self.tokens.append(token)
            self.log_probs.append(log_prob)
            if self._text:
                self._text += chr(token)
            if self.is_done or token != drafted:
                return


def decode(runner: Runner, rows: list[Row], memory: DecodeCache, sampling: Sampling, counters: Counters) -> None:
    """Until all `rows` are done. A row leaves the batch as soon as it is."""
    if runner.device.type == "cuda":
        say_once(
            "Rollouts decode in plain torch, without CUDA graphs or a fused attention kernel, so a step launches as "
            "many kernels for one sample as for many. There is nothing to install; larger batches share that cost."
        )
    largest = max(row.prompt.largest_position for row in rows)
    while rows:
        inputs, fed = [row.inputs() for row in rows], [len(row.tokens) for row in rows]
        width = max(map(len, inputs))
        # Short drafts are filled up with their last token, at its position. Nothing reads those results.
        cells = [
            (row, own, min(at, len(own) - 1)) for row, own in zip(rows, inputs, strict=True) for at in range(width)
        ]
        ids = torch.tensor([own[at] for _, own, at in cells])
        positions = torch.tensor([row.first_position + len(row.tokens) + at for row, _, at in cells])
        runner.anyone(True)
        logits = runner.step(ids, positions, largest, memory.advance(fed, width))
        tokens, log_probs = sampling.choose(logits, [(row.stream, len(row.tokens) + at) for row, _, at in cells])
        counters.decode_steps += 1

        for start, row, own in zip(range(0, len(cells), width), rows, inputs, strict=True):
            row.take(own, tokens[start : start + width], log_probs[start : start + width])
        going = [number for number, row in enumerate(rows) if not row.is_done]
        if 0 < len(going) < len(rows):
            memory.keep(going)
        rows = [rows[number] for number in going]


def extend(runner: Runner, prompt: Prompt, state: State, length: int) -> State:
    """The state of a prompt's first `length` tokens -> that of all but its last. The rest must be text."""
    rest = torch.tensor(prompt.tokens[length:-1], dtype=torch.long)
    if not len(rest):
        return state
    memory = DecodeCache([state], [length], [0])
    width = min(_EXTENSION_TOKENS, max(_EXTENSION_SCORES // len(prompt.tokens), 1))
    for fed in range(0, len(rest), width):
        ids = rest[fed : fed + width]
        positions = torch.arange(len(ids)) + prompt.last_position - len(rest) + fed
        runner.anyone(True)
        runner.step(ids, positions, prompt.largest_position, memory.advance([fed], len(ids)), scored=slice(1))
    return memory.state()


def filler_step(runner: Runner) -> DecodeCache:
    """A step on one token that belongs to no sample."""
    memory, zero = DecodeCache.blank(), torch.zeros(1, dtype=torch.long)
    runner.step(zero, zero, 0, memory)
    return memory


def wait_for_others(runner: Runner) -> None:
    """With sharded weights, a rank that has finished goes on serving its shards."""
    while runner.anyone(False):
        filler_step(runner)
