"""A recipe's run, from loading to the saved model."""

import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch.distributed as dist
import transformers
from transformers import AutoConfig, PreTrainedModel

from seqshard.data.dataset import default_folder
from seqshard.errors import CheckpointError, RecipeError, UnsupportedModelError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.families.base import registered_family
from seqshard.patches.parallelize import parallelize
from seqshard.patches.rope import position_limit
from seqshard.recipe.architecture import load_pretrained, read_architecture
from seqshard.recipe.build import recipe_trainer, training_arguments
from seqshard.recipe.data import Inputs, hub_datasets_of_first_rank
from seqshard.recipe.model import (
    FrozenModels,
    check_loss_backend,
    configure_aux_loss,
    freeze_and_adapt,
    load_model,
    match_first_rank,
    save_merged,
)
from seqshard.recipe.schema import Recipe
from seqshard.trainer.checkpoints import folders, integrity
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.context_length import has_rope
from seqshard.trainer.export import adapter_base
from seqshard.trainer.export.configs import TrainedOn
from seqshard.trainer.faults.signals import sigterm_held
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.output.lock import FolderInUseError, FolderLock
from seqshard.trainer.output.model_files import SAVED_FILE, entries_used, model_paths
from seqshard.trainer.sharding.select import wants_fsdp


