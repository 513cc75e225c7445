"""Tell a sample's format from its keys, and read it."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from seqshard.data.document import Document
from seqshard.data.errors import SampleError
from seqshard.data.json_text import decoded, decoded_items
from seqshard.data.messages import Conversation, read_conversation
from seqshard.data.parts import KINDS, PartReader, present_fields
from seqshard.data.records import Record
from seqshard.data.token_ids import TOKEN_KEYS, read_token_ids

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
_OTHER_NAMES = {
    "conversations": ("conversation",),
    "output": ("response",),
    "completion": ("response",),
    "input": ("context",),
    "system": ("system_prompt",),
}
_KEYS = frozenset(
    [
        *(key for keys in (*FORMATS.values(), _OTHER_NAMES, *_OTHER_NAMES.values()) for key in keys),
        *(kind + ending for kind in KINDS for ending in ("", "s")),
        *("history", "tools", "functions", "chat_template_kwargs", *TOKEN_KEYS),
    ]
)


@dataclass(frozen=True)
class Text:
    """Text that goes through no chat template."""

    prompt: str
    learned: str


Sample = Conversation | Text | Document


@dataclass(frozen=True)
class Schema:
    format: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    """From a key of the data to the key that it stands for."""

    def is_sample(self, names: Iterable[str]) -> bool:
        fields = self._fields({name.strip().lower(): "" for name in names})
        return any(all(key in fields for key in keys) for keys in FORMATS.values())

    def read(self, record: Record, vision: bool) -> tuple[str, Sample]:
        """The name of its format, and the sample. Without `vision`, one that has an image or video is an error."""
        if isinstance(record.fields, SampleError):
            raise record.fields
        if not isinstance(record.fields, dict):
            raise SampleError(f"expected an object with {EXPECTED}")
        fields = self._fields(record.fields)
        name = self._format(fields)
        if name in ("messages", "sharegpt"):
            return name, read_conversation(_turns(fields, FORMATS[name][0]), fields, vision, record.folder)
        if name == "alpaca":
            turns = _alpaca_turns(fields, PartReader(fields, vision))
            return name, read_conversation(turns, fields, vision, record.folder)
        if name == "completion" and (unused := [key for key in ("context", "input", "history") if fields.get(key)]):
            raise SampleError(
                f'"{unused[0]}" has no place in a prompt and completion (data.columns can rename "prompt" to '
                f'"instruction", which reads it, or "{unused[0]}" to another name, which leaves it out)'
            )
        if name == "completion" and (sides := _completion_turns(fields)):
            return name, read_conversation([*sides[0], *sides[1]], fields, vision, record.folder, len(sides[0]))
        if PartReader(fields, vision).missing_tags("") or (name == "completion" and fields.get("system")):
            raise SampleError("it goes through no chat template, so its images, videos or system prompt have no place")
        if name == "tokens":
            return name, read_token_ids(fields)
        prompt, learned = ("", _text(fields, "text")) if name == "text" else (_text(fields, k) for k in FORMATS[name])
        if not learned.strip():
            raise SampleError(f'"{FORMATS[name][-1]}" is empty, so it would teach nothing')
        return name, Text(prompt, learned)

    def _fields(self, given: dict[str, Any]) -> dict[str, Any]:
        if self.columns:
            new_names = {old.lower(): new.lower() for old, new in self.columns.items()}
            renamed = {
                new_names[old]: value for key, value in given.items() if (old := key.strip().lower()) in new_names
            }
            taken = new_names.keys() | new_names.values()
            given = {key: value for key, value in given.items() if key.strip().lower() not in taken} | renamed
        # Python writes a value that pandas lacks as NaN.
        fields = {key: value for key, value in present_fields(given, _KEYS).items() if not _is_nan(value)}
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
                    raise SampleError(f'it has "{keys[0]}", but its "{missing[0]}" is missing or empty')
            shown = ", ".join(json.dumps(key[:40]) for key in list(fields)[:8]) or "no value"
            wanted = EXPECTED if chosen == "auto" else " and ".join(FORMATS[chosen])
            raise SampleError(f"it has {shown}, but a sample needs {wanted} (data.columns renames keys)")
        if found == ["alpaca", "text"] and _text(fields, "output").strip() in str(fields["text"]):
            return "alpaca"  # the text is the same sample, written out in some model's prompt
        if len(found) > 1:
            raise SampleError(f"it could be read as {' or as '.join(found)}, and data.format must say which")
        return found[0]


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _text(fields: dict[str, Any], key: str) -> str:
    """Exports turn the answer "4" into a number. Of any other number, the spelling is lost."""
    if type(value := fields.get(key, "")) not in (str, int):
        raise SampleError(f'"{key}" is not text')
    return str(value)


def _turns(fields: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(turns := decoded_items(fields[key], key), list):
        raise SampleError(f'"{key}" is not a list of {{"role": ..., "content": ...}} or {{"from": ..., "value": ...}}')
    return turns


def _alpaca_turns(fields: dict[str, Any], parts: PartReader) -> list[dict[str, Any]]:
    history = decoded(fields.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise SampleError('"history" is not a list of [question, answer] pairs')
    question = "\n\n".join(text for key in ("instruction", "input") if (text := _text(fields, key)).strip())
    answer = _text(fields, "output")
    if not question or not answer.strip():
        raise SampleError(f'its "{"output" if question else "instruction"}" is missing or empty')
    pairs = [*history, (parts.missing_tags(f"{history}{question}") + question, answer)]
    roles = "user", "assistant"
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _completion_turns(fields: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """None if both sides are plain text."""
    prompt, completion = (_as_messages(fields, key) for key in FORMATS["completion"])
    if prompt is None and completion is None:
        return None
    return (
        [{"role": "user", "content": _text(fields, "prompt")}] if prompt is None else prompt,
        [{"role": "assistant", "content": _text(fields, "completion")}] if completion is None else completion,
    )


def _as_messages(fields: dict[str, Any], key: str) -> list[Any] | None:
    """Text is a list of messages only if it is the JSON of one: a model may be taught to write other JSON."""
    if not isinstance(value := fields[key], str):
        return _turns(fields, key) if isinstance(value, list | dict) else None
    if not (start := value[:64].lstrip()).startswith("[") or not start[1:].lstrip().startswith("{"):
        return None
    try:
        turns = decoded(value, key)
    except SampleError:
        if "role" in start.lower():
            raise
        return None
    is_chat = all(isinstance(turn, dict) and "role" in map(str.lower, turn) for turn in turns)
    return turns if is_chat and any("content" in map(str.lower, turn) for turn in turns) else None
