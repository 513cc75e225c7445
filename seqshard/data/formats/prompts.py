"""Read prompts, for the model to answer and reward functions to judge. Pairs find their prompts here too."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import date, time
from functools import partial
from typing import Any, ClassVar

from seqshard.data.document import Document
from seqshard.data.files.records import Record
from seqshard.data.formats.messages import Conversation, read_conversation
from seqshard.data.formats.parts import AUDIO_KEYS, MEDIA_KEYS, PartReader, check_no_other_media
from seqshard.data.formats.sft import NO_TEMPLATE, RENAMING, SIDES, Example, Schema, Text
from seqshard.data.formats.synonyms import REASONING, keys_of
from seqshard.data.formats.values import alpaca_prompt, needs_template, text_or_turns, turns_of
from seqshard.errors import DataError, SampleError

PROMPT_KEYS = {"completion": "prompt", "messages": "messages", "sharegpt": "conversations", "alpaca": "instruction"}
"""Where each format has its prompt. Of several in one record, the first counts."""
_FOR_TEMPLATE = ("messages", "conversations", "tools", "functions", "chat_template_kwargs")
"""Columns that a reward may hand to a chat template, which would print a struct's nulls."""
AS_CHAT = 'data.columns can rename "{}" to "instruction", which makes it the user\'s turn of a chat'


EMPTY_PROMPT = [{"role": "user", "content": ""}]
"""Where an environment gives all of the task."""


@dataclass(frozen=True)
class OfferedTools:
    """The JSON schemas of the tools that a trainer runs, which its prompts list."""

    schemas: dict[str, list[dict[str, Any]]]
    """By the environment that a record names, or under "" for all records."""
    has_environment: bool = False

    def environment_of(self, columns: Mapping[str, Any]) -> str:
        if "" in self.schemas:
            return ""
        if not isinstance(name := columns.get("environment"), str) or name not in self.schemas:
            remedy = f"Give each record one of these in that column: {', '.join(self.schemas)}."
            raise SampleError(f'its "environment" is {name!r}, which environment_factory lacks', remedy=remedy)
        return name

    def in_chat(self, chat: Conversation, columns: Mapping[str, Any]) -> Conversation:
        notes = ("have a tool list of their own. The trainer's takes its place.",) if chat.tools else ()
        return replace(chat, tools=self.schemas[self.environment_of(columns)] or None, notes=chat.notes + notes)


@dataclass(frozen=True)
class PromptedSchema(Schema):
    """What pairs and prompts have in common."""

    keeps_empty_cells: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.format not in ("auto", *PROMPT_KEYS):
            raise DataError(f"data.format: {self.format} cannot hold {self.kind}. Remove it, or set method: sft.")

    def _prompt_key(self, fields: dict[str, Any]) -> str | None:
        keys = PROMPT_KEYS.values() if self.format == "auto" else [PROMPT_KEYS[self.format]]
        return next((key for key in keys if key in fields), None)

    def _prompt(self, fields: dict[str, Any], key: str, vision: bool) -> str | list[Any]:
        """Plain text, or turns."""
        if key == "instruction":
            return alpaca_prompt(fields, PartReader(fields, vision))
        if key != "prompt":
            return turns_of(fields, key)
        return text_or_turns(fields, key)

    def _misfit(self, record: Record, fields: dict[str, Any], needs: str) -> SampleError:
        if Schema().is_sample(fields):
            hint = f"it is a sample for method: sft; {RENAMING}"
        elif all(side in fields for side in SIDES):
            hint = f"it is a pair for method: dpo or reward; {RENAMING}"
        else:
            hint = f"prompts alone are for method: ppo or grpo; {RENAMING}" if self._prompt_key(fields) else RENAMING
        return self._unknown(record, f"needs {needs}", hint)


