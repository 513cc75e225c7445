"""Open a file as text, and read one that is plain text."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from seqshard.data.files import records
from seqshard.data.files.records import Record, or_error
from seqshard.errors import DataError, SampleError, reason

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_PART = 2**18


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """In the Unicode encoding of its byte-order mark. Bad bytes get through, for `check_decoded` to name their line."""
    with reading(path), _open_bytes(path) as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def _open_bytes(path: Path) -> io.BufferedReader:
    """`fsspec.open` calls the same modules, but takes "::" in a name for a chain of URLs, and lacks zstd by itself."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression == "zstd":
        import pyarrow as pa

        return io.BufferedReader(pa.input_stream(str(path), compression))
    openers: dict[str | None, Callable[..., Any]] = {None: open, "gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return openers[compression](path, "rb")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Within this, a file that is missing or damaged raises a `DataError`."""
    try:
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        yield
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not valid {error.encoding.upper()} text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path}: {reason(error)}. Give the path of a complete data file that can be read.") from None


def read_plain_text(path: Path) -> Iterator[Record]:
    """One sample. Editors differ in what they leave at the end of a file, so that is no part of the text."""
    if isinstance(text := _whole_text(path), Record):
        yield text
    elif text:
        yield Record({"text": text}, str(path), "file")


def _whole_text(path: Path) -> str | Record:
    """Or the record of its fault. It is read in parts, as each step on all of it would make a copy."""
    parts, size = list[str](), 0
    with open_text(path) as file:
        while size <= records.MAX_TEXT_CHARACTERS and (part := file.read(_PART)):
            if error := or_error(check_decoded, part):
                before = (*parts, re.split("[\ud800-\udfff]", part, maxsplit=1)[0])
                line = 1 + sum(one.count("\n") for one in before)
                return Record(error, f"{path}, line {line}", "file")
            parts.append(part)
            size += len(part)
    while size <= records.MAX_TEXT_CHARACTERS and parts:
        if last := parts.pop().rstrip():
            return "".join([*parts, last])
    return "".join(parts)


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """A generator would hold on to each line, which may be long, until the next is read."""
    numbers = count(1)

    def read() -> str:
        number, line = next(numbers), file.readline(records.MAX_RECORD_CHARACTERS + 1)
        if len(line) > records.MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        return line

    return iter(read, "")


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
