"""Version 1's samples, pairs and prompts.

Today's formats cannot stand in for them, even behind a filter: they join turns, move reasoning, rewrite tools, and
both take and refuse more. One record that is skipped otherwise would shift a stream, whose fingerprint cannot show it.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any

from seqshard.data.files.json_files import decoded
from seqshard.data.files.records import Record, or_error
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.pairs import PairSchema, _finished
from seqshard.data.formats.parts import MEDIA_KEYS
from seqshard.data.formats.prompts import PromptSchema, _plain, _with_fields, check_asks
from seqshard.data.formats.sft import (
    FORMATS,
    SIDES,
    TOKEN_KEYS,
    Example,
    Sample,
    Schema,
    Text,
    read_token_ids,
    with_targets,
)
from seqshard.data.formats.synonyms import is_like_turn, present_fields
from seqshard.data.formats.values import check_no_unread_context, needs_template, text_of, turns_of
from seqshard.errors import SampleError
from seqshard.recipe.migration.messages import Fields, Parts, content_of, read_chat, require, role_of

_OTHER_NAMES = {
    "conversations": "conversation",
    "output": "response",
    "completion": "response",
    "input": "context",
    "system": "system_prompt",
}
_KEYS = {"history", "tools", "functions", "chat_template_kwargs", *SIDES, *TOKEN_KEYS, *MEDIA_KEYS}
_KEYS = _KEYS.union(*FORMATS.values(), *_OTHER_NAMES.items())
_LIKE_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*(["'])(role|content|from|value)\2""", re.IGNORECASE)
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""")


class _Samples(Schema):
    def is_sample(self, names: Iterable[str]) -> bool:
        blank = {name.strip().lower(): "" for name in names}
        if self._is_complete(self._known(blank)):
            return True
        # Or the JSON reader would take an array that starts with such a record for one chat. It may hold the samples.
        if not isinstance(names, dict) or not is_like_turn(names):
            return False
        firsts = (one[0] for one in names.values() if isinstance(one, list) and one)
        return not any(isinstance(first, dict) and self.is_sample(list(first)) for first in firsts)

    def is_blank(self, given: Fields) -> bool:
        return False

    def example(self, record: Record, vision: bool) -> Example:
        try:
            require(isinstance(record.fields, dict))
            return self._read(self._known(record.fields), record._replace(with_nulls=None), vision)
        except SampleError:
            super().example(record, vision)  # which names the fault, if it still is one
            raise

    def _known(self, given: Fields) -> Fields:
        present = present_fields(self._renamed(given), _KEYS)
        fields = {key: one for key, one in present.items() if not (isinstance(one, float) and math.isnan(one))}
        for key, other in _OTHER_NAMES.items():
            if other in fields and fields.get(key, "") == "":
                fields[key] = fields[other]
        if {"input", "output"} <= fields.keys() and not fields.keys() & {"prompt", "messages", "conversations"}:
            fields.setdefault("instruction", "")
        return fields

    def _read(self, fields: Fields, record: Record, vision: bool) -> Example:
        chosen = "text" if self.format == "files" else self.format
        found = [name for name, keys in FORMATS.items() if chosen in ("auto", name) and fields.keys() >= set(keys)]
        if found == ["alpaca", "text"] and text_of(fields, "output").strip() in str(fields["text"]):
            found.pop()
        require(len(found) == 1 and not (chosen == "auto" and found == ["text"] and "instruction" in fields))
        (name,), turns, context = found, None, 0
        if name in ("messages", "sharegpt"):
            turns = turns_of(fields, FORMATS[name][0])
        elif name == "alpaca":
            require(text_of(fields, "output").strip())
            turns = _alpaca_prompt(fields, vision) + _as_turns(text_of(fields, "output"), "assistant")
        elif name == "completion":
            check_no_unread_context(fields, "a prompt and completion")
            prompt, answer = (_listed_or_text(fields, key) for key in FORMATS[name])
            if isinstance(prompt, list) or isinstance(answer, list):
                context = len(before := _as_turns(prompt, "user"))
                turns = before + _as_turns(answer, "assistant")
        if turns is not None:
            (chat := read_chat(turns, fields, vision, record.folder, context)).check_learned()
            require(chat.messages[-1]["role"] == "assistant" or not fields.keys() >= set(SIDES))
            return Example(name, [chat], with_targets)
        require(not Parts(fields, vision).missing_tags() and not (name == "completion" and needs_template(fields)))
        if name == "tokens":
            return Example(name, [read_token_ids(fields)], with_targets)
        require((learned := text_of(fields, FORMATS[name][-1])).strip())
        return Example(name, [Text("" if name == "text" else text_of(fields, "prompt"), learned)], with_targets)


class _Prompts(_Samples, PromptSchema):
    def _read(self, fields: Fields, record: Record, vision: bool) -> Example:
        require(key := self._prompt_key(fields) or "")
        sample: Sample
        if isinstance(prompt := _prompt(fields, key, vision), str):
            sample = _plain_text(prompt, None, fields, vision)
        else:
            sample = replace(read_chat(prompt, fields, vision, record.folder, places_media=vision), is_prompt=True)
            check_asks(prompt := sample.messages)
            require(prompt[-1]["role"] != "assistant")
        columns = {"prompt": _plain(prompt), **self._other_columns(record, key)}
        return Example(key, [sample], partial(_with_fields, columns))


class _Pairs(_Samples, PairSchema):
    def _read(self, fields: Fields, record: Record, vision: bool) -> Example:
        key = self._prompt_key(fields)
        require(self._is_complete(fields) and (key or self.format == "auto"))
        prompt = _prompt(fields, key, vision) if key else None
        sides = [_text_or_turns(fields, side) for side in SIDES]
        require([] not in sides)
        are_full = [isinstance(side, list) and role_of(side[0]) in ("system", "developer", "user") for side in sides]
        if key == "prompt" and not all(are_full):
            check_no_unread_context(fields, "a pair")
        name = key or "implicit prompt"
        if not any(isinstance(value, list) for value in (prompt, *sides)):
            return Example(name, _text_pair(fields, key, vision), partial(_finished, is_text=True))
        require(are_full[0] == are_full[1] and (are_full[0] or key))
        turns, before = [_as_turns(side, "assistant") for side in sides], _as_turns(prompt, "user")
        repeats = are_full[0] and (role_of(turns[0][0]) != "user" or "user" in map(role_of, before))
        turns = turns if repeats else [before + side for side in turns]
        chats = [read_chat(side, fields, vision, record.folder, places_media=vision) for side in turns]
        if repeats:
            written = [_words(message) for chat in chats for message in chat.messages]
            require(all(any(_words(message) in text for text in written) for message in before))
        return Example(name, _responses_only(chats), partial(_finished, is_text=False))


SCHEMAS: dict[str, type[Schema]] = {"sft": _Samples, "dpo": _Pairs, "reward": _Pairs, "ppo": _Prompts, "grpo": _Prompts}


def _prompt(fields: Fields, key: str, vision: bool) -> str | list[Any]:
    if key == "instruction":
        return _alpaca_prompt(fields, vision)
    return _text_or_turns(fields, key) if key == "prompt" else turns_of(fields, key)


def _alpaca_prompt(fields: Fields, vision: bool) -> list[Any]:
    history = decoded(fields.get("history"), "history") or []
    require(isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history))
    require(question := "\n\n".join(text for key in ("instruction", "input") if (text := text_of(fields, key)).strip()))
    tags = Parts(fields, vision).missing_tags(f"{history}{question}")
    texts = [*(text for pair in history for text in pair), tags + question]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def _as_turns(value: str | list[Any] | None, role: str) -> list[Any]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _is_message(turn: Any) -> bool:
    return role_of(turn) is not None and content_of(turn) is not None


def _listed_or_text(fields: Fields, key: str) -> str | list[Any]:
    if isinstance(value := fields[key], list | dict):
        return turns_of(fields, key)
    if re.match(r"\s*\[\s*\{", start := (text := text_of(fields, key))[:64]):
        if isinstance(turns := or_error(decoded, value, key), SampleError):
            require("role" not in start.lower())
            return text
        keys = [set(map(str.lower, turn)) if isinstance(turn, dict) else set() for turn in turns]
        if any(map(_is_message, turns)) or (all("role" in one for one in keys) and "content" in set().union(*keys)):
            return turns
    return text


def _text_or_turns(fields: Fields, key: str) -> str | list[Any]:
    value = given = fields[key]
    if isinstance(given, str) and _LIKE_MESSAGES.match(given):
        value = or_error(decoded, given, key)
        require(not (isinstance(value, SampleError) and _SPEAKER.search(given)))
    turns = value if isinstance(value, list) else [value]
    is_chat = (turns and all(map(_is_message, turns))) or (isinstance(given, dict) and role_of(given))
    return turns if is_chat else _listed_or_text(fields, key)


def _plain_text(prompt: str, learned: str | None, fields: Fields, vision: bool) -> Text:
    require(prompt.strip() and not Parts(fields, vision).missing_tags() and not needs_template(fields))
    return Text(prompt, learned)


def _text_pair(fields: Fields, key: str | None, vision: bool) -> list[Sample]:
    responses = [text_of(fields, side) for side in SIDES]
    require(responses[0] != responses[1])
    if key:
        return [_plain_text(text_of(fields, key), response, fields, vision) for response in responses]
    filled = {name.strip().lower() for name, value in fields.items() if isinstance(value, str | list) and value}
    require(filled.isdisjoint(["question", "query", "problem", "context", "input"]))
    prompt = commonprefix(responses).removesuffix(" ")  # noqa: RUF071 (these are not paths)
    return [_plain_text(prompt, response[len(prompt) :], fields, vision) for response in responses]


def _words(turn: Any) -> str:
    if isinstance(content := content_of(turn), list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return re.sub(r"\s|<image>|<video>", "", str(content or ""))


def _responses_only(chats: list[Conversation]) -> list[Sample]:
    chosen, rejected = chats
    same = [one == other for one, other in zip(chosen.messages, rejected.messages, strict=False)]
    prompt = chosen.messages[: (count := [*same, False].index(False))]
    shown = sum(part["type"] != "text" for one in prompt if isinstance(one["content"], list) for part in one["content"])
    require(chosen.media[:shown] == rejected.media[:shown])
    for chat in chats:
        require(response := chat.messages[count:])
        require(response[0]["role"] == response[-1]["role"] == "assistant" and max(chat.unlearned, default=-1) < count)
    check_asks(prompt)
    earlier = {at for at, message in enumerate(prompt) if message["role"] == "assistant"}
    return [replace(chat, unlearned=chat.unlearned | earlier) for chat in chats]
