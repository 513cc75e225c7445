"""A sample in the making, and one forward that takes several of them a step further."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from seqshard.mixers.decode import DecodeCache
from seqshard.parallel.devices import send_ahead
from seqshard.patches.replay import RoutedExperts
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.runner import Runner
from seqshard.rollout.sampling import Sampling
from seqshard.rollout.turns import Turn

_LOOKUP_LENGTHS = (3, 2)


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """The new tokens, with the one that stopped it and any that `next_turn` inserted."""
    log_probs: list[float]
    """At the temperature, or at 1 if greedy, and before `top_k`, `top_p` and `suppress_tokens`. 0 where inserted."""
    stopped: bool
    """Whether a stop token or a stop string ended it, and not `max_new_tokens`."""
    routed_experts: RoutedExperts | None = field(default=None, compare=False, repr=False)
    """With `record_routing`: those of the prompt and the new tokens. The last token was never run, and has -1."""
    env_mask: list[int] | None = None
    """If it has several turns: 1 for each token that was sampled, and 0 for each that was inserted."""


class Row:
    """A sample in the making. Every rank of the SP group has it, whichever decodes it."""

    def __init__(self, prompt: Prompt, index: int, number: int, sampling: Sampling) -> None:
        """`index` is the prompt's in the call."""
        self.prompt, self.index, self.number, self._sampling = prompt, index, number, sampling
        self.stream = prompt.stream + f"{number},".encode()
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.fed = 0
        """How many tokens the cache has of it, from the prompt's last on."""
        self.stopped = False
        """Whether its turn has ended by a stop token or a stop string."""
        self.experts: list[Tensor] = []
        """If they are recorded, on the rank that decodes it: [routed layers, top k] of each token that it has fed."""
        self._insertions: list[range] = []
        # As a string, the tokens can be searched at the speed of C.
        self._text = "".join(map(chr, prompt.tokens)) if sampling.speculative_tokens else ""

    @property
    def failed(self) -> bool:
        return bool(self.tokens) and not math.isfinite(self.log_probs[-1])

    @property
    def is_full(self) -> bool:
        return len(self.tokens) == self._sampling.max_new_tokens

    @property
    def backlog(self) -> int:
        """The tokens that it has to feed before the one from which it samples."""
        return len(self.tokens) - self.fed

    @property
    def turn(self) -> Turn:
        return Turn(self.index, self.number, self.tokens[self._turn_start :])

    @property
    def _turn_start(self) -> int:
        return self._insertions[-1].stop if self._insertions else 0

    def unfed(self, count: int) -> list[int]:
        return self.tokens[self.fed - 1 : self.fed - 1 + count] if self.fed else self.prompt.tokens[-1:]

    def inputs(self) -> list[int]:
        """Its next token. If that is the latest, a draft follows: what came after the last few tokens before."""
        latest = self.unfed(1)
        room = min(self._sampling.speculative_tokens, self._sampling.max_new_tokens - len(self.tokens) - 1)
        for length in _LOOKUP_LENGTHS if room and not self.backlog else ():
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return [*latest, *map(ord, self._text[found + length : found + length + room])]
        return latest

    def take(self, inputs: list[int], results: list[list[float]]) -> None:
        """Each result is a token and its log-prob.

        A draft counts as far as it is what would have been sampled anyway, so it never changes a sample.
        """
        if self.backlog:
            self.fed += len(inputs)
            return
        for drafted, (token, log_prob) in zip([*inputs[1:], None], results, strict=False):
            self.fed += 1
            self._extend([int(token)], log_prob)
            self.stopped = self._sampling.stops(self.tokens, self._turn_start)
            if self.stopped or self.failed or self.is_full or token != drafted:
                return

    def insert(self, ids: list[int]) -> bool:
        """Begins another turn after `ids`, unless they leave no room for a sampled token."""
        self.stopped, start = False, len(self.tokens)
        if has_room := start + len(ids) < self._sampling.max_new_tokens:
            self._insertions.append(range(start, start + len(ids)))
            self._extend(ids, 0.0)
        return has_room

    def sample(self, experts: RoutedExperts | None) -> Sample:
        mask = [1] * len(self.tokens)
        for inserted in self._insertions:
            mask[inserted.start : inserted.stop] = [0] * len(inserted)
        return Sample(
            list(self.tokens), list(self.log_probs), self.stopped, experts, mask if self._insertions else None
        )

    def _extend(self, ids: list[int], log_prob: float) -> None:
        self.tokens += ids
        self.log_probs += [log_prob] * len(ids)
        if self._text:
            self._text += "".join(map(chr, ids))


class Batch(NamedTuple):
    """What one rank feeds in a step."""

    inputs: dict[Row, list[int]]
    width: int
    samples: bool
    """If not, all its rows feed inserted tokens, and the step gives no results."""

    @property
    def results(self) -> int:
        return len(self.inputs) * self.width * self.samples


def run_step(runner: Runner, cache: DecodeCache, batch: Batch, sampling: Sampling) -> Tensor:
    """[results, 2], on the device and in float64: the token that each input leads to, and its log-prob."""
    rows: list[Row] = cache.advance({row: row.fed for row in batch.inputs}, batch.width).order
    # Short drafts are filled up with their last token, at its position. Nothing reads those results.
    cells = [(row, min(at, len(batch.inputs[row]) - 1)) for row in rows for at in range(batch.width)]
    ids = torch.tensor([batch.inputs[row][at] for row, at in cells])
    positions = torch.tensor([row.prompt.last_position + row.fed + at for row, at in cells])
    largest = max(row.prompt.largest_position for row in rows)
    # With sharded weights the head is a collective, so it always gets a token.
    logits = runner.step(ids, positions, largest, cache, slice(None if batch.samples else 1))
    if not batch.samples:
        return logits.new_empty(0, 2, dtype=torch.float64)
    runner.counters.decode_steps += 1
    results = sampling.choose(logits, [(row.stream, row.fed + at) for row, at in cells])
    if rows == list(batch.inputs):
        return results
    slots = {row: slot for slot, row in enumerate(rows)}
    order = send_ahead(torch.tensor([slots[row] for row in batch.inputs]), results.device)
    return results.unflatten(0, (len(rows), -1))[order].flatten(0, 1)


def filler_step(runner: Runner) -> DecodeCache:
    """A step on one token that belongs to no sample."""
    cache, zero = DecodeCache.blank(), torch.zeros(1, dtype=torch.long)
    runner.step(zero, zero, 0, cache)
    return cache
