"""Find a sample's images and videos, in its messages' parts and in its own lists, and refuse other media."""

import json
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from seqshard.data.files.json_files import decoded
from seqshard.data.formats.columns import Renames, Unwanted
from seqshard.data.formats.synonyms import MEDIA_FACTS, TYPE_OF, present_fields
from seqshard.errors import SampleError, TextOnlyError

Kind = Literal["image", "video"]
Source = str | bytes
KINDS: tuple[Kind, ...] = ("image", "video")
MEDIA_KEYS = frozenset(kind + ending for kind in KINDS for ending in ("", "s"))
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)
_AUDIO_NAME = re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|aac)$", re.IGNORECASE)
_SHOWN_BY_USER = "Move it to a user's turn before that one."
_INLINE_IMAGE = re.compile(r"\s*(Picture \d+: ?)?<img>[^<>\s]+</img>")


@dataclass(frozen=True)
class MediaPart:
    kind: Kind
    source: Source | tuple[Source, ...]
    """A path, URL, data URI or file's bytes, or one for each frame of a video."""
    fps: float | None = None
    """Frames that the model sees for each second."""


class PartReader:
    """Reads the contents of one sample in order, and collects their images and videos in `media`."""

    def __init__(self, sample: dict[str, Any], vision: bool, tagged: bool = False) -> None:
        """With `tagged`, `<image>` or `<video>` in a text stands for the next that the sample lists."""
        self.media: list[MediaPart] = []
        self._vision, self._in_answers = vision, dict[str, int]()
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

    def content(self, content: str | list[dict[str, Any]], role: str, number: int) -> str | list[dict[str, str]]:
        """What the chat template is given: parts that name no source, or plain text where there is only text."""
        if isinstance(content, str):
            if role == "user" and _INLINE_IMAGE.match(content):
                raise SampleError(
                    f"message {number} names its image in <img> tags, which would be read as text",
                    remedy='Write <image> in its place, and list the file under "images".',
                )
            if self._tags is None or not (tag := self._tags.search(content)):
                return content
            if role == "assistant":
                self._in_answers.setdefault(tag[1], number)
                return content
            pieces = enumerate(self._tags.split(content))
            content = [{"type": one} if at % 2 else {"type": "text", "text": one} for at, one in pieces if one]
        return [self._part(dict(part), role, f"message {number}") for part in content]

    def check_all_used(self) -> None:
        for kind, rest in self._listed.items():
            if rest and not self._vision:
                raise TextOnlyError(f'it lists "{kind}s"')
            if rest and kind in self._in_answers:
                fault = (
                    f"message {self._in_answers[kind]} is the assistant's and has <{kind}>, but the model writes text"
                )
                raise SampleError(fault, remedy=_SHOWN_BY_USER)
            if rest:
                raise SampleError(
                    f'no message shows {len(rest)} of the {kind}s that it lists (each needs a {{"type": "{kind}"}} '
                    f"part, or the tag <{kind}>, where it belongs)"
                )

    def _part(self, part: dict[str, Any], role: str, where: str) -> dict[str, str]:
        name = part.pop("type", None)
        if name == "text":
            return {"type": "text", "text": part["text"]}
        kind = next((kind for kind in KINDS if kind == TYPE_OF.get(str(name))), None)
        if name in ("audio", "audio_url", "input_audio") and not self._vision:
            raise TextOnlyError(f"{where} has a part of type {name}")
        if kind is None:
            fault = (
                f'{where} has a part whose "type" is not text, reasoning, a tool call or result, an image or a video'
            )
            if not isinstance(name, str):
                raise SampleError(fault)
            remedy = "The model cannot be shown it. Put a text in its place, such as a transcript."
            raise SampleError(f"{fault}, but {json.dumps(name[:40])}", remedy=remedy)
        if not self._vision:
            raise TextOnlyError(f"{where} has a part of type {name}")
        if role == "assistant":
            fault = f"{where} is the assistant's and has a part of type {name}, but the model writes text"
            raise SampleError(fault, remedy=_SHOWN_BY_USER)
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
        source = _source(part, (kind, f"{kind}_url", "path", "url", "source", "value"), where)
        if source is None:
            if not listed:
                raise SampleError(f'{where} names no file, and "{kind}s" has none left for it')
            source = listed.popleft()
        if kind == "video" and isinstance(source, list) and source:
            return MediaPart(kind, tuple(_reference(frame, where) for frame in source), fps)
        return MediaPart(kind, _reference(source, where), fps)


