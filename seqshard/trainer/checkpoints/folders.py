"""Checkpoints and saved models as folders: written aside, then moved into place."""

import errno
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqshard.errors import CheckpointError

FORMAT_VERSION = 1
MANIFEST = "seqshard_checkpoint.json"
UNFINISHED = ".unfinished"
# Each file that says "a model is here", and the weights that it stands for.
MODEL_MARKS = {
    "config.json": re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
    "adapter_config.json": re.compile(r"adapter_model\.safetensors"),
}
_UNFINISHED_MODEL = f"model{UNFINISHED}"
_NAME = re.compile(rf"checkpoint-\d+({re.escape(UNFINISHED)})?")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
# safetensors and tokenizers give the number in their own errors' text. torch's writer gives none.
_WRITERS_ERROR = re.compile(r"\(os error (\d+)\)|inline_container\.cc")

logger = logging.getLogger("seqshard")


class IncompleteCheckpointError(CheckpointError):
    """It was cut short in saving or copying, so an earlier one may stand in for it."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def is_resumable(self) -> bool:
        """Not if it was saved with `save_only_model`."""
        return "schedule" in self.manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        def incomplete(cause: str) -> IncompleteCheckpointError:
            return IncompleteCheckpointError(f"{path} is not a whole seqshard checkpoint: {cause}.")

        if path.name.endswith(UNFINISHED):
            raise incomplete("its saving was cut short")
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if (version := manifest["version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} is in checkpoint format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard."
                )
            changed = [name for name, size in manifest["files"].items() if (path / name).stat().st_size != size]
        except FileNotFoundError as error:
            raise incomplete(f"{Path(error.filename).name} is missing") from None
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError, NotADirectoryError):
            raise incomplete(f"{MANIFEST} cannot be read") from None
        if changed:
            raise incomplete(f"{changed[0]} does not have the size that it was saved with")
        return cls(path, manifest)


def checkpoint_folders(run: Path) -> list[Path]:
    """Whole or not."""
    return sorted(path for path in run.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir())


def whole_checkpoints(run: Path, warn: bool = False) -> list[Checkpoint]:
    """Oldest first, by time: an earlier run in this folder may have reached a later step."""
    found = []
    for path in checkpoint_folders(run):
        try:
            found.append(Checkpoint.open(path))
        except IncompleteCheckpointError as error:
            if warn:
                logger.warning("%s It is passed over.", error)
    return sorted(found, key=lambda checkpoint: checkpoint.manifest["saved_at"])


@contextmanager
def writing(target: Path, name: str | None = None) -> Iterator[None]:
    """Within this, a full or failing disk raises a `CheckpointError`, whichever library was writing.

    Its message calls `target` by `name`, if there is one.
    """
    try:
        yield
    except Exception as error:
        if (number := _error_number(error)) not in _DISK_ERRORS:
            raise
        existing = next(folder for folder in (target, *target.resolve().parents) if folder.exists())
        free = shutil.disk_usage(existing).free / 2**20
        raise CheckpointError(
            f"{name or target} could not be written ({os.strerror(number)}; {free:,.0f} MiB are free). "
            "Make room there, or move output_dir to a disk that has it, and launch again."
        ) from error


def _error_number(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = _WRITERS_ERROR.search(str(error))
    return int(found[1] or errno.EIO) if found else 0


@contextmanager
def removed_on_error(staging: Path) -> Iterator[None]:
    """What a failed save has written is of no use, and would keep the disk full."""
    try:
        yield
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        raise


def make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def commit_checkpoint(staging: Path, target: Path, manifest: dict[str, Any]) -> None:
    files = {path.relative_to(staging).as_posix(): path.stat().st_size for path in _files(staging)}
    header = {"version": FORMAT_VERSION, "saved_at": _latest_time(target.parent), "files": files}
    (staging / MANIFEST).write_text(json.dumps({**header, **manifest}, indent=1))
    flush(*_files(staging), staging)
    # One of this name goes only once the new one is in place, and stays if it is damaged: it may be worth mending.
    aside, replaces = target.with_name(f"passed-over-{target.name}-{time.time_ns()}"), _opened(target) is not None
    if target.exists():
        target.rename(aside)
    staging.rename(target)
    flush(target.parent)
    if replaces:
        shutil.rmtree(aside)


def _latest_time(run: Path) -> float:
    """Now, unless an earlier machine's clock was ahead. The new checkpoint would then be pruned as the oldest."""
    earlier = filter(None, map(_opened, checkpoint_folders(run)))
    return max([time.time(), *(checkpoint.manifest["saved_at"] + 1e-3 for checkpoint in earlier)])


def _opened(path: Path) -> Checkpoint | None:
    try:
        return Checkpoint.open(path)
    except CheckpointError:
        return None


def prune(run: Path, keep: int | None, best: str | None) -> None:
    """Remove what earlier saves left unfinished, and all but the newest `keep` checkpoints, the best among them."""
    stale = [path if path.name.endswith(UNFINISHED) else path / _UNFINISHED_MODEL for path in checkpoint_folders(run)]
    if keep:
        *others, _ = (checkpoint.path for checkpoint in whole_checkpoints(run))
        spare = [path for path in others if best is None or path.name != Path(best).name]
        stale += spare[: max(len(others) + 1 - keep, 0)]
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)


def holds_model(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in MODEL_MARKS)


def remove_model(folder: Path, mark: str) -> None:
    (folder / mark).unlink(missing_ok=True)
    for path in folder.iterdir():
        if MODEL_MARKS[mark].fullmatch(path.name):
            path.unlink()


@contextmanager
def new_model(folder: Path, name: str | None = None) -> Iterator[Path]:
    """Gives a place to write a model, whose files then move into `folder`.

    The config goes first and arrives last, so a folder that has one has the weights that belong to it.
    """
    staging = folder / _UNFINISHED_MODEL
    with writing(folder, name):
        with removed_on_error(staging):
            make_empty(staging)
            yield staging
            flush(*_files(staging))
        _move_model(staging, folder)


def _move_model(staging: Path, folder: Path) -> None:
    files = _files(staging)
    for path in files:
        if path.name in MODEL_MARKS and (home := (folder / path.relative_to(staging)).parent).is_dir():
            remove_model(home, path.name)
    for path in sorted(files, key=lambda path: (path.name in MODEL_MARKS, path.parent == staging)):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    flush(folder)
    shutil.rmtree(staging)


def flush(*paths: Path) -> None:
    """Without this, a machine that loses power may keep a rename and lose the data that came before it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
