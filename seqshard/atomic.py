"""Write a file or folder under another name and then rename it, so that a reader sees all of it or nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def replacing(target: Path, staging: Path | None = None, durable: bool = False) -> Iterator[Path]:
    """Gives a path to write, which takes `target`'s name when the block ends, and is removed if the block fails.

    By default that path is unique. A writer that holds a lock names a fixed `staging`, so that what a killed process
    left there is written over. With `durable`, the rename outlasts a loss of power; `flush` the content in the block.
    """
    with removed_on_error(staging or target.with_name(f".{uuid4().hex}.partial")) as path:
        yield path
        path.replace(target)
    if durable:
        flush(target.parent)


@contextmanager
def removed_on_error(staging: Path) -> Iterator[Path]:
    """What a failed write leaves would keep the disk full. An interrupt does not wait for a folder's removal."""
    try:
        yield staging
    except BaseException as error:
        if staging.is_file():
            staging.unlink()
        elif isinstance(error, Exception):
            shutil.rmtree(staging, ignore_errors=True)
        raise


def flush(*paths: Path) -> None:
    """Without this, a machine that loses power may keep a rename and lose the data that came before it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
