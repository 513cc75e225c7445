"""Rewrite the turns of any layout as chat messages: a role, a content, `reasoning_content` and `tool_calls`.

A content is text, unless it has an image, a video or audio. Other keys of a message stay, for the chat template.
"""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from seqshard.data.files.json_files import decoded, decoded_items
from seqshard.data.files.records import or_error
from seqshard.data.formats import synonyms
from seqshard.data.formats.columns import Renamable, shown_keys
from seqshard.data.formats.parts import AUDIO_KEYS, KINDS
from seqshard.data.formats.suggestions import turn_renames
from seqshard.data.formats.synonyms import (
    PART_KEYS,
    REASONING,
    ROLE_OF,
    TYPE_OF,
    first_of,
    is_round,
    keys_of,
    present_fields,
    speaker_of,
)
from seqshard.data.formats.weights import Weight, context_notes, is_learned, popped_weight, span_weight
from seqshard.errors import SampleError

_MEDIA_KEYS = [key for kind in KINDS for key in (kind, f"{kind}_url")]
_PART_KEYS = frozenset(["type", "text", "value", "path", "url", "fps", "index", *_MEDIA_KEYS, *synonyms.WEIGHTS])
_ITEM_ROLES = {"reasoning": "assistant", "tool_call": "assistant", "tool_result": "tool"}
_MEDIA_TAG = re.compile(f"({'|'.join(synonyms.MEDIA_TAGS)})")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ENCRYPTED = "have encrypted reasoning, which is left out."
_REORDERED = "have a turn whose pieces were put in a template's order: reasoning, text, tool calls."


@dataclass
class Entry:
    """A message, while its pieces are gathered."""

    number: int
    """Of the turn in the file at which it starts."""
    message: dict[str, Any]
    parts: list[dict[str, Any]] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    weights: list[Weight | None] = field(default_factory=list)
    """For each piece."""
    notes: list[str] = field(default_factory=list)
    is_open: bool = False
    """Whether the assistant's next message is more of this turn."""
    is_learned: bool = True

    @property
    def has_content(self) -> bool:
        return any(part.get("type") != "text" or part["text"] for part in self.parts)

    @property
    def text(self) -> str:
        return "".join(part["text"] for part in self.parts if part.get("type") == "text")

    @property
    def where(self) -> str:
        return f"message {self.number}"


class _NoMessage(SampleError):
    """A turn lacks a known role, or a content."""


def canonical_entries(turns: list[Any], start: int = 1) -> list[Entry]:
    entries: list[Entry] = []
    for number, turn in enumerate(map(keys_of, turns), start):
        if speaker_of(turn) == "exit" and number == start + len(turns) - 1:
            continue  # mini-SWE-agent's record of how the run ended, which no model sees
        try:
            if speaker_of(turn) is None and (role := _ITEM_ROLES.get(TYPE_OF.get(str(turn.get("type")), ""))):
                _add(entries, Entry(number, {"role": role, "content": [turn]}), is_item=True)
            else:
                for message in _round(turn, number) if is_round(turn) else [dict(turn)]:
                    _add(entries, Entry(number, message))
        except _NoMessage as error:
            fault = f"{error}, and it has {shown_keys(turn)}" if turn else str(error)
            if renames := turn_renames(turns):
                is_one_role = len(renames) == 1 and renames.keys().isdisjoint(turn)  # as a misspelt one is
                raise Renamable(fault, renames, may_be_damaged=is_one_role) from None
            raise SampleError(fault) from None
    for entry in entries:
        _finish(entry)
    return entries


def system_text(system: Any) -> str:
    """Anthropic's may be a list of text blocks, which a cell holds as JSON text."""
    blocks = or_error(decoded, system, "system") if isinstance(system, str) and system.startswith("[") else system
    if blocks and isinstance(blocks, list) and all(keys_of(block).get("type") == "text" for block in blocks):
        return "".join(_text(present_fields(block), '"system"') for block in blocks)
    if system and not isinstance(system, str):
        raise SampleError('"system" is not text')
    return system or ""


def is_same_text(one: str, other: str) -> bool:
    return "".join(one.split()) == "".join(other.split())


