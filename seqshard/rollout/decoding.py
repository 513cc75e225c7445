"""Decode samples on one rank, from their prompts' states."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from seqshard.mixers.base import State
from seqshard.mixers.decode import DecodeCache
from seqshard.notices import say_once
from seqshard.patches.replay import RoutedExperts
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling

_LOOKUP_LENGTHS = (3, 2)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The new tokens, with the stop token if there is one."""
    log_probs: list[float]
    """At the temperature, or at 1 if greedy, and before `top_k`, `top_p` and `suppress_tokens`."""
    stopped: bool
    """Whether a stop token ended it, and not `max_new_tokens`."""
    routed_experts: RoutedExperts | None = field(default=None, compare=False, repr=False)
    """With `record_routing`: those of the prompt and the new tokens. The last token was never run, and has -1."""


class Row:
    """A sample in the making."""

    def __init__(self, prompt: Prompt, number: int, sampling: Sampling) -> None:
        self.prompt, self.number, self._sampling = prompt, number, sampling
        self.stream = prompt.stream + f"{number},".encode()
        self.first_position = prompt.last_position
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.experts: list[Tensor] = []
        """If they are recorded: [routed layers, top k] of the token before each new one."""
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


def decode(runner: Runner, rows: list[Row], states: dict[Prompt, State], sampling: Sampling, batch_size: int) -> None:
    """Until all `rows` are done. It empties `states`, so that the last batch's cache can free them as it goes."""
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        cache = _cache_of(batch, states)
        if start + batch_size >= len(rows):
            states.clear()
        _decode_batch(runner, batch, cache, sampling)
        del cache


def _cache_of(rows: list[Row], states: dict[Prompt, State]) -> DecodeCache:
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(row.prompt for row in rows))}
    return DecodeCache(
        states=[states.get(prompt, []) for prompt in numbers],
        lengths=[len(prompt.tokens) - 1 for prompt in numbers],
        owners=[numbers[row.prompt] for row in rows],
    )


def _decode_batch(runner: Runner, rows: list[Row], cache: DecodeCache, sampling: Sampling) -> None:
    """A row leaves the batch as soon as it is done."""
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
        logits = runner.step(ids, positions, largest, cache.advance(fed, width))
        tokens, log_probs = sampling.choose(logits, [(row.stream, len(row.tokens) + at) for row, _, at in cells])
        runner.counters.decode_steps += 1
        experts = None if runner.recording is None else runner.recording.take().cpu()

        for start, row, own in zip(range(0, len(cells), width), rows, inputs, strict=True):
            row.take(own, tokens[start : start + width], log_probs[start : start + width])
            if experts is not None:  # of a draft, only what was accepted
                row.experts += experts[start : start + len(row.tokens) - len(row.experts)]
        going = [number for number, row in enumerate(rows) if not row.is_done]
        if 0 < len(going) < len(rows):
            cache.keep(going)
        rows = [rows[number] for number in going]


def filler_step(runner: Runner) -> DecodeCache:
    """A step on one token that belongs to no sample."""
    cache, zero = DecodeCache.blank(), torch.zeros(1, dtype=torch.long)
    runner.step(zero, zero, 0, cache)
    return cache


def wait_for_others(runner: Runner) -> None:
    """With sharded weights, a rank that has finished goes on serving its shards."""
    while runner.anyone(False):
        filler_step(runner)
