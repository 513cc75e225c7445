"""Write a conversation with the chat template, and find the assistant's turns in the text."""

import inspect
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from seqshard.data.formats.messages import Conversation, content_text
from seqshard.errors import DataError, SampleError

Span = tuple[int, int]
_SHORT_CHAT = 8
"""Up to so many messages, every turn is found by rendering the conversation up to it."""


class ChatRenderer:
    """A turn runs from the end of its generation prompt through its end token. No generation tags are needed."""

    def __init__(self, tokenizer: Any, template_owner: Any = None) -> None:
        self._template_owner = tokenizer if template_owner is None else template_owner
        if not self._template_owner.chat_template:
            raise DataError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template. "
                "Set data.chat_template to a Jinja file, or choose the model's instruction-tuned form."
            )
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._specials = tuple(sorted(specials, key=len, reverse=True))
        self._own_options = {"messages", *inspect.signature(self._template_owner.apply_chat_template).parameters}

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """DeepSeek-V3's template joins a call's arguments to its text, and others print them as Python would."""
        call = {"type": "function", "id": "call12345", "function": {"name": "look_up", "arguments": {"word": "a"}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages: list[Any] = [{"role": "user", "content": "Hello"}, answer]
        try:
            return "{'word': 'a'}" in self._render(Conversation(messages))
        except SampleError:
            try:
                return '{"word": "a"}' in self._render(Conversation(list(map(_with_text_arguments, messages))))
            except SampleError:
                return False

    @cached_property
    def _end_of_turn(self) -> str:
        """The special token that follows an answer when the user speaks next, or "" if none does."""
        turns = [("user", "Hello"), ("assistant", "An answer"), ("user", "Thanks")]
        text = self._render(Conversation([{"role": role, "content": content} for role, content in turns]))
        return self._special_at_start(text.partition("An answer")[2].lstrip())

    def _special_at_start(self, text: str) -> str:
        return next((token for token in self._specials if text.startswith(token)), "")

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the turns in it that are to be learned."""
        if taken := sorted(conversation.variables.keys() & self._own_options):
            raise SampleError(f'"chat_template_kwargs" has "{taken[0]}", which is not a variable of the template')
        if any("tool_calls" in message for message in conversation.messages) and self._takes_arguments_as_text:
            conversation = replace(conversation, messages=list(map(_with_text_arguments, conversation.messages)))
        if conversation.is_prompt:
            return self._render(conversation, add_generation_prompt=True), []
        messages = conversation.messages
        text = rendered = self._render(conversation)
        if messages[-1]["role"] == "assistant" and not self._is_closed(text.rstrip(), messages[-1]):
            # GLM's answers stop at the token that opens the next turn, which the last one must learn too.
            text += self._next_opener(conversation, text)
        turns: dict[int, Span] = {}
        before, end, pattern = -1, 0, None
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            is_inner = len(messages) > _SHORT_CHAT and before == index - 2 >= 0 and index + 2 < len(messages)
            if not (turn := pattern.find(messages, index, text, end) if pattern and is_inner else None):
                turn = self._turn(conversation, index, text, rendered)
                pattern = (is_inner and RoundPattern.of(messages, index, text, end, turn)) or pattern
            if end > turn[0]:
                raise SampleError(f"the chat template does not show where message {before + 1} ends")
            turns[index], before, end = turn, index, turn[1]
        return text, [turn for index, turn in turns.items() if index not in conversation.unlearned]

    def _is_closed(self, written: str, message: dict[str, Any]) -> bool:
        """Whether the template put a special token at the end. An answer may end in one of its own."""
        answer = _answer(message)
        is_own = bool(answer) and written.endswith(answer)
        return written.endswith(self._specials) and (not is_own or written.endswith(self._end_of_turn))

    def _next_opener(self, conversation: Conversation, text: str) -> str:
        """The special token that would follow `text`. After a tool call, it is the tool that speaks."""
        if conversation.messages[-1].get("tool_calls"):
            messages = [*conversation.messages, {"role": "tool", "content": "A result"}]
            if (opener := self._special_after(text, replace(conversation, messages=messages))) is not None:
                return opener
        return self._end_of_turn

    def _special_after(self, text: str, conversation: Conversation, count: int | None = None) -> str | None:
        """The special token with which this conversation goes on from `text`, or None if it rewrites that."""
        longer = self._render(conversation, count)
        return self._special_at_start(longer.removeprefix(text).lstrip()) if longer.startswith(text) else None

    def _turn(self, conversation: Conversation, index: int, text: str, rendered: str) -> Span:
        """The span of `text` that the assistant writes in message `index`. `rendered` lacks any added end token."""
        if index == 0:
            raise SampleError("the first message is the assistant's, so it has no prompt to answer")
        if (start := self._turn_start(conversation, index, text)) is not None:
            through = self._render(conversation, index + 1) if conversation.messages[index + 1 :] else rendered
            # Some templates rewrite a turn once another follows: they drop its thinking, or close it otherwise.
            rewritten = not text.startswith(through)
            end = self._first_closer(conversation, index, through, text, start) if rewritten else len(through.rstrip())
            if end > start:
                if not self._is_closed(text[start:end], conversation.messages[index]):
                    rest = text[end:].lstrip()
                    end = len(text) - len(rest) + len(stop) if (stop := self._special_at_start(rest)) else end
                _check_turn(conversation.messages, index, text[start:end], rewritten)
                return start, end
        raise SampleError(
            f"the chat template does not write message {index + 1} after its generation prompt, so the "
            "assistant's tokens cannot be told from the rest"
        )

    def _turn_start(self, conversation: Conversation, index: int, text: str) -> int | None:
        """Where the generation prompt of message `index` ends in `text`."""
        prompt = self._render(conversation, index, add_generation_prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        history = self._render(conversation, index)
        # A generation prompt may open a thinking block that the template leaves out of finished turns.
        if (start := _agreement(prompt, text)) > len(history):
            return start
        if not prompt.startswith(history):
            return None
        # A later question may have made the template rewrite the history too. Any question does so alike, and
        # that text parts from this one within the generation prompt.
        asked = [*conversation.messages[:index], {"role": "user", "content": "A question"}]
        fork = _agreement(self._render(replace(conversation, messages=asked)), text)
        opener = prompt.removeprefix(history)
        opened = next(at for at in range(max(fork - len(opener), 0), fork + 1) if opener.startswith(text[at:fork]))
        start = opened + _agreement(opener, text[opened:])
        return start if start > fork else None

    def _first_closer(self, conversation: Conversation, index: int, through: str, text: str, start: int) -> int:
        """Where the first token after `start` ends that closes a turn in general, or closes `through`."""
        closers = [self._end_of_turn, next((token for token in self._specials if through.rstrip().endswith(token)), "")]
        if not closers[1] and (opener := self._special_after(through, conversation, index + 2)):
            # Without an end token, the next speaker's token closes the turn, and that may be a tool's.
            closers.append(opener)
        return min((at + len(token) for token in closers if token and (at := text.find(token, start)) >= 0), default=0)

    def _render(self, conversation: Conversation, count: int | None = None, **options: Any) -> str:
        options |= conversation.variables
        try:
            return self._template_owner.apply_chat_template(
                conversation.messages[:count], tools=conversation.tools, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise SampleError(f"the chat template rejects it ({json.dumps(str(error))})") from None


@dataclass(frozen=True)
class RoundPattern:
    """What the template wrote around a question and its answer, in a round whose turn was found by rendering.

    A later round that has exactly this text around its own question and answer has its turn in the same place.
    That finds the turns of a long chat in linear time, where rendering it up to each turn would take quadratic.
    """

    before_question: str
    after_question: str
    before_answer: str
    after_answer: str

    @classmethod
    def of(cls, messages: list[dict[str, Any]], index: int, text: str, at: int, turn: Span) -> "RoundPattern | None":
        """`at` is where the turn before this one ends."""
        if (texts := _plain_round(messages, index)) is None:
            return None
        pieces = [*text[at : turn[0]].split(texts[0]), *text[turn[0] : turn[1]].split(texts[1])]
        return cls(*pieces) if len(pieces) == 4 and text.count(texts[0], at, turn[0]) == 1 else None

    def find(self, messages: list[dict[str, Any]], index: int, text: str, at: int) -> Span | None:
        if (texts := _plain_round(messages, index)) is None:
            return None
        prompt = self.before_question + texts[0] + self.after_question
        turn = self.before_answer + texts[1] + self.after_answer
        return (at + len(prompt), at + len(prompt) + len(turn)) if text.startswith(prompt + turn, at) else None


def _plain_round(messages: list[dict[str, Any]], index: int) -> tuple[str, str] | None:
    """The question and the answer, if they are only text, another question follows, and no markup is at their edges."""
    question, answer, following = messages[index - 1 : index + 2]
    if question["role"] != "user" or following["role"] != "user" or len(question) != 2 or len(answer) != 2:
        return None
    texts = question["content"], answer["content"]
    if not all(isinstance(text, str) and text and text == text.strip() for text in texts):
        return None
    return None if texts[1][0] in "<[" or texts[1][-1] in ">]" or "think>" in texts[1] else texts


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False, default=str)
        calls.append({"type": "function", **call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _agreement(first: str, second: str) -> int:
    """The length of their common start. `<think>` and `<tool_call>` have nothing in common."""
    common = commonprefix([first, second])  # noqa: RUF071 (these are not paths)
    return len(re.sub(r"<[^<>\s]*\Z", "", common))


def _answer(message: dict[str, Any]) -> str:
    """An assistant's text after its thinking, which a template may drop."""
    return message["content"].rpartition("</think>")[2].strip()


def _check_turn(messages: list[dict[str, Any]], index: int, written: str, rewritten: bool) -> None:
    """What will be learned of a turn must hold its tool calls or its answer, and nothing of the next message."""
    message = messages[index]
    for call in message.get("tool_calls", ()):
        if str(call.get("function", call).get("name", "")) not in written:
            raise SampleError(f"the chat template leaves out the tool calls of message {index + 1}")
    answer = _answer(message).split()
    if answer and answer[-1] not in written and not message.get("tool_calls"):
        raise SampleError(f"the chat template leaves out the text of message {index + 1}")
    # Short texts turn up in a template's own markup by chance.
    following = content_text(messages[index + 1]["content"]).strip() if rewritten and messages[index + 1 :] else ""
    if len(following) > 12 and following in written:
        own = message["content"] + json.dumps(message, ensure_ascii=False, default=str)
        if following not in own:
            raise SampleError(f"the chat template does not show where message {index + 1} ends")
