"""A chat that goes on while it is sampled: the tool calls in a turn, and the tokens that answer them.

What the model has written is never written again, so a template may drop earlier thinking or rewrite earlier turns.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import numpy as np

from seqshard.data.chat.call_formats import CALL_FORMATS
from seqshard.data.chat.quotes import CUT, quotable, quoted
from seqshard.data.chat.script import Script
from seqshard.data.chat.template import ARGUMENT, QUESTION, RETURNED, Message, Template
from seqshard.data.chat.tokens import ChatTokens
from seqshard.data.chat.turns import Turn
from seqshard.data.document import Document
from seqshard.data.formats.messages import Conversation
from seqshard.data.stop_tokens import PROBE_TOOL, markers_of
from seqshard.data.tokenize import Tokenizing
from seqshard.errors import DataError, SampleError

OPENER_TOKENS = 256
"""So many tokens before a turn hold all that the template writes to open it."""
_END_OF_CALLS = f"8{7**31:o}"
_COUNT = {"count": {"type": "integer", "description": "How many"}}
_PARAMETERS = PROBE_TOOL["parameters"] | {"properties": PROBE_TOOL["parameters"]["properties"] | _COUNT}
_TOOLS = [{"type": "function", "function": PROBE_TOOL | {"parameters": _PARAMETERS}}]
_CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"word": ARGUMENT, "count": 7}}}
_OTHER_TEMPLATE = "Choose a model that was tuned for tools, or set its chat template (in a recipe, data.chat_template)."


class LiveChat:
    def __init__(self, processor: Any, stop_tokens: Collection[int], uses_tools: bool) -> None:
        """Refuses a template with which tools cannot be used. `processor` may be a tokenizer."""
        self._tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self._template = template = Template(tokenizer, processor if processor.chat_template else None)
        self._tokens = ChatTokens(Tokenizing(tokenizer).ids, template.control_tokens)
        self._stops, markers = set(stop_tokens), markers_of(tokenizer)
        self._control = quotable(template.control_tokens)
        # A task may name the tags that it wants the model to write. What a tool returns is data throughout.
        self._in_tasks = quotable([*template.control_tokens, *template.special_tokens])
        self._in_results = quotable([*template.control_tokens, *markers])
        self._format: dict[str, Any] | None = None
        self._own_format = getattr(tokenizer, "response_template", None)
        if uses_tools:
            self._format = self._find_format()

    def _find_format(self) -> dict[str, Any]:
        """The tokenizer's own, or else a common one, if it reads a call back as the template has written it."""
        script = self._script(
            Conversation([QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}], _TOOLS)
        )
        try:
            prompt, written, _ = script.turn(script.conversation.messages[:1], 1)
            result = {"role": "tool", "name": "look_up", "content": RETURNED}
            answer = self._tokenizer.decode(self.answer(script.conversation, [result], None))
        except SampleError as error:
            raise DataError(f"Tools cannot be used with this chat template: {error.fault}. {_OTHER_TEMPLATE}") from None
        for what, word, text in (("list", PROBE_TOOL["name"], prompt), ("results", RETURNED, answer)):
            if word not in text:
                raise DataError(f"The chat template has no place for the tools' {what}. {_OTHER_TEMPLATE}")
        before, turn = self._ids(prompt), self._ids(CUT + written)
        if turn[-1] not in self._stops:
            raise DataError(
                f"The chat template ends a tool call with {self._tokenizer.decode(turn[-1])!r}, at which sampling "
                "does not stop. Add that token to the eos_token_id of the model's generation config."
            )
        for form in filter(None, [self._own_format, *CALL_FORMATS.values()]):
            if [call["function"] for call in self._parsed(form, before, turn, _TOOLS).get("tool_calls", ())] == [
                _CALL["function"]
            ]:
                return form
        raise DataError(
            f"The chat template writes a tool call as {written!r}, which seqshard cannot read back. It knows the "
            f"forms of {', '.join(CALL_FORMATS)}. For another, set the tokenizer's response_template, as "
            "trl.chat_template_utils.add_response_schema does."
        )

    def message(self, before: Sequence[int], turn: Sequence[int], tools: list[Any] | None) -> Message:
        """What the model has sampled in a `turn`. One with a malformed call is plain text, as in TRL."""
        message = self._parsed(self._format, before, turn, tools) if self._format else {}
        return message or {"role": "assistant", "content": self._decoded(turn, skip_special_tokens=True)}

    def _decoded(self, turn: Sequence[int], **options: Any) -> str:
        return self._tokenizer.decode(list(turn[:-1] if turn and turn[-1] in self._stops else turn), **options)

    def _parsed(self, form: dict[str, Any], before: Sequence[int], turn: Sequence[int], tools: Any) -> Message:
        """Empty if it is malformed."""
        prefix = self._tokenizer.decode(list(before[-OPENER_TOKENS:]))
        if form is self._own_format:
            text = self._tokenizer.decode(list(turn))
        else:
            text, prefix = self._decoded(turn), "<think>" * prefix.rstrip().endswith("<think>")
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            parsed = self._tokenizer.parse_response(text, form, prefix=prefix, tools=tools)
            message = {"role": "assistant", "content": "", **parsed}
            if form is not self._own_format:
                message = {key: value.strip() if isinstance(value, str) else value for key, value in message.items()}
            if "tool_calls" in message:
                message["tool_calls"] = list(map(_checked_call, message["tool_calls"]))
            return message
        return {}

    def answer(self, chat: Conversation, results: list[Message], last_token: int | None) -> list[int]:
        """The tokens from the end of a turn of calls to the start of the next turn, with these results as text.

        If the turn's `last_token` is no stop token, as after a stop string, they begin with the template's.
        """
        ids = [f"call{at:05}" for at in range(len(results))]
        results = [{**result, "tool_call_id": one} for result, one in zip(results, ids, strict=True)]
        results = quoted(Conversation(results), self._in_results).messages
        calls = [
            {"type": "function", "id": one["tool_call_id"], "function": {"name": one["name"], "arguments": {}}}
            for one in results
        ]
        calls[-1]["function"]["arguments"] = {"word": _END_OF_CALLS}
        # A system prompt may switch thinking on or off.
        system = [one for one in chat.messages[:1] if one["role"] == "system" and isinstance(one["content"], str)]
        messages = [*system, QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        _, found, rest = self._written(replace(chat, messages=messages)).partition(_END_OF_CALLS)
        if not found:
            raise SampleError("it has no place for a call")
        if not (stop := self._template.first_stop(rest)):
            raise SampleError("it ends a call with no token of its own")
        tokens = self._ids(rest[stop.start() :])
        return tokens[last_token is None or last_token in self._stops :]

    def with_observation(self, prompt: Document, chat: Conversation, observation: str) -> Document:
        """With this text at the end of its last message. Its images and videos keep their tokens and their places."""
        chat = quoted(chat, self._control)
        *earlier, last = [one | {"content": _without_media(one["content"])} for one in chat.messages]
        (told,) = quoted(Conversation([{"content": observation}]), self._in_tasks).messages
        old, new = (
            self._ids(self._written(replace(chat, messages=[*earlier, last | {"content": content}])))
            for content in (last["content"], appended(last["content"], told["content"]))
        )
        same = len(commonprefix([old, new]))  # noqa: RUF071 (these are not paths)
        kept = len(prompt) - len(old) + same
        if kept < max((one.end for one in prompt.media), default=0) or prompt.ids[kept:].tolist() != old[same:]:
            raise SampleError("the chat template does not write the last message's text at the end of the prompt")
        ids = np.concatenate([prompt.ids[:kept], np.array(new[same:], np.int32)])
        return replace(prompt, ids=ids, trained=np.zeros(len(ids), dtype=bool))

    def _script(self, chat: Conversation) -> Script:
        return Script(self._template, self._template.in_dialect(chat))

    def _written(self, chat: Conversation) -> str:
        script = self._script(chat)
        return script.write(script.conversation.messages, True)

    def _ids(self, text: str) -> list[int]:
        return self._tokens.documents([[Turn(0, 0, self._tokens.split(text), "")]])[0].ids.tolist()


def writable(text: str) -> str:
    """A tokenizer takes no lone surrogate, which a tool may read from any file."""
    return text.encode(errors="replace").decode()


def appended(content: str | list[dict[str, Any]], text: str) -> Any:
    return content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]


def _without_media(content: Any) -> Any:
    """The texts on either side of an image are still tokenized apart."""
    if not isinstance(content, list):
        return content
    return [part if "text" in part else {"type": "text", "text": CUT} for part in content]


def _checked_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call has no name")
    json.dumps(function, ensure_ascii=False, default=str).encode()  # an escape may have given a lone surrogate
    arguments = function.get("arguments")
    return {
        "type": "function",
        "function": {"name": function["name"], "arguments": {} if arguments is None else arguments},
    }