class FineTuning:
    """Construction does all that a user's mistake can make fail, and then raises on every rank."""

    def __init__(self, recipe: Recipe, mesh: Mesh) -> None:
        self.recipe, self.mesh = recipe, mesh
        self._is_first_rank = mesh.dp_rank == mesh.sp_rank == mesh.pp_rank == 0
        if not self._is_first_rank:
            transformers.logging.disable_progress_bar()
        self._output = OutputFolder(recipe)
        with self._output.released_on_error():
            self._set_up(recipe, mesh)

    def _set_up(self, recipe: Recipe, mesh: Mesh) -> None:
        with raise_on_all_ranks(RecipeError):
            check_loss_backend(recipe, mesh.device)
            self._auto_class, config, vision = read_architecture(recipe)
            companions = FrozenModels(recipe)
        opened = hub_datasets_of_first_rank(recipe)
        with raise_on_all_ranks(RecipeError):
            self.inputs = Inputs(recipe, vision, self._say, opened)
            if checks_data := self._checks_data():
                self.inputs.check_can_stop()
                if has_rope(config):  # known before the minutes of loading
                    self.inputs.check_context(config)
        # ZeRO-3 loads in collectives, so no rank may start before all are known to come.
        with raise_on_all_ranks(RecipeError), reported_at_once():
            args = training_arguments(recipe, mesh, config)
            transformers.set_seed(recipe.train.seed)  # for any weight that the checkpoint lacks
            model = load_model(self._auto_class, recipe, config, args)
            options = companions.load(self._auto_class, config, args)
        for loaded in (model, *companions.models) if wants_fsdp(args) else ():
            match_first_rank(loaded)
        if wants_fsdp(args) and model.can_generate():  # the other ranks have read only config.json
            dist.broadcast_object_list(first := [model.generation_config], 0)
            model.generation_config = first[0]
        with raise_on_all_ranks(RecipeError):
            decoder = registered_family(model).decoder(model)
            self.inputs.check_tokens(config.get_text_config().vocab_size, learned := position_limit(decoder))
            if checks_data and learned is None and not has_rope(config):
                self.inputs.check_context(config)
            self._check_checkpointing(model)
            collator = configure_aux_loss(model, recipe.moe, self.inputs.collator)
            transformers.set_seed(recipe.train.seed)  # the adapter must not depend on how the model was loaded
            self.model = freeze_and_adapt(model, recipe)
            settings = recipe.model.parallelize_options()
            try:
                # After the adapter, which must know of all layers.
                parallelize(self.model, mesh, layer_ranges=recipe.layer_ranges, **settings)
                self.trainer = recipe_trainer(recipe, self.inputs, collator, model=self.model, args=args, **options)
            except UnsupportedModelError:
                raise
            except ValueError as error:  # settings that the launcher or this machine rule out
                raise RecipeError(str(error)) from None
        if recipe.model.changes_config and recipe.lora.rank is not None:
            self.trainer.adapter_base_config = load_pretrained(AutoConfig, recipe)

    def _checks_data(self) -> bool:
        """For its length and its stop tokens. A run that began before those checks must still resume."""
        checkpoint = self._output.checkpoint
        if checkpoint is None or TrainedOn.of(checkpoint.manifest).was_checked:
            return True
        if self.recipe.model.changes_config:
            raise RecipeError(
                f"{checkpoint.path} was trained without model.rope_scaling and model.config. Remove them to resume "
                "it, or start anew in another output_dir."
            )
        return False

    def _check_checkpointing(self, model: PreTrainedModel) -> None:
        if self.recipe.model.activation_checkpointing and not model.supports_gradient_checkpointing:
            raise RecipeError(
                f"transformers cannot checkpoint the layers of a {type(model).__name__}. "
                "Set model.activation_checkpointing: false."
            )

    def run(self) -> None:
        try:
            self.inputs.check_same_on_all_ranks()
            self._train()
            self.inputs.remove_stored_media()
        finally:
            self._output.release()
            # After an error a progress bar is still open, and the message would join its line.
            for callback in self.trainer.callback_handler.callbacks:
                for name in ("prediction_bar", "training_bar"):
                    if (bar := getattr(callback, name, None)) is not None:
                        bar.close()

    def _train(self) -> None:
        trainer, mesh, evaluates = self.trainer, self.mesh, self.inputs.eval_rows is not None
        if (checkpoint := self._output.checkpoint) is None:
            self._on_first_rank(self._output.clear_checkpoints)
        self._say(f"Training on {mesh.device.type} at dp={mesh.dp_size}, {mesh}, with {trainer._weights}")
        if checkpoint is not None:
            self._say(f"Resuming from {checkpoint.path}")
        trainer.args.eval_on_start = evaluates and checkpoint is None
        with sigterm_held():
            trainer.train(checkpoint)
            # First, so that a failure in what follows loses no training.
            trainer.save_model()
            self._on_first_rank(
                self._output.finish, trainer.save_state, partial(adapter_base.remove_unused, self._output.path)
            )
            self._say(f"Checkpoint: {self._output.path.resolve()}")  # recipes/slurm.sh reads this line
            if self.recipe.lora.merge:  # a finished run is not started again
                self._on_first_rank(self._merge)
        if evaluates:
            self._evaluate()
            self._on_first_rank(trainer.save_state)

    def _on_first_rank(self, *jobs: Callable[[], None]) -> None:
        with raise_on_all_ranks(CheckpointError), folders.writing(self._output.path):
            for job in jobs if self._is_first_rank else ():
                job()

    def _evaluate(self) -> None:
        state, name = self.trainer.state, "reward" if self.recipe.is_online else "loss"
        key = f"eval_{name}"
        values = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
        after = values[state.global_step] if state.global_step in values else self.trainer.evaluate()[key]
        before = f"{values[0]:.4f} before, " if 0 in values else ""
        self._say(f"Held-out {name}: {before}{after:.4f} after")

    def _merge(self) -> None:
        merged = self._output.path / MERGED
        with folders.new_model(merged) as staging:
            save_merged(self._auto_class, self.recipe, self._output.path, staging, self.inputs.processor)
            self.trainer.complete_configs(staging)
        self._say(f"Merged: {merged.resolve()}")

    def _say(self, message: str) -> None:
        if self._is_first_rank:
            print(message, flush=True)


# A recipe's output folder: whether a run may use it, and whether it resumes there.


