"""Call a reward function as TRL or verl would, and check what it gives. Its signature tells which."""

import asyncio
import inspect
import math
import signal
import threading
import traceback
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from numbers import Real
from typing import Any

from transformers import PreTrainedModel, TrainerState

from seqshard.errors import RewardError
from seqshard.trainer.methods.columns import GIVEN, HOOKS, Columns, check_arguments, check_held_out, required_columns
from seqshard.trainer.methods.responses import Response, quoted
from seqshard.trainer.methods.reward_loading import import_reward
from seqshard.trainer.methods.tools import resolved

# Its square must still fit in fp32.
_LARGEST = 1e18
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_PLACES = {"data_source": "data_source", "ground_truth": "reward_model.ground_truth"}


@dataclass
class Scores:
    """What one function has said of some responses."""

    values: list[float] = field(default_factory=list)
    """NaN stands for None, by which a function says that it does not apply."""
    details: list[dict[str, Any]] = field(default_factory=list)
    """For each response, the further keys of a dict result."""
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))


def reward_function(reward: Any, joins_tools: bool = False) -> "RewardFunction":
    is_model = isinstance(reward, PreTrainedModel) or hasattr(reward, "peft_config")
    if is_model or not (callable(reward) or isinstance(reward, str)):
        raise ValueError(
            f"A reward is a {type(reward).__name__}. Pass a function, its import path, or a reward model with its "
            "own tokenizer, as (model, tokenizer)."
        )
    function = import_reward(reward) if isinstance(reward, str) else reward
    names = inspect.signature(function).parameters.keys()
    is_verls = names & {"solution_str", "solution_strs"} and names.isdisjoint(GIVEN)
    return VerlFunction(function) if is_verls else RewardFunction(function, joins_tools)


class RewardFunction:
    """In TRL's form. It runs on an SP group's first rank alone, so it may be slow, random or have side effects."""

    def __init__(self, function: Callable[..., Any], joins_tools: bool = False) -> None:
        """With `joins_tools` it is awaited on the async tools' event loop, as in TRL: it may share their clients."""
        self._joins_tools = joins_tools
        self._function, self._parameters = function, dict(inspect.signature(function).parameters)
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in self._parameters.values())
        self.name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.required = required_columns(self._parameters)

    def check(self, data: Columns, training: Columns | None, extras: Collection[str] | None) -> None:
        """Of training data, or of held-out data beside `training`. `extras` are as in `Rewards`."""
        if extras is None:
            return
        parameters = {name: one for name, one in self._parameters.items() if name not in extras}
        if training is None:
            check_arguments(self.name, parameters, data)
        else:
            check_held_out(self.name, parameters, data, training)

    def check_extras(self, responses: list[Response], columns: Collection[str]) -> None:
        """Where the responses may bring any column, only they show whether an argument is missing."""
        known = dict.fromkeys([*columns, *(name for one in responses for name in _columns(one) if name != "prompt")])
        if missing := [name for name in self.required if name not in known]:
            raise RewardError(
                f"The reward function {self.name} takes {missing[0]}, which is no column of the data and no field of "
                f"what rollout_func returned. Those are: {', '.join(known) or 'none'}. Rename the argument, or write "
                f"{missing[0]}=None if only some rollouts have it."
            )

    def __call__(self, responses: list[Response], columns: Collection[str], state: TrainerState) -> Scores:
        """`columns` are the dataset's, which these prompts need not all have."""
        scores = Scores()
        hooks = dict(zip(HOOKS, (state, scores.log_extra, scores.log_metric), strict=True))
        results = self._results(responses, columns, hooks)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(responses):
            raise RewardError(
                f"The reward function {self.name} gave {quoted(results)} for {len(responses)} responses. "
                "Return a list with a number for each."
            )
        for column, values in scores.columns.items():
            if len(values) != len(responses):
                raise RewardError(
                    f"The reward function {self.name} gave log_extra {len(values)} values of {column} for "
                    f"{len(responses)} responses. Give it one for each."
                )
        for result, response in zip(results, responses, strict=True):
            value, details = self._split(result, response)
            scores.values.append(self._number(value, response))
            scores.details.append(details)
        return scores

    def _results(self, responses: list[Response], columns: Collection[str], hooks: dict[str, Any]) -> Any:
        rows = list(map(_columns, responses))
        keys = dict.fromkeys([*columns, *self.required, *(key for row in rows for key in row if key != "prompt")])
        arguments = {key: [row.get(key) for row in rows] for key in keys} | {
            "prompts": [deepcopy(one.prompt.fields["prompt"]) for one in responses],
            "completions": [one.completion() for one in responses],
            "completion_ids": [list(one.tokens) for one in responses],
        }
        arguments |= {name: hook for name, hook in hooks.items() if name not in arguments}
        return self._call([self._taken(arguments)])[0]

    def _taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: one for name, one in arguments.items() if self._takes_any or name in self._parameters}

    def _call(self, calls: list[dict[str, Any]]) -> list[Any]:
        """Async calls run concurrently."""
        try:
            with _without_stray_alarm():
                results = [self._function(**arguments) for arguments in calls]
                return _awaited(results, self._joins_tools) if any(map(inspect.iscoroutine, results)) else results
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a checker's timeout is often no Exception, so that sympy cannot swallow it
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if place.filename == __file__ else f", at {place.filename}:{place.lineno}"
            given = f" Its arguments were: {', '.join(calls[0])}." if isinstance(error, KeyError) else ""
            remedy = "Fix it, or have it catch that and give a low reward."
            if isinstance(error, TypeError) and "solution_str" not in self._parameters and "solution_str" in str(error):
                remedy = "verl's form is known by that argument, so have its decorator use functools.wraps."
            raise RewardError(
                f"The reward function {self.name} raised {type(error).__name__}: {error}{where}.{given} {remedy}"
            ) from error

    def _split(self, result: Any, response: Response) -> tuple[Any, dict[str, Any]]:
        """The reward, and what is only to be logged."""
        return result, {}

    def _number(self, value: Any, response: Response) -> float:
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None:
            return math.nan
        if not isinstance(value, Real) or not abs(float(value)) <= _LARGEST:
            raise RewardError(
                f"The reward function {self.name} gave {quoted(value)} for {response}. "
                "Return a finite number, or None where only other rewards apply."
            )
        if float(value) > 0 and self.required and _columns(response).keys().isdisjoint(self.required):
            raise RewardError(
                f"The reward function {self.name} gave {quoted(value)} for {response}, although that prompt has no "
                f"{' or '.join(self.required)} to judge it by. Give it that column, or return None for such prompts. "
                f"If they are meant to be rewarded, write {self.required[0]}=None in the function's arguments."
            )
        return float(value)


