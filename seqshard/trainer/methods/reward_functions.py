"""Users' reward functions: finding them, calling them as TRL does, and checking what they give."""

import asyncio
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterable
from copy import deepcopy
from functools import cache
from importlib import import_module
from numbers import Real
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from seqshard.errors import RewardError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.roll_call import together
from seqshard.trainer.methods.columns import required_columns
from seqshard.trainer.methods.sampling import Response, shortened

# Its square must still fit in fp32.
_LARGEST = 1e18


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

    def __call__(self, forwards: list[list[Response]], columns: Iterable[str]) -> Tensor:
        """`columns` are the dataset's, which these prompts need not all have."""
        responses = [response for forward in forwards for response in forward]
        values = torch.zeros(len(responses), dtype=torch.float64, device=self._mesh.device)
        with together(RewardError):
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
                f"The reward function {self.name} gave {shortened(results)} for {len(responses)} responses. "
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
                f"The reward function {self.name} gave {shortened(value)} for {response}. "
                "Return a finite number, or None where only other rewards apply."
            )
        if float(value) > 0 and self.required and response.prompt.fields.keys().isdisjoint(self.required):
            raise RewardError(
                f"The reward function {self.name} gave {shortened(value)} for {response}, although that prompt has no "
                f"{' or '.join(self.required)} to judge it by. Give it that column, or return None for such prompts. "
                f"If they are meant to be rewarded, write {self.required[0]}=None in the function's arguments."
            )
        return float(value)
