"""Put a turn's reasoning where the model thinks, and have it learned though the template may cut it."""

import re
import secrets
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from seqshard.data.chat.script import Script
from seqshard.data.chat.template import ANSWER, ANSWERED, ASKED, CALL, QUESTION, Message, Template
from seqshard.data.formats.messages import Conversation
from seqshard.errors import SampleError

Handling = Literal["inline", "drop"] | None
"""`data.reasoning`."""
_FIELD, _THOUGHT = "reasoning_content", "Herons"
_KEYS = (_FIELD, "thinking", "reasoning", "tool_plan")
_SWITCHES = ("enable_thinking", "thinking")
_BLOCK = re.compile(r"\s*(?:<think>|(?!(?s:.*?)<think>))((?s:.*?))</think>\s*")
"""At the start of an answer. Data from a model whose prompt opens the block lacks the first tag."""
_EMPTY_BLOCK = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_HIDDEN = f"h{secrets.token_hex(12)}"
"""Within a tag, it keeps the template from cutting the text there."""
_SWITCHED = "have reasoning, which the chat template turns off by default. They are written with {}: true."
_DROPPED = "have reasoning, which data.reasoning: drop leaves out."
_KEEP = "Set data.reasoning to inline, which learns it in <think> tags, or to drop, or set data.chat_template."


class Tags(NamedTuple):
    opening: str
    closing: str


_THINK = Tags("<think>\n", "\n</think>\n\n")


@dataclass(frozen=True)
class _Place:
    """Where a template has the reasoning of one kind of turn."""

    key: str | None
    """Of the message. None stands for a block at the start of its content."""
    is_written: bool
    """While the turn is the last. If not, it is put before what is written."""
    tags: Tags | None = None


