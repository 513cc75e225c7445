"""Read the reasoning that a sample has in a column of its own, beside its answer."""

import re
from dataclasses import replace
from typing import Any

from seqshard.data.files.json_files import decoded
from seqshard.data.files.records import or_error
from seqshard.data.formats.canonical import is_same_text
from seqshard.data.formats.columns import Renamable, Unwanted
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.synonyms import REASONING

_MODE = re.compile(
    r"\W*(on|off|yes|no|true|false|(en|dis)abled|auto|minimal|low|medium|x?high|none|null|nan|n/?a|0|1)?\W*",
    re.IGNORECASE,
)
"""Such a column may only say how the answer was generated, or that there is no reasoning."""
_SETTINGS = {"effort", "summary", "type", "budget_tokens", "enabled", "max_tokens", "exclude"}
"""Of a logged request to an API."""
_LIKE_REASONING = re.compile(r"^(?!unused_)(.*[_ ])?(cot|reasoning|think|thinking|thoughts?|rationale)$", re.IGNORECASE)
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
        note = f'have a "{key}" column, which is read as the reasoning before their answer.'
        chat = replace(chat, messages=messages, notes=(*chat.notes, note))
    last = chat.messages[answers[-1]]
    if "reasoning_content" not in last and "</think>" not in last["content"]:
        for key, text in fields.items():
            is_like = key not in REASONING and _LIKE_REASONING.search(key) and isinstance(text, str)
            if is_like and not _is_setting(text) and text.strip() not in last["content"]:
                note = f'have a "{key}" column, which is not learned. To learn it, rename it to "reasoning".'
                chat = replace(chat, notes=(*chat.notes, note))
    return chat


def reasoning_notes(fields: dict[str, Any], read: str, is_needed: bool) -> tuple[str, ...]:
    """Where it has no place, unless it is in what is `read`. Beside a text or a pair, it is often a judge's."""
    unread = [key for key, text in _columns(fields).items() if str(text).strip() not in read]
    if unread and is_needed:
        renames = {"prompt": "instruction"} | ({} if "response" in fields else {"completion": "output"})
        lead = f'{_ELSE}, rename it to "unused_{unread[0]}". To learn it in a chat, set'
        raise Renamable(f'its "{unread[0]}" has no place in a plain prompt and completion', renames, lead)
    return tuple(f'have a "{key}" column, which is not learned.' for key in unread)


def _columns(fields: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key in REASONING if isinstance(value := fields.get(key), str | list | dict) and value}
    return {key: value for key, value in given.items() if not _is_setting(value)}


def _is_setting(value: Any) -> bool:
    if isinstance(value, str) and value.startswith("{") and isinstance(cell := or_error(decoded, value, ""), dict):
        value = cell
    if isinstance(value, dict):
        return value.keys() <= _SETTINGS and not any(" " in str(one) for one in value.values())
    return (len(text := str(value)) < 20 and bool(_MODE.fullmatch(text))) or not text.strip()
