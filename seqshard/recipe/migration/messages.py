"""Version 1's messages. Each turn is one message, and the template gets its unknown keys as they are."""

import json
import re
from collections import deque
from pathlib import Path
from typing import Any

from seqshard.data.files.json_files import decoded, decoded_items
from seqshard.data.formats.messages import Conversation, content_text
from seqshard.data.formats.parts import VISUAL_KINDS, Kind, MediaPart, Source
from seqshard.data.formats.synonyms import present_fields
from seqshard.data.formats.tools import _without_nulls, read_calls
from seqshard.errors import SampleError

Fields = dict[str, Any]
_ROLE_OF = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_SWITCHES = ("weight", "loss", "train")
_KEYS = {"role", "content", "from", "value", "tool_calls", "function_call", "tool_call_id", "name", "images", "videos"}
_KEYS |= {"reasoning_content", "thinking", *_SWITCHES}
_PART_KEYS = {"type", "text", "image", "image_url", "video", "video_url", "path", "url", "fps", "index"}
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)


def require(condition: object) -> None:
    if not condition:
        raise SampleError("it is in a form that seqshard did not read when this run began")


def role_of(turn: Any) -> str | None:
    return _ROLE_OF.get(str((keys := _keys_of(turn)).get("role", keys.get("from"))).strip().lower())


def content_of(turn: Any) -> Any:
    return (keys := _keys_of(turn)).get("content", keys.get("value"))


def read_chat(
    turns: list[Any], fields: Fields, vision: bool, folder: Path, context: int = 0, places_media: bool = False
) -> Conversation:
    turns = list(map(_keys_of, turns))
    contents = [content_of(turn) for turn in turns if role_of(turn) != "assistant"]
    first: Fields = next((turn for turn in turns if role_of(turn) == "user"), {})
    if places_media and isinstance(content_of(first), str) and not any(map(_has_media, contents)):
        key = "content" if "content" in first else "value"
        first[key] = Parts(fields, vision).missing_tags(str(contents)) + first[key]
    parts = Parts(fields, vision, tagged=not any(_has_media(turn.get("content")) for turn in turns))
    tools, system = _tools(fields), fields.get("system") or ""
    variables = decoded(fields.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    require(isinstance(system, str) and isinstance(variables, dict))
    messages, unlearned = [{"role": "system", "content": system}] if system else [], set()
    for number, turn in enumerate(turns, 1):
        switches = [turn.pop(key, 1) for key in _SWITCHES]
        require(all(switch in (0, 1) for switch in switches))
        message = _message(turn, number, parts, tools)
        if system and number == 1 and message["role"] == "system":
            require(message["content"] == messages.pop()["content"])
        if message["role"] == "assistant" and not (all(switches) and number > context):
            unlearned.add(len(messages))
        messages.append(message)
    require(not parts.missing_tags())
    return Conversation(messages, tools, tuple(parts.media), frozenset(unlearned), variables, folder)


def _message(message: Fields, number: int, parts: "Parts", tools: list[Any] | None) -> Fields:
    for own, other in (("role", "from"), ("content", "value")):
        require(other not in message or message.setdefault(own, message[other]) == message.pop(other))
    speaker = str(message.get("role")).strip().lower()
    require(speaker in _ROLE_OF and not message.get("images") and not message.get("videos"))
    role, calls = _ROLE_OF[speaker], decoded_items(message.pop("tool_calls", None), "tool_calls")
    older = message.pop("content", "") if speaker == "function_call" else message.pop("function_call", None)
    if older := decoded(older, "function_call"):
        require(not calls)
        calls = [{"type": "function", "function": call} for call in (older if isinstance(older, list) else [older])]
    if calls:
        message["tool_calls"] = read_calls(calls, number, tools)
    content = message.get("content", "" if calls else None)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "role": role, "content": parts.content(content, role)}


def _tools(fields: Fields) -> list[Any] | None:
    key = "functions" if "functions" in fields and "tools" not in fields else "tools"
    if not (tools := decoded_items(fields.get(key), key)):
        return None
    require(isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))
    tools = _without_nulls(tools)
    is_bare = key == "functions" or "conversations" in fields
    return [{"type": "function", "function": one} if is_bare and "function" not in one else one for one in tools]


def _keys_of(turn: Any) -> Fields:
    return present_fields(turn, _KEYS) if isinstance(turn, dict) else {}


def _has_media(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in content)


class Parts:
    def __init__(self, fields: Fields, vision: bool, tagged: bool = False) -> None:
        self.media, self._vision, self._listed = list[MediaPart](), vision, dict[Kind, deque[Any]]()
        for kind in VISUAL_KINDS:
            one, many = fields.get(kind), decoded(fields.get(f"{kind}s"), f"{kind}s")
            if not vision:
                one, many = None, [one] if _is_medium(one) else many
            require(not many or (isinstance(many, list) and not one))
            if one:
                many = one if kind == "image" and isinstance(one, list) else [one]
            self._listed[kind] = deque(many or ())
        self._tags = "|".join(kind for kind in VISUAL_KINDS if tagged and self._listed[kind])

    def missing_tags(self, text: str = "") -> str:
        return "".join(f"<{kind}>" * len(rest) for kind, rest in self._listed.items() if f"<{kind}>" not in text)

    def content(self, content: Any, role: str) -> str | list[dict[str, str]]:
        if isinstance(content, str):
            if not self._tags or role == "assistant":
                return content
            pieces = enumerate(re.split(f"<({self._tags})>", content))
            content = [{"type": one} if at % 2 else {"type": "text", "text": one} for at, one in pieces if one]
        require(isinstance(content, list) and all(isinstance(part, dict) for part in content))
        parts = [self._part(present_fields(part, _PART_KEYS), role) for part in content]
        return content_text(parts) if all(part["type"] == "text" for part in parts) else parts

    def _part(self, part: Fields, role: str) -> dict[str, str]:
        kinds = {name: kind for kind in VISUAL_KINDS for name in (kind, f"{kind}_url")}
        if (name := str(part.pop("type", None))) == "text":
            require(isinstance(part.get("text"), str) and not any(map(part.get, kinds)))
            return {"type": "text", "text": part["text"]}
        require(name in kinds and self._vision and role != "assistant")
        fps = part.pop("fps", None) if (kind := kinds[name]) == "video" else None
        require(fps is None or (type(fps) in (int, float) and 1e-6 <= fps <= 1e6))
        require(part.pop("index", index := sum(one.kind == kind for one in self.media)) == index)
        if (source := _source(part, (kind, f"{kind}_url", "path", "url"))) is None:
            require(self._listed[kind])
            source = self._listed[kind].popleft()
        is_frames = kind == "video" and isinstance(source, list) and source
        self.media.append(MediaPart(kind, tuple(map(_reference, source)) if is_frames else _reference(source), fps))
        return {"type": kind}


def _is_medium(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.get("bytes") or value.get("path"))
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA_NAME.search(value[-8:])))


def _source(fields: Fields, keys: tuple[str, ...]) -> Any:
    given = [key for key, value in fields.items() if value != "" and (key, value) != ("detail", "auto")]
    require(len(given) <= 1 and set(given) <= set(keys))
    return fields[given[0]] if given else None


def _reference(source: Any) -> Source:
    if isinstance(source, dict):
        is_held = isinstance(source.get("bytes"), bytes)
        source = source["bytes"] if is_held else _source(present_fields(source), ("path", "url"))
    require(isinstance(source, str | bytes) and source)
    return source
