"""Find a reward function by the name that a recipe or a script gives it."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from inspect import signature
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from seqshard.data.digests import digest_of

_VERLS_DEFAULT = "compute_score"


def import_reward(path: str, what: str = "reward") -> Callable[..., Any]:
    """`package.module:function`, or with a dot for the colon, or as in verl `folder/file.py:function`.

    The working folder is searched last. `what` is an error's word for it, as tools are found in the same way.
    """
    source, name = _split(path)
    if not all(part.isidentifier() for part in (name if isinstance(source, Path) else f"{source}.{name}").split(".")):
        raise ValueError(
            f"The {what} {path!r} is no import path. Write module:function, as in my_rewards:accuracy, or "
            "file:function, as in rewards/math.py:compute_score."
        )
    if isinstance(source, Path) and not source.is_file():
        raise ValueError(f"The {what} {path} names a file, but there is no {source.absolute()}. Correct the path.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = attrgetter(name)(_import_file(source) if isinstance(source, Path) else import_module(source))
    except Exception as error:
        where = "that file" if isinstance(source, Path) else "a module that is installed or lies in the working folder"
        raise ValueError(
            f"The {what} {path} cannot be imported ({type(error).__name__}: {error}). Name a function in {where}."
        ) from error
    if not callable(function):
        raise ValueError(f"The {what} {path} is a {type(function).__name__}. Name a function.")
    return function


def with_settings(functions: Sequence[Callable[..., Any]], settings: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """Each function gets those that it takes."""
    taken = [{name: value for name, value in settings.items() if _takes(one, name)} for one in functions]
    if unused := [name for name in settings if not any(name in own for own in taken)]:
        raise ValueError(f"No reward function takes {unused[0]}. Correct the name, or remove it.")
    return [partial(one, **own) if own else one for one, own in zip(functions, taken, strict=True)]


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = signature(function).parameters
    return name in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def reward_files(path: str) -> list[Path]:
    """Where it may be imported from. It is not imported, so none of its code runs."""
    if isinstance(source := _split(path)[0], Path):
        return [source]
    stems = (Path(root, *source.split(".")) for root in (*sys.path, "."))
    return [Path(f"{stem}{ending}") for stem in stems for ending in (".py", "/__init__.py")]


def _split(path: str) -> tuple[Path | str, str]:
    """A file or a module, and the name in it."""
    if path.endswith(".py"):
        path += f":{_VERLS_DEFAULT}"
    source, _, name = path.rpartition(":" if ":" in path else ".")
    return Path(os.path.expanduser(source.removeprefix("file://"))) if source.endswith(".py") else source, name


def _import_file(file: Path) -> ModuleType:
    """Not under the file's own name, since a math.py would then hide Python's."""
    if (name := f"seqshard_reward_{digest_of(ascii(file.resolve()))}") in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)  # where dataclasses and pickle look for it
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
