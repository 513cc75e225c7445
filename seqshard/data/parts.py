"""Read a message's content: text, or a list of text, image and video parts in any of the usual forms."""

import json
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from seqshard.data.errors import SampleError
from seqshard.data.json_text import decoded

Kind = Literal["image", "video"]
KINDS: tuple[Kind, ...] = ("image", "video")
MEDIA_KEYS = frozenset(kind + ending for kind in KINDS for ending in ("", "s"))
Source = str | bytes
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)
_PART_KEYS = frozenset(["type", "text", "image", "image_url", "video", "video_url", "path", "url", "fps", "index"])


@dataclass(frozen=True)
class MediaPart:
    kind: Kind
    source: Source | tuple[Source, ...]
    """A path, URL, data URI or file's bytes, or one for each frame of a video."""
    fps: float | None = None
    """Frames that the model sees for each second."""


def content_text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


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
