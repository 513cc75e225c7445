"""Keep a message that quotes a control token, such as `<|im_end|>`, from yielding that token.

The quote gets a `CUT` inside it, which passes through any template, and at which `tokens` parts the text.
transformers' `sanitize_control_tokens` is missing in 5.17, and also makes text of the markers that a model writes.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from seqshard.data.chat.template import any_of
from seqshard.data.formats.messages import Conversation

CUT = f"9{7**32:o}"
"""Digits, which no filter escapes or capitalizes. It is the same in all processes, as a call's id may be a digest of
its text. Where a text has these digits, they are cut as a quote is: with a single 9, they cannot overlap themselves."""
_NOTE = "quote a token that opens or closes a turn, such as {}. It is read as ordinary text."
_FIRST_WORD = re.compile(r"[\W\d_]*[^\W\d_]+(?=[\W\d_])")


def quotable(control_tokens: list[str]) -> re.Pattern[str]:
    return any_of([*control_tokens, CUT])


def quoted(conversation: Conversation, control: re.Pattern[str]) -> Conversation:
    if not (first := first_quote(conversation, control)):
        return conversation
    messages = [_with_joined_parts(message, control) for message in conversation.messages]
    messages, tools, texts = _with_cuts([messages, conversation.tools, _texts_among(conversation.variables)], control)
    variables, notes = conversation.variables | texts, (*conversation.notes, _NOTE.format(first))
    return replace(conversation, messages=messages, tools=tools, variables=variables, notes=notes)


def first_quote(conversation: Conversation, tokens: re.Pattern[str]) -> str | None:
    """One of these tokens that the conversation has in a text of its own."""
    texts = [text for message in conversation.messages for text in _strings(_with_joined_parts(message, tokens))]
    texts += _strings([conversation.tools, _texts_among(conversation.variables)])
    return found[0] if (found := tokens.search("\0".join(texts))) else None


def _texts_among(variables: dict[str, Any]) -> dict[str, Any]:
    """One such as `eos_token` is meant as a token."""
    return {name: value for name, value in variables.items() if not name.endswith("_token")}


def _with_joined_parts(message: dict[str, Any], tokens: re.Pattern[str]) -> dict[str, Any]:
    """Text parts that follow each other become one, if only together they spell a token."""
    if not isinstance(message["content"], list):
        return message
    parts = []
    for is_text, group in groupby(message["content"], key=lambda part: "text" in part):
        run = list(group)
        texts = [part["text"] for part in run] if is_text else []
        is_spelled = len(tokens.findall("".join(texts))) > len(tokens.findall("\0".join(texts)))
        parts += [run[0] | {"text": "".join(texts)}] if is_spelled else run
    return {**message, "content": parts}


def _strings(value: Any) -> Iterator[str]:
    for item in (*value, *value.values()) if isinstance(value, dict) else value:
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list | tuple):
            yield from _strings(item)


def _with_cuts(value: Any, control: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_with_cuts(key, control): _with_cuts(item, control) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_cuts(item, control) for item in value]
    return control.sub(_cut, value) if isinstance(value, str) else value


def _cut(token: re.Match[str]) -> str:
    """After its first letters, where pre-tokenizers part a text anyway. Some join a bracket to the word after it."""
    at = word.end() if (word := _FIRST_WORD.match(token[0])) else 1
    return token[0][:at] + CUT + token[0][at:]
