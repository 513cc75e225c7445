"""A recipe's run, from loading to the saved model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel

from seqshard.errors import CheckpointError, UnsupportedModelError
from seqshard.loss.rows import select_backend
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.roll_call import together
from seqshard.patches.apply import parallelize
from seqshard.patches.family import FAMILIES, registered_family
from seqshard.patches.inspection import auto_class_of, freeze_unreached, is_quantised, is_saved_classifier
from seqshard.patches.positions import position_limit
from seqshard.patches.vision import VisionFamily
from seqshard.trainer.checkpoints import adapter_base, folders
from seqshard.trainer.checkpoints.configs import TrainedOn
from seqshard.trainer.companions import Companions
from seqshard.trainer.context_length import has_rope
from seqshard.trainer.experts import configure_experts
from seqshard.trainer.faults.signals import sigterm_held
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.inputs import Inputs, hub_datasets_of_first_rank, load_pretrained, load_unchanged
from seqshard.trainer.model_config import check_architecture
from seqshard.trainer.models import (
    add_adapter,
    is_reward_model,
    load_model,
    match_first_rank,
    save_merged,
)
from seqshard.trainer.output import MERGED, OutputFolder
from seqshard.trainer.recipe import Recipe, RecipeError
from seqshard.trainer.recipe_trainer import recipe_trainer, training_arguments
from seqshard.trainer.sharding.launch import wants_fsdp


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
        with together(RecipeError):
            config, vision = self._read_config()
            self._auto_class = self._choose_class(config)
            self._check_config(self._auto_class, config)
            companions = Companions(recipe)
        opened = hub_datasets_of_first_rank(recipe)
        with together(RecipeError):
            self.inputs = Inputs(recipe, vision, self._say, opened)
            if checks_data := self._checks_data():
                self.inputs.check_can_stop()
                if has_rope(config):  # known before the minutes of loading
                    self.inputs.check_context(config)
        # ZeRO-3 loads in collectives, so no rank may start before all are known to come.
        with together(RecipeError), reported_at_once():
            args = training_arguments(recipe, mesh, config)
            transformers.set_seed(recipe.train.seed)  # for any weight that the checkpoint lacks
            model = load_model(self._auto_class, recipe, config, args)
            options = companions.load(self._auto_class, config, args)
        for loaded in (model, *companions.models) if wants_fsdp(args) else ():
            match_first_rank(loaded)
        if wants_fsdp(args) and model.can_generate():  # the other ranks have read only config.json
            dist.broadcast_object_list(first := [model.generation_config], 0)
            model.generation_config = first[0]
        with together(RecipeError):
            decoder = registered_family(model).decoder(model)
            self.inputs.check_tokens(config.get_text_config().vocab_size, learned := position_limit(decoder))
            if checks_data and learned is None and not has_rope(config):
                self.inputs.check_context(config)
            self._check_checkpointing(model)
            self._freeze(model)
            collator = configure_experts(model, recipe.moe, self.inputs.collator)
            transformers.set_seed(recipe.train.seed)  # the adapter must not depend on how the model was loaded
            self.model = model if recipe.lora.rank is None else add_adapter(model, recipe)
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

    def _read_config(self) -> tuple[transformers.PreTrainedConfig, bool]:
        """The model's config, and whether it is trained with its vision tower."""
        recipe = self.recipe
        try:
            if recipe.method != "reward":  # a classifier has no fused head
                select_backend(recipe.model.loss_backend, self.mesh.device)
        except ValueError as error:
            raise RecipeError(f"model.loss_backend: {error}") from None
        config = load_pretrained(AutoConfig, recipe)
        if is_quantised(config):
            raise RecipeError(
                f"model.name {recipe.model.name!r} is quantised, and such weights take no gradient. Name its "
                "unquantised form, or load it with dequantize=True in its quantization config and save that."
            )
        model_type = config.model_type
        vision = model_type in FAMILIES and issubclass(FAMILIES[model_type], VisionFamily)
        if not vision and (keys := recipe.vision.model_dump(exclude_unset=True, exclude_none=True)):
            raise RecipeError(
                f"vision.{next(iter(keys))} is set, but seqshard trains a {model_type} model on text only. Remove it."
            )
        return config, vision

    def _choose_class(self, config: transformers.PreTrainedConfig) -> Any:
        name, method = self.recipe.model.name, self.recipe.method
        if is_saved_classifier(config) and not (method == "reward" and is_reward_model(config)):
            raise RecipeError(
                f"model.name {name!r} is a classifier with {config.num_labels} label(s), which method {method} would "
                "train with a random head. Name a language model."
            )
        if method != "reward":
            return auto_class_of(config)
        if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise RecipeError(
                f"transformers has no sequence classifier for {config.model_type} models, so {name!r} cannot become a "
                "reward model. Choose a model of another family."
            )
        config.num_labels = 1
        return AutoModelForSequenceClassification

    def _check_config(self, auto_class: Any, config: transformers.PreTrainedConfig) -> None:
        if self.recipe.model.changes_config:
            source = load_unchanged(AutoConfig, self.recipe, num_labels=config.num_labels)
            check_architecture(auto_class, self.recipe, source, config)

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

    def _freeze(self, model: PreTrainedModel) -> None:
        family = registered_family(model)
        if isinstance(family, VisionFamily) and self.recipe.vision.freeze_tower:
            family.tower(model).requires_grad_(False)
        freeze_unreached(model)  # before the adapter, which must not go there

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
        with together(CheckpointError), folders.writing(self._output.path):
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