def _round(turn: dict[str, Any], number: int) -> list[dict[str, Any]]:
    """Its other keys, such as a weight, are the answer's."""
    turn, messages = present_fields(turn, synonyms.SPEAKER_OF), []
    others = {key: value for key, value in turn.items() if key not in synonyms.SPEAKER_OF}
    for role, keys in synonyms.ROUNDS.items():
        if len(filled := [key for key in keys if turn.get(key, "") != ""]) > 1:
            raise SampleError(f'message {number} has both "{filled[0]}" and "{filled[1]}"')
        messages += [(others if role == "assistant" else {}) | {"role": role, "content": turn[key]} for key in filled]
    return messages


def _add(entries: list[Entry], entry: Entry, is_item: bool = False) -> None:
    """As a message of its own, or as more of the assistant's turn before it. Tools' results become messages."""
    speaker = _take_role(entry)
    before = entries[-1] if entries and entries[-1].message["role"] == entry.message["role"] == "assistant" else None
    is_call, content, results = speaker in synonyms.CALLERS, entry.message.get("content"), []
    if isinstance(content, str) and len(entry.message) == 2 and not is_call:  # as nearly all messages are
        entry.parts, entry.weights = [{"type": "text", "text": content}], [None]
    else:
        results = _take_pieces(entry, is_call, before)
    only_thinks = entry.text.rstrip().endswith("</think>") or (entry.thoughts and not entry.has_content)
    entry.is_open = speaker == "tool_call" or is_item or (bool(only_thinks) and not entry.calls)
    entries += results
    if before and (before.is_open or is_call or is_item):
        _merge(before, entry)
    elif not results or entry.has_content:
        entries.append(entry)
    else:
        results[-1].weights += entry.weights


def _take_pieces(entry: Entry, is_call: bool, before: Entry | None) -> list[Entry]:
    """Returns the tools' results that it holds."""
    message = entry.message
    if audio := [key for key in AUDIO_KEYS if message.get(key)]:
        remedy = 'Put a transcript in its place, or in a user\'s turn an audio part of "content".'
        raise SampleError(f'{entry.where} has "{audio[0]}", but seqshard cannot train on audio there', remedy=remedy)
    if stray := [key for key in ("images", "videos") if message.get(key)]:
        raise SampleError(f'{entry.where} has "{stray[0]}", which belong in parts of its "content"')
    if isinstance(ids := message.get("tool_call_ids"), list) and len(ids) == 1:
        message.setdefault("tool_call_id", message.pop("tool_call_ids")[0])
    weight = popped_weight(message, entry.where)
    if message.get("is_demo") is True:
        weight = "is_demo", False  # SWE-agent's worked example
    elif is_call and before and before.calls and weight is None:
        weight = before.weights[-1]  # ms-swift marks only the first of several calls
    weight = _span_weight(entry, synonyms.SPAN_WEIGHTS, "content") or weight
    reasoning_weight = _span_weight(entry, ("reasoning_training_detail",), "reasoning_content") or weight
    _take_calls(entry, is_call, weight)
    results = _take_content(entry, weight)
    _take_reasoning(entry, reasoning_weight)
    entry.weights = entry.weights or [weight]
    return results


def _span_weight(entry: Entry, keys: tuple[str, ...], of: str) -> Weight | None:
    spans = {key: value for key in keys if (value := entry.message.pop(key, None))}
    return next((span_weight(one, entry.message.get(of), key, entry.where) for key, one in spans.items()), None)


def _take_role(entry: Entry) -> str:
    message = entry.message
    for own, (other,) in synonyms.MESSAGE_KEYS.items():
        if other in message and message.setdefault(own, message[other]) != message.pop(other):
            raise SampleError(f'{entry.where} has both "{own}" and "{other}"')
    speaker = given.strip().lower() if isinstance(given := message.get("role"), str) else None
    if speaker is None or speaker not in ROLE_OF:
        found = "" if speaker is None else f", not {shown_keys([str(given)])}"
        roles = ", ".join(synonyms.ROLES)
        raise _NoMessage(f'{entry.where} needs a "role" or "from" that is {roles}, human or gpt{found}')
    message["role"] = ROLE_OF[speaker]
    return speaker


