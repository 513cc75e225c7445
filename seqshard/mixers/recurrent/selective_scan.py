"""The first Mamba's selective scan: Mamba2's recurrence, but every entry of a state has a decay of its own.

No matmul computes that. So each column of the state is scanned by itself, and again in backward, and no rank holds a
tensor of tokens × channels × key dim.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqshard.mixers.recurrent.decay_scan import Chunks, accumulate
from seqshard.mixers.recurrent.state_space import StateSpace, widened
from seqshard.notices import say_once

_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@dataclass(frozen=True)
class SelectiveScan(StateSpace):
    """It takes q and k [tokens, heads, key dim], v and the rate [tokens, heads, value dim], and then A.

    A is [heads, value dim, key dim], as a state is, and the decay is exp(rate · A).
    """

    kind = "selective_scan"
    token_operands = 4

    def scan(self, chunks: Chunks, after: Tensor | None, *operands: Tensor) -> tuple[Tensor, Tensor | None]:
        if operands[0].is_cuda:
            say_once("Mamba's selective scan runs in plain torch, which is much slower than mamba-ssm's kernel.")
        query, key, value, rate, speeds = widened(operands)
        # Added to a log decay, so that a document's start forgets all.
        restarts = chunks.restarting(rate.new_zeros(len(rate), 1, 1))
        # [size, chunks, heads, dim]
        query, key, written, rate, restarts = (
            chunks.split(states).transpose(0, 1).contiguous() for states in (query, key, value * rate, rate, restarts)
        )
        columns = list(zip(key.unbind(3), speeds.unbind(2), strict=True))
        shared = written, rate, restarts
        offsets = torch.stack([_recomputed(_last_state, *shared, *column) for column in columns], 3)
        decays = (rate.sum(0)[..., None] * speeds + restarts.sum(0)[..., None]).exp()
        first = chunks.first_states(decays.flatten(1), offsets.flatten(1)[..., None]).view_as(offsets)

        output, last = torch.zeros_like(written), []
        for reads, start, column in zip(query.unbind(3), first.unbind(3), columns, strict=True):
            if after is None:
                output = output + _recomputed(_output, reads, start, *shared, *column)
            else:
                states = _states(start, *shared, *column)
                output.addcmul_(states, reads[..., None])
                last.append(states[after % chunks.size, after // chunks.size])
        return chunks.join(output.transpose(0, 1)), None if after is None else torch.stack(last, 3)

    def step_(self, states: Tensor, *operands: Tensor) -> Tensor:
        query, key, value, rate, speeds = operands
        states.mul_((rate[..., None] * speeds).exp()).addcmul_((value * rate)[..., None], key[:, :, None])
        return (states @ query[..., None]).squeeze(3)


def _states(first: Tensor, written: Tensor, rate: Tensor, restarts: Tensor, key: Tensor, speeds: Tensor) -> Tensor:
    """One column of the state after each token, from that before each chunk."""
    decays, offsets = torch.addcmul(restarts, rate, speeds).exp(), written * key[..., None]
    offsets[0] += decays[0] * first
    return accumulate(decays[..., None], offsets[..., None]).squeeze(-1)


def _last_state(written: Tensor, *others: Tensor) -> Tensor:
    return _states(torch.zeros_like(written[0]), written, *others)[-1].clone()


def _output(query: Tensor, *others: Tensor) -> Tensor:
    return _states(*others) * query[..., None]
