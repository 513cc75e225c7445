"""Read chat samples from a JSON Lines file."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqshard.data.errors import DataError, SampleError
from seqshard.data.parts import MediaPart, PartReader, present_fields

ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    media: tuple[MediaPart, ...] = ()
    """The image and video parts of `messages`, in order."""


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, counted from 1. Bytes that do not decode fail in `parse_conversation`."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            lines = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="surrogateescape")
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}. Give the path of a JSON Lines file.") from None
    except UnicodeError:
        raise DataError(f"{path} is not valid UTF-16. Save it as UTF-8.") from None


def parse_conversation(line: str, vision: bool = False) -> Conversation:
    """Without `vision`, a sample that has an image or video is an error."""
    try:
        sample = json.loads(line)
        json.dumps(sample, ensure_ascii=False).encode()
        tools = _without_nulls(sample.get("tools")) if isinstance(sample, dict) else None
    except json.JSONDecodeError as error:
        raise SampleError(f"this is not one JSON object ({error.msg} at column {error.colno})") from None
    except UnicodeError:
        raise SampleError("this is not valid UTF-8 text") from None
    except (RecursionError, ValueError):
        raise SampleError("this JSON is nested too deeply, or holds too long a number") from None

    messages = sample.get("messages") if isinstance(sample, dict) else None
    if not isinstance(messages, list):
        raise SampleError('expected an object whose "messages" is a list of {"role": ..., "content": ...}')
    parts = PartReader(sample, vision)
    messages = [_message(message, number, parts) for number, message in enumerate(messages, 1)]
    parts.check_all_used()
    if not any(message["role"] == "assistant" for message in messages):
        raise SampleError('"messages" has no assistant turn, so there is nothing to learn from it')
    if not isinstance(tools, list | None):
        raise SampleError('"tools" is not a list')
    return Conversation(messages, tools, tuple(parts.media))


def _message(message: Any, number: int, parts: PartReader) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in ROLES:
        raise SampleError(f'message {number} needs a "role" that is one of {", ".join(ROLES)}')
    message = present_fields(message)  # a template would print the nulls
    if message.get("weight", 1) != 1:
        raise SampleError(f'message {number} has a "weight", but every assistant turn is learned alike')
    if stray := [key for key in ("images", "videos") if message.get(key)]:
        raise SampleError(f'message {number} has "{stray[0]}", which belong in parts of its "content"')
    content = parts.content(message.get("content", "" if message.get("tool_calls") else None), message["role"], number)
    if "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"], number)
    return {**message, "content": content}


def _tool_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    """OpenAI's format holds the arguments as JSON text, which a template would encode a second time."""
    try:
        for function in (call.get("function", call) for call in calls):
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    except (AttributeError, RecursionError, TypeError, ValueError):
        raise SampleError(f'message {number} needs "tool_calls" that are objects, with JSON "arguments"') from None
    return calls


def _without_nulls(schema: Any) -> Any:
    """Tool schemas, less the nulls that exports put in for absent keys."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("const", "default")}
    return schema
