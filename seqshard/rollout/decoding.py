"""Decode a batch of samples on one rank, from their prompts' states."""

import math
from dataclasses import dataclass

import torch

from seqshard.notices import say_once
from seqshard.rollout.counters import Counters
from seqshard.rollout.memory import DecodingMemory
from seqshard.rollout.prompts import Prompt
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling
from seqshard.rollout.state import State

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


def decode(runner: Runner, rows: list[Row], memory: DecodingMemory, sampling: Sampling, counters: Counters) -> None:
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
    memory = DecodingMemory([state], [length], [0])
    width = min(_EXTENSION_TOKENS, max(_EXTENSION_SCORES // len(prompt.tokens), 1))
    for fed in range(0, len(rest), width):
        ids = rest[fed : fed + width]
        positions = torch.arange(len(ids)) + prompt.last_position - len(rest) + fed
        runner.anyone(True)
        runner.step(ids, positions, prompt.largest_position, memory.advance([fed], len(ids)), scored=slice(1))
    return memory.state()


def filler_step(runner: Runner) -> DecodingMemory:
    """A step on one token that belongs to no sample."""
    memory, zero = DecodingMemory.blank(), torch.zeros(1, dtype=torch.long)
    runner.step(zero, zero, 0, memory)
    return memory


def wait_for_others(runner: Runner) -> None:
    """With sharded weights, a rank that has finished goes on serving its shards."""
    while runner.anyone(False):
        filler_step(runner)
