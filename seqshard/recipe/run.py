"""A recipe's run, from loading to the saved model."""

import sys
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
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import load_pretrained, read_architecture
from seqshard.recipe.build import build_trainer
from seqshard.recipe.data import Inputs, hub_datasets_of_first_rank
from seqshard.recipe.media import check_same_media, run_media
from seqshard.recipe.merge import save_merged
from seqshard.recipe.migration import migrate
from seqshard.recipe.model import (
    FrozenModels,
    check_loss_backend,
    configure_aux_loss,
    load_model,
    match_first_rank,
)
from seqshard.recipe.output_folder import MERGED, OutputFolder
from seqshard.recipe.progress import Progress
from seqshard.recipe.publish import create_repository, push
from seqshard.recipe.quantization import check_bitsandbytes
from seqshard.recipe.saved_adapter import resolve_adapter
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.recipe.sharding import sharding_environment
from seqshard.recipe.training_args import check_arguments, training_arguments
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
        with raise_on_all_ranks(RecipeError):
            recipe = resolve_adapter(recipe)
        self.recipe, self.mesh = recipe, mesh
        self._is_first_rank = mesh.dp_rank == mesh.sp_rank == mesh.pp_rank == 0
        if not self._is_first_rank or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self._results: list[str] = []
        self._output = OutputFolder(recipe)
        with self._output.released_on_error(), sharding_environment(recipe):
            self._set_up(recipe, mesh)

    def _set_up(self, recipe: Recipe, mesh: Mesh) -> None:
        with raise_on_all_ranks(RecipeError):
            check_arguments(recipe, mesh.world_size)
            check_loss_backend(recipe, mesh.device)
            self._auto_class, config, _ = read_architecture(recipe)
            check_bitsandbytes(recipe, config)
            frozen = FrozenModels(recipe, config)
            self._repository = create_repository(recipe) if self._is_first_rank else None
        opened = hub_datasets_of_first_rank(recipe)
        with raise_on_all_ranks(RecipeError):
            saved_run = None if (checkpoint := self._output.checkpoint) is None else checkpoint.manifest["run"]
            vision = (media := run_media(recipe, config, opened, saved_run)).has_processor
            for note in media.notes(recipe):
                self._say(note)
            if saved_run is None:
                self.inputs = Inputs(recipe, vision, self._say, opened)
                self.inputs.check_can_stop()
            else:
                recipe, self.inputs = migrate(saved_run, recipe, vision, self._say, opened)
                self.recipe = recipe
            self.inputs.refuse_late_media(media.late)
            if (checks_context := self._checks_context()) and has_rope(config):  # known before the minutes of loading
                self.inputs.check_context(config)
        check_same_media(media)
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
            self.inputs.check_tokens(model.config.get_text_config().vocab_size, learned := position_limit(decoder))
            if checks_context and learned is None and not has_rope(config):
                self.inputs.check_context(config)
            self._check_checkpointing(model)
            collator = configure_aux_loss(model, recipe.moe, self.inputs.collator)
            transformers.set_seed(recipe.train.seed)  # the adapter must not depend on how the model was loaded
            self.model = freeze_and_adapt(model, recipe, kinds=media.kinds)
            settings = recipe.model.parallelize_options()
            try:
                # After the adapter, which must know of all layers.
                parallelize(self.model, mesh, layer_ranges=recipe.layer_ranges, **settings)
                self.trainer = build_trainer(
                    recipe, self.inputs, media, collator, mesh, model=self.model, args=args, **options
                )
            except UnsupportedModelError:
                raise
            except ValueError as error:  # settings that the launcher or this machine rule out
                raise RecipeError(str(error)) from None
        self._headline = "reward" if recipe.is_rewarded else "loss"
        held_out = self.trainer.eval_dataset
        self._sources = list(held_out) if isinstance(held_out, dict) else []
        self._progress = Progress(self._sources, self._headline)
        self.trainer.add_callback(self._progress)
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
            with sharding_environment(self.recipe):
                self._train()
            self.inputs.remove_stored_media()
            if train_arguments(self.recipe).get("push_to_hub"):
                self._on_first_rank(self._push)
        finally:
            self._output.release()
            self._progress.close()

    def _train(self) -> None:
        trainer, mesh, evaluates = self.trainer, self.mesh, bool(self.inputs.held_out)
        if (checkpoint := self._output.checkpoint) is None:
            self._on_first_rank(self._output.clear_checkpoints)
        self._say(f"Training on {mesh.device.type} at dp={mesh.dp_size}, {mesh}, with {trainer.sharding}")
        if (adapter := self.recipe.adapter) is not None:
            base = " in ".join(filter(None, (self.recipe.model.name, self.recipe.model.quantization)))
            self._say(f"The adapter {adapter.name} trains on, over {base}")
        if checkpoint is not None:
            self._say(f"Resuming from {checkpoint.path}")
        trainer.args.eval_on_start &= checkpoint is None
        transformers.logging.disable_progress_bar()  # each save would have one
        with sigterm_held():
            trainer.train(checkpoint)
            self._say_which_step()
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

    def _saved_step(self) -> int:
        state = self.trainer.state
        is_best = self.trainer.args.load_best_model_at_end and state.best_model_checkpoint
        return state.best_global_step if is_best else state.global_step

    def _say_which_step(self) -> None:
        state, metric = self.trainer.state, self.trainer.args.metric_for_best_model
        if (patience := self.recipe.train.early_stopping) and state.global_step < state.max_steps:
            self._say(f"Stopped early, as the held-out {metric} has not improved in {patience} evaluation(s)")
        if self._saved_step() != state.global_step:
            self._say(f"Saving step {self._saved_step()}, whose held-out {metric} is the best")

    def _evaluate(self) -> None:
        key, history = f"eval_{self._headline}", self.trainer.state.log_history
        by_step = {entry["step"]: entry for entry in history if key in entry}
        keys = {"": key} | {f" of {source}": f"eval_{source}_{self._headline}" for source in self._sources}
        # A resumed run may have other held-out data.
        if not (after := by_step.get(self._saved_step(), {})).keys() >= set(keys.values()):
            after = self.trainer.evaluate()
        for part, name in keys.items():
            before = f"{by_step[0][name]:.4f} before, " if name in by_step.get(0, ()) else ""
            self._results.append(f"Held-out {self._headline}{part}: {before}{after[name]:.4f} after")
            self._say(self._results[-1])

    def _push(self) -> None:
        assert self._repository is not None
        source = self.trainer.checkpointer.exporter.source
        self._say(f"Pushed: {push(self.recipe, self._repository, source, self._saved_step(), self._results)}")

    def _merge(self) -> None:
        merged = self._output.path / MERGED
        with new_model(merged) as staging:
            save_merged(self._auto_class, self.recipe, self._output.path, staging, self.inputs.processor)
            self.trainer.checkpointer.exporter.configs.complete(staging)
        self._say(f"Merged: {merged.resolve()}")

    def _say(self, message: str) -> None:
        if self._is_first_rank:
            print(message, flush=True)
