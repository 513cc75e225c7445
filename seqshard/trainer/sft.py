"""Supervised fine-tuning from a recipe."""

import os
import tempfile
from dataclasses import fields

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, TrainingArguments

from seqshard.loss.rows import select_backend
from seqshard.parallel.mesh import Mesh
from seqshard.patches.apply import parallelize
from seqshard.patches.family import FAMILIES
from seqshard.patches.state import patch_of
from seqshard.patches.vision import VisionFamily
from seqshard.trainer.base import Trainer
from seqshard.trainer.experts import configure_experts
from seqshard.trainer.inputs import Inputs, load_pretrained
from seqshard.trainer.master_weights import MasterWeights
from seqshard.trainer.recipe import Recipe, RecipeError

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "sgd": "sgd"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}


class FineTuning:
    """Construction does all that a user's mistake can make fail, and talks to no other rank."""

    def __init__(self, recipe: Recipe, mesh: Mesh) -> None:
        self.recipe, self.mesh = recipe, mesh
        self._is_first_rank = mesh.dp_rank == mesh.sp_rank == 0
        if not self._is_first_rank:
            transformers.logging.disable_progress_bar()
        _check_output_dir(recipe)
        try:
            select_backend(recipe.model.loss_backend, mesh.device)
        except ValueError as error:
            raise RecipeError(f"model.loss_backend: {error}") from None

        config = load_pretrained(AutoConfig, recipe)
        _check_not_quantised(recipe, config)
        model_type = config.model_type
        vision = model_type in FAMILIES and issubclass(FAMILIES[model_type], VisionFamily)
        if not vision and (keys := recipe.vision.model_dump(exclude_unset=True, exclude_none=True)):
            raise RecipeError(
                f"vision.{next(iter(keys))} is set, but seqshard trains a {model_type} model on text only. Remove it."
            )
        self.inputs = Inputs(recipe, vision, self._say)

        transformers.set_seed(recipe.train.seed)  # for any weight that the checkpoint lacks
        auto_class = AutoModelForImageTextToText if vision else AutoModelForCausalLM
        model = load_pretrained(auto_class, recipe, dtype=getattr(torch, recipe.model.dtype))
        self.model = parallelize(model, mesh, loss_backend=recipe.model.loss_backend)
        self.inputs.check_tokens(config.get_text_config().vocab_size, patch_of(self.model).position_limit)
        self._freeze()
        collator = configure_experts(self.model, recipe.moe, self.inputs.collator)
        try:
            self.trainer = Trainer(
                model=self.model,
                args=self._arguments(),
                train_dataset=self.inputs.train_rows,
                eval_dataset=self.inputs.eval_rows,
                data_collator=collator,
                processing_class=self.inputs.processor,
            )
        except ValueError as error:  # settings that the launcher or this machine rule out
            raise RecipeError(str(error)) from None
        if recipe.model.dtype == "bfloat16":
            inner, options = Trainer.get_optimizer_cls_and_kwargs(self.trainer.args)
            self.trainer.optimizer_cls_and_kwargs = MasterWeights, {"inner": inner, **options}
        # DDP would otherwise hold a second copy of all gradients.
        self.trainer.accelerator.ddp_handler.gradient_as_bucket_view = True

    def _freeze(self) -> None:
        family = patch_of(self.model).family
        if isinstance(family, VisionFamily):
            if self.recipe.vision.freeze_tower:
                family.tower(self.model).requires_grad_(False)
            return
        # Text never reaches this model's vision tower, if it has one, and DDP would wait for its gradients.
        self.model.requires_grad_(False)
        for module in (family.decoder(self.model), self.model.get_output_embeddings()):
            module.requires_grad_(True)

    def run(self) -> None:
        self.inputs.check_same_on_all_ranks()
        try:
            self._train()
        finally:
            # After an error a progress bar is still open, and the message would join its line.
            for callback in self.trainer.callback_handler.callbacks:
                for name in ("prediction_bar", "training_bar"):
                    if (bar := getattr(callback, name, None)) is not None:
                        bar.close()
        self.inputs.remove_stored_media()

    def _train(self) -> None:
        trainer = self.trainer
        self._say(f"Training on {self.mesh.device.type} at dp={self.mesh.dp_size}, sp={self.mesh.sp_size}")
        before = trainer.evaluate()["eval_loss"] if self.inputs.eval_rows else None
        trainer.train()
        trainer.save_model()
        if before is not None:
            after = trainer.evaluate()["eval_loss"]
            self._say(f"Held-out loss: {before:.4f} before, {after:.4f} after")
        trainer.save_state()
        self._say(f"Checkpoint: {self.recipe.output_dir.resolve()}")

    def _arguments(self) -> TrainingArguments:
        train = self.recipe.train
        # Left alone, TrainingArguments takes the precision from the accelerate config.
        if train.mixed_precision != "auto":
            os.environ["ACCELERATE_MIXED_PRECISION"] = train.mixed_precision.replace("none", "no")
        known = {field.name for field in fields(TrainingArguments)}
        checkpointing = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
        arguments = TrainingArguments(
            output_dir=str(self.recipe.output_dir),
            use_cpu=self.mesh.device.type == "cpu",
            num_train_epochs=train.epochs,
            max_steps=train.max_steps or -1,
            per_device_train_batch_size=train.batch_size,
            per_device_eval_batch_size=train.batch_size,
            gradient_accumulation_steps=train.accumulation_steps,
            optim=_OPTIMIZERS[train.optimizer],
            learning_rate=train.learning_rate,
            lr_scheduler_type=_SCHEDULES[train.schedule],
            warmup_steps=train.warmup_steps,
            weight_decay=train.weight_decay,
            max_grad_norm=train.max_grad_norm,
            logging_steps=train.logging_steps,
            logging_nan_inf_filter=False,
            eval_strategy="steps" if train.eval_steps else "no",
            eval_steps=train.eval_steps,
            save_strategy="no",
            seed=train.seed,
            remove_unused_columns=False,
            dataloader_num_workers=self.recipe.data.workers,
            ddp_find_unused_parameters=False,
            # Trainer writes this into the config that it saves. No training forward builds a cache.
            use_cache=getattr(self.model.config, "use_cache", True),
            **{checkpointing: self.recipe.model.activation_checkpointing},
        )
        # A single rank uses one GPU, however many it sees.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        return arguments

    def _say(self, message: str) -> None:
        if self._is_first_rank:
            print(message, flush=True)


def _check_not_quantised(recipe: Recipe, config: transformers.PreTrainedConfig) -> None:
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise RecipeError(
            f"model.name {recipe.model.name!r} is quantised, and such weights take no gradient. Name its "
            "unquantised form, or load it with dequantize=True in its quantization config and save that."
        )


def _check_output_dir(recipe: Recipe) -> None:
    folder = recipe.output_dir
    if not recipe.overwrite and (folder / "config.json").exists():
        raise RecipeError(f"{folder} already holds a model. Choose another output_dir, or set overwrite=true.")
    try:
        existing = next(parent for parent in (folder, *folder.resolve().parents) if parent.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise RecipeError(f"output_dir {folder} cannot be written ({error.strerror}). Choose another.") from None
