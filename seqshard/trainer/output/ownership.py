"""Keep a run from replacing its own inputs, also by way of symbolic links, and from another run's output folder."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import transformers
from torch import nn

from seqshard.errors import CheckpointError
from seqshard.notices import say_once
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.structure import transformers_model
from seqshard.trainer.output.disk import UNFINISHED, writing
from seqshard.trainer.output.lock import FolderInUseError, FolderLock
from seqshard.trainer.output.model_files import SAVED_FILE, model_folder, model_paths, new_model, weight_files


class Ownership:
    """A trainer's claim on `output_dir`, and on any folder that it saves a model in. Rank 0 holds the locks."""

    def __init__(self, trainer: transformers.Trainer, frozen_models: Sequence[nn.Module]) -> None:
        self._trainer, self._frozen_models = trainer, frozen_models
        self._lock: FolderLock | None = None
        """From the start of `train` until the model is saved, or the trainer is gone."""

    @property
    def folder(self) -> Path:
        return Path(self._trainer.args.output_dir)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Around `train`, on every rank. The lock outlasts it, as a script may evaluate before it saves."""
        try:
            with raise_on_all_ranks(CheckpointError), writing(self.folder):
                if self._trainer.args.should_save:
                    self._lock = _lock_if_writable(self.folder)
                    if self._holds_source(self.folder):
                        say_once(f"A model of this run was read from {self.folder}, so give save_model another folder.")
            yield
        except BaseException:
            self._lock = None
            raise

    @contextmanager
    def final_model(self, folder: Path) -> Iterator[Path]:
        """`new_model` for `save_model`. A refusal comes after the training, so the model is first saved elsewhere."""
        locks, refusal = [], None
        try:
            try:
                with writing(folder):
                    locks.append(FolderLock.on(folder))
            except FolderInUseError as error:
                if self._lock is None:
                    raise
                refusal = f"{folder} is in use by another run{error.holder}"
            if refusal is None and self._holds_source(folder):
                refusal = f"A model of this run was read from {folder}, and saving there would replace it"
            target = self.spare_folder() if refusal else folder
            with new_model(target) as staging:
                yield staging
            if not self._trainer.is_in_train:
                self._lock = None
        finally:
            locks.clear()  # a traceback would keep them
        if refusal:
            raise CheckpointError(f"{refusal}. The model is saved in {target} instead. Give save_model another folder.")

    def spare_folder(self) -> Path:
        """An unused name, for a model that cannot be saved where the script wants it."""
        first = self.folder / f"rescued-step-{self._trainer.state.global_step}"
        names = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
        return next(path for path in names if not path.exists())

    def check_names_are_free(self, steps: range) -> None:
        """On rank 0, for the steps after which a checkpoint may be saved."""
        for name in sorted(self.inputs_in(self.folder)):
            found = re.fullmatch(rf"checkpoint-(\d+)({re.escape(UNFINISHED)})?", name)
            if found and int(found[1]) in steps:
                raise CheckpointError(
                    f"This run reads from {self.folder / name}, and may save a checkpoint of that name. Choose another "
                    "output_dir, or move that folder out of it."
                )

    def inputs_in(self, folder: Path) -> set[str]:
        """The names in `folder` that this run reads its models, tokenizer or data from."""
        return entries_used(folder, self._input_paths)

    def _holds_source(self, folder: Path) -> bool:
        """Whether a model that is saved there would replace one that this run reads."""
        return any(map(SAVED_FILE.fullmatch, self.inputs_in(folder)))

    @cached_property
    def _input_paths(self) -> list[Path]:
        """Found before the first write, which may put weights beside a config that a new model was built from."""
        trainer = self._trainer
        models = (trainer.model, *self._frozen_models)
        names = [transformers_model(model).config.name_or_path for model in models]
        names += [one.base_model_name_or_path for model in models for one in getattr(model, "peft_config", {}).values()]
        sources = [str(name) for name in names if name and (folder := model_folder(str(name))) and weight_files(folder)]
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        others = [getattr(tokenizer, "name_or_path", None)]
        for dataset in (trainer.train_dataset, trainer.eval_dataset):
            others += [file["filename"] for file in getattr(dataset, "cache_files", ()) if isinstance(file, dict)]
        return [path for name in sources for path in model_paths(name)] + [Path(name) for name in others if name]


def entries_used(folder: Path, inputs: Iterable[Path]) -> set[str]:
    """The names in `folder` that one of `inputs` is, lies in, or is reached through."""
    if not folder.is_dir():
        return set()
    steps = {step for path in inputs if os.path.exists(path) for step in _steps(path.absolute())}
    home = {parent for parent in {step.parent for step in steps} if parent.samefile(folder)}
    # A run also writes through a link to a folder.
    linked = {path.name for path in folder.iterdir() if path.is_symlink() and path.is_dir() and path.resolve() in steps}
    return linked | {step.name for step in steps if step.parent in home}


def _steps(path: Path) -> Iterator[Path]:
    """Each directory entry that opening `path` looks up, under its parent's real path."""
    for part in (path, *path.parents):
        yield (step := part.parent.resolve() / part.name)
        if step.is_symlink():
            yield from _steps(step.parent / step.readlink())


def _lock_if_writable(folder: Path) -> FolderLock | None:
    """A script that saves nothing may train without a folder that it can write."""
    try:
        return FolderLock.on(folder)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            return None
        raise
