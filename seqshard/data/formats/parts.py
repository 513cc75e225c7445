"""Find a sample's images, videos and sounds, in its messages' parts and in its own lists."""

import json
import re
import struct
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from seqshard.data.files.json_files import decoded
from seqshard.data.formats.columns import Renames, Unwanted
from seqshard.data.formats.synonyms import MEDIA_FACTS, TYPE_OF, present_fields
from seqshard.errors import SampleError, TextOnlyError

Kind = Literal["image", "video", "audio"]
Source = str | bytes
VISUAL_KINDS: tuple[Kind, ...] = ("image", "video")
KINDS: tuple[Kind, ...] = (*VISUAL_KINDS, "audio")
MEDIA_KEYS = frozenset(kind + ending for kind in VISUAL_KINDS for ending in ("", "s"))
AUDIO_KEYS = ("audios", "audio")
"""Unlike `MEDIA_KEYS`, these may be only notes on a text, and are then left unread."""
_MEDIA_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi)$", re.IGNORECASE)
_AUDIO_NAME = re.compile(r"\.(wav|mp3|flac|ogg|opus|oga|m4a|mka|aac|webm|mp4)$", re.IGNORECASE)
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
    """Reads the contents of one sample in order, and collects their media in `media`."""

    def __init__(self, sample: dict[str, Any], vision: bool, tagged: bool = False, is_chat: bool = True) -> None:
        """With `tagged`, `<image>`, `<video>` or `<audio>` in a text stands for the next that the sample lists."""
        self.media: list[MediaPart] = []
        self._vision, self._in_answers = vision, dict[str, int]()
        self._listed: dict[Kind, deque[Any]] = {}
        for kind in VISUAL_KINDS:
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
        self._audio_key, self._listed["audio"] = _listed_audio(sample if vision and is_chat else {})
        kinds = [kind for kind in KINDS if tagged and self._listed[kind]]
        self._tags = re.compile(f"<({'|'.join(kinds)})>") if kinds else None

    def missing_tags(self, text: str) -> str:
        """A tag for each listed medium of a kind that `text` has no tag for."""
        return "".join(f"<{kind}>" * len(rest) for kind, rest in self._unused() if f"<{kind}>" not in text)

    def _unused(self) -> list[tuple[Kind, deque[Any]]]:
        return [(kind, rest) for kind, rest in self._listed.items() if kind != "audio" or self._audio_key]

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
        for kind, rest in self._unused():
            if rest and not self._vision:
                raise TextOnlyError(f'it lists "{kind}s"')
            if rest and kind in self._in_answers:
                fault = (
                    f"message {self._in_answers[kind]} is the assistant's and has <{kind}>, but the model writes text"
                )
                raise SampleError(fault, remedy=_SHOWN_BY_USER)
            if rest and kind == "audio":
                fault = f'no message shows {len(rest)} of the sounds in its "{self._audio_key}"'
                place = 'Put a {"type": "audio"} part, or the tag <audio>, where each belongs'
                raise Unwanted(fault, self._audio_key, f"{place}. To read the text as it is")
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
        if kind is None:
            fault = (
                f'{where} has a part whose "type" is not text, reasoning, a tool call or result, image, video or audio'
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
        keys = (kind, f"{kind}_url", "path", "url", "source", "value", *["input_audio"] * (kind == "audio"))
        source = _source(part, keys, where)
        if source is None:
            if not listed:
                raise SampleError(f'{where} names no file, and "{kind}s" has none left for it')
            source = listed.popleft()
        if kind == "video" and isinstance(source, list) and source:
            return MediaPart(kind, tuple(_reference(frame, where) for frame in source), fps)
        return MediaPart(kind, _reference(_sound(source, where) if kind == "audio" else source, where), fps)


def _listed_audio(sample: dict[str, Any]) -> tuple[str, deque[Any]]:
    """The column that must be shown, if one must, and its sounds. An "audio" that looks like no file may be a note."""
    one = sample.get("audio")
    if not _is_filled(sample.get("audios")):
        sounds = (one if isinstance(one, list) else [one]) if _is_filled(one) else []
        return "audio" * _is_medium(one, _AUDIO_NAME), deque(sounds)
    if not isinstance(many := decoded(sample["audios"], "audios"), list):
        raise SampleError('"audios" is not a list')
    if _is_medium(one, _AUDIO_NAME):
        raise SampleError('it has both "audio" and "audios"')
    return "audios", deque(many)


def _sound(source: Any, where: str) -> Any:
    """OpenAI's format has {"data": ..., "format": ...}, and a decoded cell {"array": ..., "sampling_rate": ...}."""
    if isinstance(source, list | np.ndarray):
        source = {"array": source}
    if not isinstance(source, dict):
        return source
    if isinstance(data := source.get("data"), str) and data:
        return data if data.startswith(("data:", "http://", "https://")) else f"data:audio;base64,{data}"
    if source.get("array") is None:
        return {key: value for key, value in source.items() if key != "sampling_rate"}  # the file has its own
    return wave_file(source["array"], source.get("sampling_rate"), where)


def wave_file(array: Any, rate: Any, where: str) -> bytes:
    """Of 32-bit floats, which the module `wave` cannot write. `array` is [samples] or [channels, samples]."""
    if isinstance(rate, bool) or not isinstance(rate, int | float | np.integer) or not 1 <= rate <= 1e6 or rate % 1:
        raise SampleError(
            f'{where} is an array, and must be given as {{"array": ..., "sampling_rate": a whole number}}'
        )
    try:
        values = np.atleast_2d(np.asarray(array))
    except (ValueError, TypeError):
        values = np.array([[None]])
    if values.dtype.kind not in "if" or values.ndim != 2 or not 1 <= len(values) <= 8:
        raise SampleError(f'{where} has an "array" that is not numbers, as [samples] or [channels, samples]')
    if values.dtype.kind == "i" and np.abs(values).max(initial=0) > 1:
        raise SampleError(f'{where} has an "array" of integers', remedy="Scale its samples to floats from -1 to 1.")
    data = values.mean(0).astype("<f4").tobytes()
    form = struct.pack("<IHHIIHH", 16, 3, 1, int(rate), 4 * int(rate), 4, 32)
    return b"RIFF%bWAVEfmt %bdata%b%b" % (struct.pack("<I", 36 + len(data)), form, struct.pack("<I", len(data)), data)


class _UnwantedAudio(Unwanted):
    def worded(self, in_force: Renames) -> SampleError:
        return TextOnlyError(self.fault, super().worded(in_force).remedy)


def check_no_other_media(sample: dict[str, Any], texts: Iterable[Any], is_chat: bool, vision: bool = False) -> None:
    """Beside plain text, a recording may be only its source. Without its data, a placeholder is a user's text."""
    if not any(_is_filled(sample.get(key)) for key in ("audios", "audio", "objects")):
        return
    text = str(list(texts))
    for key in () if vision and is_chat else AUDIO_KEYS:
        is_recording = key == "audios" or _is_medium(sample.get(key), _AUDIO_NAME)
        if _is_filled(sample.get(key)) and ("<audio>" in text or (is_chat and is_recording)):
            if not is_chat:
                fault = f'it has "{key}", but goes through no chat template, which would give audio its place'
                raise Unwanted(fault, key, "Write it as messages. To read the text as it is")
            raise _UnwantedAudio(f'it has "{key}"', key, "Or put a transcript in the text. To read the text as it is")
    if _is_filled(sample.get("objects")) and (tag := re.search("<bbox>|<ref-object>", text)):
        raise SampleError(
            f'it has "objects" for its {tag[0]} placeholder, but seqshard does not fill in boxes',
            remedy="Write the names and coordinates into the text, in the form that the model is to learn.",
        )


def names_sound(sample: dict[str, Any]) -> bool:
    return bool(_listed_audio(sample)[0])


def _is_filled(value: Any) -> bool:
    """A table fills in the lists and objects of the rows that have none. A record in memory may hold an array."""
    if isinstance(value, dict):
        return any(map(_is_filled, value.values()))
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    return bool(value) if isinstance(value, list | tuple) else value is not None


def _is_medium(value: Any, name: re.Pattern[str] = _MEDIA_NAME) -> bool:
    """In a text data set, "image" is as likely to name a container as a picture."""
    if isinstance(value, list):
        return any(_is_medium(item, name) for item in value if not isinstance(item, list))
    if isinstance(value, dict):
        return bool(value.get("bytes") or value.get("path")) or "array" in value
    if isinstance(value, str):
        return bool(name.search(value[-8:])) or value.startswith(("data:image/", "data:video/", "data:audio/"))
    return isinstance(value, bytes)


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
