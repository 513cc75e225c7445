"""A run's checkpoints as folders: committed with a manifest in one rename, listed, and pruned."""

import json
import logging
import re
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqshard.atomic import flush, replacing
from seqshard.data.digests import digest_of, file_digest
from seqshard.errors import CheckpointError
from seqshard.trainer.output.disk import UNFINISHED, files_in
from seqshard.trainer.output.model_files import UNFINISHED_MODEL

FORMAT_VERSION = 2
MANIFEST = "seqshard_checkpoint.json"
CHECKPOINT_NAME = re.compile(rf"checkpoint-\d+({re.escape(UNFINISHED)}|-of-run-\w+)?")
# Format 1 has no checksum that would vouch for these.
_KEYS = {"saved_at", "ranks", "run", "shapes"}
_RESUMING_KEYS = {"epoch", "steps_in_epoch", "optimizer", "schedule", "loss_scale"}

logger = logging.getLogger("seqshard")


class IncompleteCheckpointError(CheckpointError):
    """It was cut short in saving or copying, or damaged since, so an earlier one may stand in for it."""

    @classmethod
    def at(cls, path: Path, cause: str) -> "IncompleteCheckpointError":
        return cls(f"{path} is not a complete seqshard checkpoint: {cause}.")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]
    passed_over: tuple[Path, ...] = ()
    """Later ones whose bytes had changed, if this one was chosen to resume from."""

    @property
    def is_resumable(self) -> bool:
        """Not if it was saved with `save_only_model`."""
        return "schedule" in self.manifest

    @property
    def run_id(self) -> str:
        """Shared by all checkpoints of a run, however often it was resumed. In format 1 its settings stand in."""
        return self.manifest.get("run_id") or digest_of(self.manifest.get("run"), self.manifest.get("shapes"))[:12]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads only the manifest and the files' sizes. `integrity` reads the files."""
        if path.name.endswith(UNFINISHED):
            raise IncompleteCheckpointError.at(path, "its saving was cut short")
        try:
            manifest = _read_manifest(path)
            changed = [name for name, size in manifest["files"].items() if (path / name).stat().st_size != size]
        except FileNotFoundError as error:
            raise IncompleteCheckpointError.at(path, f"{Path(error.filename).name} is missing") from None
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError, NotADirectoryError):
            raise IncompleteCheckpointError.at(path, f"{MANIFEST} cannot be read") from None
        if changed:
            raise IncompleteCheckpointError.at(path, f"{changed[0]} does not have the size that it was saved with")
        return cls(path, manifest)


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
    checksum, version = manifest.pop("checksum", None), manifest["version"]
    # Before the version is believed, which may be the byte that changed. So later formats must keep this checksum.
    if (checksum is not None or version == FORMAT_VERSION) and checksum != digest_of(manifest):
        raise IncompleteCheckpointError.at(path, f"{MANIFEST} has changed since it was saved")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in checkpoint format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard."
        )
    needed = _KEYS | (_RESUMING_KEYS if manifest.keys() & _RESUMING_KEYS else set())
    if version == 1 and (missing := needed - manifest.keys()):
        raise IncompleteCheckpointError.at(path, f"{MANIFEST} lacks {min(missing)!r}")
    return manifest


def checkpoint_folders(run: Path) -> list[Path]:
    """Complete or not."""
    return sorted(path for path in run.glob("checkpoint-*") if CHECKPOINT_NAME.fullmatch(path.name) and path.is_dir())


def complete_checkpoints(run: Path, warn: bool = False, run_id: str | None = None) -> list[Checkpoint]:
    """Of all runs in this folder, or of one. Oldest first, by time: a run may be resumed from before its last step."""
    found = []
    for path in checkpoint_folders(run):
        try:
            found.append(Checkpoint.open(path))
        except IncompleteCheckpointError as error:
            if warn:
                warn_of(error)
    found = [checkpoint for checkpoint in found if run_id in (None, checkpoint.run_id)]
    return sorted(found, key=lambda checkpoint: checkpoint.manifest["saved_at"])


def warn_of(error: IncompleteCheckpointError) -> None:
    logger.warning("%s It is passed over.", error)


def commit_checkpoint(
    staging: Path, target: Path, manifest: dict[str, Any], checksums: Mapping[str, str] | None = None
) -> None:
    """`checksums` are of the files that the ranks have summed already, by name."""
    paths, known = {path.relative_to(staging).as_posix(): path for path in files_in(staging)}, checksums or {}
    header = {
        "version": FORMAT_VERSION,
        "saved_at": _latest_time(target.parent),
        "files": {name: path.stat().st_size for name, path in paths.items()},
        "checksums": {name: known.get(name) or file_digest(path) for name, path in paths.items()},
    }
    manifest = json.loads(json.dumps(header | manifest))  # as it will be read
    with replacing(target, staging, durable=True):
        (staging / MANIFEST).write_text(json.dumps({**manifest, "checksum": digest_of(manifest)}, indent=1))
        flush(*files_in(staging), staging)
        replaced = _make_way(target, Checkpoint(target, manifest).run_id)
    if replaced is not None:
        shutil.rmtree(replaced)


def _make_way(target: Path, run_id: str) -> Path | None:
    """Rename what has this name. Gives its new place if it is the run's own, to go once the new one is in place."""
    if not target.exists():
        return None
    if (old := _opened(target)) is None:
        set_aside(target)
        return None
    if old.run_id == run_id:
        return set_aside(target)
    if (aside := _renamed_for(target, old.run_id)).exists():
        set_aside(aside)
    target.rename(aside)
    logger.warning("%s was another run's, and is now %s.", target, aside)
    return None


def _renamed_for(path: Path, run_id: str) -> Path:
    """Where a run's checkpoint is once another run has needed its name."""
    return path.with_name(f"{path.name}-of-run-{run_id}")


def find_own(path: Path, run_id: str) -> Checkpoint | None:
    """The checkpoint that this run saved at `path`."""
    found = filter(None, map(_opened, (path, _renamed_for(path, run_id))))
    return next((checkpoint for checkpoint in found if checkpoint.run_id == run_id), None)


def set_aside(path: Path) -> Path:
    """It no longer counts as a checkpoint. A damaged one is not deleted, as it may be worth repairing."""
    return path.rename(path.with_name(f"passed-over-{path.name}-{time.time_ns()}"))


def _latest_time(run: Path) -> float:
    """Now, unless an earlier machine's clock was ahead. The new checkpoint would then be pruned as the oldest."""
    earlier = filter(None, map(_opened, checkpoint_folders(run)))
    return max([time.time(), *(checkpoint.manifest["saved_at"] + 1e-3 for checkpoint in earlier)])


def _opened(path: Path) -> Checkpoint | None:
    try:
        return Checkpoint.open(path)
    except CheckpointError:
        return None


def prune(
    run: Path, keep: int | None, best: str | None, run_id: str | None = None, inputs: Collection[str] = ()
) -> None:
    """Remove what earlier saves left unfinished, and all but a run's newest `keep` checkpoints, the best among them.

    The folders that are named in `inputs` neither go nor count.
    """
    folders = [path for path in checkpoint_folders(run) if path.name not in inputs]
    stale = [path if path.name.endswith(UNFINISHED) else path / UNFINISHED_MODEL for path in folders]
    if keep:
        own = [checkpoint.path for checkpoint in complete_checkpoints(run, run_id=run_id) if checkpoint.path in folders]
        spare = [path for path in own[:-1] if best is None or path.name != Path(best).name]
        stale += spare[: max(len(own) - keep, 0)]
    for path in stale:
        shutil.rmtree(path, ignore_errors=True)
