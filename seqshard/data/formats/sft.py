"""Read samples for supervised fine-tuning: chats, completions, text or token ids. The keys tell the format."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqshard.data.document import Document
from seqshard.data.files.json_files import decoded
from seqshard.data.files.records import Record
from seqshard.data.formats.messages import MEDIA_KEYS, Conversation, PartReader, present_fields, read_conversation
from seqshard.data.formats.values import (
    alpaca_prompt,
    as_messages,
    check_no_unread_context,
    needs_template,
    shown_keys,
    text_of,
    turns_of,
)
from seqshard.errors import SampleError

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_KEYS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_TARGET_MASKS)
FORMATS = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "tokens": ("input_ids",),
}
"""The keys that a sample of each format must have."""
EXPECTED = "messages, conversations, instruction and output, prompt and completion, text, or input_ids"
SIDES = ("chosen", "rejected")
RENAMING = "data.columns renames keys"
NO_TEMPLATE = "goes through no chat template, so its tools, images, videos or system prompt have no place"
_IS_PAIR = 'it is a pair of "chosen" and "rejected"', "pairs are for method: dpo or reward"
_OTHER_NAMES = {
    "conversations": ("conversation",),
    "output": ("response",),
    "completion": ("response",),
    "input": ("context",),
    "system": ("system_prompt",),
}
KEYS = frozenset(
    [
        *(key for keys in (*FORMATS.values(), _OTHER_NAMES, *_OTHER_NAMES.values()) for key in keys),
        *MEDIA_KEYS,
        *("history", "tools", "functions", "chat_template_kwargs", *SIDES, *TOKEN_KEYS),
    ]
)


@dataclass(frozen=True)
class Text:
    """Text that goes through no chat template."""

    prompt: str
    learned: str | None
    """None if the model is to write it."""


Sample = Conversation | Text | Document


class Example(NamedTuple):
    """What a record holds: the samples that stay together, and what is left to do once they are documents.

    A blank record holds no sample.
    """

    format: str
    samples: list[Sample]
    finish: Callable[[list[Document]], list[Document]]


@dataclass(frozen=True)
class Schema:
    """Reads samples for supervised fine-tuning. Its subclasses read pairs and prompts."""

    kind: ClassVar[str] = "samples"
    expected: ClassVar[str] = EXPECTED
    row_size: ClassVar[int | None] = None
    """The documents in a row, where they cannot be packed."""
    too_long: ClassVar[str] = "it has {length:,} tokens, and data.max_length is {limit:,}"
    overlong_rules: ClassVar[tuple[str, ...]] = ("truncate", "split", "drop")
    keeps_empty_cells: ClassVar[bool] = False
    """Whether an empty cell of a CSV file is an empty text, and not an absent key."""

    format: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    """From a key of the data to the key that it stands for."""

    def is_sample(self, names: Iterable[str]) -> bool:
        fields = self._blank(names)
        return any(all(key in fields for key in keys) for keys in FORMATS.values())

    def example(self, record: Record, vision: bool) -> Example:
        name, sample = self.read(record, vision)
        return Example(name, [sample], with_targets)

    def read(self, record: Record, vision: bool) -> tuple[str, Sample]:
        """The name of its format, and the sample. Without `vision`, one that has an image or video is an error."""
        fields = self._fields_of(record)
        is_pair = all(side in fields for side in SIDES)
        if is_pair and not self.is_sample(fields):
            raise SampleError(*_IS_PAIR)
        name, sample = self._sample(fields, record, vision)
        if isinstance(sample, Conversation):
            # Some sets of pairs have the chosen conversation under "messages" too. In others, that is the prompt.
            if is_pair and not (sample.messages and sample.messages[-1]["role"] == "assistant"):
                raise SampleError(*_IS_PAIR)
            sample.check_learned()
        return name, sample

    def _sample(self, fields: dict[str, Any], record: Record, vision: bool) -> tuple[str, Sample]:
        name = self._format(fields)
        if name in ("messages", "sharegpt"):
            return name, read_conversation(turns_of(fields, FORMATS[name][0]), fields, vision, record.folder)
        if name == "alpaca":
            turns = alpaca_prompt(fields, PartReader(fields, vision))
            if not (answer := text_of(fields, "output")).strip():
                raise SampleError('its "output" is missing or empty')
            turns.append({"role": "assistant", "content": answer})
            return name, read_conversation(turns, fields, vision, record.folder)
        if name == "completion":
            check_no_unread_context(fields, "a prompt and completion")
        if name == "completion" and (sides := _completion_turns(fields)):
            return name, read_conversation([*sides[0], *sides[1]], fields, vision, record.folder, len(sides[0]))
        if PartReader(fields, vision).missing_tags("") or (name == "completion" and needs_template(fields)):
            raise SampleError(f"it {NO_TEMPLATE}")
        if name == "tokens":
            return name, read_token_ids(fields)
        prompt, learned = "" if name == "text" else text_of(fields, "prompt"), text_of(fields, FORMATS[name][-1])
        if not learned.strip():
            raise SampleError(f'"{FORMATS[name][-1]}" is empty, so it would teach nothing')
        return name, Text(prompt, learned)

    def _blank(self, names: Iterable[str]) -> dict[str, Any]:
        """The fields of a record with these columns, and empty cells."""
        return self._fields({name.strip().lower(): "" for name in names})

    def _fields_of(self, record: Record) -> dict[str, Any]:
        if isinstance(record.fields, SampleError):
            raise record.fields
        if not isinstance(record.fields, dict):
            raise SampleError(f"expected an object with {self.expected}")
        return self._fields(record.fields)

    def _renamed(self, given: dict[str, Any]) -> dict[str, Any]:
        if not self.columns:
            return given
        new_names = {old.lower(): new.lower() for old, new in self.columns.items()}
        renamed = {new_names[old]: value for key, value in given.items() if (old := key.strip().lower()) in new_names}
        taken = new_names.keys() | new_names.values()
        return {key: value for key, value in given.items() if key.strip().lower() not in taken} | renamed

    def _fields(self, given: dict[str, Any]) -> dict[str, Any]:
        # Python writes a value that pandas lacks as NaN.
        fields = {key: value for key, value in present_fields(self._renamed(given), KEYS).items() if not _is_nan(value)}
        for key, others in _OTHER_NAMES.items():
            for other in others:
                if other in fields and fields.get(key, "") == "":
                    fields[key] = fields[other]
        if {"input", "output"} <= fields.keys() and not fields.keys() & {"prompt", "messages", "conversations"}:
            fields.setdefault("instruction", "")  # to a CSV file, an empty cell is an absent key
        return fields

    def _format(self, fields: dict[str, Any]) -> str:
        chosen = "text" if self.format == "files" else self.format
        formats = FORMATS if chosen == "auto" else {chosen: FORMATS[chosen]}
        found = [name for name, keys in formats.items() if all(key in fields for key in keys)]
        if chosen == "auto" and found == ["text"] and "instruction" in fields:
            found = []  # an Alpaca row without its output, whose text is only a prompt
        if not found:
            for keys in formats.values():
                if len(missing := [key for key in keys if key not in fields]) == 1 and keys[0] not in missing:
                    hint = "prompts alone are for method: ppo or grpo" if keys[0] == "prompt" else ""
                    raise SampleError(f'it has "{keys[0]}", but its "{missing[0]}" is missing or empty', hint)
            wanted = EXPECTED if chosen == "auto" else " and ".join(FORMATS[chosen])
            raise SampleError(f"it has {shown_keys(fields)}, but a sample needs {wanted}", RENAMING)
        if found == ["alpaca", "text"] and text_of(fields, "output").strip() in str(fields["text"]):
            return "alpaca"  # the text is the same sample, written out in some model's prompt
        if len(found) > 1:
            raise SampleError(f"it could be read as {' or as '.join(found)}, and data.format must say which")
        return found[0]


def with_targets(documents: list[Document]) -> list[Document]:
    if not all(document.target_count for document in documents):
        raise SampleError("it has no token to predict, so it would teach nothing")
    return documents


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _completion_turns(fields: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """None if both sides are plain text."""
    prompt, completion = (as_messages(fields, key) for key in FORMATS["completion"])
    if prompt is None and completion is None:
        return None
    return (
        [{"role": "user", "content": text_of(fields, "prompt")}] if prompt is None else prompt,
        [{"role": "assistant", "content": text_of(fields, "completion")}] if completion is None else completion,
    )


def read_token_ids(sample: dict[str, Any]) -> Document:
    """A sample that is tokenized already. Its tokens are taken as they are."""
    ids = _integers(sample, "input_ids")
    trained, real = np.ones(len(ids), dtype=bool), _mask(sample, "attention_mask", len(ids))
    if "labels" in sample:
        labels = _integers(sample, "labels", len(ids))
        trained = labels != -100
        if (trained & real & (labels != ids)).any():
            raise SampleError('"labels" must be "input_ids" with -100 where nothing is learned, and not shifted')
    for key in _TARGET_MASKS:
        trained &= _mask(sample, key, len(ids))
    restarts = "position_ids" in sample and (np.diff(_integers(sample, "position_ids", len(ids))[real]) != 1).any()
    if restarts or ("seq_lengths" in sample and len(_integers(sample, "seq_lengths")) > 1):
        raise SampleError("it is several samples packed together, which would attend to each other")
    ids, trained = ids[real], trained[real]
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise SampleError('"input_ids" has a number that is no token id')
    trained[:1] = False
    return Document(ids.astype(np.int32), trained)


def _mask(sample: dict[str, Any], key: str, length: int) -> NDArray[np.bool_]:
    if key not in sample:
        return np.ones(length, dtype=bool)
    values = _integers(sample, key, length)
    if ((values != 0) & (values != 1)).any():
        raise SampleError(f'"{key}" has a value other than 0 and 1')
    return values == 1


def _integers(sample: dict[str, Any], key: str, length: int | None = None) -> NDArray[np.int64]:
    values = decoded(sample[key], key)
    kinds = {int, bool} if "mask" in key else {int}
    try:
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise OverflowError
        numbers = np.array(values, dtype=np.int64)
    except OverflowError:
        raise SampleError(f'"{key}" is not a list of integers') from None
    if length not in (None, len(numbers)):
        raise SampleError(f'"{key}" has {len(numbers):,} values, and "input_ids" {length:,}')
    return numbers
