"""The weighted sum of a run's reward functions and reward models."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.errors import RewardError
from seqshard.parallel.roll_call import together
from seqshard.trainer.base import Trainer
from seqshard.trainer.methods.columns import Columns, check_arguments, check_held_out, columns_of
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
        self._mesh = trainer.mesh
        self._weights = torch.tensor(weights or [1.0] * len(rewards), dtype=torch.float64)
        self._functions = [scorer for scorer in self._scorers.values() if isinstance(scorer, RewardFunction)]
        self._training: Any = None
        self._columns: dict[bool, Columns | None] = {}
        """Of the training data under True, and of the held-out data. None until a stream's first prompts have come."""

    def check_data(self, training: Any, held_out: Sequence[Any]) -> None:
        """Refuses a function whose arguments match no column. All ranks read the same records, and so agree.

        The training data is read only if it is new. The last of `held_out` is the one that may be evaluated next.
        """
        sought = [name for function in self._functions for name in function.required]

        def read(dataset: Any) -> Columns | None:
            return columns_of(dataset, sought) if self._functions else Columns(True)

        if training is not None and training is not self._training:
            self._adopt(read(training), is_training=True)
            self._training = training
        for dataset in held_out:
            self._adopt(read(dataset), is_training=False)

    def check_prompts(self, prompts: list[Document], is_training: bool) -> None:
        """Where the data could not be read ahead, its first prompts stand for it. Every rank must make this call."""
        if self._columns[is_training] is None:
            everyone: list[Any] = [None] * self._mesh.world_size
            # Their values may be large, or not for pickling.
            own = [{name: None if value is None else True for name, value in one.fields.items()} for one in prompts]
            dist.all_gather_object(everyone, own if self._mesh.sp_rank == 0 else [])
            self._adopt(Columns.of((fields for some in everyone for fields in some), False), is_training)

    def _adopt(self, columns: Columns | None, is_training: bool) -> None:
        training = self._columns.get(True)
        for function in self._functions:
            if columns is not None and (is_training or True not in self._columns):
                check_arguments(function.name, function.parameters, columns)
            elif columns is not None and training is not None:
                check_held_out(function.name, function.parameters, columns, training)
        self._columns[is_training] = columns

    def __call__(self, forwards: list[list[Response]], is_training: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Each response's reward, and each scorer's values where it gave any. Every rank must make this call."""
        columns = self._columns[is_training]
        assert columns is not None
        scores = [
            scorer(forwards, columns.values) if isinstance(scorer, RewardFunction) else scorer(forwards)
            for scorer in self._scorers.values()
        ]
        table = torch.stack(scores, 1)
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
