"""The user's tools and environments, in TRL's form: what they offer the model, and calls that cannot stop the run.

Sync code runs one call at a time, as in TRL, so it need not be thread-safe. Async tools all run together.
"""

import asyncio
import ctypes
import inspect
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

from transformers.utils import get_json_schema

from seqshard.data.formats.prompts import OfferedTools
from seqshard.errors import RolloutError, first_line, one_line
from seqshard.trainer.methods.reward_loading import import_reward

Function = Callable[..., Any]
_NO_TOOLS = ("reset", "get_reward")
_GRACE_SECONDS = 0.25
_MOST_HANGS = 5
"""A sync tool that hangs so often in a row is given up for the rest of the rollout, as the waits add up."""


class Outcome(NamedTuple):
    kind: Literal["result", "bad call", "raised", "timeout"]
    value: Any
    """The tool's result, or what went wrong."""


@dataclass(eq=False)
class Lease:
    """An environment for one episode. It goes back to its pool once nothing holds this, as rewards may come late."""

    environment: Any
    is_sound: list[bool]


class Toolbox:
    def __init__(self, tools: Any, environment_factory: Any, timeout: float | None = None, errors: str = "end") -> None:
        """Each may be given by its import path. Nothing of the user's is called yet."""
        if not isinstance(tools, list | tuple | None):
            raise ValueError(f"tools is a {type(tools).__name__}. Pass a list of functions or of their import paths.")
        self._tools = [user_function(one, "tool") for one in tools or ()]
        factories = {} if environment_factory is None else environment_factory
        if not isinstance(factories, Mapping):
            factories = {"": factories}
        elif environment_factory is not None and not (factories and all(map(_is_name, factories))):
            raise ValueError("environment_factory is a dict, so its keys must be the environments' names, as text.")
        self._factories = {name: user_function(one, "environment_factory") for name, one in factories.items()}
        self._timeout, self._errors, self._worker = timeout, errors, _Worker()
        # Rollouts that overlap training call from several threads.
        self._turn = threading.RLock()
        self._idle: dict[str, list[Any]] = {name: [] for name in self._factories}
        self.is_async = False
        """Whether any of the user's code is, once it has been described."""

    def describe(self) -> tuple[OfferedTools, list[str]]:
        """With the names of the environments' classes that have `get_reward`. It calls a factory that is no class."""
        own = list(map(_schema, self._tools))
        classes = {name: self._class_of(name) for name in self._factories}
        schemas = {name: own + [_schema(one) for one in _methods(kind).values()] for name, kind in classes.items()}
        for some in (schemas := schemas or {"": own}).values():
            for name, count in Counter(one["function"]["name"] for one in some).items():
                if count > 1:
                    raise ValueError(f"{count} tools are named {name}, so a call could mean either. Rename one.")
        methods = (one for kind in classes.values() for _, one in inspect.getmembers(kind, inspect.isfunction))
        self.is_async = any(map(inspect.iscoroutinefunction, [*self._tools, *methods]))
        judges = (kind.__name__ for kind in classes.values() if hasattr(kind, "get_reward"))
        return OfferedTools(schemas, bool(classes)), list(dict.fromkeys(judges))

    def _class_of(self, name: str) -> type:
        factory = self._factories[name]
        if not isinstance(kind := factory.func if isinstance(factory, partial) else factory, type):
            self._idle[name].append(environment := self._make(name))
            kind = type(environment)
        if not callable(getattr(kind, "reset", None)):
            raise ValueError(
                f"The environment {kind.__name__} has no reset method. Give it one: reset(self, **record)."
            )
        return kind

    def _make(self, name: str) -> Any:
        return self._run("environment_factory", self._factories[name])

    def lease(self, name: str) -> Lease:
        idle = self._idle[name]
        lease = Lease(idle.pop() if idle else self._make(name), [True])
        weakref.finalize(lease, _give_back, idle, lease.environment, lease.is_sound)
        return lease

    def reset(self, lease: Lease, record: dict[str, Any]) -> Any:
        environment = lease.environment
        return self._run(f"{type(environment).__name__}.reset", partial(environment.reset, **record))

    def reward(self, class_name: str) -> Function:
        """A reward function that asks the environments of this class, and gives None for the others."""

        def ask(environments: list[Any]) -> list[Any]:
            return [self._await(one.get_reward) if type(one).__name__ == class_name else None for one in environments]

        ask.__name__ = class_name
        return ask

    def _await(self, function: Function) -> Any:
        """Without a limit. It shares its thread with the tools, as a connection may serve only the one that made it."""
        with self._turn:
            result = function() if self._timeout is None else self._worker.submit(function).result()
        return resolved(result)

    def _run(self, name: str, function: Function) -> Any:
        """For code that the model cannot call, whose failure is the run's."""
        try:
            return self._await(function)
        except (Exception, SystemExit) as error:
            raise RolloutError(f"{name} {raised(error)}. Fix it, or have it catch that.") from error

    def ends_episode(self, outcome: Outcome) -> bool:
        """TRL shows the model every error. After a timeout, the call may still be at work."""
        return outcome.kind == "timeout" or (outcome.kind == "raised" and self._errors == "end")

    def call(self, turns: Sequence[tuple[Lease | None, list[Any]]], hangs: Counter[str]) -> list[list[Outcome]]:
        """Each episode's calls of one turn, up to a sync one that ends it. `hangs` is kept for a rollout."""
        begun: list[list[Outcome | _Pending]] = []
        for lease, calls in turns:
            tools = {tool.__name__: tool for tool in self._tools}
            tools |= (
                {name: getattr(lease.environment, name) for name in _methods(type(lease.environment))} if lease else {}
            )
            begun.append([])
            for call in calls:
                begun[-1].append(last := self._begin(tools, hangs, **call["function"]))
                if isinstance(last, Outcome) and self.ends_episode(last):
                    break
        outcomes = [[one if isinstance(one, Outcome) else one.outcome() for one in some] for some in begun]
        for (lease, _), some in zip(turns, outcomes, strict=True):
            if lease and any(one.kind == "timeout" for one in some):
                lease.is_sound[0] = False  # the call may still be changing it
        return outcomes

    def _begin(
        self, tools: dict[str, Function], hangs: Counter[str], name: str, arguments: Any
    ) -> "Outcome | _Pending":
        if name not in tools:
            return Outcome("bad call", f"Tool {name} not found.")
        try:
            inspect.signature(tools[name]).bind(**arguments)
        except TypeError as error:
            return Outcome("bad call", f"{name}() {error}" if isinstance(arguments, dict) else "arguments is no object")
        job = partial(tools[name], **arguments)
        if inspect.iscoroutinefunction(tools[name]):
            return _Pending(asyncio.run_coroutine_threadsafe(_guarded(job), _loop()), self._timeout, is_async=True)
        if hangs[name] >= _MOST_HANGS:
            return Outcome("timeout", TimeoutError(f"no result {_MOST_HANGS} times in a row"))
        outcome = self._call_sync(job)
        hangs[name] = hangs[name] + 1 if outcome.kind == "timeout" else 0
        if inspect.iscoroutine(outcome.value):  # an async tool under a decorator
            future = asyncio.run_coroutine_threadsafe(_guarded(lambda: outcome.value), _loop())
            return _Pending(future, self._timeout, is_async=True)
        return outcome

    def _call_sync(self, job: Function) -> Outcome:
        with self._turn:
            if self._timeout is None:
                _settle(future := Future[Any](), job, (Exception, SystemExit))
            else:
                future = self._worker.submit(job)
            outcome = _Pending(future, self._timeout).outcome()
            if outcome.kind == "timeout" and not self._worker.interrupt():
                self._worker = _Worker()
        return outcome


