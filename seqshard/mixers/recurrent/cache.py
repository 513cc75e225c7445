"""Gated DeltaNet's state for decoding. Each step overwrites it, so every sample has its own copy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.base import DELTA_NET, LayerState, tokens_kept
from seqshard.mixers.recurrent.delta_rule import delta_rule_step_
from seqshard.parallel.precision import accumulator_dtype


class RecurrentCache:
    """One layer's. Each row feeds one token in a step."""

    def __init__(self, starts: list[LayerState | None], window: int) -> None:
        """`starts` has each row's prompt's state, or None for a prompt of one token."""
        self._starts, self._window = starts, window
        self._tensors: dict[str, Tensor] = {}

    def keep(self, rows: Tensor, prompts: list[list[int]]) -> None:
        self._tensors = {name: tensor[rows] for name, tensor in self._tensors.items()}

    def state(self, fed: int) -> LayerState:
        """Of a lone row without a prompt."""
        inputs = self._tensors["convolution"][0]
        inputs = inputs[len(inputs) - tokens_kept(fed, self._window) :]
        return LayerState(DELTA_NET, self._window, {"convolution": inputs, "recurrent": self._tensors["recurrent"][0]})

    def convolve(self, states: Tensor, weight: Tensor) -> Tensor:
        earlier = self._of_rows("convolution", states, self._window - 1, states.shape[1])
        inputs = torch.cat([earlier, states[:, None]], 1)
        self._tensors["convolution"] = inputs[:, 1:]
        with torch.autocast(states.device.type, enabled=False):
            return F.silu((inputs.to(accumulator_dtype(states.dtype)) * weight.T).sum(1).to(states.dtype))

    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
        like = value[:0].to(accumulator_dtype(value.dtype))
        state = self._of_rows("recurrent", like, value.shape[1], key.shape[2], value.shape[2])
        self._starts = []
        return delta_rule_step_(state, query, key, value, log_decay, rate)

    def _of_rows(self, name: str, like: Tensor, *shape: int) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = like.new_zeros(len(self._starts), *shape)
            for target, start in zip(self._tensors[name], self._starts, strict=True):
                if start is not None:
                    # A short prompt fills only the end of the convolution's inputs.
                    target[len(target) - len(start.tensors[name]) :] = start.tensors[name]
        return self._tensors[name]
