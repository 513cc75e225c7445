"""The part of `Trainer` that keeps a run away from its own inputs, and from other runs in its output folder."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from torch import nn

from seqshard.errors import CheckpointError
from seqshard.notices import say_once
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.parallelize import transformers_model
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.export.exporter import ExportingTrainer
from seqshard.trainer.output.lock import FolderInUseError, FolderLock
from seqshard.trainer.output.model_files import SAVED_FILE, entries_used, model_folder, model_paths, weight_files


class OwningTrainer(ExportingTrainer):
    _frozen_models: tuple[nn.Module, ...] = ()
    """The reference model and the reward models."""
    _folder_lock: FolderLock | None = None
    """On rank 0, from the start of `train` until the model is saved, or this trainer is gone."""

    @cached_property
    def _input_paths(self) -> list[Path]:
        """Found before the first write, which may put weights beside a config that a new model was built from."""
        models = (self.model, *self._frozen_models)
        names = [transformers_model(model).config.name_or_path for model in models]
        names += [one.base_model_name_or_path for model in models for one in getattr(model, "peft_config", {}).values()]
        sources = [str(name) for name in names if name and (folder := model_folder(str(name))) and weight_files(folder)]
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        others = [getattr(tokenizer, "name_or_path", None)]
        for dataset in (self.train_dataset, self.eval_dataset):
            others += [file["filename"] for file in getattr(dataset, "cache_files", ()) if isinstance(file, dict)]
        return [path for name in sources for path in model_paths(name)] + [Path(name) for name in others if name]

    def _inputs_in(self, folder: Path) -> set[str]:
        return entries_used(folder, self._input_paths)

    def _holds_source(self, folder: Path) -> bool:
        """Whether a model that is saved there would replace one that this run reads."""
        return any(map(SAVED_FILE.fullmatch, self._inputs_in(folder)))

    @contextmanager
    def _owning_folder(self) -> Iterator[None]:
        """Around `train`, on every rank. The lock outlasts it, as a script may evaluate before it saves."""
        folder = Path(self.args.output_dir)
        try:
            with raise_on_all_ranks(CheckpointError), folders.writing(folder):
                if self.args.should_save:
                    self._folder_lock = _lock_if_writable(folder)
                    if self._holds_source(folder):
                        say_once(f"A model of this run was read from {folder}, so give save_model another folder.")
            yield
        except BaseException:
            self._folder_lock = None
            raise

    @contextmanager
    def _new_model(self, folder: Path, name: str | None = None) -> Iterator[Path]:
        """A refusal comes after the training here, so the model is saved in another place first."""
        if name is not None:  # a checkpoint's
            with super()._new_model(folder, name) as staging:
                yield staging
            return
        locks, refusal = [], None
        try:
            try:
                with folders.writing(folder):
                    locks.append(FolderLock.on(folder))
            except FolderInUseError as error:
                if self._folder_lock is None:
                    raise
                refusal = f"{folder} is in use by another run{error.holder}"
            if refusal is None and self._holds_source(folder):
                refusal = f"A model of this run was read from {folder}, and saving there would replace it"
            target = self._unused_folder() if refusal else folder
            with super()._new_model(target) as staging:
                yield staging
            if not self.is_in_train:
                self._folder_lock = None
        finally:
            locks.clear()  # a traceback would keep them
        if refusal:
            raise CheckpointError(f"{refusal}. The model is saved in {target} instead. Give save_model another folder.")

    def _unused_folder(self) -> Path:
        first = Path(self.args.output_dir) / f"rescued-step-{self.state.global_step}"
        names = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
        return next(path for path in names if not path.exists())

    def _check_names_are_free(self, steps: range) -> None:
        """On rank 0, for the steps after which a checkpoint may be saved."""
        run = Path(self.args.output_dir)
        for name in sorted(self._inputs_in(run)):
            found = re.fullmatch(rf"checkpoint-(\d+)({re.escape(folders.UNFINISHED)})?", name)
            if found and int(found[1]) in steps:
                raise CheckpointError(
                    f"This run reads from {run / name}, and may save a checkpoint of that name. Choose another "
                    "output_dir, or move that folder out of it."
                )


def _lock_if_writable(folder: Path) -> FolderLock | None:
    """A script that saves nothing may train without a folder that it can write."""
    try:
        return FolderLock.on(folder)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            return None
        raise
