"""A prompt's state as bytes: one safetensors file, with a JSON header in its metadata."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from seqshard.atomic import replacing
from seqshard.errors import one_line
from seqshard.mixers.base import LayerState, State
from seqshard.patches.vision.encoder import raw_bytes

FORMAT_VERSION = 1
_METADATA_KEY = "seqshard_handoff"
_LENGTH_BYTES = 8


class Rejection(ValueError):
    """Why a handoff cannot be used. `reason` is its key in `Counters.rejections`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(one_line(message))
        self.reason = reason


class Handoff:
    """The state of a prompt before its last token, made by `prefill` and taken by `generate`. It never changes.

    `bytes(handoff)` and `Handoff(data)` carry it to another process. Making one checks nothing, because `generate`
    does, and recomputes the prompt of one that is damaged.
    """

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"Handoff takes bytes, not a {type(data).__name__}. For a file, call Handoff.load.")
        self._data = bytes(data)

    def __bytes__(self) -> bytes:
        return self._data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handoff) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return f"<Handoff of {len(self._data):,} bytes>"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Handoff":
        return cls(Path(path).read_bytes())

    def save(self, path: str | os.PathLike[str]) -> None:
        """A reader of `path` sees all of it or nothing."""
        with replacing(Path(path)) as staging:
            staging.write_bytes(self._data)

    @property
    def header(self) -> dict[str, Any]:
        """A fresh copy. Raises `ValueError` if it is damaged, or of a format that this version does not know."""
        try:
            length = int.from_bytes(self._data[:_LENGTH_BYTES], "little")
            table = json.loads(self._data[_LENGTH_BYTES : _LENGTH_BYTES + length])
            header = json.loads(table["__metadata__"][_METADATA_KEY])
            version, digest = header["format"], _header_digest(header)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Rejection("damaged", "it has no readable handoff header") from None
        if version != FORMAT_VERSION:
            raise Rejection("format", f"it has format {version!r}, and this seqshard reads format {FORMAT_VERSION}")
        if header.get("header_digest") != digest:
            raise Rejection("damaged", "its header does not match the header's digest")
        return header


def pack(fields: dict[str, Any], state: State) -> Handoff:
    """`fields` say whose state this is."""
    # Copies, because safetensors refuses views of one storage.
    tensors = {
        f"{number}.{name}": tensor.to("cpu", copy=True).contiguous()
        for number, layer in enumerate(state)
        for name, tensor in layer.tensors.items()
    }
    header = {"format": FORMAT_VERSION, **fields, "layers": describe(state), "state_digest": _state_digest(tensors)}
    header["header_digest"] = _header_digest(header)
    return Handoff(safetensors.torch.save(tensors, {_METADATA_KEY: canonical(header)}))


def unpack(handoff: Handoff, header: dict[str, Any], template: State) -> State:
    """For a `header` whose layers have been found to be those of `template`."""
    try:
        tensors = safetensors.torch.load(bytes(handoff))
        state = [
            LayerState(layer.mixer, {name: tensors[f"{at}.{name}"] for name in layer.tensors})
            for at, layer in enumerate(template)
        ]
    except (SafetensorError, KeyError) as error:
        raise Rejection("damaged", f"its tensors cannot be read ({error})") from None
    if describe(state) != header["layers"] or _state_digest(tensors) != header["state_digest"]:
        raise Rejection("damaged", "its tensors are not those that its header describes")
    return state


def describe(state: State) -> list[dict[str, Any]]:
    def entry(axes: tuple[str, ...], tensor: Tensor) -> dict[str, Any]:
        return {"axes": list(axes), "shape": list(tensor.shape), "dtype": str(tensor.dtype).split(".")[1]}

    return [
        layer.mixer.header
        | {"tensors": {name: entry(layer.mixer.axes[name], one) for name, one in layer.tensors.items()}}
        for layer in state
    ]


def canonical(header: dict[str, Any]) -> str:
    return json.dumps(header, sort_keys=True, separators=(",", ":"))


def _header_digest(header: dict[str, Any]) -> str:
    rest = {name: value for name, value in header.items() if name != "header_digest"}
    return xxhash.xxh3_128_hexdigest(canonical(rest).encode())


def _state_digest(tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()