class _UnwantedAudio(Unwanted):
    def worded(self, in_force: Renames) -> SampleError:
        return TextOnlyError(self.fault, super().worded(in_force).remedy)


def check_no_other_media(sample: dict[str, Any], texts: Iterable[Any], is_chat: bool) -> None:
    """Beside plain text, a recording may be only its source. Without its data, a placeholder is a user's text."""
    if not any(_is_filled(sample.get(key)) for key in ("audios", "audio", "objects")):
        return
    text = str(list(texts))
    for key in ("audios", "audio"):
        is_recording = key == "audios" or _is_medium(sample.get(key), _AUDIO_NAME)
        if _is_filled(sample.get(key)) and ("<audio>" in text or (is_chat and is_recording)):
            raise _UnwantedAudio(f'it has "{key}"', key, "Or put a transcript in the text. To read the text as it is")
    if _is_filled(sample.get("objects")) and (tag := re.search("<bbox>|<ref-object>", text)):
        raise SampleError(
            f'it has "objects" for its {tag[0]} placeholder, but seqshard does not fill in boxes',
            remedy="Write the names and coordinates into the text, in the form that the model is to learn.",
        )


def _is_filled(value: Any) -> bool:
    """A table fills in the lists and objects of the rows that have none. A record in memory may hold an array."""
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    return bool(value) if isinstance(value, list | tuple) else value is not None


def _is_medium(value: Any, name: re.Pattern[str] = _MEDIA_NAME) -> bool:
    """In a text data set, "image" is as likely to name a container as a picture."""
    if isinstance(value, dict):
        return bool(value.get("bytes") or value.get("path")) or "array" in value
    return isinstance(value, bytes) or (isinstance(value, str) and bool(name.search(value[-8:])))


def _source(fields: dict[str, Any], keys: tuple[str, ...], where: str) -> Any:
    """The value of the one of `keys` that is there, or None."""
    given = [key for key, value in fields.items() if value != "" and (key, value) != ("detail", "auto")]
    given = [key for key in given if key not in MEDIA_FACTS]
    if unknown := [key for key in given if key not in keys]:
        fault = f"{where} has {json.dumps(unknown[0])}, which seqshard would not apply"
        raise SampleError(fault, remedy="Remove that key. Sizes and frame rates are set for all samples at once.")
    if len(given) > 1:
        raise SampleError(f'{where} has both "{given[0]}" and "{given[1]}"')
    return fields[given[0]] if given else None


def _reference(source: Any, where: str) -> Source:
    """OpenAI's format holds it as {"url": ...}, and an image column as {"bytes": ..., "path": ...}."""
    if isinstance(source, dict) and isinstance(source.get("bytes"), bytes):
        source = source["bytes"]  # the path beside it is only the name that the file once had
    elif isinstance(source, dict) and source.get("type") == "base64" and isinstance(source.get("data"), str):
        source = f"data:{source.get('media_type') or ''};base64,{source['data']}"  # Anthropic's
    elif isinstance(source, dict):
        fields = {key: value for key, value in present_fields(source).items() if (key, value) != ("type", "url")}
        source = _source(fields, ("path", "url"), where)
    if not isinstance(source, str | bytes) or not source:
        raise SampleError(f"{where} needs a path, a URL or a data URI")
    return source
