"""Put a turn's reasoning where the model thinks, and have it learned though the template may cut it.

A turn is given to the template with its reasoning under the template's key, or else in a block that starts its
content. Where the template would not write that first, the block goes before what it writes for the rest of the turn.
Reasoning that has no place is left out here, and `losses` then refuses the sample.
"""

import json
import re
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

from seqshard.data.chat.script import Script
from seqshard.data.chat.template import Message, Template, any_of
from seqshard.data.chat.thinking import KNOWN_TAGS, THINK, Tags, Thinking, is_closed, unquoted
from seqshard.data.formats.messages import Conversation
from seqshard.errors import SampleError

Handling = Literal["inline", "drop"] | None
"""`data.reasoning`."""
_FIELD = "reasoning_content"
_HIDDEN = f"h{secrets.token_hex(12)}"
"""Within a tag, it keeps the template from cutting the text there."""
_SWITCHED = "have reasoning, which the chat template turns off by default. They are written with {}: {}."
_DROPPED = "have reasoning, which data.reasoning: drop leaves out."
_CUT_OFF = "have a thinking block that is never closed, as in a response that was cut off. All of it is reasoning."


class _Parts(NamedTuple):
    thought: str
    block: str
    """The thought with its tags, if it came in the content."""
    rest: Message
    is_cut_off: bool = False


class _Placed(NamedTuple):
    earlier: Message
    """As later prompts are given it. What they keep of it is up to the template."""
    last: Message
    """As it is given while it is the last message."""
    lead: str = ""
    """What the model must write before the template's text for `last`."""
    thought: str | None = None
    """In the thinking block that `last` or `lead` has. None without a block."""


