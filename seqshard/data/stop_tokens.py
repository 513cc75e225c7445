"""The tokens at which a chat template ends an assistant's turn, found by rendering it."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

# Words that no template has of its own.
_ANSWER, _REASONING, _ARGUMENT, _LATER_ARGUMENT = "Zebras", "Herons", "Otters", "Walruses"
_QUESTION = "Ibises"
_MARKUP = re.compile(r"<\S+>|\[\S+\]")
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": ["word"]}
PROBE_TOOL: dict[str, Any] = {"name": "look_up", "description": "Lemurs", "parameters": _SCHEMA}
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)

Message = dict[str, Any]


class TurnEnds(NamedTuple):
    answer: list[str]
    call: list[str]
    """Empty if a tool call ends as an answer does."""


def token_list(ids: int | list[int] | tuple[int, ...] | None) -> list[int]:
    """A config's `eos_token_id`, which may be one, several or none."""
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]


def end_of_turn_ids(processor: Any) -> list[int]:
    """After an answer, then after a tool call. Empty without a template, or if it ends turns in ordinary text.

    `processor` may be a tokenizer.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    owner = processor if getattr(processor, "chat_template", None) else tokenizer
    if not getattr(owner, "chat_template", None):
        return []
    markers = markers_of(tokenizer)
    ends = turn_ends(owner, markers)
    return [markers[token] for token in dict.fromkeys([*ends.answer, *ends.call])]


def markers_of(tokenizer: Any) -> dict[str, int]:
    """The added tokens that are markup, and not words or white space, with their ids."""
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or _MARKUP.fullmatch(token.content))
    }


def turn_ends(owner: Any, markers: Collection[str]) -> TurnEnds:
    """`owner` has the template."""
    return _Template(owner, list(markers)).ends() if markers else TurnEnds([], [])


class _Template:
    def __init__(self, owner: Any, markers: list[str]) -> None:
        self._owner, self._markers = owner, set(markers)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True)))})")

    def ends(self) -> TurnEnds:
        return TurnEnds(answer := self._answer_ends(), self._call_ends(answer))

    def _answer_ends(self) -> list[str]:
        # Some templates for images take no plain text.
        for form in (str, lambda text: [{"type": "text", "text": text}]):
            question, answer = (
                {"role": "user", "content": form(_QUESTION)},
                {"role": "assistant", "content": form(_ANSWER)},
            )
            if (last := self._after(_ANSWER, [question, answer])) is not None:
                thought = {"thinking": _REASONING, "reasoning_content": _REASONING}
                inner = self._between(_REASONING, _ANSWER, [question, answer | thought])
                inner |= self._between(_REASONING, _ARGUMENT, [question, _calling(dict, _ARGUMENT) | thought])
                return self._closers(last, _ANSWER, [question, answer], question, inner)
        return []

    def _call_ends(self, answer_ends: list[str]) -> list[str]:
        question = {"role": "user", "content": _QUESTION}
        result = {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": "A result"}
        for form in (dict, json.dumps):
            turn = [question, _calling(form, _ARGUMENT)]
            if (last := self._after(_ARGUMENT, turn)) is not None:
                inner = self._between(
                    _ARGUMENT, _LATER_ARGUMENT, [question, _calling(form, _ARGUMENT, _LATER_ARGUMENT)]
                )
                return [] if set(last) & set(answer_ends) else self._closers(last, _ARGUMENT, turn, result, inner)
        return []

    def _closers(self, last: list[str], word: str, turn: list[Message], reply: Message, inner: set[str]) -> list[str]:
        """`last` follows `word` when nobody replies. `inner` has what also stands within a turn, and so ends none."""
        replied = self._after(word, [*turn, reply]) or []
        shared = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], zip(last, replied, strict=False))]
        if closing := list(self._ends_among(shared, inner)):
            # Of several the last closes the turn, unless the template always goes on to open the next answer.
            opener = self._after(_QUESTION, turn[:1], add_generation_prompt=True) if last[len(shared) :] else None
            return ([token for token in closing if token not in (opener or [])[1:]] or closing)[-1:]
        # The last turn is closed otherwise than earlier ones, or only by the next speaker's token.
        closing = list(self._ends_among(last, inner))[-1:]
        return [*closing, *self._ends_among(replied[len(shared) :][:1], inner)]

    def _ends_among(self, pieces: list[str], inner: set[str]) -> Iterator[str]:
        return (piece for piece in pieces if piece in self._markers and piece not in inner)

    def _after(self, word: str, messages: list[Message], **options: Any) -> list[str] | None:
        """The markers and the texts between them, or None if the template does not write `word`."""
        _, found, rest = self._render(messages, **options).partition(word)
        return self._pieces(rest) if found else None

    def _between(self, first: str, second: str, messages: list[Message]) -> set[str]:
        text, found, _ = self._render(messages).partition(first)[2].partition(second)
        return set(self._pieces(text)) if found else set()

    def _pieces(self, text: str) -> list[str]:
        return [piece.strip() for piece in self._pattern.split(text) if piece.strip()]

    def _render(self, messages: list[Message], **options: Any) -> str:
        return rendered(self._owner, messages, tools=probe_tools(self._owner, messages), **options)


def rendered(owner: Any, messages: list[Message], **options: Any) -> str:
    """Empty if the template takes no such messages, as many take no tool calls."""
    try:
        return owner.apply_chat_template(messages, tokenize=False, **options)
    except TEMPLATE_ERRORS:
        return ""


def probe_tools(owner: Any, messages: list[Message]) -> list[Any] | None:
    """Of a tokenizer's several templates, only a tool list chooses the one that writes calls."""
    is_needed = isinstance(owner.chat_template, dict) and any("tool_calls" in message for message in messages)
    return [{"type": "function", "function": PROBE_TOOL}] if is_needed else None


def _calling(form: Any, *words: str) -> Message:
    calls = [
        {"type": "function", "id": f"call{at:05}", "function": {"name": "look_up", "arguments": form({"word": word})}}
        for at, word in enumerate(words)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
