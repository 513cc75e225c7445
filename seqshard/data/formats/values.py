"""Read the values of a record as text or as turns, alike in samples, pairs and prompts."""

import re
from typing import Any

from seqshard.data.files.json_files import decoded, decoded_items
from seqshard.data.formats.parts import PartReader
from seqshard.data.formats.synonyms import content_of, role_of
from seqshard.errors import SampleError

_LIKE_OBJECTS = re.compile(r"\s*\[\s*\{")
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|content|from|value)\2""", re.IGNORECASE)


def text_of(fields: dict[str, Any], key: str) -> str:
    """Exports turn the answer "4" into a number. Of any other number, the spelling is lost."""
    if type(value := fields.get(key, "")) not in (str, int):
        raise SampleError(f'"{key}" is not text')
    return str(value)


def turns_of(fields: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(turns := decoded_items(fields[key], key), list):
        raise SampleError(f'"{key}" is not a list of {{"role": ..., "content": ...}} or {{"from": ..., "value": ...}}')
    return turns


def alpaca_prompt(fields: dict[str, Any], parts: PartReader) -> list[dict[str, Any]]:
    history = decoded(fields.get("history"), "history") or []
    is_chat = isinstance(history, list) and all(map(role_of, history))
    if not is_chat and not (
        isinstance(history, list) and all(isinstance(one, list) and len(one) == 2 for one in history)
    ):
        raise SampleError('"history" is not a list of [question, answer] pairs')
    question = "\n\n".join(text for key in ("instruction", "input") if (text := text_of(fields, key)).strip())
    if not question:
        raise SampleError('its "instruction" is missing or empty')
    if not is_chat:
        history = [
            {"role": role, "content": pair[at]} for pair in history for at, role in enumerate(("user", "assistant"))
        ]
    return [*history, {"role": "user", "content": parts.missing_tags(f"{history}{question}") + question}]


def as_messages(fields: dict[str, Any], key: str) -> list[Any] | None:
    """Text is a list of messages only if it is the JSON of one: a model may be taught to write other JSON."""
    if not isinstance(value := fields[key], str):
        return turns_of(fields, key) if isinstance(value, list | dict) else None
    if not _LIKE_OBJECTS.match(start := value[:64]):
        return None
    try:
        turns = decoded(value, key)
    except SampleError:
        if "role" in start.lower():
            raise
        return None
    if any(map(_is_message, turns)):
        return turns  # of which one that is damaged is then named
    is_chat = all(isinstance(turn, dict) and "role" in map(str.lower, turn) for turn in turns)
    return turns if is_chat and any("content" in map(str.lower, turn) for turn in turns) else None


def _is_message(turn: Any) -> bool:
    return role_of(turn) is not None and content_of(turn) is not None


def text_or_turns(fields: dict[str, Any], key: str) -> str | list[Any]:
    """Of a prompt or a response, which ShareGPT gives as one message. A cell may hold either as JSON text."""
    value = fields[key]
    if isinstance(value, str) and _LIKE_MESSAGES.match(value):
        try:
            value = decoded(value, key)
        except SampleError:
            # pandas writes messages as Python would print them. A response may also be some other broken JSON.
            if re.search(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", value):
                raise
    turns = value if isinstance(value, list) else [value]
    if turns and all(map(_is_message, turns)):
        return turns
    if isinstance(fields[key], dict) and role_of(value):
        return turns  # a tool call needs no content
    return text_of(fields, key) if (messages := as_messages(fields, key)) is None else messages


def needs_template(fields: dict[str, Any]) -> bool:
    """Whether it has a system prompt or tools. Unless "tools" holds objects, it is a column like any other."""
    if isinstance(tools := fields.get("tools"), list):
        return bool(fields.get("system")) or any(isinstance(tool, dict) for tool in tools)
    return bool(fields.get("system") or (isinstance(tools, str) and _LIKE_OBJECTS.match(tools)))


def check_no_unread_context(fields: dict[str, Any], what: str) -> None:
    if unused := [key for key in ("context", "input", "history") if fields.get(key)]:
        raise SampleError(
            f'"{unused[0]}" has no place in {what}',
            f'data.columns can rename "prompt" to "instruction", which reads it, or "{unused[0]}" to another name, '
            "which leaves it out",
        )
