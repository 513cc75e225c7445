"""Choose tokens from logits, with noise that depends on nothing but the sample and the step."""

import math
from dataclasses import dataclass
from hashlib import shake_128
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.precision import accumulator_dtype
from seqshard.rollout.stops import StopStrings


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    stop_tokens: frozenset[int]
    suppress_tokens: tuple[int, ...]
    speculative_tokens: int
    stop_strings: StopStrings

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens)
        check_count("speculative_tokens", self.speculative_tokens, least=0)
        if self.top_k is not None:
            check_count("top_k", self.top_k, remedy=" None turns it off.")
        if not _is_number(self.temperature) or not (self.temperature == 0 or 1e-20 < self.temperature < math.inf):
            raise BatchError(
                f"temperature must be a finite number above 1e-20, or 0 for greedy, not {self.temperature!r}."
            )
        if self.top_p is not None and not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise BatchError(f"top_p must be above 0 and at most 1, not {self.top_p!r}. None turns it off.")

    def stops(self, tokens: list[int], start: int) -> bool:
        """Whether the last of `tokens` ends the turn that began at `start`."""
        return tokens[-1] in self.stop_tokens or self.stop_strings.ends(tokens, start)

    def choose(self, logits: Tensor, draws: list[tuple[bytes, int]]) -> Tensor:
        """[rows, 2], in float64: a token and its log-prob. A draw is a sample's stream, and the token's number."""
        log_probs = (logits.to(accumulator_dtype(logits.dtype)) / (self.temperature or 1)).log_softmax(1)
        scores = log_probs
        if self.suppress_tokens:
            scores = scores.index_fill(1, send_ahead(torch.tensor(self.suppress_tokens), scores.device), -torch.inf)
        tokens = _race(self._truncated(scores), draws) if self.temperature else scores.argmax(1)
        return torch.cat([tokens[:, None].double(), log_probs.gather(1, tokens[:, None])], 1)

    def _truncated(self, scores: Tensor) -> Tensor:
        """Top-k, then top-p of what is left, as in transformers. Tokens that tie with the last one stay."""
        count = min(self.top_k or scores.shape[1], scores.shape[1])
        nucleus = self.top_p is not None and self.top_p < 1
        if count == scores.shape[1] and not nucleus:
            return scores
        best = scores.topk(count).values
        least = best[:, -1:]
        if nucleus and self.top_p is not None:
            mass = best.softmax(1).cumsum(1)
            least = best.gather(1, (mass[:, :-1] < self.top_p).sum(1, keepdim=True))
        return scores.masked_fill(scores < least, -torch.inf)


def check_count(name: str, value: Any, least: int = 1, remedy: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BatchError(f"{name} must be a whole number of at least {least}, not {value!r}.{remedy}")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _race(scores: Tensor, draws: list[tuple[bytes, int]]) -> Tensor:
    """Gumbel-max, first between runs of the vocabulary and then within the winner: 2√vocabulary draws for a row.

    Rounding differs with the mesh and the batch. It changes a race only when that is nearly tied, but it would
    move every boundary of a cumulative distribution past many rare tokens.
    """
    rows, vocabulary = scores.shape
    side = math.isqrt(vocabulary - 1) + 1
    runs = F.pad(scores, (0, side * side - vocabulary), value=-torch.inf).view(rows, side, side)
    noise = send_ahead(_gumbel(draws, 2 * side).to(scores.dtype), scores.device).view(rows, 2, side)
    run = (runs.logsumexp(2) + noise[:, 0]).argmax(1)
    within = (runs[torch.arange(rows, device=run.device), run] + noise[:, 1]).argmax(1)
    # Only logits that are not finite can choose the padding, and their log-probs show it.
    return (run * side + within).clamp_(max=vocabulary - 1)


def _gumbel(draws: list[tuple[bytes, int]], count: int) -> Tensor:
    """From a hash, so the same on every device and in every version of torch."""
    raw = b"".join(shake_128(stream + str(index).encode()).digest(8 * count) for stream, index in draws)
    uniform = ((np.frombuffer(raw, "<u8") >> np.uint64(12)) + 0.5) / 2**52
    return torch.from_numpy(-np.log(-np.log(uniform)))