class VerlFunction(RewardFunction):
    """verl's `compute_score` for one response, or with plural names for all.

    An argument with a default is a setting there, such as `score=1.0`, so no column takes its place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._is_batched = "solution_strs" in self._parameters
        self._names = {name: name + "s" * self._is_batched for name in _VERL_ARGUMENTS}
        self._needed = [name for name in _VERL_PLACES if self._names[name] in self.required]
        self.required = [name for name in self.required if name not in self._names.values()]

    def check(self, data: Columns, training: Columns | None, extras: Collection[str] | None) -> None:
        if extras is None or not data.records:
            return
        for name in self._needed:
            if data.values.keys().isdisjoint([name, _VERL_PLACES[name].partition(".")[0]]):
                raise self._lacking(name, f"the {'' if training is None else 'held-out '}prompts have", str(data))
        parameters = {name: self._parameters[name] for name in self.required if name not in extras}
        if training is None:
            check_arguments(self.name, parameters, data)

    def _lacking(self, name: str, subject: str, columns: str) -> RewardError:
        place, argument = _VERL_PLACES[name], self._names[name]
        return RewardError(
            f"The reward function {self.name} takes {argument}, but {subject} no {place}. The columns are: {columns}. "
            f"Add that, as verl's data has it, or rename a column to {name}."
        )

    def _results(self, responses: list[Response], columns: Collection[str], hooks: dict[str, Any]) -> Any:
        rows = list(map(self._arguments, responses))
        named = {name: hook for name, hook in hooks.items() if name in self._parameters}
        if not self._is_batched:
            return self._call([named | row for row in rows])
        return self._call([named | {name: [row[name] for row in rows] for name in rows[0]}])[0]

    def _arguments(self, response: Response) -> dict[str, Any]:
        """Copies, as functions write into them and a group's responses have one prompt."""
        columns = _columns(response)
        found = {name: columns[name] for name in ("data_source", "ground_truth") if name in columns}
        if isinstance(settings := columns.get("reward_model"), Mapping) and "ground_truth" in settings:
            found["ground_truth"] = settings["ground_truth"]
        if missing := [name for name in self._needed if name not in found]:
            raise self._lacking(missing[0], f"the prompt {quoted(columns['prompt'])} has", ", ".join(columns))
        info = deepcopy(columns.get("extra_info"))
        if info is None or isinstance(info, Mapping):
            # verl counts the prompt, and each stretch of sampled or inserted tokens.
            turns = 1 + len(list(groupby(response.env_mask or [1])))
            info = {**(info or {}), **response.extras, "num_turns": turns, "rollout_reward_scores": {}}
        given = dict.fromkeys(_VERL_PLACES) | deepcopy(found) | {"solution_str": response.text, "extra_info": info}
        own = self._taken({self._names[name]: value for name, value in given.items()})
        return own | {name: columns.get(name) for name in self.required}

    def _split(self, result: Any, response: Response) -> tuple[Any, dict[str, Any]]:
        if not isinstance(result, Mapping):
            return result, {}
        if "score" not in result:
            raise RewardError(
                f'The reward function {self.name} gave {quoted(result)} for {response}. Put the reward under "score".'
            )
        return result["score"], {str(key): value for key, value in result.items() if key != "score"}


def _columns(response: Response) -> dict[str, Any]:
    return response.prompt.fields | response.extras


@contextmanager
def _without_stray_alarm() -> Iterator[None]:
    """A checker that returns or raises before it cancels its alarm would have that go off during training."""
    was_set = any(signal.getitimer(signal.ITIMER_REAL))
    try:
        yield
    finally:
        if not was_set:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _awaited(results: list[Any], joins_tools: bool) -> list[Any]:
    """All end before an error is raised, so that none is left running."""
    errors: list[BaseException] = []

    async def settled(result: Any) -> Any:
        try:
            return await result if inspect.iscoroutine(result) else result
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a SystemExit would stop the loop
            errors.append(error)

    async def gathered() -> list[Any]:
        return await asyncio.gather(*map(settled, results))

    values: list[Any] = (resolved if joins_tools else _event_loop().run)(gathered())
    if errors:
        raise errors[0]
    return values


class _EventLoop:
    """A call runs it on the caller's thread, as only the main one can set a signal's handler.

    Between calls a thread of its own runs it, so that a client's connections stay alive.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._to_background()

    def _to_background(self) -> None:
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if _has_running_loop():  # a notebook's, beside which a thread can run no other
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()
            self._to_background()


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


@cache
def _event_loop() -> _EventLoop:
    """One for all calls, as a function's semaphores and clients stay bound to it."""
    return _EventLoop()
