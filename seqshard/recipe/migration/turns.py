"""Version 1's turns: a conversation is rendered once, and the assistant's turns are sought in that text.

What it learns is at times wrong, and is kept so. A `SampleError` stands wherever it skipped a sample.
"""

import inspect
import json
import re
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from seqshard.data.formats.messages import Conversation, content_text
from seqshard.data.tokenize import Span, check_text_length
from seqshard.errors import SampleError

Message = dict[str, Any]
_NO_TURN = "the chat template does not show an assistant's turn"


class TurnFinder:
    def __init__(self, tokenizer: Any, template_owner: Any) -> None:
        self._owner = template_owner
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._specials = tuple(sorted(specials, key=len, reverse=True))
        self._own_options = {"messages", *inspect.signature(template_owner.apply_chat_template).parameters}

    def render(self, chat: Conversation) -> tuple[str, list[Span]]:
        """The text, and the turns in it that are learned."""
        if chat.variables.keys() & self._own_options:
            raise SampleError('"chat_template_kwargs" has a key that is not a variable of the template')
        if any("tool_calls" in message for message in chat.messages) and self._takes_arguments_as_text:
            chat = replace(chat, messages=list(map(_with_text_arguments, chat.messages)))
        text, turns = (self._text(chat, add_generation_prompt=True), {}) if chat.is_prompt else self._turns(chat)
        check_text_length(len(text))
        return text, [turn for index, turn in turns.items() if index not in chat.unlearned]

    def _turns(self, chat: Conversation) -> tuple[str, dict[int, Span]]:
        messages, turns = chat.messages, dict[int, Span]()
        text = rendered = self._text(chat)
        if messages[-1]["role"] == "assistant" and not self._is_closed(text.rstrip(), messages[-1]):
            answered = replace(chat, messages=[*messages, {"role": "tool", "content": "A result"}])
            opener = self._special_after(text, answered) if messages[-1].get("tool_calls") else None
            text += self._end_of_turn if opener is None else opener
        end, markup = 0, list[str]()
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            is_inner = len(messages) > 8 and index - 1 not in turns and index - 2 in turns and index + 2 < len(messages)
            plain = _plain_round(*messages[index - 1 : index + 2]) if is_inner else None
            # A round that has an earlier one's markup around its own texts has its turn in the same place.
            prompt, answer = map(str.join, plain, (markup[:2], markup[2:])) if plain and markup else ("", "")
            if answer and text.startswith(prompt + answer, end):
                turn = end + len(prompt), end + len(prompt + answer)
            else:
                turn = self._turn(chat, index, text, rendered)
                asked = text[end : turn[0]].split(plain[0]) if plain else []
                answered_with = text[slice(*turn)].split(plain[1]) if plain else []
                markup = asked + answered_with if len(asked) == len(answered_with) == 2 else markup
            if end > turn[0]:
                raise SampleError(_NO_TURN)
            turns[index], end = turn, turn[1]
        return text, turns

    def _turn(self, chat: Conversation, index: int, text: str, rendered: str) -> Span:
        if index == 0:
            raise SampleError(_NO_TURN)
        start, (message, *later) = self._turn_start(chat, index, text), chat.messages[index:]
        through = self._text(chat, index + 1) if later else rendered
        is_rewritten = not text.startswith(through)
        end = self._first_closer(chat, index, through, text, start) if is_rewritten else len(through.rstrip())
        if end <= start:
            raise SampleError(_NO_TURN)
        if not self._is_closed(text[start:end], message) and (stop := self._special_at(rest := text[end:].lstrip())):
            end = len(text) - len(rest) + len(stop)
        written = text[start:end]
        names = [str(call.get("function", call).get("name", "")) for call in message.get("tool_calls", ())]
        following = content_text(later[0]["content"]).strip() if is_rewritten and later else ""
        own = message["content"] + json.dumps(message, ensure_ascii=False, default=str)
        overruns = len(following) > 12 and following in written and following not in own
        if overruns or any(word not in written for word in names or _answer(message).split()[-1:]):
            raise SampleError(_NO_TURN)
        return start, end

    def _turn_start(self, chat: Conversation, index: int, text: str) -> int:
        if text.startswith(prompt := self._text(chat, index, add_generation_prompt=True)):
            return len(prompt)
        history = self._text(chat, index)
        if (start := _agreement(prompt, text)) > len(history):
            return start
        if not prompt.startswith(history):
            raise SampleError(_NO_TURN)
        asked = replace(chat, messages=[*chat.messages[:index], {"role": "user", "content": "A question"}])
        fork, opener = _agreement(self._text(asked), text), prompt.removeprefix(history)
        opened = next(at for at in range(max(fork - len(opener), 0), fork + 1) if opener.startswith(text[at:fork]))
        if (start := opened + _agreement(opener, text[opened:])) <= fork:
            raise SampleError(_NO_TURN)
        return start

    def _first_closer(self, chat: Conversation, index: int, through: str, text: str, start: int) -> int:
        last = next((token for token in self._specials if through.rstrip().endswith(token)), "")
        closers = filter(None, [self._end_of_turn, last or self._special_after(through, chat, index + 2)])
        return min((at + len(token) for token in closers if (at := text.find(token, start)) >= 0), default=0)

    def _is_closed(self, written: str, message: Message) -> bool:
        is_own = bool(answer := _answer(message)) and written.endswith(answer)
        return written.endswith(self._specials) and (not is_own or written.endswith(self._end_of_turn))

    def _special_after(self, text: str, chat: Conversation, count: int | None = None) -> str | None:
        longer = self._text(chat, count)
        return self._special_at(longer.removeprefix(text).lstrip()) if longer.startswith(text) else None

    def _special_at(self, text: str) -> str:
        return next((token for token in self._specials if text.startswith(token)), "")

    @cached_property
    def _end_of_turn(self) -> str:
        turns = [("user", "Hello"), ("assistant", "An answer"), ("user", "Thanks")]
        text = self._text(Conversation([{"role": role, "content": content} for role, content in turns]))
        return self._special_at(text.partition("An answer")[2].lstrip())

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        call = {"type": "function", "id": "call12345", "function": {"name": "look_up", "arguments": {"word": "a"}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages: list[Message] = [{"role": "user", "content": "Hello"}, answer]
        for form, sign in ((messages, "{'word': 'a'}"), (list(map(_with_text_arguments, messages)), '{"word": "a"}')):
            try:
                return sign in self._text(Conversation(form))
            except SampleError:
                continue
        return False

    def _text(self, chat: Conversation, count: int | None = None, **options: Any) -> str:
        options |= chat.variables
        try:
            return self._owner.apply_chat_template(chat.messages[:count], tools=chat.tools, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise SampleError(f"the chat template rejects it ({json.dumps(str(error))})") from None


def _plain_round(question: Message, answer: Message, following: Message) -> tuple[str, str] | None:
    if question["role"] != "user" or following["role"] != "user" or len(question) != 2 or len(answer) != 2:
        return None
    texts = question["content"], answer["content"]
    if not all(isinstance(text, str) and text and text == text.strip() for text in texts):
        return None
    return None if texts[1][0] in "<[" or texts[1][-1] in ">]" or "think>" in texts[1] else texts


def _with_text_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False, default=str)
        calls.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _agreement(first: str, second: str) -> int:
    common = commonprefix([first, second])  # noqa: RUF071 (these are not paths)
    return len(re.sub(r"<[^<>\s]*\Z", "", common))


def _answer(message: Message) -> str:
    return message["content"].rpartition("</think>")[2].strip()
