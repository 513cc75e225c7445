"""Tell from its content how a file is laid out."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from seqshard.data.files import records
from seqshard.data.files.csv_files import HEADER_LINES, SEPARATORS, find_header, read_csv
from seqshard.data.files.json_files import read_json, read_json_lines
from seqshard.data.files.records import Record
from seqshard.data.files.text_files import check_decoded, is_remark, open_bytes, open_text
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError, SampleError

PLAIN_TEXT = "plain text"
_HEAD = 2**16
_OBJECT = re.compile(r"""\s*\{\s*(["'}]|\Z)""")
_ARRAY = re.compile(r"""\s*\[\s*(\[\s*)*(\{|"|\]\s*\Z|\Z|\d+\s*,)""")
_BINARY = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or as text",
    b"%PDF": "a PDF file. Save its text",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    layout: str
    details: str
    read: Callable[[Path], Iterator[Record]]

    def records(self) -> Iterator[Record]:
        return self.read(self.path)


def identify(path: Path, schema: Schema) -> DataFile:
    with open_bytes(path) as file:
        start = file.read(32)
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from seqshard.data.files.arrow_files import read_arrow, read_parquet

        is_parquet = start.startswith(b"PAR1")
        return DataFile(path, "Parquet" if is_parquet else "Arrow", "", read_parquet if is_parquet else read_arrow)
    for magic, advice in _BINARY.items():
        if start.startswith(magic):
            raise DataError(f"{path} is {advice}.")
    with open_text(path) as text:
        head, encoding = text.read(_HEAD), text.encoding.upper().replace("-SIG", " with a byte-order mark")
    if schema.format == "files":
        return DataFile(path, PLAIN_TEXT, encoding, _read_whole)

    lines = io.StringIO(head).readlines()
    # Any text passes for plain text, so a name is believed that far: a broken table must not be trained on as prose.
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    is_table = bool(suffixes & {".csv", ".tsv"})
    if read := _json_reader(lines):
        layout = "JSON" if read is read_json else "JSON Lines"
        return DataFile(path, layout, encoding, partial(_unwrapped, read, schema))
    if header := find_header(lines, schema.is_sample, is_table):
        details = f"{encoding}, {SEPARATORS[header.separator]}, header on line {header.lines_above + 1}"
        return DataFile(path, "CSV", details, partial(read_csv, header=header, keep_empty=schema.keeps_empty_cells))
    if head.count("\0") > len(head) / 100 + 1:
        raise DataError(f"{path} is not text, Parquet or Arrow. docs/data.md lists the files that can be read.")
    if is_table and head.strip():
        raise DataError(
            f"{path}: none of its first {HEADER_LINES} lines is a header with {schema.expected}. Add one, or give its "
            "names in data.columns."
        )
    if suffixes & {".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".yaml", ".yml"} or not head.strip():
        return DataFile(path, "JSON Lines", encoding, read_json_lines)
    return DataFile(path, PLAIN_TEXT, encoding, _read_whole)


def _json_reader(lines: list[str]) -> Callable[[Path], Iterator[Record]] | None:
    lines = [line for line in lines if line.strip() and not is_remark(line)][:HEADER_LINES]
    if not lines:
        return None
    if _ARRAY.match("".join(lines)):
        return read_json
    starts = [bool(_OBJECT.match(line)) for line in lines]
    if starts[0]:
        is_open = not lines[0].rstrip().removesuffix(",").endswith("}")
        return read_json if is_open and lines[1:] and not lines[1].startswith("{") else read_json_lines
    return read_json_lines if 2 * sum(starts) >= len(starts) else None


def _unwrapped(read: Callable[[Path], Iterator[Record]], schema: Schema, path: Path) -> Iterator[Record]:
    """Some files are one object, such as {"version": 1, "data": [...]}, that holds all the samples."""
    source = read(path)
    for first in islice(source, 1):
        values = first.fields.values() if isinstance(first.fields, dict) and not schema.is_sample(first.fields) else ()
        lists = [one for one in values if isinstance(one, list) and one and isinstance(one[0], dict)]
        if len(lists) == 1 and schema.is_sample(lists[0][0]):
            for number, fields in enumerate(lists[0], 1):
                yield Record(fields, f"{path}, sample {number}", "sample", path.parent)
        else:
            yield first
    yield from source


def _read_whole(path: Path) -> Iterator[Record]:
    """Editors differ in what they leave at the end of a file, so that is no part of the text."""
    with open_text(path) as file:
        text = file.read(records.MAX_TEXT_CHARACTERS + 1)
    try:
        check_decoded(text)
    except SampleError as error:
        line = text.count("\n", 0, re.search("[\ud800-\udfff]", text).start()) + 1  # type: ignore[union-attr]
        yield Record(error, f"{path}, line {line}", "file")
        return
    if text.strip():
        yield Record({"text": text if len(text) > records.MAX_TEXT_CHARACTERS else text.rstrip()}, str(path), "file")
