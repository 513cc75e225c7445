"""A recipe's run, from loading to the saved model."""

from collections.abc import Callable
from functools import partial

import transformers
from transformers import AutoConfig, PreTrainedModel

from seqshard.errors import CheckpointError, RecipeError, UnsupportedModelError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.families.base import registered_family
from seqshard.patches.parallelize import parallelize
from seqshard.patches.rope import position_limit
from seqshard.recipe.adapter import freeze_and_adapt, save_merged
from seqshard.recipe.architecture import load_pretrained, read_architecture
from seqshard.recipe.build import build_trainer, training_arguments
from seqshard.recipe.data import Inputs, hub_datasets_of_first_rank
from seqshard.recipe.migration import migrate
from seqshard.recipe.model import (
    FrozenModels,
    check_loss_backend,
    configure_aux_loss,
    load_model,
    match_first_rank,
)
from seqshard.recipe.output_folder import MERGED, OutputFolder
from seqshard.recipe.schema import Recipe
from seqshard.trainer.context_length import has_rope
from seqshard.trainer.export import adapter_base
from seqshard.trainer.export.configs import TrainedOn
from seqshard.trainer.faults.signals import sigterm_held
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.output.disk import writing
from seqshard.trainer.output.model_files import new_model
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
            frozen = FrozenModels(recipe)
        opened = hub_datasets_of_first_rank(recipe)
        with raise_on_all_ranks(RecipeError):
            if (checkpoint := self._output.checkpoint) is None:
                self.inputs = Inputs(recipe, vision, self._say, opened)
                self.inputs.check_can_stop()
            else:
                recipe, self.inputs = migrate(checkpoint.manifest["run"], recipe, vision, self._say, opened)
                self.recipe = recipe
            if (checks_context := self._checks_context()) and has_rope(config):  # known before the minutes of loading
                self.inputs.check_context(config)
        # ZeRO-3 loads in collectives, so no rank may start before all are known to come.
        with raise_on_all_ranks(RecipeError), reported_at_once():
            args = training_arguments(recipe, mesh, config)
            transformers.set_seed(recipe.train.seed)  # for any weight that the checkpoint lacks
            model = load_model(self._auto_class, recipe, config, args)
            options = frozen.load(self._auto_class, config, args)
        for loaded in (model, *frozen.models) if wants_fsdp(args) else ():
            match_first_rank(loaded)
        with raise_on_all_ranks(RecipeError):
            decoder = registered_family(model).decoder(model)
            self.inputs.check_tokens(config.get_text_config().vocab_size, learned := position_limit(decoder))
            if checks_context and learned is None and not has_rope(config):
                self.inputs.check_context(config)
            self._check_checkpointing(model)
            collator = configure_aux_loss(model, recipe.moe, self.inputs.collator)
            transformers.set_seed(recipe.train.seed)  # the adapter must not depend on how the model was loaded
            self.model = freeze_and_adapt(model, recipe)
            settings = recipe.model.parallelize_options()
            try:
                # After the adapter, which must know of all layers.
                parallelize(self.model, mesh, layer_ranges=recipe.layer_ranges, **settings)
                self.trainer = build_trainer(
                    recipe, self.inputs, collator, mesh, model=self.model, args=args, **options
                )
            except UnsupportedModelError:
                raise
            except ValueError as error:  # settings that the launcher or this machine rule out
                raise RecipeError(str(error)) from None
        if recipe.model.changes_config and recipe.lora.rank is not None:
            self.trainer.checkpointer.exporter.configs.adapter_base_config = load_pretrained(AutoConfig, recipe)

    def _checks_context(self) -> bool:
        """A run that began before that check must still resume."""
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
        self._say(f"Training on {mesh.device.type} at dp={mesh.dp_size}, {mesh}, with {trainer.sharding}")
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
        with raise_on_all_ranks(CheckpointError), writing(self._output.path):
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
        with new_model(merged) as staging:
            save_merged(self._auto_class, self.recipe, self._output.path, staging, self.inputs.processor)
            self.trainer.checkpointer.exporter.configs.complete(staging)
        self._say(f"Merged: {merged.resolve()}")

    def _say(self, message: str) -> None:
        if self._is_first_rank:
            print(message, flush=True)
