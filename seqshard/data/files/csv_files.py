"""Read a CSV or TSV file whose cells all stay text: "NA" and "007" are answers, not a null and a number."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import or_
from pathlib import Path

from seqshard.data.files.records import MAX_RECORD_CHARACTERS, Record, check_distinct_columns, or_error
from seqshard.data.files.text_files import bounded_lines, check_decoded, is_remark, open_text
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError, SampleError, shortened

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_HEADER_LINES = 20
_FENCE = "```"

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    spaced: bool
    """Whether a space follows each separator, and so is no part of a cell."""
    names: tuple[str, ...]

    @classmethod
    def of(cls, line: int, text: str, separator: str) -> "Header":
        spaced = 0 < text.count(separator) == text.count(separator + " ")
        names = next(csv.reader([text], delimiter=separator, skipinitialspace=spaced))
        return cls(line, separator, spaced, tuple(name.strip() for name in names))


def find_header(path: Path, head: str, usual_separator: str, schema: Schema) -> Header:
    """The first line, and the separator, that give the columns of a sample. A title may stand above it.

    `csv.Sniffer` goes by how often each character occurs, which prose and code mislead, and finds no separator
    below a title or in a table of one column.
    """
    for line, text in enumerate(head.split("\n")[:_HEADER_LINES], 1):
        for separator in (one for one in SEPARATORS if one in text or one == usual_separator):
            if schema.is_sample((header := Header.of(line, text, separator)).names):
                return header
    first = json.dumps(shortened(head.lstrip().partition("\n")[0], 100), ensure_ascii=False)
    raise DataError(
        f"{path}: none of its first {_HEADER_LINES} lines is a header with {schema.expected}. It starts with {first}. "
        "Add a header, give its names in data.columns, or set the method that the file is for. "
        f"{schema.suggestion(_first_row(head, usual_separator))}".rstrip()
    )


def _first_row(head: str, usual_separator: str) -> dict[str, str]:
    """If the first line is a header. Its names are then a few words each."""
    lines = head.lstrip().splitlines(keepends=True)
    separator = max([usual_separator, *SEPARATORS], key="".join(lines[:1]).count)
    rows = csv.reader(lines, delimiter=separator)
    names, cells = next(rows, []), next(rows, [])
    are_names = all(re.fullmatch(r"[\w .:-]{0,40}", name) for name in names)
    return dict(zip(map(str.strip, names), cells, strict=False)) if are_names else {}


def starts_with_header(head: str, schema: Schema) -> bool:
    """Beyond doubt: a title is a single name, and prose has a space after its commas."""
    first = head.lstrip().partition("\n")[0]
    headers = (Header.of(1, first, separator) for separator in SEPARATORS if f"{separator} " not in first)
    return any(sum(map(bool, header.names)) > 1 and schema.is_sample(header.names) for header in headers)


def read_csv(path: Path, header: Header, schema: Schema) -> Iterator[Record]:
    above, folder, empty = header.line, path.parent, dict.fromkeys(filter(None, header.names))
    counts_blanks = schema.is_blank(empty)
    check_distinct_columns(header.names, f"{path}, line {above}")
    if fault := or_error(check_decoded, "".join(header.names)):
        raise DataError(f"{path}, line {above}: {fault}. Fix the header.")
    with open_text(path) as file:
        lines = bounded_lines(file, path)
        opening_fences = [line for line in islice(lines, above) if line.startswith(_FENCE)]
        rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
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
            if opening_fences and cells == [_FENCE]:  # which would pass for a row of one column
                yield Record(SampleError("this is a Markdown code fence, not a row"), origin, "row", folder)
            # Files that were joined have a header each.
            elif any(map(str.strip, cells)) and tuple(cell.strip("\ufeff ") for cell in cells) != header.names:
                fields = or_error(_fields, header, cells, schema.keeps_empty_cells)
                yield Record(
                    fields, origin, "row", folder, None if schema.keeps_empty_cells else partial(or_, empty, fields)
                )
            elif counts_blanks and len(cells) == len(header.names) and not any(map(str.strip, cells)):
                yield Record({}, origin, "row", folder, empty.copy)


def _fields(header: Header, cells: list[str], keep_empty: bool) -> dict[str, str]:
    width = max(at for at, name in enumerate(header.names, 1) if name)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        if len(cells) == 1 and (remark := is_remark(cells[0])):
            raise SampleError(f"this is {remark}, not a row")
        raise SampleError(
            f"it has {len(cells)} cell(s) and the header {width} (a cell with {SEPARATORS[header.separator]} or "
            "line breaks needs quotes)"
        )
    for cell in cells:
        check_decoded(cell)
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name and (cell or keep_empty)}