MERGED = "merged"
_FINISHED = "finished"
_MEDIA = ".seqshard-media"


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
            integrity.on_first_rank(self._claim, RecipeError)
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
        for key, paths in _inputs(recipe) if folder.is_dir() else ():
            if doomed := sorted(filter(self._is_replaced, entries_used(folder, paths))):
                raise RecipeError(
                    f"{key} needs {folder / doomed[0]}, which this run would replace or remove. Choose another "
                    "output_dir, or move that out of it."
                )

    def _is_replaced(self, name: str) -> bool:
        if name == MERGED:
            return self._recipe.lora.merge or folders.holds_model(self.path / MERGED)
        return name == _MEDIA or bool(SAVED_FILE.fullmatch(name) or folders.CHECKPOINT_NAME.fullmatch(name))

    def _is_finished(self) -> bool:
        return folders.holds_model(self.path) or folders.holds_model(self.path / MERGED)

    def _unfinished_runs_folders(self) -> list[Path]:
        """Whole or not. A finished run's checkpoints do not count, but those of a run that was to replace it do."""
        saved = [path for path in folders.checkpoint_folders(self.path) if not path.name.endswith(folders.UNFINISHED)]
        return [path for path in saved if not (self._is_finished() and (path / _FINISHED).exists())]

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        def listed() -> tuple[list[Path], list[Checkpoint]]:
            paths = self._unfinished_runs_folders()
            return paths, [one for one in folders.whole_checkpoints(self.path, warn=True) if one.path in paths]

        paths, whole = integrity.on_first_rank(listed)
        if (checkpoint := integrity.newest_good(whole)) is None and paths:
            raise CheckpointError(
                f"{self.path} has checkpoints, but none that is whole and unchanged. Copy one again, or start anew "
                "with resume=false overwrite=true or in another output_dir."
            )
        return checkpoint

    def clear_checkpoints(self) -> None:
        """Before a new run. The model that it replaces stays until the new one is saved."""
        for checkpoint in folders.whole_checkpoints(self.path):
            shutil.rmtree(checkpoint.path)
        for path in self._unfinished_runs_folders():
            folders.set_aside(path)

    def finish(self) -> None:
        """After the model is saved. transformers would load a model and an adapter from one folder together."""
        folders.remove_model(self.path, "adapter_config.json" if self._recipe.lora.rank is None else "config.json")
        if folders.holds_model(self.path / MERGED):
            shutil.rmtree(self.path / MERGED)
        for path in folders.checkpoint_folders(self.path):
            (path / _FINISHED).touch()


def _inputs(recipe: Recipe) -> Iterator[tuple[str, list[Path]]]:
    """Each key that names files, and those files."""
    data, rl = recipe.data, recipe.rl
    yield "model.name", model_paths(recipe.model.name)
    yield "rl.reward_models", [path for name in rl.reward_models or () for path in model_paths(name)]
    yield "rl.reward_functions", [path for name in rl.reward_functions or () for path in _module_files(name)]
    for key, names in (("data.train", data.train), ("data.eval", data.eval or ())):
        yield key, [path for name in (names if isinstance(names, tuple) else (names,)) for path in _data_paths(name)]
    yield "data.cache_dir", [data.cache_dir.expanduser() if data.cache_dir else default_folder()]
    for key, path in (("data.chat_template", data.chat_template), ("ppo.value_head", recipe.ppo.value_head)):
        yield key, [path] if path else []


def _data_paths(name: Path) -> list[Path]:
    """A folder stands for the files in it, but not for those that its links lead to."""
    if not os.path.exists(path := Path(os.path.expanduser(name))):
        return [Path(match) for match in glob.glob(str(path), recursive=True)]
    return [path, *(inner for inner in path.rglob("*") if inner.is_symlink())]


def _module_files(reward: str) -> list[Path]:
    """Where `module:function` may be imported from. It is not imported, so none of its code runs."""
    parts = reward.rpartition(":" if ":" in reward else ".")[0].split(".")
    return [Path(f"{Path(root, *parts)}{ending}") for root in (*sys.path, ".") for ending in (".py", "/__init__.py")]
