"""A recipe's output folder: whether a run may use it, and whether it resumes there."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seqshard.errors import CheckpointError, RecipeError
from seqshard.parallel.sync import on_first_rank, raise_on_all_ranks
from seqshard.recipe.data import MEDIA, cache_folder
from seqshard.recipe.schema import Recipe
from seqshard.recipe.tools import code_paths
from seqshard.trainer.checkpoints import folders, integrity
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.methods.completions import COMPLETIONS
from seqshard.trainer.methods.reward_loading import reward_files
from seqshard.trainer.output.disk import UNFINISHED
from seqshard.trainer.output.lock import FolderInUseError, FolderLock
from seqshard.trainer.output.model_files import SAVED_FILE, holds_model, model_paths, remove_model
from seqshard.trainer.output.ownership import entries_used

MERGED = "merged"
_FINISHED = "finished"


class OutputFolder:
    """Every rank must construct it. That locks the folder until `release`, and changes nothing else in it.

    It raises if the run would destroy one of its inputs, or what the recipe has not given up.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.path, self._recipe = recipe.output_dir, recipe
        self._lock: FolderLock | None = None
        with raise_on_all_ranks(RecipeError), self._must_be_writable():
            existing = next(parent for parent in (self.path, *self.path.resolve().parents) if parent.exists())
            tempfile.TemporaryFile(dir=existing).close()
        with self.released_on_error():
            on_first_rank(self._claim, RecipeError)
            self.checkpoint = self._checkpoint_to_resume() if recipe.resume else None
            """The one to resume from."""

    def release(self) -> None:
        self._lock = None

    @contextmanager
    def released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    @contextmanager
    def _must_be_writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RecipeError(f"output_dir {self.path} cannot be written ({error.strerror}). Choose another.") from None

    def _claim(self) -> None:
        recipe, folder = self._recipe, self.path
        self._check_inputs()  # first, as the later messages advise overwrite
        try:
            with self._must_be_writable():
                self._lock = FolderLock.on(folder)
        except FolderInUseError as error:
            raise RecipeError(str(error)) from None
        if self._is_finished() and not recipe.overwrite:
            raise RecipeError(f"{folder} already holds a model. Choose another output_dir, or set overwrite=true.")
        if not recipe.resume and not recipe.overwrite and self._unfinished_runs_folders():
            raise RecipeError(
                f"{folder} holds the checkpoints of an unfinished run. Set resume=true to go on with it, or "
                "overwrite=true to discard it."
            )

    def _check_inputs(self) -> None:
        recipe, folder = self._recipe, self.path
        if folder.resolve() == Path(recipe.model.name).resolve():
            raise RecipeError(f"output_dir is {folder}, where the model is read from. Choose another.")
        if recipe.adapter is not None and folder.resolve() == recipe.adapter.folder.resolve():
            raise RecipeError(f"output_dir is {folder}, where the adapter is read from. Choose another.")
        for key, paths in _inputs(recipe) if folder.is_dir() else ():
            if doomed := sorted(filter(self._is_replaced, entries_used(folder, paths))):
                raise RecipeError(
                    f"{key} needs {folder / doomed[0]}, which this run would replace or remove. Choose another "
                    "output_dir, or move that out of it."
                )

    def _is_replaced(self, name: str) -> bool:
        if name == MERGED:
            return self._recipe.lora.merge or holds_model(self.path / MERGED)
        if name == COMPLETIONS:
            return self._recipe.is_online
        return name == MEDIA or bool(SAVED_FILE.fullmatch(name) or folders.CHECKPOINT_NAME.fullmatch(name))

    def _is_finished(self) -> bool:
        return holds_model(self.path) or holds_model(self.path / MERGED)

    def _unfinished_runs_folders(self) -> list[Path]:
        """Complete or not. A finished run's checkpoints do not count, but those of a run that was to replace it do."""
        saved = [path for path in folders.checkpoint_folders(self.path) if not path.name.endswith(UNFINISHED)]
        return [path for path in saved if not (self._is_finished() and (path / _FINISHED).exists())]

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        def listed() -> tuple[list[Path], list[Checkpoint]]:
            paths = self._unfinished_runs_folders()
            return paths, [one for one in folders.complete_checkpoints(self.path, warn=True) if one.path in paths]

        paths, complete = on_first_rank(listed, CheckpointError)
        if (checkpoint := integrity.newest_good(complete)) is None and paths:
            raise CheckpointError(
                f"{self.path} has checkpoints, but none that is complete and unchanged. Copy one again, or start "
                "anew with resume=false overwrite=true or in another output_dir."
            )
        return checkpoint

    def clear_checkpoints(self) -> None:
        """Before a new run. The model that it replaces stays until the new one is saved."""
        for checkpoint in folders.complete_checkpoints(self.path):
            shutil.rmtree(checkpoint.path)
        for path in self._unfinished_runs_folders():
            folders.set_aside(path)

    def finish(self) -> None:
        """After the model is saved. transformers would load a model and an adapter from one folder together."""
        remove_model(self.path, "adapter_config.json" if self._recipe.lora.rank is None else "config.json")
        if holds_model(self.path / MERGED):
            shutil.rmtree(self.path / MERGED)
        for path in folders.checkpoint_folders(self.path):
            (path / _FINISHED).touch()


def _inputs(recipe: Recipe) -> Iterator[tuple[str, list[Path]]]:
    """Each key that names files, and those files."""
    data, rl = recipe.data, recipe.rl
    yield "model.name", model_paths(recipe.model.name, recipe.model.revision)
    yield "model.name", model_paths(str(recipe.adapter.folder)) if recipe.adapter else []
    yield "distill.teacher", model_paths(recipe.distill.teacher) if recipe.distill.teacher else []
    yield "rl.reward_models", [path for name in rl.reward_models or () for path in model_paths(name)]
    yield "rl.reward_functions", [path for name in rl.reward_functions or () for path in reward_files(name)]
    for key, names in code_paths(recipe).items():
        yield key, [path for name in names for path in reward_files(name)]
    yield "data.train", [path for name in data.paths("train") for path in _data_paths(name)]
    yield "data.eval", [path for name in data.paths("eval") for path in _data_paths(name)]
    yield "data.cache_dir", [cache_folder(recipe)]
    for key, path in (("data.chat_template", data.chat_template), ("ppo.value_head", recipe.ppo.value_head)):
        yield key, [path] if path else []


def _data_paths(name: Path) -> list[Path]:
    """A folder stands for the files in it, but not for those that its links lead to."""
    if not os.path.exists(path := Path(os.path.expanduser(name))):
        return [Path(match) for match in glob.glob(str(path), recursive=True)]
    return [path, *(inner for inner in path.rglob("*") if inner.is_symlink())]
