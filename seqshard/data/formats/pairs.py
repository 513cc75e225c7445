"""Read preference pairs: a chosen and a rejected response to one prompt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from seqshard.data.chat.reasoning import has_reasoning
from seqshard.data.document import Document
from seqshard.data.files.records import Record, or_error
from seqshard.data.formats.canonical import canonical_entries
from seqshard.data.formats.columns import Renamable
from seqshard.data.formats.messages import Conversation, content_text
from seqshard.data.formats.prompts import (
    PROMPT_KEYS,
    PromptedSchema,
    check_asks,
    check_plain_prompt,
    read_chat,
)
from seqshard.data.formats.reasoning_column import reasoning_notes
from seqshard.data.formats.sft import SIDES, Example, Sample, Text, with_targets
from seqshard.data.formats.suggestions import renames_by_name
from seqshard.data.formats.synonyms import role_of
from seqshard.data.formats.values import check_no_unread_context, text_of, text_or_turns
from seqshard.data.formats.weights import check_sample_weight
from seqshard.errors import SampleError

_SAME = '"chosen" and "rejected" are the same, so it would teach nothing'
_LIKELY_PROMPTS = ("question", "query", "problem", "context", "input")
_OPENERS = ("system", "developer", "user")


@dataclass(frozen=True)
class PairSchema(PromptedSchema):
    kind: ClassVar[str] = "pairs"
    expected: ClassVar[str] = "chosen and rejected"
    row_size: ClassVar[int | None] = 2
    too_long: ClassVar[str] = "its prompt and longer response have {length:,} tokens, and data.max_length is {limit:,}"
    overlong_rules: ClassVar[tuple[str, ...]] = ("truncate", "drop")

    def _is_complete(self, fields: dict[str, Any]) -> bool:
        return fields.keys() >= set(SIDES)

    def _choices(self) -> Sequence[Sequence[str]]:
        return [("instruction" if self.format == "auto" else PROMPT_KEYS[self.format], *SIDES), SIDES]

    def _example(self, record: Record, vision: bool) -> Example:
        fields = self._fields_of(record)
        name, samples, finish = self._pair(fields, record, vision)
        check_sample_weight(fields)
        if notes := reasoning_notes(fields, "", is_needed=False):
            samples = [replace(sample, notes=(*sample.notes, *notes)) for sample in samples]
        return Example(name, samples, finish)

    def _pair(self, fields: dict[str, Any], record: Record, vision: bool) -> Example:
        if missing := [side for side in SIDES if side not in fields]:
            if missing[1:]:
                raise self._misfit(record, fields, self.expected)
            if renames := renames_by_name(fields, missing[0]):
                raise Renamable(f'its "{missing[0]}" is missing', renames)
            raise SampleError(f'its "{missing[0]}" is missing')
        if (key := self._prompt_key(fields)) is None and self.format != "auto":
            raise SampleError(
                f'it has no "{PROMPT_KEYS[self.format]}", where data.format: {self.format} has the prompt'
            )
        prompt = None if key is None else self._prompt(fields, key, vision)
        sides = [_response(fields, side) for side in SIDES]
        are_full = [isinstance(side, list) and role_of(side[0]) in _OPENERS for side in sides]
        if key == "prompt" and not all(are_full):
            check_no_unread_context(fields, "a pair")
        name = key or "implicit prompt"
        if not any(isinstance(value, list) for value in (prompt, *sides)):
            return Example(name, _texts(fields, key, vision), partial(_finished, is_text=True))
        if are_full[0] != are_full[1]:
            raise SampleError('one of "chosen" and "rejected" is a full conversation, and the other only a response')
        turns = [_as_turns(side, "assistant") for side in sides]
        before = _as_turns(prompt, "user")
        if not are_full[0] and prompt is None:
            raise _no_prompt(fields)
        # Full conversations hold the prompt already, unless that is only the system's.
        repeats = are_full[0] and (role_of(turns[0][0]) != "user" or "user" in map(role_of, before))
        chats = [read_chat(side if repeats else [*before, *side], fields, vision, record) for side in turns]
        if repeats and key is not None:
            _check_repeated(before, key, chats)
        return Example(name, _responses_only(chats), partial(_finished, is_text=False))


@dataclass(frozen=True)
class ScoredPairSchema(PairSchema):
    """For a reward model, which does not generate its responses."""

    def example(self, record: Record, vision: bool) -> Example:
        example = super().example(record, vision)
        chats: list[Sample] = [replace(one, is_scored=True) for one in example.samples if isinstance(one, Conversation)]
        return Example(example.format, chats, partial(_finished, is_text=False, is_scored=True)) if chats else example


def _response(fields: dict[str, Any], key: str) -> str | list[Any]:
    if (response := text_or_turns(fields, key)) == []:
        raise SampleError(f'"{key}" has no message')
    return response


def _as_turns(value: str | list[Any] | None, role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


def _no_prompt(fields: dict[str, Any]) -> SampleError:
    if likely := _likely_prompt(fields):
        is_chat = isinstance(or_error(text_or_turns, fields, likely), list)
        renames = {likely: "prompt" if is_chat else "instruction"}
        return Renamable(f'it has no "prompt", and its "{likely}" would be left out', renames)
    return SampleError('its prompt is empty: it has no "prompt", and "chosen" and "rejected" do not start with one')


def _likely_prompt(fields: dict[str, Any]) -> str | None:
    names = {name.strip().lower(): name for name, one in fields.items() if isinstance(one, str | list) and one}
    return next((names[name] for name in _LIKELY_PROMPTS if name in names), None)


def _texts(fields: dict[str, Any], prompt_key: str | None, vision: bool) -> list[Sample]:
    responses = [text_of(fields, side) for side in SIDES]
    if responses[0] == responses[1]:
        raise SampleError(_SAME)
    if prompt_key is None:
        # Two answers may start alike by chance, which must not pass for their prompt.
        prompt = responses[0][: _shared(*responses)].removesuffix(" ")
        if not prompt.strip() or _likely_prompt(fields):
            raise _no_prompt(fields)
        responses = [response[len(prompt) :] for response in responses]
    else:
        prompt = text_of(fields, prompt_key)
    check_plain_prompt(prompt, fields, vision)
    return [Text(prompt, response) for response in responses]


def _check_repeated(prompt: list[Any], key: str, chats: list[Conversation]) -> None:
    """A prompt beside full conversations is not read, so it must say nothing that they do not."""
    written = [_words(content_text(message["content"])) for chat in chats for message in chat.messages]
    if not all(any(_words(entry.text) in text for text in written) for entry in canonical_entries(prompt)):
        raise SampleError(
            f'"chosen" and "rejected" are full conversations, but do not hold its "{key}"',
            f'data.columns can rename "{key}" to another name, which leaves it out',
        )


def _words(text: str) -> str:
    """Without white space and the tags of media."""
    return re.sub(r"\s|<image>|<video>|<audio>|<IMG_CONTEXT>|<VIDEO_CONTEXT>", "", text)


def _responses_only(chats: list[Conversation]) -> list[Sample]:
    """The prompt is the messages that the two share."""
    count = _shared(*(chat.messages for chat in chats))
    prompt = chats[0].messages[:count]
    shown = sum(part["type"] != "text" for one in prompt if isinstance(one["content"], list) for part in one["content"])
    if chats[0].media[:shown] != chats[1].media[:shown]:
        raise SampleError('"chosen" and "rejected" show different images or other media, so their prompts differ')
    if all(len(chat.messages) == count for chat in chats):
        raise SampleError(_SAME)
    for side, chat in zip(SIDES, chats, strict=True):
        if not (response := chat.messages[count:]):
            raise SampleError(f'"{side}" has no response after the messages that the two share')
        if response[0]["role"] != "assistant":
            raise SampleError(
                f'"chosen" and "rejected" first differ in a {response[0]["role"]} message, so they answer different '
                "prompts"
            )
        if response[-1]["role"] != "assistant":
            raise SampleError(f'"{side}" does not end with the assistant\'s turn')
        if max(chat.unlearned, default=-1) >= count:
            raise SampleError(f'"{side}" has a turn that is marked as not learned, but responses are compared in full')
    check_asks(prompt)
    earlier = {at for at, message in enumerate(prompt) if message["role"] == "assistant"}
    # A template's switch for thinking changes the prompt, which must be the same for both.
    thinks = any(has_reasoning(message) for chat in chats for message in chat.messages[count:])
    return [replace(chat, unlearned=chat.unlearned | earlier, thinks=thinks) for chat in chats]


def _finished(documents: list[Document], is_text: bool, is_scored: bool = False) -> list[Document]:
    """Both responses start at one token, so that their probabilities are conditional on the same ones.

    A token of plain text may hold the prompt's end together with the start of one response, and not of the other. Of a
    response with several paths, the first starts with the prompt, and comes first in `ids`.
    """
    chosen, rejected = with_targets(documents)
    length = min(len(chosen), len(rejected))
    common = int(np.append(chosen.ids[:length] != rejected.ids[:length], True).argmax())
    if common == len(chosen) == len(rejected) and chosen.forks == rejected.forks:
        raise SampleError('"chosen" and "rejected" give the same tokens, so it would teach nothing')
    starts = [int(document.trained.argmax()) for document in documents]
    if not (is_text or is_scored) and common < min(starts):
        raise SampleError("the chat template writes the prompt differently before the two responses")
    if is_text and common == 0:
        raise SampleError("its prompt has no token of its own, so the responses' first tokens cannot be predicted")
    for document, start in zip(documents, starts, strict=True):
        document.trained[max(min(common, *starts), 1) : start] = True
    return documents
