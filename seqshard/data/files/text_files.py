"""Open a file as text, whatever its compression, Unicode encoding and line ends."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from seqshard.data.files import records
from seqshard.errors import DataError, SampleError, reason


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(str(path), compression="zstd"))


_COMPRESSIONS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
}


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        with path.open("rb") as file:
            opener = next((opener for magic, opener in _COMPRESSIONS.items() if file.peek().startswith(magic)), None)
            with file if opener is None else opener(path) as unpacked:
                yield unpacked
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path}: {reason(error)}. Give the path of a whole data file that can be read.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 get through, so that `check_decoded` can name their line."""
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        try:
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except UnicodeError:
            raise DataError(f"{path} is not valid {encoding.upper()} text. Save it as UTF-8.") from None


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(records.MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > records.MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def too_long(origin: str) -> DataError:
    return DataError(
        f"{origin}: it is longer than the limit of {records.MAX_RECORD_CHARACTERS:,} characters. Give each sample "
        "a line of its own, and keep large images and videos in files."
    )


def check_decoded(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeError:
        raise SampleError("this is not valid UTF-8 text (save the file as UTF-8)") from None


def is_remark(line: str) -> str:
    """What a line is that came along when the data was copied, or "" for any other."""
    line = line.lstrip()
    return "a Markdown code fence" if line.startswith("```") else "a comment" if line.startswith(("//", "#")) else ""
