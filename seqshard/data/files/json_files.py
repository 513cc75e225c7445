"""Read JSON Lines, or JSON of any layout, one sample at a time.

The readers of `datasets` force one schema on all samples, name no line, and hold an entire array in memory.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from seqshard.data.files import records
from seqshard.data.files.json_text import DECODER, TOO_DEEP, check_parsed, parse_json, syntax_fault
from seqshard.data.files.records import Record
from seqshard.data.files.text_files import bounded_lines, is_remark, open_text, too_long
from seqshard.errors import DataError, SampleError

_CHUNK = 2**18
_CONTENT = re.compile(r"[^\s\ufeff]")
_ARRAY = re.compile(r"""\s*\[\s*(\[\s*)*(\{|"|\]\s*\Z|\Z|\d+\s*,)""")


def is_json_lines(head: str) -> bool:
    """Unless it starts with an array or an indented object. Both layouts are common under both suffixes."""
    lines = [line for line in head.split("\n") if line.strip() and not is_remark(line)]
    if len(lines) > 1 and lines[0].lstrip().startswith("{"):
        return lines[0].rstrip().removesuffix(",").endswith("}") or lines[1].startswith("{")
    return not _ARRAY.match("".join(lines))


def read_json(path: Path, by_line: bool, is_sample: Callable[[Iterable[str]], bool]) -> Iterator[Record]:
    """Some files are one object, such as {"version": 1, "data": [...]}, that holds all the samples."""
    source = _lines(path) if by_line else _items(path)
    for first in islice(source, 1):
        values = first.fields.values() if isinstance(first.fields, dict) and not is_sample(first.fields) else ()
        lists = [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict)]
        if len(lists) == 1 and is_sample(lists[0][0]):
            for number, fields in enumerate(lists[0], 1):
                yield Record(fields, f"{path}, sample {number}", "sample", path.parent)
        else:
            yield first
    yield from source


def _lines(path: Path) -> Iterator[Record]:
    folder = path.parent
    with open_text(path) as file:
        for number, line in enumerate(bounded_lines(file, path), 1):
            if _CONTENT.search(line):
                try:
                    # Files that were joined have a byte-order mark each.
                    fields = parse_json(line.lstrip("\ufeff").rstrip())
                except SampleError as error:
                    fields = error
                yield Record(fields, f"{path}, line {number}", "line", folder)


def _items(path: Path) -> Iterator[Record]:
    """Arrays of samples, or samples one after another. A fault in the syntax hides where the next one starts."""
    with open_text(path) as file:
        scanner, folder = _Scanner(file, path), path.parent
        for number, (line, fields) in enumerate(scanner.items(), 1):
            yield Record(fields, f"{path}, line {line} (sample {number})", "sample", folder)


class _Scanner:
    """Feeds `raw_decode` a window of the file, and counts the lines that it has passed."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    def items(self) -> Iterator[tuple[int, Any]]:
        while first := self._peek():
            if first != "[":
                yield self._line, self._value()
                continue
            self._move(self._at + 1)
            while self._peek() != "]":
                yield self._line, self._value()
                if (following := self._peek()) == ",":
                    self._move(self._at + 1)
                elif following != "]":
                    fault = "a comma is missing" if following else "the file ends inside the array"
                    raise self._error(json.JSONDecodeError(fault, self._text, self._at))
            self._move(self._at + 1)

    def _peek(self) -> str:
        while not (found := _CONTENT.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _value(self) -> Any:
        decoder, fault = DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except SampleError as error:
                decoder, fault = json.JSONDecoder(), error  # which finds the sample's end, so that it can be skipped
                continue
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_go_on and self._read_more():
                    continue
                raise self._error(error) from None
            except (RecursionError, ValueError):
                raise DataError(f"{self._path}, line {self._line}: {TOO_DEEP}. Remove that sample.") from None
            if end < len(self._text) - 16 or not self._read_more():  # a number may go on too
                break
        try:
            check_parsed(value, self._text[self._at : end])
        except SampleError as error:
            fault = error
        self._move(end)
        return fault or value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """What is held doubles, so a long sample is parsed only a few times."""
        if (held := len(self._text) - self._at) > records.MAX_RECORD_CHARACTERS:
            raise too_long(f"{self._path}, line {self._line}")
        if more := self._file.read(min(max(held, _CHUNK), records.MAX_RECORD_CHARACTERS + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, error: json.JSONDecodeError) -> DataError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        return DataError(f"{self._path}, line {line}: this is not valid JSON ({syntax_fault(error)}). Fix it there.")
