"""Read JSON Lines, or JSON of any layout, one sample at a time.

The readers of `datasets` force one schema on all samples, name no line, and load an array whole.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from seqshard.data.files import records
from seqshard.data.files.json_text import DECODER, TOO_DEEP, check_parsed, parse_json, syntax_fault
from seqshard.data.files.records import Record
from seqshard.data.files.text_files import bounded_lines, open_text, too_long
from seqshard.errors import DataError, SampleError

_CHUNK = 2**18
_CONTENT = re.compile(r"[^\s\ufeff]")


def read_json_lines(path: Path) -> Iterator[Record]:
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


def read_json(path: Path) -> Iterator[Record]:
    """Arrays of samples, or samples one after another. A fault in the syntax hides where the next one starts."""
    with open_text(path) as file:
        scanner, folder = _Scanner(file, path), path.parent
        for number, (line, fields) in enumerate(scanner.items(), 1):
            yield Record(fields, f"{path}, line {line} (sample {number})", "sample", folder)


class _Scanner:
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
