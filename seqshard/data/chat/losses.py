"""Find what a template would leave out of a conversation.

Looking for the sample's own texts would not do: templates trim and escape them, and a short one turns up by chance. So
the conversation's skeleton is written, in which each text is a word of its own. Samples of one shape share a skeleton.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from seqshard.data.chat.template import KEEP_SYSTEM_PROMPT, OTHER_TEMPLATE, Message, any_of
from seqshard.data.chat.thinking import KNOWN_TAGS, unquoted
from seqshard.data.chat.turns import Turn
from seqshard.data.formats.messages import Conversation
from seqshard.data.stop_tokens import PROBE_TOOL
from seqshard.errors import SampleError

_WORD = re.compile(r"zq(\d+)x")
_OPENING = any_of(tags.opening.strip() for tags in KNOWN_TAGS).pattern
_CLOSING = "|".join(unquoted(tags.closing.strip()) for tags in KNOWN_TAGS)
_TAG = re.compile(f"({_OPENING}|{_CLOSING})")
_BLOCK = re.compile(rf".*?({_CLOSING})|\s*({_OPENING}).*", re.DOTALL)
_REASONING, _CALLS = "the reasoning", ("the tool call", "tool call")
_TEXT, _PARAMETERS = "the text", "the parameters of a tool"
_TEXTS = {"system": "the system prompt", "developer": "the system prompt", "tool": "the tool's result"}
_REMEDIES = {
    "the tool list": "Set data.chat_template to a Jinja file that writes it. If the prompt lists the tools already, "
    'data.columns can rename "tools" to another name, which leaves it out.',
    _PARAMETERS: 'Write them as a JSON schema, {"type": "object", "properties": {...}}, or set data.chat_template.',
    "the system prompt": KEEP_SYSTEM_PROMPT,
    _REASONING: "Set data.reasoning to inline, which learns it in <think> tags, or to drop, or set data.chat_template.",
}
_SCORED_REASONING = (
    "Set data.reasoning to drop, or to inline if the template keeps <think> tags, or set data.chat_template."
)


class _Piece(NamedTuple):
    what: str
    message: int | None
    is_learned: bool


@dataclass
class Skeleton:
    conversation: Conversation
    _pieces: list[_Piece | None] = field(default_factory=list)
    """For each word. None where a template may leave it out, as it would in generation."""
    _ids: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, conversation: Conversation) -> "Skeleton":
        skeleton, messages = cls(conversation), conversation.messages
        answers = (
            () if conversation.is_prompt else (at for at, one in enumerate(messages) if one["role"] == "assistant")
        )
        learned = {at for at in answers if at not in conversation.unlearned}
        last = max(learned, default=len(messages))  # no turn is generated after the messages that follow
        bare = [skeleton._message(one, at, at in learned, at <= last) for at, one in enumerate(messages)]
        tools = conversation.tools and list(map(skeleton._tool, conversation.tools[:2]))
        skeleton.conversation = replace(conversation, messages=bare, tools=tools, notes=())
        return skeleton

    @classmethod
    def key(cls, chat: Conversation) -> str:
        """Equal for conversations whose skeletons a template treats alike. A plain chat's roles tell its skeleton."""
        is_plain = not chat.tools and all(map(_is_one_word, chat.messages))
        chat = chat if is_plain else cls.of(chat).conversation
        messages = [message["role"] for message in chat.messages] if is_plain else chat.messages
        parts = messages, chat.tools, chat.variables, sorted(chat.unlearned), chat.is_prompt, chat.thinks
        return json.dumps([*parts, chat.is_scored], default=str)

    def check(self, turns: Iterable[Turn], is_dropped: bool) -> tuple[str, ...]:
        """`turns` are the skeleton's own. With `is_dropped`, reasoning is not looked for.

        A reward model that only judges a response learns nothing, and its policy needs all of the prompt. So what
        its template has no place for is returned as notes, unless that is a question or an answer.
        """
        in_context, in_turn = set[str](), dict[int | None, set[str]]()
        for turn in turns:
            in_context.update(_WORD.findall("".join(turn.context)))
            in_turn[turn.index] = set(_WORD.findall(turn.completion))
            if turn.is_scored:
                in_turn = dict.fromkeys(in_turn, in_context := set(_WORD.findall("".join(turn.context))))
        lost = [
            piece
            for number, piece in enumerate(self._pieces)
            if piece and str(number) not in (in_turn[piece.message] if piece.is_learned else in_context)
            if not (is_dropped and piece.what == _REASONING)
        ]
        is_judged = self.conversation.is_scored and not any(piece and piece.is_learned for piece in self._pieces)
        if lost and not (is_judged and all(piece.what != _TEXT for piece in lost)):
            # A call needs another template, which may bring back the rest. For reasoning a setting is enough.
            first = min(lost, key=lambda piece: (not piece.what.startswith(_CALLS), piece.what == _REASONING))
            where = "" if first.message is None else f" of message {first.message + 1}"
            remedy = _REMEDIES.get(first.what, OTHER_TEMPLATE)
            if self.conversation.is_scored and first.what == _REASONING:
                remedy = _SCORED_REASONING
            raise SampleError(f"the chat template leaves out {first.what}{where}", remedy=remedy)
        return tuple(dict.fromkeys(f"lose {piece.what}, for which the chat template has no place." for piece in lost))

    def _word(self, piece: _Piece | None) -> str:
        self._pieces.append(piece)
        return f"zq{len(self._pieces) - 1}x"

    def _message(self, message: Message, index: int, is_learned: bool, is_needed: bool) -> Message:
        def piece(what: str, is_kept: bool = True) -> _Piece | None:
            return _Piece(what, index, is_learned) if is_needed and (is_learned or is_kept) else None

        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        text = piece(_TEXTS.get(role, _TEXT) + " beside the tool calls" * bool(calls), is_kept=not calls)
        thought = piece(_REASONING, is_kept=False)
        bare = {key: self._id(value) if key in ("tool_call_id", "name") else value for key, value in message.items()}
        if role == "assistant" and _TAG.search(content) and (block := _BLOCK.match(content)):
            answer = content[block.end() :]
            bare["content"] = self._text(block[0], thought) + self._text(answer, text if is_learned else None)
        elif isinstance(content, str):
            bare["content"] = self._text(content, text)
        else:
            bare["content"] = [
                one | {"text": self._text(one["text"], text)} if "text" in one else one for one in content
            ]
        if "reasoning_content" in message:
            bare["reasoning_content"] = self._word(thought) if message["reasoning_content"].strip() else ""
        if calls:
            names = ["the tool call"] if len(calls) == 1 else [f"tool call {at + 1}" for at in range(len(calls))]
            bare["tool_calls"] = [self._call(call, piece(name)) for call, name in zip(calls, names, strict=True)]
        return bare

    def _text(self, text: str, piece: _Piece | None) -> str:
        """Templates cut a text at the tags of thinking, so those stay."""
        parts = _TAG.split(text)
        return "".join(self._word(piece) if at % 2 == 0 and one.strip() else one for at, one in enumerate(parts))

    def _call(self, call: dict[str, Any], piece: _Piece | None) -> dict[str, Any]:
        function = {"name": self._word(piece), "arguments": {"word": self._word(piece)}}
        bare = {**call, "id": self._id(call["id"])} if "id" in call else call
        return {**bare, "function": function} if "function" in call else bare | function

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = PROBE_TOOL | {"name": self._word(_Piece("the tool list", None, is_learned=False))}
        if _has_bare_parameters(tool):
            name = self._word(_Piece(_PARAMETERS, None, is_learned=False))
            function["parameters"] = {name: {"type": "string", "description": "A word"}}
        return {"type": "function", "function": function} if "function" in tool else function

    def _id(self, given: Any) -> str:
        """Equal where the sample's are, as a template may look for a result's call."""
        return self._ids.setdefault(str(given), f"call{len(self._ids):05}")


def _has_bare_parameters(tool: dict[str, Any]) -> bool:
    """By name and without a schema around them, as in xLAM's data."""
    match tool.get("function", tool):
        case {"parameters": dict(given)} if "properties" not in given:
            return any(isinstance(one, dict) and "type" in one for one in given.values())
    return False


def _is_one_word(message: Message) -> bool:
    text = message["content"]
    return len(message) == 2 and isinstance(text, str) and bool(text.strip()) and not _TAG.search(text)