def _take_calls(entry: Entry, is_call: bool, weight: Weight | None) -> None:
    message = entry.message
    calls = decoded_items(message.pop("tool_calls", None), "tool_calls")
    older = message.pop("content", "") if is_call else message.pop("function_call", None)
    if is_call and isinstance(older, str) and not older.lstrip().startswith(("{", "[")):
        message["content"], older = _text_and_calls(older)
    if older := decoded(older, "function_call"):
        if calls:
            raise SampleError(f'{entry.where} has both "tool_calls" and "function_call"')
        calls = [{"type": "function", "function": call} for call in (older if isinstance(older, list) else [older])]
    if calls:
        entry.calls += calls if isinstance(calls, list) else [None]  # which is then refused as no call
        entry.weights.append(weight)


def _text_and_calls(value: str) -> tuple[str, str]:
    """LlamaFactory's calls may come after the thinking, or in tags after any text."""
    thinking, end, rest = value.partition("</think>")
    if not end:
        thinking, rest = "", value
    if not (calls := _TAGGED_CALL.findall(rest)):
        return thinking + end, rest
    return (thinking + end + _TAGGED_CALL.sub("", rest)).strip(), f"[{','.join(calls)}]"


def _take_content(entry: Entry, weight: Weight | None) -> list[Entry]:
    message, results = entry.message, []
    content, refusal = message.get("content"), message.pop("refusal", "")
    if refusal and isinstance(refusal, str):  # else it is an annotator's flag
        if content and refusal != content:
            raise SampleError(f'{entry.where} has both "content" and "refusal"')
        content = refusal
    if content is None:
        content = first_of({key: message.pop(key) for key in synonyms.SPARE_CONTENTS if key in message})
    if content is None and (entry.calls or any(map(message.get, REASONING))):
        content = ""
    if message["role"] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, str):
        entry.parts += [{"type": "text", "text": content}] * bool(content)
        entry.weights += [weight] * bool(content)
        return []
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise _NoMessage(f'{entry.where} needs a "content" or "value" that is text, or a list of parts')
    has_calls_key = bool(entry.calls)
    for part in (present_fields(one, _PART_KEYS) for one in content):
        entry.weights.append(own_weight := popped_weight(part, entry.where) or weight)
        kind = TYPE_OF.get(str(part.get("type")))
        if kind in ("reasoning", "encrypted"):
            entry.notes += [_REORDERED] * bool(entry.text.strip() or (entry.calls and not has_calls_key))
            entry.thoughts.append(_reasoning([part], entry, "reasoning", own_weight))
        elif kind == "tool_call":
            call = _call(part)
            if not has_calls_key or call.get("id", part) not in (keys_of(one).get("id") for one in entry.calls):
                entry.calls.append(call)  # LangChain has each call under "tool_calls" too
        elif kind == "tool_result":
            if message["role"] not in ("user", "tool"):
                raise SampleError(f"{entry.where} has a tool's result, but is not a user's or tool's turn")
            results.append(_result(part, entry.number))
        elif kind == "text":
            if stray := [key for key in _MEDIA_KEYS if part.get(key)]:
                raise SampleError(f'{entry.where} has "{stray[0]}" in a text part, where it would not be shown')
            entry.parts.append({"type": "text", "text": (text := _text(part, entry.where))})
            entry.notes += [_REORDERED] * bool(text.strip() and entry.calls and not has_calls_key)
        else:
            entry.parts.append(part)
    return results


def _is_data(result: Any) -> bool:
    """What a tool returned, and no list of parts."""
    if isinstance(result, list):
        return bool(result) and not any(isinstance(one, dict) and one.get("type") for one in result)
    return isinstance(result, dict | int | float)


def _text(part: dict[str, Any], where: str) -> str:
    if not isinstance(text := first_of(part, PART_KEYS["text"]), str):
        raise SampleError(f'{where} has a text part with no "text"')
    return text


def _call(part: dict[str, Any]) -> dict[str, Any]:
    if "value" in part:
        return {"type": "function", "function": decoded(part["value"], "tool_call")}
    function = part.get("function") or {
        "name": part.get("name"),
        "arguments": first_of(part, PART_KEYS["arguments"], {}),
    }
    call_id = first_of(part, PART_KEYS["call_id"])
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}


def _result(part: dict[str, Any], number: int) -> Entry:
    message = {"role": "tool", "content": first_of(part, PART_KEYS["result"], "")}
    kept = {"tool_call_id": first_of(part, PART_KEYS["call_id"]), "is_error": part.get("is_error")}
    entry = Entry(number, message | {key: value for key, value in kept.items() if value})
    if _take_content(entry, None):
        raise SampleError(f"{entry.where} has a tool's result inside another")
    return entry