class _Pending:
    def __init__(self, future: "Future[Any]", seconds: float | None, is_async: bool = False) -> None:
        self._future, self._seconds, self._start = future, seconds, time.monotonic()
        self._loop = _loop() if is_async else None

    def outcome(self) -> Outcome:
        left = None if self._seconds is None else max(self._start + self._seconds - time.monotonic(), 0)
        if not wait([self._future], left).done:
            self._future.cancel()
            if (
                self._loop is _loop()
                and not wait([asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _loop())], _GRACE_SECONDS).done
            ):
                _loop.cache_clear()  # a tool blocks it, and would block all later ones
            return Outcome("timeout", TimeoutError(f"no result within {self._seconds:g} seconds"))
        error = self._future.exception()
        return Outcome("result", self._future.result()) if error is None else Outcome("raised", error)


class _Worker:
    """A thread that can be left to a call that hangs. Python would wait at exit for a `ThreadPoolExecutor`'s."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Function] | None] = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=[self._jobs], name="seqshard tools", daemon=True)
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Function) -> "Future[Any]":
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((future := Future[Any](), job))
        return future

    def interrupt(self) -> bool:
        """Whether it is free again. A loop in Python ends, which would slow training down. A wait does not."""
        thread = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        return bool(wait([self.submit(int)], _GRACE_SECONDS).done)


def _work(jobs: "SimpleQueue[tuple[Future[Any], Function] | None]") -> None:
    while item := jobs.get():
        _settle(*item, (BaseException,))
        del item


def _settle(future: "Future[Any]", job: Function, caught: tuple[type[BaseException], ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except caught as error:
            future.set_exception(error)


async def _guarded(job: Function) -> Any:
    """A tool's `sys.exit` would end the loop, and its own cancellation would pass for ours."""
    try:
        return await job()
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(repr(error)) from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a tool's clients and semaphores stay bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="seqshard async tools", daemon=True).start()
    return loop


def resolved(result: Any) -> Any:
    """What a function that may be async has returned."""
    return asyncio.run_coroutine_threadsafe(result, _loop()).result() if inspect.iscoroutine(result) else result


def raised(error: BaseException) -> str:
    """The words after the name of the user's function."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename != __file__]
    where = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return one_line(f"raised {type(error).__name__}: {str(error).rstrip('.')}{where}")


def _give_back(idle: list[Any], environment: Any, is_sound: list[bool]) -> None:
    idle += [environment] if is_sound[0] else []


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and bool(key)


def user_function(given: Any, what: str) -> Function:
    if not callable(function := import_reward(given, what) if isinstance(given, str) else given):
        raise ValueError(f"A {type(given).__name__} was given as {what}. Pass a function, a class or an import path.")
    return function


def _methods(kind: type) -> dict[str, Function]:
    members = inspect.getmembers(kind, inspect.isfunction)
    return {name: one for name, one in members if not name.startswith("_") and name not in _NO_TOOLS}


def _schema(tool: Function) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(
            f"The tool {getattr(tool, '__qualname__', tool)} cannot be described to the model ({first_line(error)}). "
            "A tool is a function with type hints and a docstring with Args. In an environment, start the name of a "
            "method that is no tool with _."
        ) from None