class Reasoning:
    def __init__(self, template: Template, handling: Handling) -> None:
        self._template, self._handling = template, handling
        self._places: dict[tuple[bool, bool], _Place | None] = {}

    def script(self, conversation: Conversation) -> Script:
        messages, as_last, leads = list(conversation.messages), {}, {}
        variables, notes, thinks = conversation.variables, list(conversation.notes), conversation.thinks
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            is_learned = not conversation.is_prompt and index not in conversation.unlearned
            if _FIELD in message or "think>" in message["content"]:
                has_thought = bool(_parted(message)[0].strip())
                if self._handling == "drop":
                    message = _parted(message)[2]
                    notes += [_DROPPED] * has_thought
                thinks |= is_learned and has_thought
                messages[index], as_last[index], leads[index] = self._placed(message, index, is_learned)
            if "tool_calls" in message and message["content"] and self._template.defers_text:
                # The model stops at the call, so it can write the text only before that.
                last = as_last.get(index, message)
                as_last[index], leads[index] = {**last, "content": ""}, leads.get(index, "") + last["content"]
        if thinks and self._handling != "drop" and (switch := self._switch_for(variables)):
            variables = {**variables, switch: True}
            notes.append(_SWITCHED.format(switch))
        history = replace(conversation, messages=messages, variables=variables, notes=tuple(dict.fromkeys(notes)))
        if as_last:
            lasts = replace(history, messages=[as_last.get(at, one) for at, one in enumerate(messages)])
            as_last = dict(enumerate(self._template.in_dialect(lasts).messages))

        def complete(index: int, prompt: str, written: str) -> str:
            return self._completed(prompt, leads.get(index, ""), written).replace(_HIDDEN, "")

        return Script(self._template, self._template.in_dialect(history), as_last, complete)

    def _placed(self, message: Message, index: int, is_learned: bool) -> tuple[Message, Message, str]:
        """The message as later prompts have it, and as the last, and the text to put before what is written of that."""
        thought, block, bare = _parted(message)
        place = self._place("tool_calls" in bare, bool(bare["content"]))
        if block and (place is None or ("<think>" not in block and "</think>" not in self._template.source)):
            return message, message, ""  # it is only text to this template
        if place is None:
            if thought and self._handling != "inline" and is_learned:
                raise SampleError(
                    f"message {index + 1} has reasoning, and the chat template has no place for it", remedy=_KEEP
                )
            place, thought = _Place(None, is_written=True), thought * (self._handling == "inline")
        hidden = {**bare, "content": _hide(bare["content"])}
        if place.key is None:
            own = block or (_within(_THINK, _hide(thought)) if thought else "")
            history = {**bare, "content": own.replace(_HIDDEN, "") + bare["content"]}
            if place.is_written:
                return history, {**bare, "content": own + hidden["content"]}, ""
            return history, hidden, own if thought.strip() else ""
        if not (thought := thought.strip() if block else thought):
            return bare, hidden, ""
        if place.is_written:
            return {**bare, place.key: thought}, {**hidden, place.key: _hide(thought)}, ""
        return {**bare, place.key: thought}, hidden, _within(place.tags or _THINK, _hide(thought))

    def _completed(self, prompt: str, lead: str, written: str) -> str:
        """A prompt may open the thinking block. Then the model does not, and must close it even around nothing."""
        text = lead + _EMPTY_BLOCK.sub("", written) if "</think>" in lead else lead + written
        ending = prompt[-64:]
        for opening, closing in self._all_tags:
            if ending.rstrip().endswith(tag := opening.strip()):
                space = ending.rpartition(tag)[2]
                if text.lstrip().startswith(tag):
                    text = text.lstrip().removeprefix(tag).removeprefix(space)
                return text if closing.strip() in text else (closing if space else closing.strip()) + text
        return text

    @cached_property
    def _all_tags(self) -> list[Tags]:
        own = (self._native(has_calls, has_text=not has_calls) for has_calls in (False, True))
        return [*(place.tags for place in own if place and place.tags), _THINK]

    def _switch_for(self, variables: dict[str, Any]) -> str | None:
        """The variable to set, if the generation prompt would otherwise close the thinking block."""
        if not variables:
            return self._switch
        own = {name: variables[name] for name in _SWITCHES if name in variables}
        for name in own:
            if not own[name] and self._opener(**own) != self._opener(**own | {name: True}):
                raise SampleError(
                    f'it has reasoning, but its "chat_template_kwargs" turn "{name}" off',
                    remedy="Turn that on, or set data.reasoning: drop.",
                )
        return None if self._switch in own else self._switch

    @cached_property
    def _switch(self) -> str | None:
        return next((name for name in _SWITCHES if self._opener(**{name: True}) != self._opener()), None)

    def _opener(self, **variables: Any) -> str:
        return self._template.probe([QUESTION], is_prompt=True, **variables).rpartition(ASKED)[2]

    def _place(self, has_calls: bool, has_text: bool) -> _Place | None:
        if (kind := (has_calls, has_text or not has_calls)) not in self._places:
            self._places[kind] = self._find_place(*kind)
        return self._places[kind]

    def _find_place(self, has_calls: bool, has_text: bool) -> _Place | None:
        if "</think>" in self._opener(**self._thinking):
            return None
        if place := self._native(has_calls, has_text):
            is_after_text = has_calls and has_text and place.tags and self._template.defers_text
            return replace(place, is_written=False) if is_after_text else place
        turn = _turn(has_calls, has_text)
        if other := self._native(not has_calls, has_text=has_calls) or self._native(has_calls, has_text=not has_calls):
            # Gemma 4 writes its block only before calls. gpt-oss rejects one before both text and a call.
            is_taken = other.tags and other.key and self._completion({**turn, other.key: _THOUGHT})
            return replace(other, is_written=False) if is_taken else None
        if "think>" not in self._template.source:
            return None
        inline = {**turn, "content": _within(_THINK, _THOUGHT) + turn["content"]}
        # Given content, DeepSeek-R1's template would leave out the calls.
        return _Place(None, is_written=_THOUGHT in self._completion(inline))

    def _native(self, has_calls: bool, has_text: bool) -> _Place | None:
        turn = _turn(has_calls, has_text)
        for key in _KEYS:
            if _THOUGHT in (reasoned := self._completion({**turn, key: _THOUGHT})):
                plain = self._completion(turn)
                opening, _, closing = reasoned.removesuffix(plain).partition(_THOUGHT)
                is_a_block = reasoned.endswith(plain) and opening.strip() and closing.strip()
                return _Place(key, is_written=True, tags=Tags(opening, closing) if is_a_block else None)
        return None

    @property
    def _thinking(self) -> dict[str, Any]:
        return {self._switch: True} if self._switch else {}

    def _completion(self, turn: Message) -> str:
        """Of a probe. Empty if the template rejects it."""
        probe = self._template.in_dialect(Conversation([QUESTION, turn], variables=self._thinking))
        try:
            return Script(self._template, probe).turn(probe.messages[:1], 1)[1]
        except SampleError:
            return ""


def has_reasoning(message: Message) -> bool:
    return message["role"] == "assistant" and bool(_parted(message)[0].strip())


def _parted(message: Message) -> tuple[str, str, Message]:
    """Its reasoning, the block that this has in its content, if any, and the message without it."""
    if _FIELD in message:
        return message[_FIELD], "", {key: value for key, value in message.items() if key != _FIELD}
    if "</think>" in (content := message["content"]) and (block := _BLOCK.match(content)):
        return block[1], block[0], {**message, "content": content[block.end() :]}
    return "", "", message


def _within(tags: Tags, thought: str) -> str:
    return tags.opening + thought.strip() + tags.closing


def _hide(text: str) -> str:
    return text.replace("think>", f"think{_HIDDEN}>")


def _turn(has_calls: bool, has_text: bool) -> Message:
    return {**CALL, "content": ANSWERED * has_text} if has_calls else ANSWER
