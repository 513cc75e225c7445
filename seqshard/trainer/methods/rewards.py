"""A response's reward: the weighted sum of what the run's reward functions and reward models give it.

A function is called as TRL calls it, and what it gives is checked. A reward model is a classifier with one label.
"""

import asyncio
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable, Sequence
from copy import deepcopy
from functools import cache
from importlib import import_module
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.data.document import Document
from seqshard.data.packing import collate_rows
from seqshard.errors import BatchError, RewardError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import BatchSync, from_all_ranks, raise_on_all_ranks
from seqshard.patches.batch import CountedBatch, count_batch, vision_of
from seqshard.patches.prefixes import shares_prefixes
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import patch_of
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.methods.batching import Batching, in_forwards
from seqshard.trainer.methods.columns import Columns, check_arguments, check_held_out, columns_of, required_columns
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.methods.responses import Response, quoted
from seqshard.trainer.methods.reward_inputs import RewardInputs
from seqshard.trainer.trainer import Trainer

# Its square must still fit in fp32.
_LARGEST = 1e18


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
            # Their values may be large, or not for pickling.
            own = [{name: None if value is None else True for name, value in one.fields.items()} for one in prompts]
            everyone = from_all_ranks(own if self._mesh.sp_rank == 0 else [])
            self._adopt(Columns.of((fields for some in everyone for fields in some), False), is_training)

    def _adopt(self, columns: Columns | None, is_training: bool) -> None:
        training = self._columns.get(True)
        for function in self._functions:
            if columns is not None and (is_training or True not in self._columns):
                check_arguments(function.name, function.parameters, columns)
            elif columns is not None and training is not None:
                check_held_out(function.name, function.parameters, columns, training)
        self._columns[is_training] = columns

    def __call__(
        self, responses: list[Response], batching: Batching, is_training: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each response's reward, and each scorer's values where it gave any. Every rank must make this call."""
        columns = self._columns[is_training]
        assert columns is not None
        scores = [
            scorer(responses, columns.values) if isinstance(scorer, RewardFunction) else scorer(responses, batching)
            for scorer in self._scorers.values()
        ]
        table = torch.stack(scores, 1)
        with raise_on_all_ranks(RewardError):
            for row in table.isnan().all(1).nonzero()[:1, 0].tolist():
                response = responses[row]
                raise RewardError(f"Every reward function gave None for {response}. Have one of them give a number.")
        named = {name: column[~column.isnan()] for name, column in zip(self._scorers, table.T, strict=True)}
        return table.nan_to_num(0) @ self._weights, named


def as_list(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) and not _is_model(rewards) else [rewards]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and isinstance(reward[0], nn.Module)


class RewardFunction:
    """Runs on an SP group's first rank alone, so it may be slow, random or have side effects."""

    def __init__(self, reward: Any, mesh: Mesh) -> None:
        is_model = isinstance(reward, PreTrainedModel) or hasattr(reward, "peft_config")
        if is_model or not (callable(reward) or isinstance(reward, str)):
            raise ValueError(
                f"A reward is a {type(reward).__name__}. Pass a function, its import path, or a reward model with its "
                "own tokenizer, as (model, tokenizer)."
            )
        self._function, self._mesh = import_reward(reward) if isinstance(reward, str) else reward, mesh
        self.parameters = inspect.signature(self._function).parameters
        self.required = required_columns(self.parameters)
        self.name = getattr(getattr(self._function, "func", self._function), "__name__", type(self._function).__name__)

    def __call__(self, responses: list[Response], columns: Iterable[str]) -> Tensor:
        """`columns` are the dataset's, which these prompts need not all have."""
        values = torch.zeros(len(responses), dtype=torch.float64, device=self._mesh.device)
        with raise_on_all_ranks(RewardError):
            if responses and self._mesh.sp_rank == 0:
                values.copy_(torch.tensor(self._score(responses, columns), dtype=torch.float64))
        if responses and self._mesh.sp_size > 1:
            dist.broadcast(values, group=self._mesh.sp_group, group_src=0)
        return values.cpu()

    def _score(self, responses: list[Response], columns: Iterable[str]) -> list[float]:
        arguments = self._arguments(responses, columns)
        try:
            results = self._function(**arguments)
            results = _awaited(results) if inspect.iscoroutine(results) else results
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if place.filename == __file__ else f", at {place.filename}:{place.lineno}"
            given = f" Its arguments were: {', '.join(arguments)}." if isinstance(error, KeyError) else ""
            raise RewardError(
                f"The reward function {self.name} raised {type(error).__name__}: {error}{where}.{given} Fix it, or "
                "have it catch that and give a low reward."
            ) from error
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(responses):
            raise RewardError(
                f"The reward function {self.name} gave {quoted(results)} for {len(responses)} responses. "
                "Return a list with a number for each."
            )
        return [self._number(*pair) for pair in zip(results, responses, strict=True)]

    def _arguments(self, responses: list[Response], columns: Iterable[str]) -> dict[str, list[Any]]:
        """As TRL gives them, less those that the function does not take."""
        own = (key for one in responses for key in one.prompt.fields if key != "prompt")
        keys = dict.fromkeys([*columns, *self.required, *own])
        arguments = {key: [one.prompt.fields.get(key) for one in responses] for key in keys} | {
            "prompts": [deepcopy(one.prompt.fields["prompt"]) for one in responses],
            "completions": [one.completion() for one in responses],
            "completion_ids": [list(one.tokens) for one in responses],
        }
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())
        return {name: values for name, values in arguments.items() if takes_any or name in self.parameters}

    def _number(self, value: Any, response: Response) -> float:
        """NaN stands for None, by which a function says that it does not apply."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None:
            return math.nan
        if not isinstance(value, Real) or not abs(float(value)) <= _LARGEST:
            raise RewardError(
                f"The reward function {self.name} gave {quoted(value)} for {response}. "
                "Return a finite number, or None where only other rewards apply."
            )
        if float(value) > 0 and self.required and response.prompt.fields.keys().isdisjoint(self.required):
            raise RewardError(
                f"The reward function {self.name} gave {quoted(value)} for {response}, although that prompt has no "
                f"{' or '.join(self.required)} to judge it by. Give it that column, or return None for such prompts. "
                f"If they are meant to be rewarded, write {self.required[0]}=None in the function's arguments."
            )
        return float(value)


def import_reward(path: str) -> Callable[..., Any]:
    """`package.module:function`, or with a dot for the colon. The working folder is searched last."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"The reward {path!r} is no import path. Write module:function, as in my_rewards:accuracy.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = attrgetter(name)(import_module(module))
    except Exception as error:
        raise ValueError(
            f"The reward {path} cannot be imported ({type(error).__name__}: {error}). Name a function in a module "
            "that is installed or lies in the working folder."
        ) from error
    if not callable(function):
        raise ValueError(f"The reward {path} is a {type(function).__name__}. Name a function.")
    return function


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a function's semaphores and clients stay bound to it. A notebook has its own running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop()).result()


