"""Keep a message that quotes a control token, such as `<|im_end|>`, from yielding that token.

The quote gets a `CUT` inside it, which passes through any template, and at which `tokens` parts the text.
transformers' `sanitize_control_tokens` is missing in 5.17, and also makes text of the markers that a model writes.
"""

import json
import re
import secrets
from dataclasses import replace
from typing import Any

from seqshard.data.formats.messages import Conversation

CUT = f"c{secrets.token_hex(12)}"
"""Letters and digits, which no filter escapes. It is random, so that no text has it, and reaches no token."""
_NOTE = "quote a token that opens or closes a turn, such as {}. It is read as ordinary text."


def quoted(conversation: Conversation, control: re.Pattern[str]) -> Conversation:
    data = [conversation.messages, conversation.tools]
    if not (first := control.search(json.dumps(data, ensure_ascii=False, default=str))):
        return conversation
    messages, tools = _with_cuts(data, control)
    return replace(conversation, messages=messages, tools=tools, notes=(*conversation.notes, _NOTE.format(first[0])))


def _with_cuts(value: Any, control: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {_with_cuts(key, control): _with_cuts(item, control) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_cuts(item, control) for item in value]
    return control.sub(_cut, value) if isinstance(value, str) else value


def _cut(token: re.Match[str]) -> str:
    """Before its first letter, where tokenizers part a text anyway."""
    at = next((at for at, character in enumerate(token[0]) if at and character.isalpha()), 1)
    return token[0][:at] + CUT + token[0][at:]
