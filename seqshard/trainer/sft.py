"""Supervised fine-tuning from a recipe."""

import os
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from seqshard.data.chat import ChatEncoder
from seqshard.data.loading import load_corpus
from seqshard.data.packing import Row, collate_rows, pack
from seqshard.loss.rows import select_backend
from seqshard.parallel.mesh import Mesh
from seqshard.patches.apply import parallelize
from seqshard.patches.state import patch_of
from seqshard.trainer.base import Trainer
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

        self.tokenizer = self._load(AutoTokenizer)
        if (template := recipe.data.chat_template) is not None:
            try:
                self.tokenizer.chat_template = template.read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise RecipeError(f"data.chat_template cannot be read: {error}.") from None
        self.train_rows = self._rows(recipe.data.train)
        self.eval_rows = None if recipe.data.eval is None else self._rows(recipe.data.eval)

        transformers.set_seed(recipe.train.seed)  # for any weight that the checkpoint lacks
        model = self._load(AutoModelForCausalLM, dtype=getattr(torch, recipe.model.dtype))
        self.model = parallelize(model, mesh, loss_backend=recipe.model.loss_backend)
        self._check_tokens()
        self._freeze_unused()
        try:
            self.trainer = Trainer(
                model=self.model,
                args=self._arguments(),
                train_dataset=self.train_rows,
                eval_dataset=self.eval_rows,
                data_collator=collate_rows,
                processing_class=self.tokenizer,
            )
        except ValueError as error:  # settings that the launcher or this machine rule out
            raise RecipeError(str(error)) from None

    def _load(self, auto_class: Any, **options: Any) -> Any:
        name = self.recipe.model.name
        try:
            return auto_class.from_pretrained(name, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise RecipeError(
                f"model.name {name!r} cannot be loaded ({reason}). Give a hub name, or a folder with a "
                "transformers model and its tokenizer."
            ) from None

    def _rows(self, path: Path) -> list[Row]:
        data = self.recipe.data
        corpus = load_corpus(path, ChatEncoder(self.tokenizer), data.max_length, data.overlong, data.skip_invalid)
        rows = pack(corpus.documents, data.max_length) if data.packing else [[one] for one in corpus.documents]
        self._say(f"{corpus.summary()}; {len(rows):,} rows")
        return rows

    def _check_tokens(self) -> None:
        documents = [document for row in self.train_rows + (self.eval_rows or []) for document in row]
        largest, size = (
            max(document.ids.max() for document in documents),
            self.model.config.get_text_config().vocab_size,
        )
        if largest >= size:
            raise RecipeError(
                f"The tokenizer gives the id {largest}, but the model's vocabulary has {size} tokens. "
                "Resize the model's embeddings, or save it with its own tokenizer."
            )
        limit, longest = patch_of(self.model).position_limit, max(map(len, documents))
        if limit is not None and longest > limit:
            raise RecipeError(
                f"A sample has {longest:,} tokens, but the model has learned only {limit:,} positions. "
                f"Set data.max_length to {limit} or less."
            )

    def _freeze_unused(self) -> None:
        """Text never reaches a vision tower, and DDP would wait for its gradients."""
        self.model.requires_grad_(False)
        for module in (patch_of(self.model).family.decoder(self.model), self.model.get_output_embeddings()):
            module.requires_grad_(True)

    def run(self) -> None:
        trainer = self.trainer
        self._say(f"Training on {self.mesh.device.type} at dp={self.mesh.dp_size}, sp={self.mesh.sp_size}")
        before = trainer.evaluate()["eval_loss"] if self.eval_rows else None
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


def _check_output_dir(recipe: Recipe) -> None:
    folder = recipe.output_dir
    if not recipe.overwrite and (folder / "config.json").exists():
        raise RecipeError(f"{folder} already holds a model. Choose another output_dir, or set overwrite=true.")
    try:
        existing = next(parent for parent in (folder, *folder.resolve().parents) if parent.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise RecipeError(f"output_dir {folder} cannot be written ({error.strerror}). Choose another.") from None
