"""A recipe's output folder: whether a run may use it, and whether it resumes there."""

import shutil
import tempfile
from pathlib import Path

from seqshard.trainer.checkpoints import folders
from seqshard.trainer.recipe import Recipe, RecipeError

MERGED = "merged"
_FINISHED = "finished"


class OutputFolder:
    """Construction only reads, and raises if the run would destroy what the recipe has not given up."""

    def __init__(self, recipe: Recipe) -> None:
        self.path = folder = recipe.output_dir
        self._has_adapter = recipe.lora.rank is not None
        self.is_finished = folders.holds_model(folder) or folders.holds_model(folder / MERGED)
        if self.is_finished and not recipe.overwrite:
            raise RecipeError(f"{folder} already holds a model. Choose another output_dir, or set overwrite=true.")
        if folder.resolve() == Path(recipe.model.name).resolve():
            raise RecipeError(f"output_dir is {folder}, where the model is read from. Choose another.")
        try:
            existing = next(parent for parent in (folder, *folder.resolve().parents) if parent.exists())
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise RecipeError(f"output_dir {folder} cannot be written ({error.strerror}). Choose another.") from None
        if not recipe.resume and not recipe.overwrite and folders.whole_checkpoints(folder):
            raise RecipeError(
                f"{folder} holds the checkpoints of an unfinished run. Set resume=true to go on with it, or "
                "overwrite=true to discard it."
            )
        self._resumes = recipe.resume

    def checkpoint_to_resume(self, warn: bool) -> Path | None:
        """A finished run's checkpoints do not count, but those of a later run that was to replace it do."""
        found = [checkpoint.path for checkpoint in folders.whole_checkpoints(self.path, warn)] if self._resumes else []
        return next((path for path in reversed(found) if not (self.is_finished and (path / _FINISHED).exists())), None)

    def clear_checkpoints(self) -> None:
        """Before a new run. The model that it replaces stays until the new one is saved."""
        for checkpoint in folders.whole_checkpoints(self.path):
            shutil.rmtree(checkpoint.path)

    def finish(self) -> None:
        """After the model is saved. transformers would load a model and an adapter from one folder together."""
        folders.remove_model(self.path, "config.json" if self._has_adapter else "adapter_config.json")
        if folders.holds_model(self.path / MERGED):
            shutil.rmtree(self.path / MERGED)
        for checkpoint in folders.whole_checkpoints(self.path):
            (checkpoint.path / _FINISHED).touch()
