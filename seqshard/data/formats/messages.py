"""Read a conversation, in OpenAI's or ShareGPT's spelling, into what a chat template takes.

A message's content is text, or a list of text, image and video parts in any of the usual forms.
"""

import json
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from seqshard.data.files.json_files import decoded, decoded_items, parse_json
from seqshard.errors import SampleError

Kind = Literal["image", "video"]
Source = str | bytes
KINDS: tuple[Kind, ...] = ("image", "video")
MEDIA_KEYS = frozenset(kind + ending for kind in KINDS for ending in ("", "s"))
ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF = {role: role for role in ROLES} | {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_SWITCHES = ("weight", "loss", "train")
_KEYS = frozenset(
    ["role", "content", "from", "value", "tool_calls", "function_call", "tool_call_id", "name", "images", "videos"]
) | {"reasoning_content", "thinking", *_SWITCHES}
_CALL_KEYS = frozenset(["id", "type", "function", "name", "arguments"])
_PART_KEYS = frozenset(["type", "text", "image", "image_url", "video", "video_url", "path", "url", "fps", "index"])
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)


@dataclass(frozen=True)
class MediaPart:
    kind: Kind
    source: Source | tuple[Source, ...]
    """A path, URL, data URI or file's bytes, or one for each frame of a video."""
    fps: float | None = None
    """Frames that the model sees for each second."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    media: tuple[MediaPart, ...] = ()
    """The image and video parts of `messages`, in order."""
    unlearned: frozenset[int] = frozenset()
    """The assistant's messages that are only context."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    folder: Path = Path()
    """Where the relative paths of `media` start."""
    is_prompt: bool = False
    """Whether the model is to write the next turn. Then none is learned."""
    thinks: bool = False
    """Whether it is generated with thinking on, though none of its own turns may have reasoning."""
    notes: tuple[str, ...] = ()
    """What the user is told of how it was read. Each ends the sentence "3 sample(s) ..."."""

    def check_learned(self) -> None:
        if sum(message["role"] == "assistant" for message in self.messages) == len(self.unlearned):
            raise SampleError(
                f"it has no assistant turn{' to learn' * bool(self.unlearned)}, so it would teach nothing"
            )


