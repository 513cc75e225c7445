"""Mamba2's state-space model (SSD) as a `Mixer`. It is linear attention with one decay for each head and token.

Each head has a state S of [value dim, key dim], which starts every document at 0. A token does

    S ← decay · S + rate · v kᵀ;   output = S q

In Mamba2's letters q is C, k is B, v is x, the rate is Δ and the decay exp(Δ A). The heads of a group share q and k.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf
from seqshard.mixers.recurrent.decay_scan import Chunks, Links
from seqshard.mixers.recurrent.fla import fla_obstacle
from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.simple_gla import simple_gla
from seqshard.mixers.step import Step, Tensors
from seqshard.mixers.store import Store, token_by_token
from seqshard.notices import say_once
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import accumulator_dtype

CHUNK = 64
# A smaller decay changes no sum, and its products would be subnormal numbers, on which a CPU is many times slower.
_LEAST_LOG_DECAY = -50.0


@dataclass(frozen=True)
class StateSpace(Mixer):
    """It takes q and k [tokens, groups, key dim], v [tokens, heads, value dim], and log decay and rate [tokens, heads].

    Plain torch leaves the output in fp32, as the stock models do.
    """

    kind = "state_space"
    axes: ClassVar = {"recurrent": ("head", "value_dim", "key_dim")}
    is_recurrent = True
    token_operands: ClassVar[int] = 5
    """How many of the operands have a row for each token. They come first."""
    window: None = None

    @property
    def extents(self) -> dict[str, Extent]:
        return {}

    def plan(self, layout: Layout) -> Chunks:
        return Chunks(Links(Halo(layout, 0)), CHUNK)

    def forward(self, chunks: Chunks, *operands: Tensor) -> Tensor:
        return self.scan(chunks, None, *operands)[0]

    def prefill(self, chunks: Chunks, route: RouteOf, *operands: Tensor) -> Prefilled:
        # The state belongs to a document's last token, and so travels as a window of one earlier token does.
        send = route(Extent(2))
        output, last = self.scan(chunks, send.rows, *operands)
        assert last is not None
        return output, {"recurrent": [state[0] for state in send(last)]}

    def cache(self, store: Store) -> "StateSpaceCache":
        return StateSpaceCache(self, store)

    def scan(self, chunks: Chunks, after: Tensor | None, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output, and without a tree the states after the local tokens `after`, each of which ends a document."""
        query, key, value, log_decay, rate = operands
        if (obstacle := fla_obstacle(value)) is None:
            return simple_gla(query, key, value, log_decay, rate, chunks.links, after)
        if value.is_cuda:
            say_once(f"The state-space layers run in plain torch, which is slower and takes more memory: {obstacle}")
        with torch.autocast(value.device.type, enabled=False):
            return _torch_scan(chunks, after, *widened(operands))

    def step_(self, states: Tensor, *operands: Tensor) -> Tensor:
        """One token of each of several sequences, whose `states` move on."""
        query, key, value, log_decay, rate = operands
        rows, groups, key_dim = key.shape
        states = states.mul_(log_decay.exp()[..., None, None]).view(rows, groups, -1, key_dim)
        states.addcmul_((value * rate[..., None]).reshape(rows, groups, -1, 1), key[:, :, None])
        return (states @ query[..., None]).view(value.shape)


class StateSpaceCache:
    """A token overwrites its row's state, so every row has its own copy."""

    def __init__(self, mixer: StateSpace, store: Store) -> None:
        self._mixer, self._store = mixer, store

    def state(self) -> Tensors:
        return {"recurrent": self._store.last("recurrent")[0]}

    def decode(self, step: Step, *operands: Tensor) -> Tensor:
        _, key, value, *_ = wide = widened(operands)
        states, count = self._store.own("recurrent", value, *value.shape[1:], key.shape[2]), self._mixer.token_operands
        with torch.autocast(value.device.type, enabled=False):
            return token_by_token(step, lambda *own: self._mixer.step_(states, *own, *wide[count:]), *wide[:count])


def widened(operands: Sequence[Tensor]) -> list[Tensor]:
    return [operand.to(accumulator_dtype(operands[0].dtype)) for operand in operands]


def _torch_scan(chunks: Chunks, after: Tensor | None, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
    """Attention within each chunk, plus what the chunk's first state gives.

    With the tokens last, the heads of a group are rows of one matrix, and no head needs a copy of q or k.
    """
    query, key, value, log_decay, rate = operands
    groups, size, state_shape = key.shape[1], chunks.size, (*value.shape[1:], key.shape[2])
    query, key = (chunks.split(states).transpose(1, 2).contiguous() for states in (query, key))
    # [chunks, groups, heads of each, value dim or 1, size]
    value, log_decay, rate = (
        chunks.split(states).movedim(1, -1).contiguous().unflatten(1, (groups, -1))
        for states in (value, chunks.restarting(log_decay)[..., None], rate[..., None])
    )
    # [..., key, query]. Summing each span by itself, and not subtracting running sums, is exact and allows -inf.
    spans = log_decay.expand(*log_decay.shape[:3], size, size).triu(1).cumsum(-1)
    between, from_start = _Decay.apply(spans), _Decay.apply(log_decay.cumsum(-1))
    to_end = _Decay.apply(F.pad(log_decay[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1))

    offsets = (value * (to_end * rate)).flatten(2, 3) @ key
    states = chunks.first_states(from_start[..., -1].flatten(1), offsets.view(-1, *state_shape))
    of_states = (states.view_as(offsets) @ query.mT).view_as(value)
    scores = between * (key @ query.mT).triu()[:, :, None]
    output = torch.addcmul((value * rate) @ scores, from_start, of_states)
    output = chunks.join(output.flatten(1, 2).movedim(-1, 1).contiguous())
    if after is None:
        return output, None

    numbers, rows = after // size, after % size
    weights = between[numbers, :, :, :, rows] * (torch.arange(size, device=rows.device) <= rows[:, None, None, None])
    written = (value[numbers] * rate[numbers] * weights[:, :, :, None]).flatten(2, 3) @ key[numbers]
    kept = from_start[numbers, :, :, :, rows].flatten(1, 2)[..., None] * states[numbers]
    return output, kept + written.view_as(kept)


class _Decay(torch.autograd.Function):
    """`exp`, and 0 for the smallest. It saves only its result."""

    @staticmethod
    def forward(ctx: Any, log_decay: Tensor) -> Tensor:
        decay = F.threshold(log_decay.clamp(min=_LEAST_LOG_DECAY - 1).exp_(), exp(_LEAST_LOG_DECAY), 0.0, inplace=True)
        ctx.save_for_backward(decay)
        return decay

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * ctx.saved_tensors[0]
