"""Read a table whose cells all stay text: "NA" and "007" are answers, not a null and a number."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from seqshard.data.files.records import MAX_RECORD_CHARACTERS, Record, check_distinct_columns
from seqshard.data.files.text_files import bounded_lines, check_decoded, is_remark, open_text
from seqshard.errors import DataError, SampleError

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEADER_LINES = 20
"""The header is looked for in so many lines."""
_NAME = re.compile(r"[\w.:/()-]*( [\w.:/()-]+){0,2}")

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclass(frozen=True)
class Header:
    lines_above: int
    separator: str
    spaced: bool
    """Whether a space follows each separator, and so is no part of a cell."""
    names: tuple[str, ...]

    def rows(self, lines: Iterator[str] | list[str], **options: Any) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.spaced, **options)


def find_header(lines: list[str], is_sample: Callable[[tuple[str, ...]], bool], is_table: bool) -> Header | None:
    """The first line whose names make a sample, or else a first line that heads a table of other names.

    Prose has commas too, so unless `is_table` is known already, the lines below must have the header's shape.
    """
    headers = [
        _header(at, separator, line)
        for at, line in enumerate(lines[:HEADER_LINES])
        for separator in SEPARATORS
        if line.strip() and (separator in line or separator == ",")
    ]
    for header in headers:
        is_first = header.lines_above == headers[0].lines_above
        is_title = len(header.names) == 1 and not "".join(lines[header.lines_above + 1 :][:1]).strip()
        is_bare = is_first and not is_title and all(_NAME.fullmatch(name) for name in header.names)
        if is_sample(header.names) and (is_table or is_bare or _heads_rows(header, lines)):
            return header
    for header in headers:
        is_plain = not header.spaced and all(map(_NAME.fullmatch, header.names)) and all(header.names[1:])
        if is_plain and header.lines_above == headers[0].lines_above and _heads_rows(header, lines):
            return header
    return None


def _header(at: int, separator: str, line: str) -> Header:
    spaced = separator in line and line.count(separator) == line.rstrip("\n").count(separator + " ")
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))
    return Header(at, separator, spaced, tuple(name.strip() for name in names))


def _heads_rows(header: Header, lines: list[str]) -> bool:
    widths = [len(row) for row in islice(filter(None, header.rows(lines[header.lines_above + 1 :])), 10)]
    return len(header.names) > 1 and widths.count(len(header.names)) >= max(1, 0.8 * len(widths))


def read_csv(path: Path, header: Header, keep_empty: bool) -> Iterator[Record]:
    above, folder = header.lines_above + 1, path.parent
    check_distinct_columns(header.names, f"{path}, line {above}")
    try:
        check_decoded("".join(header.names))
    except SampleError as error:
        raise DataError(f"{path}, line {above}: {error}. Fix the header.") from None
    with open_text(path) as file:
        rows = header.rows(islice(bounded_lines(file, path), above, None), strict=True)
        while True:
            origin = f"{path}, line {above + rows.line_num + 1}"
            try:
                cells = next(rows, None)
            except csv.Error as error:
                raise DataError(
                    f"{origin}: this row is not valid CSV ({error}). Put quotes around a cell that has any, and "
                    "double those inside it."
                ) from None
            if cells is None:
                return
            # Files that were joined have a header each.
            if any(map(str.strip, cells)) and tuple(cell.strip("\ufeff ") for cell in cells) != header.names:
                yield Record(_fields(header, cells, keep_empty), origin, "row", folder)


def _fields(header: Header, cells: list[str], keep_empty: bool) -> dict[str, str] | SampleError:
    width = max(at for at, name in enumerate(header.names, 1) if name)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        if len(cells) == 1 and (remark := is_remark(cells[0])):
            return SampleError(f"this is {remark}, not a row")
        return SampleError(
            f"it has {len(cells)} cell(s) and the header {width} (a cell with {SEPARATORS[header.separator]} or "
            "line breaks needs quotes)"
        )
    try:
        for cell in cells:
            check_decoded(cell)
    except SampleError as error:
        return error
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name and (cell or keep_empty)}
