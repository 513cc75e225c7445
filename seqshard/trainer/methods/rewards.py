"""The weighted sum of a run's reward functions and reward models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import RewardError
from seqshard.parallel.roll_call import together
from seqshard.trainer.base import Trainer
from seqshard.trainer.methods.reward_functions import RewardFunction
from seqshard.trainer.methods.reward_models import RewardModel
from seqshard.trainer.methods.sampling import Response


class Rewards:
    """Each reward is a function, its import path, or a reward model and its tokenizer."""

    def __init__(self, rewards: Any, weights: Sequence[float] | None, trainer: Trainer) -> None:
        self._scorers: dict[str, RewardFunction | RewardModel] = {}
        for reward in rewards:
            scorer = RewardModel(reward, trainer) if _is_model(reward) else RewardFunction(reward, trainer.mesh)
            name = scorer.name if scorer.name not in self._scorers else f"{scorer.name}_{len(self._scorers) + 1}"
            self._scorers[name] = scorer
        self._weights = torch.tensor(weights or [1.0] * len(rewards), dtype=torch.float64)

    def __call__(self, forwards: list[list[Response]]) -> tuple[Tensor, dict[str, Tensor]]:
        """Each response's reward, and each scorer's values where it gave any. Every rank must make this call."""
        table = torch.stack([scorer(forwards) for scorer in self._scorers.values()], 1)
        with together(RewardError):
            for row in table.isnan().all(1).nonzero()[:1, 0].tolist():
                response = [response for forward in forwards for response in forward][row]
                raise RewardError(f"Every reward function gave None for {response}. Have one of them give a number.")
        named = {name: column[~column.isnan()] for name, column in zip(self._scorers, table.T, strict=True)}
        return table.nan_to_num(0) @ self._weights, named


def as_list(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) and not _is_model(rewards) else [rewards]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and isinstance(reward[0], nn.Module)
