"""What all writing into the output folder shares: a staging folder, and a full disk's message."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seqshard.errors import CheckpointError

UNFINISHED = ".unfinished"
"""Ends the name of a folder that is being written."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
# safetensors and tokenizers give the number in their own errors' text. torch's writer gives none.
_WRITERS_ERROR = re.compile(r"\(os error (\d+)\)|inline_container\.cc")


@contextmanager
def writing(target: Path, name: str | None = None) -> Iterator[None]:
    """Within this, a full or failing disk raises a `CheckpointError`, whichever library was writing.

    Its message calls `target` by `name`, if there is one.
    """
    try:
        yield
    except Exception as error:
        if not is_disk_error(error):
            raise
        existing = next(folder for folder in (target, *target.resolve().parents) if folder.exists())
        free = shutil.disk_usage(existing).free / 2**20
        raise CheckpointError(
            f"{name or target} could not be written ({os.strerror(_error_number(error))}; {free:,.0f} MiB are "
            "free). Make room there, or move output_dir to a disk that has it, and launch again."
        ) from error


def is_disk_error(error: Exception) -> bool:
    return _error_number(error) in _DISK_ERRORS


def _error_number(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = _WRITERS_ERROR.search(str(error))
    return int(found[1] or errno.EIO) if found else 0


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def files_in(folder: Path, links: bool = False) -> list[Path]:
    """`links` are those to the weights of an adapter's source, which are not the run's to flush or to checksum."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and (links or not path.is_symlink()))