class Reasoning:
    def __init__(self, template: Template, handling: Handling) -> None:
        self._template, self._thinking, self._handling = template, Thinking(template), handling

    def script(self, conversation: Conversation) -> Script:
        turns, notes, thinks = dict[int, _Placed](), list(conversation.notes), conversation.thinks
        # A reward model is given each content as it stands, and no switch for thinking is set for it.
        readable = {} if conversation.is_scored and self._handling != "drop" else self._readable_tags
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                parts = _parted(message, readable)
                if parts.thought.strip():
                    thinks |= not conversation.is_prompt and index not in conversation.unlearned
                    notes += [_CUT_OFF] * parts.is_cut_off + [_DROPPED] * (self._handling == "drop")
                turns[index] = self._with_text_first(self._placed(parts))
        thinks &= not conversation.is_scored
        switch = self._thinking.switch_for(conversation.variables) if thinks and self._handling != "drop" else {}
        notes += [_SWITCHED.format(name, json.dumps(value)) for name, value in switch.items()]
        chat = replace(conversation, variables=conversation.variables | switch, notes=tuple(dict.fromkeys(notes)))

        def having(changed: dict[int, Message]) -> Conversation:
            messages = [changed.get(index, message) for index, message in enumerate(chat.messages)]
            return self._template.in_dialect(replace(chat, messages=messages))

        return Script(
            self._template,
            having({index: turn.earlier for index, turn in turns.items()}),
            dict(enumerate(having({index: self._uncut(turn.last) for index, turn in turns.items()}).messages)),
            lambda index, prompt, written: self._completed(turns[index], index, prompt, written),
        )

    def _placed(self, parts: _Parts) -> _Placed:
        thought, block, rest, _ = parts
        if self._handling == "drop" or not (block or thought.strip()):
            return _Placed(rest, rest)
        key, can_think = self._thinking.key, self._thinking.can_think
        if can_think and key and (placed := self._under(key, thought.strip() if block else thought, rest)):
            return placed
        if can_think and not key:
            return self._in_content(self._tags, parts)
        if self._handling == "inline":
            return self._in_content(THINK, parts)
        if block and self._thinking.writes(None, *_kind(rest)):  # it is only text to this template
            message = {**rest, "content": block + rest["content"]}
            return _Placed(message, message)
        return _Placed(rest, rest)

    def _under(self, key: str, thought: str, rest: Message) -> _Placed | None:
        """None if the template has no place for reasoning in this kind of turn."""
        thinking, keyed = self._thinking, {**rest, key: thought}
        if not thought:
            return _Placed(rest, rest)
        if thinking.writes(key, *_kind(rest)):
            return _Placed(keyed, keyed, thought=thought)
        if all(_kind(rest)) and thinking.takes_text_for_thought:
            joined = {**keyed, key: f"{thought}\n\n{rest['content']}", "content": ""}
            return _Placed(joined, joined, thought=thought)
        return _Placed(keyed, rest, thinking.block.around(thought), thought) if thinking.block else None

    def _in_content(self, tags: Tags, parts: _Parts) -> _Placed:
        block = parts.block if tags.opening.strip() in parts.block else tags.around(parts.thought)
        if not self._thinking.writes(None, *_kind(parts.rest)):
            return _Placed(parts.rest, parts.rest, block, parts.thought)
        message = {**parts.rest, "content": block + parts.rest["content"]}
        return _Placed(message, message, thought=parts.thought)

    def _with_text_first(self, turn: _Placed) -> _Placed:
        """The model stops at a call. So it can write the text only before that, wherever later prompts have it."""
        if "tool_calls" in turn.last and turn.last["content"] and self._template.defers_text:
            return turn._replace(last={**turn.last, "content": ""}, lead=turn.lead + turn.last["content"])
        return turn

    def _uncut(self, message: Message) -> Message:
        """The model writes all of its turn, also a tag at which the template would cut that."""
        texts = {key: message[key] for key in ("content", self._thinking.key) if key in message}
        hide = self._template.cutting_tags.sub
        return message | {key: hide(lambda tag: tag[0][0] + _HIDDEN + tag[0][1:], text) for key, text in texts.items()}

    def _completed(self, turn: _Placed, index: int, prompt: str, written: str) -> str:
        """A turn has one thinking block, of which its prompt may hold the start or all."""
        if turn.lead and turn.thought is not None:
            written = self._empty_block.sub("", written)
        text, (opening, closing) = (turn.lead + written).replace(_HIDDEN, ""), self._tags.stripped()
        ending = prompt.rstrip()
        if ending.endswith(opening):
            space = prompt[len(ending) :]
            if turn.thought is None and not self._empty_block.match(text):
                return (self._tags.closing if space else closing) + text
            again = self._opening.match(text)
            return text[again.end() :].removeprefix(space) if again else text
        if turn.thought is not None and self._thinking.can_think and is_closed(ending):
            if turn.thought.strip():
                raise SampleError(
                    f"message {index + 1} has reasoning, but the chat template turns thinking off for it",
                    remedy="Take out what turns it off, such as /no_think, or set data.reasoning: drop.",
                )
            return self._empty_block.sub("", text)
        return text

    @cached_property
    def _empty_block(self) -> re.Pattern[str]:
        opening, closing = map(re.escape, self._tags.stripped())
        return re.compile(rf"\A\s*({opening}\s*)?{closing}\s*")

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        """With the speaker's header, which a template may write for a turn and leave out of its prompt."""
        header = any_of(self._template.control_tokens).pattern
        return re.compile(rf"\s*(({header})\w*\s*)?{re.escape(self._tags.opening.strip())}")

    @cached_property
    def _tags(self) -> Tags:
        return self._thinking.block or THINK

    @cached_property
    def _readable_tags(self) -> dict[Tags, bool]:
        """With whether a block may lack its opening tag, as in data from a model whose prompt has that."""
        is_expected = self._handling is not None or any(tag in self._template.source for tag in THINK.stripped())
        return {self._tags.stripped(): True, THINK.stripped(): is_expected}


def has_reasoning(message: Message) -> bool:
    known = {tags.stripped(): True for tags in KNOWN_TAGS}
    return message["role"] == "assistant" and bool(_parted(message, known).thought.strip())


def _kind(turn: Message) -> tuple[bool, bool]:
    return "tool_calls" in turn, bool(turn["content"])


def _parted(message: Message, readable: dict[Tags, bool]) -> _Parts:
    if _FIELD not in message:
        return _from_content(message, readable)
    bare = {key: value for key, value in message.items() if key != _FIELD}
    # Some exports have the reasoning in the content too.
    again, _, rest, _ = _from_content(bare, dict.fromkeys(readable, False))
    is_new = again.strip() not in ("", message[_FIELD].strip())
    return _Parts(message[_FIELD] + f"\n\n{again.strip()}" * is_new, "", rest)


def _from_content(message: Message, readable: dict[Tags, bool]) -> _Parts:
    content = message["content"]
    for (opening, closing), may_be_open in readable.items():
        end = re.search(unquoted(closing), content)
        if content.lstrip().startswith(opening):
            end = end or re.search(re.escape(closing), content)
        elif not (end and may_be_open and opening not in content[: end.start()]):
            continue
        head, rest = (content[: end.start()], content[end.end() :].lstrip()) if end else (content, "")
        block = content[: len(content) - len(rest)]
        return _Parts(head.lstrip().removeprefix(opening), block, {**message, "content": rest}, is_cut_off=not end)
    return _Parts("", "", message)
