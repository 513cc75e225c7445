"""pydantic's errors as sentences about a recipe's keys."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from seqshard.recipe.data_keys import Source
from seqshard.recipe.spelling import intended_key, nearest
from seqshard.trainer.fields import broken_rule, by_path

_EXPERT_PARALLEL_KEY = re.compile(r"(^|\.)ep(_size)?($|\.)|expert_(model_)?parallel")
_MOST_GUESSES = 100


def key_mistakes(errors: Sequence[Any], keys: Sequence[str]) -> list[str]:
    """One for each key. `keys` are all that a recipe may have."""
    unknown = [key for error in errors if error["type"] == "extra_forbidden" for key in _given_keys(error)]
    guesses = {key: _guess(key, keys) for key in unknown[:_MOST_GUESSES]}
    mistakes = {key: _unknown(key, guesses.get(key)) for key in unknown}
    for error in errors:
        key = _key(error["loc"])
        # A misspelt key also shows up as a missing one, and the spelling is the cause.
        is_meant = any(f"{guess}.".startswith(f"{key}.") for guess in guesses.values())
        if error["type"] != "extra_forbidden" and not (error["type"] == "missing" and is_meant):
            mistakes.setdefault(key, _bad_value(key, error, keys))
    return list(mistakes.values())


def _key(location: Sequence[str | int]) -> str:
    return ".".join(map(str, location))


def _given_keys(error: Any) -> Iterator[str]:
    """A section that does not exist may hold keys that do."""
    key, given = _key(error["loc"]), error["input"]
    is_section = len(error["loc"]) == 1 and isinstance(given, dict) and given
    yield from (f"{key}.{name}" for name in by_path(given)) if is_section else [key]


def _guess(key: str, keys: Sequence[str]) -> str | None:
    if entry := re.fullmatch(r"(data\.(?:train|eval)\.[0-9]+\.)(.*)", key):
        name = {"name": "path", "file": "path", "type": "format"}.get(entry[2]) or nearest(
            entry[2], Source.model_fields
        )
        return name and entry[1] + name
    return intended_key(key, keys)


def _unknown(key: str, guess: str | None) -> str:
    if _EXPERT_PARALLEL_KEY.search(key):
        return f"{key} asks for expert parallelism, which is the key ep, beside sp. Set that instead."
    return f"{key!r} is no recipe key. " + (f"Did you mean {guess}?" if guess else "See docs/recipes.md.")


def _bad_value(key: str, error: Any, keys: Sequence[str]) -> str:
    inside, given = [known for known in keys if known.startswith(f"{key}.")], error["input"]
    if error["type"] == "missing":
        return f"{inside[0] if inside else key} is missing. Add it; see docs/recipes.md."
    if inside:
        return f"{key} is a section. Give it keys, such as {inside[0]}."
    shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)
    others = {"train.optimizer": "optim", "train.schedule": "lr_scheduler_type"}
    hint = f" For transformers' others, set train.arguments.{others[key]}." if key in others else ""
    if key == "train.warmup_steps" and re.fullmatch(r"0?\.[0-9]+", str(given)):
        hint = " For a share of all steps, set train.arguments.warmup_steps."
    return f"{key} is {shown}, but {broken_rule(error)}.{hint}"
