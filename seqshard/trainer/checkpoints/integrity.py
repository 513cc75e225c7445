"""Find a checkpoint whose bytes are as they were saved. Each rank reads its share of the files.

Every rank must make each of these calls.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME

from seqshard.data.digests import file_digest
from seqshard.errors import CheckpointError, first_line
from seqshard.parallel.balance import distribute_by_cost
from seqshard.parallel.sync import from_all_ranks, on_first_rank, raise_on_all_ranks
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.checkpoints.folders import Checkpoint, IncompleteCheckpointError
from seqshard.trainer.checkpoints.training_state import header_fault


def verified(checkpoint: Checkpoint) -> Checkpoint:
    if error := _damage(checkpoint, checkpoint.manifest["files"]):
        raise IncompleteCheckpointError(f"{error} Copy it again, or name another checkpoint.")
    return checkpoint


def newest_good(checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
    """Of those that belong to the run that saved last. `checkpoints` are oldest first."""
    damaged: list[Path] = []
    for checkpoint in reversed([one for one in checkpoints if one.run_id == checkpoints[-1].run_id]):
        if (error := _damage(checkpoint, checkpoint.manifest["files"])) is None:
            return replace(checkpoint, passed_over=tuple(damaged))
        damaged.append(checkpoint.path)
        if dist.get_rank() == 0:
            folders.warn_of(error)
    return None


def changed_since_saved(checkpoints: Callable[[], Iterable[Checkpoint]]) -> list[Path]:
    """Quick, as it reads only the files that were written to after their manifest. Rank 0 calls `checkpoints`."""

    def touched(checkpoint: Checkpoint) -> list[str]:
        saved = (checkpoint.path / folders.MANIFEST).stat().st_mtime_ns
        return [name for name in checkpoint.manifest["files"] if (checkpoint.path / name).stat().st_mtime_ns > saved]

    damaged = []
    for checkpoint, names in on_first_rank(lambda: [(one, touched(one)) for one in checkpoints()], CheckpointError):
        if names and (error := _damage(checkpoint, names)):
            damaged.append(checkpoint.path)
            if dist.get_rank() == 0:
                folders.warn_of(error)
    return damaged


def _damage(checkpoint: Checkpoint, names: Iterable[str]) -> IncompleteCheckpointError | None:
    sizes = {name: checkpoint.manifest["files"][name] for name in sorted(names)}
    readers = distribute_by_cost(list(sizes.values()), dist.get_world_size())
    share = [name for name, reader in zip(sizes, readers, strict=True) if reader == dist.get_rank()]
    with raise_on_all_ranks(CheckpointError):
        own = next(filter(None, (_fault(checkpoint, name) for name in share)), None)
    fault = next(filter(None, from_all_ranks(own)), None)
    return None if fault is None else IncompleteCheckpointError.at(checkpoint.path, fault)


def _fault(checkpoint: Checkpoint, name: str) -> str | None:
    path, checksums = checkpoint.path / name, checkpoint.manifest.get("checksums")
    try:
        if checksums is None:
            return _format_1_fault(path, checkpoint.manifest)
        return None if file_digest(path) == checksums[name] else f"{name} has changed since it was saved"
    except (FileNotFoundError, PermissionError) as error:  # which says nothing of the checkpoint
        raise CheckpointError(
            f"Rank {dist.get_rank()} cannot open {path} ({error.strerror or first_line(error)}). Put the checkpoint "
            "where all machines can read it."
        ) from None
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"


def _format_1_fault(path: Path, manifest: dict[str, Any]) -> str | None:
    """It has no checksums, so only what no longer parses shows."""
    try:
        if path.name == TRAINER_STATE_NAME:
            TrainerState.load_from_json(str(path))
        elif path.match("state-*.safetensors"):
            with safe_open(path, "pt") as file:
                if fault := header_fault(file.keys(), manifest["shapes"]):
                    return f"{path.name} has a damaged header ({fault})"
    except (SafetensorError, TypeError, ValueError) as error:
        return f"{path.name} cannot be read ({first_line(error)})"
    return None
