"""Whose code a hook or a forward runs, and a user's declaration that theirs is token-wise."""

import sys
from collections.abc import Callable
from functools import partial, reduce, update_wrapper
from inspect import unwrap
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def token_wise(function: Function) -> Function:
    """Declare that a hook, or a replacement for a module's forward, treats each token alone. Use what this returns.

    Its result for a token must not depend on the token's index, on other tokens, or on how many there are.
    """
    if not callable(function):
        raise TypeError(
            f"token_wise takes the hook itself, not a {type(function).__name__}. Write "
            "module.register_forward_hook(seqshard.token_wise(hook))."
        )
    return cast(Function, TokenWise(function))


class TokenWise:
    """An object, because a closure cannot be pickled, and would not follow a deep copy of the hook's owner."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, FunctionType | TokenWise)
        return MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, this has taken the name by which pickle would look for the function.
        name = vars(self).get("__qualname__", "")
        named = reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if named is self else (TokenWise, (self.__wrapped__,))


def authors(function: Any) -> list[str]:
    """The Python module of a callable, and of each one that it wraps, down to any that is declared token-wise.

    `__module__` would not do, as `functools.wraps` copies it.
    """
    found = []
    while function is not None:
        code = _bare(function)
        if isinstance(code, TokenWise):
            break
        found.append(code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else type(code).__module__)
        function = getattr(function, "__wrapped__", None) or getattr(code, "__wrapped__", None)
    return found


def is_from(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether all of it that is not declared token-wise was written in these packages or modules."""
    return all(f"{author}.".startswith(tuple(f"{name}." for name in packages)) for author in authors(function))


def is_declared(function: Any) -> bool:
    return isinstance(unwrap(_bare(function), stop=lambda one: isinstance(one, TokenWise)), TokenWise)


def name_of(function: Any) -> str:
    code = _bare(function)
    return getattr(code, "__qualname__", type(code).__name__)


def _bare(function: Any) -> Any:
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return function
