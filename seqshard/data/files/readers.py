"""Choose a file's reader by its name. The content is looked at only to refuse a file that its name misdescribes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seqshard.data.files import csv_files, json_files
from seqshard.data.files.records import Record
from seqshard.data.files.text_files import COMPRESSIONS, open_text, read_plain_text, reading
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError

# These are part of a stream's fingerprint, which checkpoints hold.
JSON_LINES, JSON, CSV, PARQUET, ARROW, PLAIN_TEXT = "JSON Lines", "JSON", "CSV", "Parquet", "Arrow", "plain text"
TRAJECTORY = ".traj"
"""SWE-agent writes one such file for each task."""
KINDS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson", TRAJECTORY], JSON),
    **dict.fromkeys([".csv", ".tsv"], CSV),
    **dict.fromkeys([".parquet", ".pq"], PARQUET),
    **dict.fromkeys([".arrow", ".feather"], ARROW),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], PLAIN_TEXT),
}
_SIGNATURES = {
    rb"PAR1\x15": PARQUET,
    rb"ARROW1\0|\xff{4}": ARROW,
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY": "bzip2",
    rb"\xfd7zXZ": "xz",
    rb"\x28\xb5\x2f\xfd": "zstd",
}
_UNREADABLE = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or as text",
    b"%PDF": "a PDF file. Save its text",
    b"version https://git-lfs": "a Git LFS pointer. Run git lfs pull",
}
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEAD_CHARACTERS = 2**16
_AS_TEXT = "set data.format: files to read it as one text"


@dataclass(frozen=True)
class DataFile:
    path: Path
    layout: str
    details: str
    read: Callable[[Path], Iterator[Record]]

    def records(self) -> Iterator[Record]:
        return self.read(self.path)


def identify(path: Path, schema: Schema) -> DataFile:
    compression = COMPRESSIONS.get(path.suffix.lower())
    suffix = Path(path.stem if compression else path).suffix.lower()
    kind = KINDS.get(suffix)
    _check_signature(path, kind, compression)
    if kind in (PARQUET, ARROW):
        from seqshard.data.files.arrow_files import read_arrow, read_parquet  # which imports pyarrow

        return DataFile(path, kind, "", read_parquet if kind == PARQUET else read_arrow)
    with open_text(path) as file:
        head, encoding = file.read(_HEAD_CHARACTERS), file.encoding.upper().replace("-SIG", " with a byte-order mark")
    if schema.format == "files":
        return DataFile(path, PLAIN_TEXT, encoding, read_plain_text)
    _check_text(path, kind, head, schema)
    if kind == JSON or not head.strip():  # a blank file is JSON Lines without a sample
        layout = JSON_LINES if json_files.is_json_lines(head, schema.is_sample) else JSON
        read = partial(json_files.read_json, by_line=layout == JSON_LINES, is_sample=schema.is_sample)
        return DataFile(path, layout, encoding, read)
    if kind == CSV:
        header = csv_files.find_header(path, head, "\t" if suffix == ".tsv" else ",", schema)
        details = f"{encoding}, {csv_files.SEPARATORS[header.separator]}, header on line {header.line}"
        return DataFile(path, CSV, details, partial(csv_files.read_csv, header=header, schema=schema))
    if kind is None:
        raise DataError(
            f"{path}: its name does not say what it holds. End it in .jsonl, .json, .csv, .tsv, .parquet, .arrow or "
            f".txt, leave it out with a pattern, or {_AS_TEXT}."
        )
    return DataFile(path, PLAIN_TEXT, encoding, read_plain_text)


def _check_signature(path: Path, kind: str | None, compression: str | None) -> None:
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    for signature, advice in _UNREADABLE.items():
        if start.startswith(signature):
            raise DataError(f"{path} is {advice}.")
    found = next((name for signature, name in _SIGNATURES.items() if re.match(signature, start)), None)
    # A name such as data.parquet.gzip tells of the compression inside the file.
    if kind in (PARQUET, ARROW) and found in COMPRESSIONS.values():
        raise DataError(f"{path} is compressed with {found}, and {kind} is read in place. Unpack it.")
    if found and found not in (kind, compression):
        raise DataError(f"{_misnamed(path, found)}.")
    if compression and start and not found and kind not in (PARQUET, ARROW):
        raise DataError(f"{path} is not compressed with {compression}. Remove {path.suffix} from its name.")


def _check_text(path: Path, kind: str | None, head: str, schema: Schema) -> None:
    """Any text passes for plain text, so samples under such a name would be trained on as prose."""
    found = JSON if _JSON_OBJECTS.match(head) else CSV if csv_files.starts_with_header(head, schema) else None
    if found not in (None, kind):
        raise DataError(f"{_misnamed(path, found)}, or {_AS_TEXT}.")
    if kind in (None, PLAIN_TEXT) and head.count("\0") > len(head) / 100 + 1:
        raise DataError(f"{path} is not text, Parquet or Arrow. docs/data.md lists the files that can be read.")


def _misnamed(path: Path, found: str | None) -> str:
    suffix = next(suffix for suffix, name in (KINDS | COMPRESSIONS).items() if name == found)
    return f"{path} holds {found} data, which its name does not say. End the name in {suffix}"
