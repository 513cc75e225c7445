"""Read the reasoning that a sample has in a column of its own, beside its answer."""

from dataclasses import replace
from typing import Any

from seqshard.data.formats.canonical import is_same_text
from seqshard.data.formats.columns import Unwanted
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.synonyms import REASONING

_MODES = ("", "on", "off", "true", "false", "none", "minimal", "low", "medium", "high")
"""Such a column may only say how the answer was generated."""
_ELSE = "To leave it out"


def with_reasoning(chat: Conversation, fields: dict[str, Any], is_last: bool) -> Conversation:
    """With `is_last`, the format tells that it goes with the last answer."""
    answers = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
    for key, text in _columns(fields).items():
        if not isinstance(text, str):
            raise Unwanted(f'its "{key}" is not text', key, _ELSE)
        said = (chat.messages[at].get(name, "") for at in answers for name in ("content", "reasoning_content"))
        if any(text.strip() in one or is_same_text(text, one) for one in said):
            continue
        if len(answers) > 1 and not is_last:
            advice = f'Move it to its message\'s "reasoning_content". {_ELSE}'
            raise Unwanted(f'it has one "{key}" for {len(answers)} turns of the assistant', key, advice)
        messages, answer = list(chat.messages), chat.messages[answers[-1]]
        if "reasoning_content" in answer or "</think>" in answer["content"]:
            raise Unwanted(f'its "{key}" differs from the reasoning that its answer has already', key, _ELSE)
        messages[answers[-1]] = answer | {"reasoning_content": text}
        chat = replace(chat, messages=messages)
    return chat


def reasoning_notes(fields: dict[str, Any], read: str, is_needed: bool) -> tuple[str, ...]:
    """Where it has no place, unless it is in what is `read`. Beside a text or a pair, it is often a judge's."""
    unread = [key for key, text in _columns(fields).items() if str(text).strip() not in read]
    if unread and is_needed:
        advice = f'Rename "prompt" and "completion" to "instruction" and "output", which makes a chat of it. {_ELSE}'
        raise Unwanted(f'its "{unread[0]}" has no place in a plain prompt and completion', unread[0], advice)
    return tuple(f'have a "{key}" column, which is not learned.' for key in unread)


def _columns(fields: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key in REASONING if isinstance(value := fields.get(key), str | list | dict) and value}
    return {key: value for key, value in given.items() if str(value).strip().lower() not in _MODES}
