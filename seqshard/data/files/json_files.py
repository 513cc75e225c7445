"""Read JSON within the limits: a file of any layout, one sample at a time, or a cell that holds it as text.

The readers of `datasets` force one schema on all samples, name no line, and hold an entire array in memory.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import methodcaller
from pathlib import Path
from typing import Any, TextIO

from seqshard.data.files import records
from seqshard.data.files.records import MAX_NESTING, Record, or_error, repeated
from seqshard.data.files.text_files import bounded_lines, check_decoded, is_remark, open_text, too_long
from seqshard.data.formats.synonyms import is_like_turn
from seqshard.errors import DataError, SampleError

_TOO_DEEP = f"this JSON is nested too deeply (the limit is {MAX_NESTING} levels), or holds too long a number"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_CHUNK = 2**18
_BLANK = object()
_CONTENT = re.compile(r"[^\s\ufeff]")
_ARRAY = re.compile(r"""\s*\[\s*(\[\s*)*(\{|"|\]\s*\Z|\Z|\d+\s*,)""")
IsSample = Callable[[Iterable[str]], bool]


def is_json_lines(head: str, is_sample: IsSample) -> bool:
    """Unless it starts with an array of samples or an indented object. Both layouts are common under both suffixes."""
    lines = [line for line in head.split("\n") if line.strip() and not is_remark(line)]
    if len(lines) > 1 and lines[0].lstrip().startswith("{"):
        return lines[0].rstrip().removesuffix(",").endswith("}") or lines[1].startswith("{")
    return not _ARRAY.match("".join(lines)) or _is_bare_chat(or_error(parse_json, lines[0]), is_sample)


def _is_bare_chat(value: Any, is_sample: IsSample) -> bool:
    """A list of messages is one sample. Its first item tells it from a list of samples."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and is_like_turn(first) and not is_sample(first)


def read_json(path: Path, by_line: bool, is_sample: IsSample) -> Iterator[Record]:
    """Some files are one object, such as {"version": 1, "data": [...]}, that holds all the samples."""
    source = _lines(path) if by_line else _items(path, is_sample)
    for first in islice(source, 1):
        may_wrap = isinstance(first.fields, dict) and not is_sample(first.fields) and not is_like_turn(first.fields)
        lists = [one for one in first.fields.values() if isinstance(one, list) and one] if may_wrap else []
        lists = [one for one in lists if isinstance(one[0], dict) or _is_bare_chat(one[0], is_sample)]
        if len(lists) == 1 and (isinstance(lists[0][0], list) or is_sample(lists[0][0])):
            for number, fields in enumerate(lists[0], 1):
                yield Record(fields, f"{path}, sample {number}", "sample", path.parent)
        else:
            yield first
    yield from source


def _lines(path: Path) -> Iterator[Record]:
    """No variable holds a line, so that a long one is freed once it is parsed."""
    folder = path.parent
    with open_text(path) as file:
        # Files that were joined have a byte-order mark each.
        lines = map(str.rstrip, map(methodcaller("lstrip", "\ufeff"), bounded_lines(file, path)))
        parsed = map(lambda line: or_error(parse_json, line) if _CONTENT.search(line) else _BLANK, lines)  # noqa: C417
        for number, fields in enumerate(parsed, 1):
            if fields is not _BLANK:
                yield Record(fields, f"{path}, line {number}", "line", folder)


def _items(path: Path, is_sample: IsSample) -> Iterator[Record]:
    """Arrays of samples, or samples one after another. A fault in the syntax hides where the next one starts."""
    with open_text(path) as file:
        scanner, folder = _Scanner(file, path), path.parent
        for number, (line, fields) in enumerate(scanner.samples(is_sample), 1):
            yield Record(fields, f"{path}, line {line} (sample {number})", "sample", folder)


class _Scanner:
    """Feeds `raw_decode` a window of the file, and counts the lines and characters that it has passed."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line, self._passed = "", 0, 1, 0

    def samples(self, is_sample: IsSample) -> Iterator[tuple[int, Any]]:
        while opening := self._peek():
            line = self._line
            if opening != "[":
                yield line, self._value()
                continue
            items = self._array()
            for first in islice(items, 1):
                yield (line, self._chat(first[1], items, line)) if _is_bare_chat([first[1]], is_sample) else first
            yield from items

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._move(self._at + 1)
        while self._peek() != "]":
            yield self._line, self._value()
            if (following := self._peek()) == ",":
                self._move(self._at + 1)
            elif following != "]":
                fault = "a comma is missing" if following else "the file ends inside the array"
                raise self._error(json.JSONDecodeError(fault, self._text, self._at))
        self._move(self._at + 1)

    def _chat(self, first: Any, others: Iterator[tuple[int, Any]], line: int) -> Any:
        messages, start = [first], self._passed
        for _, message in others:
            if self._passed - start > records.MAX_RECORD_CHARACTERS:
                raise too_long(f"{self._path}, line {line}")
            messages.append(message)
        return next((one for one in messages if isinstance(one, SampleError)), messages)

    def _peek(self) -> str:
        while not (found := _CONTENT.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _value(self) -> Any:
        decoder, fault = _DECODER, None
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
                raise DataError(f"{self._path}, line {self._line}: {_TOO_DEEP}. Remove that sample.") from None
            if end < len(self._text) - 16 or not self._read_more():  # a number may go on too
                break
        fault = or_error(_check_parsed, value, self._text[self._at : end]) or fault
        self._move(end)
        if end > 4 * _CHUNK:  # so that a long sample is not held twice
            self._text, self._at = self._text[end:], 0
        return fault or value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._passed += to - self._at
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
        return DataError(f"{self._path}, line {line}: this is not valid JSON ({_syntax_fault(error)}). Fix it there.")


def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Two messages or samples that have lost the braces between them would be read as the second alone."""
    if len(fields := dict(pairs)) < len(pairs):
        raise SampleError(f"it has the key {json.dumps(repeated(key for key, _ in pairs))} twice in one object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=as_object)


def parse_json(text: str, complaint: str = "this is not one JSON object") -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise SampleError(f"{complaint} ({_syntax_fault(error, f' at column {error.pos + 1}')})") from None
    except SampleError:
        raise
    except (RecursionError, ValueError):
        raise SampleError(_TOO_DEEP) from None
    _check_parsed(value, text)
    return value


def _syntax_fault(error: json.JSONDecodeError, where: str = "") -> str:
    rest = error.doc[error.pos : error.pos + 3]
    if remark := is_remark(rest):
        return f"it has {remark}"
    if rest[:1] in ("]", "}") and error.doc[: error.pos].rstrip().endswith(","):
        return f"it has a comma after the last item{where}"
    return error.msg.removesuffix(" at") + where


def _check_parsed(value: Any, text: str) -> None:
    """`value` was parsed from `text`, which rules out most faults without a walk through it."""
    check_decoded(text)
    if isinstance(value, dict | list) and text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
            if not (level := [item for item in inner if isinstance(item, (dict, list))]):
                break
        else:
            raise SampleError(_TOO_DEEP)
    if _SURROGATE.search(text):
        check_decoded(json.dumps(value, ensure_ascii=False))


def decoded(value: Any, name: str) -> Any:
    """A list or object, which a CSV or Parquet cell may hold as JSON text."""
    if not isinstance(value, str):
        return value
    return parse_json(value, f'"{name}" holds text that is not JSON') if value.strip() else None


def decoded_items(value: Any, name: str) -> Any:
    """A list of objects. The list may be JSON text, or each item, or it may be an object of equally long lists."""
    value = decoded(value, name)
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
        return [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    if isinstance(value, list):
        return [decoded(item, name) if isinstance(item, str) and item.startswith("{") else item for item in value]
    return value