def read_conversation(
    turns: list[Any], sample: dict[str, Any], vision: bool, folder: Path, context: int = 0
) -> Conversation:
    """`sample` has the keys that go with the turns. The first `context` turns are not learned."""
    turns = list(map(_keys_of, turns))
    has_parts = any(_has_media_parts(turn.get("content")) for turn in turns)
    parts, tools = PartReader(sample, vision, tagged=not has_parts), _tools(sample)
    messages, unlearned = [], set()
    if system := sample.get("system"):
        if not isinstance(system, str):
            raise SampleError('"system" is not text')
        messages.append({"role": "system", "content": system})
    for number, turn in enumerate(turns, 1):
        is_learned = _is_learned(turn, number) and number > context
        message = _message(turn, number, parts, tools)
        if system and number == 1 and message["role"] == "system":
            if message["content"] != system:
                raise SampleError('it has both "system" and a system message, and they differ')
            messages.clear()
        if message["role"] == "assistant" and not is_learned:
            unlearned.add(len(messages))
        messages.append(message)
    parts.check_all_used()
    variables = decoded(sample.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise SampleError('"chat_template_kwargs" is not an object')
    return Conversation(messages, tools, tuple(parts.media), frozenset(unlearned), variables, folder)


def role_of(turn: Any) -> str | None:
    """Of a message that has not been read yet."""
    keys = _keys_of(turn)
    return _ROLE_OF.get(str(keys.get("role", keys.get("from"))).strip().lower())


def content_of(turn: Any) -> Any:
    """Of a message that has not been read yet."""
    keys = _keys_of(turn)
    return keys.get("content", keys.get("value"))


def content_text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def present_fields(fields: dict[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """Exports fill absent keys with null. The `known` keys may be in any case, and have spaces around them."""
    present = {}
    for key, value in fields.items():
        if value is not None:
            name = key if key in known or (plain := key.strip().lower()) not in known else plain
            if name in present:
                raise SampleError(f'it has "{name}" twice, in different spellings')
            present[name] = value
    return present


def with_listed_media(turns: list[Any], parts: "PartReader") -> list[Any]:
    """Images and videos that a sample lists, and gives no place, come before the text of the user's first turn."""
    turns = list(map(_keys_of, turns))
    questions = [turn for turn in turns if role_of(turn) != "assistant"]
    contents = list(map(content_of, questions))
    if not any(map(_has_media_parts, contents)):
        first: dict[str, Any] = next((turn for turn in questions if role_of(turn) == "user"), {})
        key = "content" if "content" in first else "value"
        if isinstance(first.get(key), str):
            first[key] = parts.missing_tags(str(contents)) + first[key]
    return turns


class PartReader:
    """Reads the contents of one sample in order, and collects their images and videos in `media`."""

    def __init__(self, sample: dict[str, Any], vision: bool, tagged: bool = False) -> None:
        """With `tagged`, `<image>` or `<video>` in a text stands for the next that the sample lists."""
        self.media: list[MediaPart] = []
        self._vision = vision
        self._listed: dict[Kind, deque[Any]] = {}
        for kind in KINDS:
            one, many = sample.get(kind) if vision else None, decoded(sample.get(f"{kind}s"), f"{kind}s")
            if not vision and _is_medium(sample.get(kind)):
                many = [sample[kind]]
            if many and not isinstance(many, list):
                raise SampleError(f'"{kind}s" is not a list')
            if one and many:
                raise SampleError(f'it has both "{kind}" and "{kind}s"')
            if kind == "image" and isinstance(one, list):
                one, many = None, one
            self._listed[kind] = deque([one] if one else many or ())
        kinds = [kind for kind in KINDS if tagged and self._listed[kind]]
        self._tags = re.compile(f"<({'|'.join(kinds)})>") if kinds else None

    def missing_tags(self, text: str) -> str:
        """A tag for each listed image and video of a kind that `text` has no tag for."""
        return "".join(f"<{kind}>" * len(rest) for kind, rest in self._listed.items() if f"<{kind}>" not in text)

    def content(self, content: Any, role: str, number: int) -> str | list[dict[str, str]]:
        """What the chat template is given: parts that name no source, or plain text where there is only text."""
        if isinstance(content, str):
            if self._tags is None or role == "assistant":
                return content
            pieces = enumerate(self._tags.split(content))
            content = [{"type": one} if at % 2 else {"type": "text", "text": one} for at, one in pieces if one]
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise SampleError(f'message {number} needs a "content" or "value" that is text, or a list of parts')
        parts = [self._part(present_fields(part, _PART_KEYS), role, f"message {number}") for part in content]
        return content_text(parts) if all(part["type"] == "text" for part in parts) else parts

    def check_all_used(self) -> None:
        for kind, rest in self._listed.items():
            if rest and not self._vision:
                raise SampleError(f'it lists "{kind}s", but this model is trained on text only')
            if rest:
                raise SampleError(
                    f'no message shows {len(rest)} of the {kind}s that it lists (each needs a {{"type": "{kind}"}} '
                    f"part, or the tag <{kind}>, where it belongs)"
                )

    def _part(self, part: dict[str, Any], role: str, where: str) -> dict[str, str]:
        name = part.pop("type", None)
        if name == "text":
            if not isinstance(part.get("text"), str):
                raise SampleError(f'{where} has a text part with no "text"')
            if stray := [key for kind in KINDS for key in (kind, f"{kind}_url") if part.get(key)]:
                raise SampleError(f'{where} has "{stray[0]}" in a text part, where it would not be shown')
            return {"type": "text", "text": part["text"]}
        kind = next((kind for kind in KINDS if name in (kind, f"{kind}_url")), None)
        if kind is None:
            raise SampleError(f'{where} has a part whose "type" is not text, image, image_url, video or video_url')
        if not self._vision:
            raise SampleError(f"{where} has a part of type {name}, but this model is trained on text only")
        if role == "assistant":
            raise SampleError(f"{where} is the assistant's and has a part of type {name}, but the model writes text")
        self.media.append(self._media(kind, part, f"{where}'s {kind} part"))
        return {"type": kind}

    def _media(self, kind: Kind, part: dict[str, Any], where: str) -> MediaPart:
        fps = part.pop("fps", None) if kind == "video" else None
        if fps is not None and (type(fps) not in (int, float) or not 1e-6 <= fps <= 1e6):
            raise SampleError(f'{where} has an "fps" that is not a positive number')
        listed = self._listed[kind]
        # Some data sets number their bare parts.
        if "index" in part and part.pop("index") != (index := sum(one.kind == kind for one in self.media)):
            raise SampleError(f'{where} has an "index" other than {index}, but "{kind}s" is read in order')
        source = _source(part, (kind, f"{kind}_url", "path", "url"), where)
        if source is None:
            if not listed:
                raise SampleError(f'{where} names no file, and "{kind}s" has none left for it')
            source = listed.popleft()
        if kind == "video" and isinstance(source, list) and source:
            return MediaPart(kind, tuple(_reference(frame, where) for frame in source), fps)
        return MediaPart(kind, _reference(source, where), fps)


def _is_medium(value: Any) -> bool:
    """In a text data set, "image" is as likely to name a container as a picture."""
    if isinstance(value, dict):
        return bool(value.get("bytes") or value.get("path"))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA_NAME.search(value[-8:])))


def _source(fields: dict[str, Any], keys: tuple[str, ...], where: str) -> Any:
    """The value of the one of `keys` that is there, or None."""
    given = [key for key, value in fields.items() if value != "" and (key, value) != ("detail", "auto")]
    if unknown := [key for key in given if key not in keys]:
        raise SampleError(f"{where} has {json.dumps(unknown[0])}, which seqshard would not apply")
    if len(given) > 1:
        raise SampleError(f'{where} has both "{given[0]}" and "{given[1]}"')
    return fields[given[0]] if given else None


def _reference(source: Any, where: str) -> Source:
    """OpenAI's format holds it as {"url": ...}, and an image column as {"bytes": ..., "path": ...}."""
    if isinstance(source, dict) and isinstance(source.get("bytes"), bytes):
        source = source["bytes"]  # the path beside it is only the name that the file once had
    elif isinstance(source, dict):
        source = _source(present_fields(source), ("path", "url"), where)
    if not isinstance(source, str | bytes) or not source:
        raise SampleError(f"{where} needs a path, a URL or a data URI")
    return source


def _keys_of(turn: Any) -> dict[str, Any]:
    return present_fields(turn, _KEYS) if isinstance(turn, dict) else {}


def _has_media_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in content)