class RewardModel:
    """Reads each prompt and response through its own tokenizer and chat template, sharded as the policy is."""

    name = "model"

    def __init__(self, reward: tuple[nn.Module, Any], trainer: Trainer) -> None:
        model, tokenizer = reward
        check_one_score(model)
        self._model, self._device = FrozenModel(model, trainer), trainer.mesh.device
        inner = transformers_model(self._model.model)
        placeholders = vision.placeholders if (vision := vision_of(inner)) else []
        self._document = RewardInputs(getattr(tokenizer, "tokenizer", tokenizer), placeholders)

    def __call__(self, responses: list[Response], batching: Batching) -> Tensor:
        """Its forwards are cut by its own tokens, which need not be the policy's."""
        with raise_on_all_ranks(RewardError):
            documents = list(map(self._document, responses))
        sizes = batching.sizes(documents, shares_prefixes(transformers_model(self._model.model)))
        forwards = in_forwards(documents, sizes, max(from_all_ranks(len(sizes))))
        batches = [collate_rows([some]) if some else empty_batch() for some in forwards]
        counted, scores = self._check(batches), [torch.zeros(0, dtype=torch.float64)]
        for batch in batches:
            inputs = {name: values.to(self._device) for name, values in classifier_inputs(batch).items()}
            scores.append(self._model(inputs).logits[:, 0].to("cpu", torch.float64))
        del counted  # held until here, so that the forwards need not parse their batches again
        with raise_on_all_ranks(RewardError):
            if not torch.cat(scores).isfinite().all():
                raise RewardError("A reward model gave a score that is not finite. Check its weights and their dtype.")
        return torch.cat(scores)

    def _check(self, batches: list[dict[str, Tensor]]) -> list[CountedBatch]:
        """On all ranks at once. A classifier's forward would raise only within one SP group."""
        inner = transformers_model(self._model.model)
        patch = patch_of(inner)
        try:
            with BatchSync(patch.mesh, all_replicas=True) as sync:
                return [count_batch(inner, classifier_inputs(one), sync) for one in batches]
        except BatchError as error:
            raise RewardError(f"A reward model cannot read a prompt with its response. {error}") from None


def check_one_score(model: nn.Module) -> None:
    inner = transformers_model(model)
    if not is_classifier(inner) or inner.config.num_labels != 1:
        raise ValueError(
            f"This {type(inner).__name__} does not give one score for a sequence, as a reward model must. Load it with "
            "AutoModelForSequenceClassification and num_labels=1."
        )


def classifier_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in batch.items() if name not in ("labels", ROUTER_FLAG)}
