"""Fast checksums, which tell whether files or settings have changed. They are no defence against forgery."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from seqshard.errors import DataError, reason


def digest_of(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def array_digest(values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(values.tobytes())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def files_digest(paths: Iterable[Path], full: bool = False) -> str:
    """Unless `full`, of each file's size and its first and last MiB."""
    try:
        return digest_of([file_digest(path) if full else _ends(path) for path in paths])
    except OSError as error:
        raise DataError(f"{error.filename}: {reason(error)}. Leave the files as they are during a run.") from None


def _ends(path: Path) -> str:
    with path.open("rb") as file:
        start, size = file.read(2**20), file.seek(0, os.SEEK_END)
        file.seek(max(size - 2**20, len(start)))
        return f"{size} {xxhash.xxh3_128_hexdigest(start + file.read())}"