@dataclass(frozen=True)
class PromptSchema(PromptedSchema):
    kind: ClassVar[str] = "prompts"
    expected: ClassVar[str] = "prompt, messages, conversations or instruction"
    row_size: ClassVar[int | None] = 1
    too_long: ClassVar[str] = "it has {length:,} tokens, and data.max_length leaves {limit:,} beside the response"
    overlong_rules: ClassVar[tuple[str, ...]] = ("drop",)

    tools: OfferedTools | None = None

    def _is_complete(self, fields: dict[str, Any]) -> bool:
        return self._prompt_key(fields) is not None

    def _choices(self) -> Sequence[Sequence[str]]:
        return [("messages",), ("instruction",)] if self.format == "auto" else [(PROMPT_KEYS[self.format],)]

    def _example(self, record: Record, vision: bool) -> Example:
        fields, has_environment = self._fields_of(record), self.tools and self.tools.has_environment
        if has_environment and self.format == "auto" and self._prompt_key(fields) is None:
            fields["prompt"] = deepcopy(EMPTY_PROMPT)
        if (key := self._prompt_key(fields)) is None:
            raise self._misfit(record, fields, self.expected if self.format == "auto" else PROMPT_KEYS[self.format])
        sample: Text | Conversation
        if isinstance(prompt := self._prompt(fields, key, vision), str):
            check_plain_prompt(prompt, fields, vision)
            if self.tools:
                raise SampleError("it is plain text, but tools and environments need a chat", AS_CHAT.format("prompt"))
            sample = Text(prompt, None)
        else:
            sample = replace(read_chat(prompt, fields, vision, record), is_prompt=True)
            sample = self.tools.in_chat(sample, self._renamed(record.fields)) if self.tools else sample
            prompt = _with_own_keys(sample.messages, prompt)
            if not has_environment:
                check_asks(prompt)
            if prompt[-1]["role"] == "assistant":
                raise SampleError(
                    f'"{key}" ends with the assistant\'s turn, so nothing is left to answer',
                    "full conversations are for method: sft",
                )
        columns = {"prompt": _plain(prompt), **self._other_columns(record, key)}
        return Example(key, [sample], partial(_with_fields, columns))

    def _other_columns(self, record: Record, prompt_key: str) -> dict[str, Any]:
        """As JSON values, which a stream and the cache give alike."""
        given = self._renamed(record.fields)
        if record.with_nulls is not None:
            for_template = {name: one for name, one in given.items() if name.strip().lower() in _FOR_TEMPLATE}
            given = self._renamed(record.with_nulls()) | for_template
        return {
            name: _plain(value, is_media=name.strip().lower() in (*MEDIA_KEYS, *AUDIO_KEYS))
            for name, value in given.items()
            if not holds_prompt(name, prompt_key)
        }


def _with_own_keys(messages: list[dict[str, Any]], given: list[Any]) -> list[dict[str, Any]]:
    """A reward function finds a turn's reasoning under the key that the record has for it."""
    keys = {text: key for turn in given for key in REASONING[::-1] if isinstance(text := keys_of(turn).get(key), str)}
    return [
        {keys.get(value, key) if key == REASONING[0] else key: value for key, value in message.items()}
        for message in messages
    ]


def holds_prompt(name: str, prompt_key: str) -> bool:
    """Whether "prompt" takes this column's place. An instruction is only a part of its prompt."""
    name = name.strip().lower()
    return name == "prompt" or (prompt_key != "instruction" and name in (prompt_key, prompt_key.removesuffix("s")))


def read_chat(turns: list[Any], fields: dict[str, Any], vision: bool, record: Record) -> Conversation:
    return read_conversation(turns, fields, vision, record.folder, places_media=vision)


def check_asks(prompt: list[dict[str, Any]]) -> None:
    contents = (message["content"] for message in prompt if message["role"] in ("user", "tool"))
    if not any(isinstance(content, list) or content.strip() for content in contents):
        raise SampleError("its prompt is empty: the user says nothing before the response")


def check_plain_prompt(prompt: str, fields: dict[str, Any], vision: bool) -> None:
    if not prompt.strip():
        raise SampleError('its "prompt" is empty')
    check_no_other_media(fields, [prompt], is_chat=False)
    if PartReader(fields, vision, is_chat=False).missing_tags("") or needs_template(fields):
        raise SampleError(f"it is plain text and {NO_TEMPLATE}", AS_CHAT.format("prompt"))


def _with_fields(columns: dict[str, Any], documents: list[Document]) -> list[Document]:
    if not all(map(len, documents)):
        raise SampleError("its prompt has no tokens")
    return [replace(document, fields=columns) for document in documents]


def _plain(value: Any, is_media: bool = False) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item, is_media) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, is_media) for item in value]
    if isinstance(value, str):
        return None if is_media and value[:5].lower() == "data:" else value
    if value is None or isinstance(value, bytes) or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float):
        return value
    return value.isoformat() if isinstance(value, date | time) else str(value)