def _take_reasoning(entry: Entry, weight: Weight | None) -> None:
    """Some APIs give the same reasoning under two keys."""
    message, found = entry.message, {"a part": "\n\n".join(filter(None, entry.thoughts))}
    for key in REASONING:
        if value := message.pop(key, None):
            found[f'"{key}"'] = _reasoning(value, entry, key, weight)
    # SWE-agent's "thought" is what it has cut out of the content.
    if isinstance(thought := message.get("thought"), str):
        text = entry.text
        if not all(word in text for word in set(thought.split()) - set(text.split())):
            found['"thought"'] = _reasoning(message.pop("thought"), entry, "thought", weight)
    found = {source: text for source, text in found.items() if text.strip()}
    entry.thoughts = list(found.values())[:1]
    for source, text in found.items():
        if not is_same_text(text, entry.thoughts[0]):
            raise SampleError(
                f"{entry.where} has reasoning in {next(iter(found))} and in {source}, and they differ",
                remedy="Keep the one that is to be learned.",
            )


def _reasoning(value: Any, entry: Entry, key: str, weight: Weight | None) -> str:
    """A text, or a list of parts that hold texts or more parts."""
    if isinstance(value, str):
        entry.weights += [weight] * bool(value.strip())
        return value
    text = ""
    for part in value if isinstance(value, list) else [None]:
        part = present_fields(part, _PART_KEYS) if isinstance(part, dict) else {}
        own = first_of(part, PART_KEYS["reasoning"])
        if not own and (TYPE_OF.get(str(part.get("type"))) == "encrypted" or "encrypted_content" in part):
            entry.notes.append(_ENCRYPTED)
        elif own is None:
            remedy = f'Give it as one text, under "{REASONING[0]}".'
            raise SampleError(f'{entry.where} has a "{key}" that is not text', remedy=remedy)
        else:
            goes_on = not text or part.get("type") in ("text", "reasoning.text")
            text += "\n\n" * (not goes_on) + _reasoning(own, entry, key, popped_weight(part, entry.where) or weight)
    return text


def _merge(entry: Entry, more: Entry) -> None:
    is_late = (more.has_content and entry.calls) or (more.thoughts and (entry.has_content or entry.calls))
    entry.notes += more.notes + [_REORDERED] * bool(is_late)
    entry.message, entry.is_open = more.message | entry.message, more.is_open
    entry.parts += more.parts
    entry.thoughts += more.thoughts
    entry.calls += more.calls
    entry.weights += more.weights


def _finish(entry: Entry) -> None:
    message, parts = entry.message, entry.parts
    is_text = all(part.get("type") == "text" for part in parts)
    message["content"] = entry.text if is_text else _at_their_tags(parts, entry.where)
    if entry.calls:
        message["tool_calls"] = entry.calls
    if message["role"] == "assistant":
        if entry.thoughts:
            message["reasoning_content"] = "\n\n".join(entry.thoughts)
        entry.is_learned = is_learned(entry.weights, entry.where)
    elif entry.calls:
        raise SampleError(f"{entry.where} has tool calls, but is not the assistant's")
    elif entry.thoughts or any(entry.weights):
        entry.notes += [f"have reasoning on a {message['role']} turn, which the model never sees."] * bool(
            entry.thoughts
        )
        entry.notes += context_notes(entry.weights, message["role"], entry.where)


def _at_their_tags(parts: list[dict[str, Any]], where: str) -> list[dict[str, Any]]:
    texts = [part["text"] for part in parts if part.get("type") == "text"]
    if not (tags := [synonyms.MEDIA_TAGS[tag] for text in texts for tag in _MEDIA_TAG.findall(text)]):
        return parts
    media = deque(part for part in parts if part.get("type") != "text")
    if tags != [TYPE_OF.get(str(part.get("type"))) for part in media]:
        raise SampleError(
            f"{where} needs one of {' and '.join(synonyms.MEDIA_TAGS)} for each image and video, in order"
        )
    pieces = (piece for text in texts for piece in enumerate(_MEDIA_TAG.split(text)))
    return [media.popleft() if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]