def _is_learned(turn: dict[str, Any], number: int) -> bool:
    is_learned = True
    for key in _SWITCHES:
        if (switch := turn.pop(key, 1)) not in (0, 1):
            raise SampleError(f'message {number} has a "{key}" other than 0 or 1, but turns are learned alike or not')
        is_learned &= bool(switch)
    return is_learned


def _message(message: dict[str, Any], number: int, parts: PartReader, tools: list[Any] | None) -> dict[str, Any]:
    for own, other in (("role", "from"), ("content", "value")):
        if other in message and message.setdefault(own, message[other]) != message.pop(other):
            raise SampleError(f'message {number} has both "{own}" and "{other}"')
    speaker = given.strip().lower() if isinstance(given := message.get("role"), str) else None
    if speaker not in _ROLE_OF:
        found = "" if speaker is None else f", not {json.dumps(given[:40])}"  # type: ignore[index]
        raise SampleError(f'message {number} needs a "role" or "from" that is {", ".join(ROLES)}, human or gpt{found}')
    role = _ROLE_OF[speaker]
    if stray := [key for key in ("images", "videos") if message.get(key)]:
        raise SampleError(f'message {number} has "{stray[0]}", which belong in parts of its "content"')
    calls = decoded_items(message.pop("tool_calls", None), "tool_calls")
    older = message.pop("content", "") if speaker == "function_call" else message.pop("function_call", None)
    if older := decoded(older, "function_call"):
        if calls:
            raise SampleError(f'message {number} has both "tool_calls" and "function_call"')
        calls = [{"type": "function", "function": call} for call in (older if isinstance(older, list) else [older])]
    if calls:
        message["tool_calls"] = _tool_calls(calls, number, tools)
    thoughts = [message.pop(key, None) for key in ("reasoning_content", "thinking", "reasoning")]
    if thought := next((one for one in thoughts if isinstance(one, str) and one.strip()), None):
        message["reasoning_content"] = thought
    content = message.get("content", "" if calls else None)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "role": role, "content": parts.content(content, role, number)}


def _tool_calls(calls: Any, number: int, tools: list[Any] | None) -> list[dict[str, Any]]:
    """OpenAI's format holds the arguments as JSON text, which most templates would encode a second time."""
    complaint = f'message {number} needs "tool_calls" that are objects, with a "name" and JSON "arguments"'
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise SampleError(complaint)
    calls = [present_fields(call, _CALL_KEYS) for call in calls]
    for call in calls:
        function = call
        if isinstance(call.get("function"), dict):
            function = call["function"] = present_fields(call["function"], _CALL_KEYS)
        if not isinstance(function.get("name"), str):
            raise SampleError(complaint)
        if isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = parse_json(arguments or "{}", complaint)
        elif isinstance(arguments, dict) and None in arguments.values():
            # An export fills in the arguments of all other tools. A null that this tool takes may be meant.
            declared = _parameters(tools, function["name"])
            function["arguments"] = {
                key: value
                for key, value in arguments.items()
                if value is not None or declared is None or key in declared
            }
    return calls


def _parameters(tools: list[Any] | None, name: str) -> Any:
    for tool in tools or ():
        if isinstance(function := tool.get("function", tool), dict) and function.get("name") == name:
            schema = function.get("parameters", {})
            names = schema.get("properties", {}) if isinstance(schema, dict) else None
            return names if isinstance(names, dict) else None
    return None


def _tools(sample: dict[str, Any]) -> list[Any] | None:
    """Some templates write their instructions for tools even for an empty list."""
    key = "functions" if "functions" in sample and "tools" not in sample else "tools"
    if not (tools := decoded_items(sample.get(key), key)):
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise SampleError(f'"{key}" is not a list of objects')
    tools = _without_nulls(tools)
    if key == "functions" or "conversations" in sample:
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _without_nulls(schema: Any) -> Any:
    """Tool schemas, less the nulls that exports put in for absent keys."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("const", "default")}
    return schema
