"""One entry of a data file, before its format is known, and the limits on its size."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from seqshard.errors import DataError, SampleError

MAX_RECORD_CHARACTERS = 2**28
"""A line, an item of a JSON array or a CSV cell. It has room for a video in base64."""
MAX_TEXT_CHARACTERS = 2**25
"""What is tokenized at once: about eight million tokens of English."""
MAX_NESTING = 100
T = TypeVar("T")


class Record(NamedTuple):
    fields: Any
    """A SampleError stands for an entry that could not be read."""
    origin: str
    """The file and line, as an error should show them."""
    unit: str = "line"
    folder: Path = Path()
    """Where its relative paths start."""
    with_nulls: Callable[[], dict[str, Any]] | None = None
    """Of a Parquet or Arrow row, whose `fields` have no nulls: gives it with them."""


def or_error(read: Callable[..., Any], *arguments: Any) -> Any:
    """A reader hands a bad entry on as its error, because one that raised could not go on to the next."""
    try:
        return read(*arguments)
    except SampleError as error:
        return error


def in_order(parts: Sequence[T], seed: int | None) -> Sequence[T]:
    """Files, shards or locations, which a seed shuffles."""
    return parts if seed is None else random.Random(seed).sample(parts, len(parts))


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def check_distinct_columns(names: Iterable[str], origin: str) -> None:
    if twice := repeated(filter(None, names)):
        raise DataError(f"{origin}: two columns are called {twice!r}. Rename one.")
