"""The forms in which templates want the same messages. Each changes only what is not in its form already."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from seqshard.data.digests import digest_of
from seqshard.data.formats.messages import Conversation

Form = Callable[[Conversation], Conversation]


def applied(forms: Iterable[Form], conversation: Conversation) -> Conversation:
    for form in forms:
        conversation = form(conversation)
    return conversation


def text_as_parts(conversation: Conversation) -> Conversation:
    """LLaVA's and Idefics' templates."""

    def parts(content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    return _each(conversation, lambda message: {"content": parts(message["content"])})


def developer_as_system(conversation: Conversation) -> Conversation:
    return _each(conversation, lambda message: {"role": "system"} if message["role"] == "developer" else {})


def null_content(conversation: Conversation) -> Conversation:
    """DeepSeek-R1's template writes calls only where there is no content at all."""
    return _each(
        conversation, lambda message: {"content": message["content"] or None} if "tool_calls" in message else {}
    )


def nested_tools(conversation: Conversation) -> Conversation:
    tools = [one if "function" in one else {"type": "function", "function": one} for one in conversation.tools or ()]
    return replace(conversation, tools=tools or None)


def nested_calls(conversation: Conversation) -> Conversation:
    return _each_call(conversation, _nested)


def arguments_as_text(conversation: Conversation) -> Conversation:
    """DeepSeek-V3's template joins them to its text."""

    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        function = (call := _nested(call))["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return {**call, "function": {**function, "arguments": arguments}}

    return _each_call(conversation, with_text)


def nine_character_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates reject any other. Results without an id answer their calls in order."""

    def fitting(given: Any) -> str:
        return given if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given) else digest_of(given)[:9]

    messages, open_ids = [], deque[str]()
    for index, message in enumerate(conversation.messages):
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            named = [{**call, "id": fitting(call.get("id", [index, at, call]))} for at, call in calls]
            message, open_ids = {**message, "tool_calls": named}, deque(call["id"] for call in named)
        elif message["role"] == "tool":
            in_order = open_ids.popleft() if open_ids else index
            message = {**message, "tool_call_id": fitting(message.get("tool_call_id", in_order))}
        messages.append(message)
    return replace(conversation, messages=messages)


def _nested(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function") or {key: call[key] for key in ("name", "arguments") if key in call}
    return {"type": "function", **call, "function": {**function, "arguments": function.get("arguments", {})}}


def _each(conversation: Conversation, changes: Callable[[dict[str, Any]], dict[str, Any]]) -> Conversation:
    return replace(conversation, messages=[{**message, **changes(message)} for message in conversation.messages])


def _each_call(conversation: Conversation, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Conversation:
    def changes(message: dict[str, Any]) -> dict[str, Any]:
        return {"tool_calls": list(map(change, message["tool_calls"]))} if "tool_calls" in message else {}

    return _each(conversation, changes)
