"""Which columns a dataset of prompts has, and whether they are those that a reward function takes."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from inspect import Parameter
from typing import Any

import datasets
from torch.utils.data import IterableDataset

from seqshard.data.dataset import StoredRows
from seqshard.data.formats.prompts import PROMPT_KEYS, PromptSchema, holds_prompt
from seqshard.data.stream import RowStream
from seqshard.errors import RewardError

GIVEN = ("prompts", "completions", "completion_ids")
"""The arguments that are no columns."""
HOOKS = ("trainer_state", "log_extra", "log_metric")
"""Nor are these, unless the data has a column of that name."""
_LEAST_RECORDS, _MOST_RECORDS = 1000, 100_000
_LIKE = 0.82
"""Two swapped letters in six are alike enough, and `task1` and `task2` are not."""


@dataclass
class Columns:
    is_complete: bool
    """Whether these are of all records, and not only of the first."""
    records: int = 0
    values: Counter[str] = field(default_factory=Counter)
    """For each column, the records in which it is not None."""

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Any]], is_complete: bool, sought: Collection[str] = ()) -> "Columns":
        """Unless `is_complete`, it reads the first records, and more of them while a column is still `sought`."""
        found = cls(is_complete)
        for fields in records:
            found.records += 1
            found.values.update({name: value is not None for name, value in fields.items() if name != "prompt"})
            if not is_complete and found.records >= (
                _LEAST_RECORDS if all(name in found.values for name in sought) else _MOST_RECORDS
            ):
                break
        return found

    def __str__(self) -> str:
        return ", ".join(self.values) or "none but the prompt"


def columns_of(dataset: Any, sought: Collection[str]) -> Columns | None:
    """None for a stream of the user's own class, in which reading ahead might use records up."""
    if isinstance(dataset, StoredRows):
        return Columns.of(dataset.documents.fields(), True)
    if isinstance(dataset, RowStream):
        return Columns.of((document.fields for document in dataset.documents()), False, sought)
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        # A table has each column in every record, so no later one has more.
        return Columns.of(_passed_on(dataset), False, () if isinstance(dataset, datasets.Dataset) else sought)
    if isinstance(dataset, IterableDataset):
        return None
    records = (dataset[index] for index in range(len(dataset)))
    return Columns.of(_passed_on(records), isinstance(dataset, list | tuple), sought)


def _passed_on(records: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The columns of a script's records. One without a prompt gets its own error when its turn comes."""
    for record in records:
        fields = {str(name): value for name, value in record.items()} if isinstance(record, Mapping) else {}
        names = {name.strip().lower() for name, value in fields.items() if value is not None}
        key = next((key for key in PROMPT_KEYS.values() if key in names), "")
        if key or PromptSchema().is_sample(fields):
            yield {name: value for name, value in fields.items() if not holds_prompt(name, key)}


def required_columns(parameters: Mapping[str, Parameter]) -> list[str]:
    named = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    required = (name for name, one in parameters.items() if one.kind in named and one.default is one.empty)
    return [name for name in required if name not in GIVEN + HOOKS]


def check_arguments(function: str, parameters: Mapping[str, Parameter], data: Columns) -> None:
    """Against the training data, or held-out data that has none beside it."""
    if not data.records:
        return
    spare = {name.lower(): name for name in (*data.values, *GIVEN) if name not in parameters}
    required = required_columns(parameters)
    for name, parameter in parameters.items():
        if name in GIVEN + HOOKS or data.values[name] or (name in data.values and not data.is_complete):
            continue
        like = [] if name in data.values else get_close_matches(name.lower(), spare, 1, _LIKE)
        if name in required or (like and parameter.default is None):
            where = "no prompt has" if data.is_complete else f"none of the first {data.records:,} prompts has"
            remedy = f"Did you mean {spare[like[0]]}?" if like else "Rename the argument or the column."
            rare = f" If only later prompts have it, write {name}=None." if not data.is_complete and not like else ""
            raise RewardError(
                f"The reward function {function} takes {name}, but {where} a value for such a column. The columns "
                f"are: {data}. It can also take {', '.join(GIVEN)}. {remedy}{rare}"
            )


def check_held_out(function: str, parameters: Mapping[str, Parameter], held_out: Columns, training: Columns) -> None:
    """A column that some training prompts lack is one task's, and the held-out prompts may all be of other tasks."""
    for name in required_columns(parameters):
        if held_out.records and name not in held_out.values and 0 < training.values[name] == training.records:
            raise RewardError(
                f"The reward function {function} takes {name}, which the training prompts have and the held-out ones "
                f"lack. Their columns are: {held_out}. Give them that column, as null if the reward does not apply."
            )
