"""A recipe's tools, environments and rollout function, which it names by their import paths."""

import json
from functools import cache
from typing import Any

from seqshard.data.formats.prompts import OfferedTools
from seqshard.errors import RecipeError
from seqshard.recipe.schema import Recipe
from seqshard.trainer.methods.tools import Toolbox, user_function

KEYS = {"tools", "environment_factory", "rollout_func"}


def offered_tools(recipe: Recipe) -> OfferedTools | None:
    """What the prompts must list. They are tokenized with it, so the token cache follows it."""
    rl = recipe.rl
    return _described(json.dumps([rl.tools, rl.environment_factory])) if rl.has_tools else None


@cache
def _described(paths: str) -> OfferedTools:
    """Once, as a factory that is no class must be called to see its tools."""
    try:
        return Toolbox(*json.loads(paths)).describe()[0]
    except ValueError as error:
        raise RecipeError(f"rl.tools or rl.environment_factory: {error}") from None


def turn_options(recipe: Recipe) -> dict[str, Any]:
    """The trainer's keyword arguments. A wrong path fails here, before any model is loaded."""
    try:
        if recipe.rl.rollout_func:
            user_function(recipe.rl.rollout_func, "rollout_func")
    except ValueError as error:
        raise RecipeError(f"rl.rollout_func: {error}") from None
    return recipe.rl.model_dump(include=KEYS, exclude_none=True)


def code_paths(recipe: Recipe) -> dict[str, list[str]]:
    """By their keys."""
    given = recipe.rl.model_dump(include=KEYS, exclude_none=True)
    return {
        f"rl.{key}": [one] if isinstance(one, str) else list(one.values() if isinstance(one, dict) else one)
        for key, one in given.items()
    }
