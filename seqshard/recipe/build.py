"""Build a recipe's trainer: one of those that a script would use, with the recipe's data, order and identity."""

import sys
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import (
    EarlyStoppingCallback,
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

from seqshard.data.digests import files_digest
from seqshard.data.packing import Steps
from seqshard.data.regrouping import Regrouping
from seqshard.errors import RecipeError
from seqshard.parallel.mesh import Mesh
from seqshard.patches.dropout import all_but_named
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.prefixes import noise_of
from seqshard.patches.routers import wants_aux_loss
from seqshard.patches.state import patch_of
from seqshard.patches.structure import transformers_model
from seqshard.recipe.data import Inputs
from seqshard.recipe.media import RunMedia
from seqshard.recipe.migration import ORDER, READING
from seqshard.recipe.model import Collator
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.recipe.sharding import configure_sharding
from seqshard.rollout import VLLMEngine
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.identity import RunIdentity
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.methods.distillation import DistillationTrainer
from seqshard.trainer.methods.grpo import GRPOTrainer
from seqshard.trainer.methods.ppo import PPOTrainer
from seqshard.trainer.methods.preference import DPOTrainer, RewardTrainer
from seqshard.trainer.methods.settings import POLICY_GRADIENT_SETTINGS, OnlineSettings
from seqshard.trainer.methods.shared import RowExamples
from seqshard.trainer.optimizers.names import use_optimizer
from seqshard.trainer.output.model_files import model_folder, weight_files
from seqshard.trainer.trainer import CAPACITY, Trainer

_TRAINERS: dict[str, type[Trainer]] = {
    "sft": Trainer,
    "dpo": DPOTrainer,
    "reward": RewardTrainer,
    "ppo": PPOTrainer,
    "grpo": GRPOTrainer,
    "distill": DistillationTrainer,
}
_SOURCE = "the fingerprint of model.name"
_PATHS = "the packing of a sample's paths, which follows model.share_prefixes and dropout,"
# A checkpoint brings its own values of some of these, and the others would make it another run.
_FIXED_KEYS = (
    "method",
    "data.max_length",
    "data.packing",
    "lora.alpha",
    "lora.rank",
    "moe.balance_coefficient",
    "train.learning_rate",
    "train.optimizer",
    "train.schedule",
    "train.warmup_steps",
    "train.weight_decay",
)
# The same, and unset in a checkpoint that does not name them.
_FIXED_IF_SET = (
    *("model.freeze", "model.quantization", "model.special_tokens"),
    *("moe.bias_update_rate", "rl.replay_routing"),
)
_FIXED_ARGUMENTS = (
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim", "optim_args"),
    *("lr_scheduler_kwargs", "lr_scheduler_type", "warmup_steps", "neftune_noise_alpha"),
    *("greater_is_better", "metric_for_best_model"),
)


def build_trainer(
    recipe: Recipe, inputs: Inputs, media: RunMedia, collator: Collator, mesh: Mesh, **options: Any
) -> Trainer:
    """`options` are the model, its arguments, and any reference model, rewards and teacher."""
    train, regrouping = recipe.train, None
    if recipe.method == "sft":
        options["loss_type"] = recipe.sft.loss
    else:
        options |= getattr(recipe, recipe.method).model_dump(exclude={"teacher"})
    if recipe.data_method == "sft":
        options["data_collator"] = partial(_with_capacity, collator, recipe.data.max_length)
        if (cause := _why_unshared(model := transformers_model(options["model"]), options["args"])) is None:
            regrouping = _regrouping(recipe, model, mesh)
        else:  # evaluation has no dropout
            inputs.separate_paths(cause, held_out_too=not recipe.model.share_prefixes)
    else:
        options["disable_dropout"] = all_but_named(recipe.lora.dropout, recipe.model.config or {})
        tokenizer = getattr(inputs.processor, "tokenizer", inputs.processor)
        added = tokenizer.convert_tokens_to_ids(recipe.model.special_tokens or [])
        options["_examples"] = RowExamples(tokenizer, collator, added)
    if recipe.is_online:
        unused = set() if recipe.is_rewarded else {*POLICY_GRADIENT_SETTINGS, "temperature"}
        options |= recipe.rl.model_dump(include=OnlineSettings.model_fields.keys() - unused)
    if recipe.vllm.url is not None:
        options["engine"] = VLLMEngine(**recipe.vllm.model_dump())
    stopping = [EarlyStoppingCallback(train.early_stopping)] if train.early_stopping else []
    trainer = _TRAINERS[recipe.method](
        train_dataset=inputs.train_rows,
        eval_dataset=inputs.eval_dataset,
        processing_class=inputs.processor,
        train_sampler=inputs.train_order(mesh.dp_size * train.batch_size * train.accumulation_steps, regrouping),
        extra_logs=inputs.sample_logs,
        save_minutes=train.minutes_between_saves,
        bias_update_rate=recipe.moe.bias_update_rate,
        callbacks=[_OwnIntervals(), _MetricCheck(), *stopping],
        **options,
    )
    checkpointer = trainer.checkpointer
    checkpointer.identity = _RecipeIdentity(trainer, recipe, inputs, media)
    checkpointer.saves_last_step, checkpointer.on_commit = False, _announce
    checkpointer.keep_best()
    configure_sharding(trainer, recipe)
    use_optimizer(trainer, train.optimizer_name, train.offload_optimizer)
    for stock in (ProgressCallback, PrinterCallback):
        trainer.remove_callback(stock)
    if not trainer.sharding.is_sharded:
        # DDP would otherwise hold a second copy of all gradients.
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    return trainer


def _why_unshared(model: PreTrainedModel, args: TrainingArguments) -> str | None:
    """None if the training forwards will compute common prefixes once."""
    if not patch_of(model).share_prefixes:
        return "model.share_prefixes is false"
    if args.neftune_noise_alpha:
        return "NEFTune is on"
    with full_structure(model):  # so that each stage sees the others' dropout
        was_training = model.training
        rate = noise_of(model.train())
        model.train(was_training)
    return rate and f"{rate} is on"


def _regrouping(recipe: Recipe, model: PreTrainedModel, mesh: Mesh) -> Regrouping | None:
    """For training forwards that share prefixes."""
    family, train = patch_of(model).family, recipe.train
    # Dynamic RoPE and LongRoPE follow a batch's longest document, so other batches would give another gradient.
    if not recipe.data.packing or patch_of(model).length_dependent_rotaries:
        return None
    # The load-balancing loss depends on which documents share a forward, so then they move only between its replicas.
    is_on = wants_aux_loss(model, {}) if recipe.moe.balance_coefficient is None else True
    forwards = 1 if is_on and family.balance_coefficient(model) else train.accumulation_steps
    steps = Steps(forwards * mesh.dp_size * train.batch_size, mesh.dp_size, train.batch_size)
    return Regrouping(steps, recipe.data.max_length, mesh.pp_size)


def _announce(checkpoint: Path) -> None:
    tqdm.write(f"Saved {checkpoint}")  # recipes/slurm.sh reads this line
    sys.stdout.flush()


class _OwnIntervals(TrainerCallback):
    """A resumed Trainer would go on logging, evaluating and saving as often as the checkpoint's run did."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)


class _MetricCheck(TrainerCallback):
    """Trainer would raise a KeyError, and only after the first steps."""

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        known = [name.removeprefix("eval_") for name in kwargs["metrics"] if name.startswith("eval_")]
        if (name := args.metric_for_best_model) and name.removeprefix("eval_") not in known:
            known = [one for one in known if not one.endswith(("runtime", "_per_second"))]
            raise RecipeError(
                f"train.arguments.metric_for_best_model is {name}, but an evaluation gives only {', '.join(known)}. "
                "Choose one of those."
            )


class _RecipeIdentity(RunIdentity):
    """By the recipe's keys, and by a fingerprint that covers all of the data."""

    def __init__(self, trainer: Trainer, recipe: Recipe, inputs: Inputs, media: RunMedia) -> None:
        super().__init__(trainer, trainer.mesh)
        self._recipe, self._inputs = recipe, inputs
        self._media = media.identity(recipe, transformers_model(trainer.model).config.model_type)
        self._sources = _source_fingerprints(recipe.model.name, recipe.model.revision)

    def order(self) -> dict[str, Any]:
        keys = {key: attrgetter(key)(self._recipe) for key in _FIXED_KEYS}
        keys |= self._optional_keys | self._inputs.settings()
        keys |= {_SOURCE: self._sources[0], ORDER: self._inputs.train_rows.order_version}
        keys |= {_PATHS: "separate" if self._inputs.has_separate_paths else "shared"}
        if self._trainer.args.metric_for_best_model:  # whose values so far would not compare with later ones
            keys |= {"the held-out data's fingerprint": self._inputs.held_out_fingerprint()}
        keys |= {READING: self._inputs.reading_version} | self._media
        return keys | {"the training data's fingerprint": self._inputs.fingerprint()} | super().order()

    @cached_property
    def _optional_keys(self) -> dict[str, Any]:
        recipe, given = self._recipe, train_arguments(self._recipe)
        keys = {key: attrgetter(key)(recipe) or None for key in _FIXED_IF_SET}
        keys |= {"sft.loss": None if recipe.sft.loss == "nll" else recipe.sft.loss}
        keys |= {"the fingerprint of the adapter in model.name": recipe.adapter and recipe.adapter.fingerprint()}
        return keys | {f"train.arguments.{name}": given.get(name) for name in _FIXED_ARGUMENTS}

    def _difference(self, saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
        return super()._difference(dict.fromkeys(self._optional_keys) | saved, ours)

    def moot_order(self) -> set[str]:
        return set() if self._inputs.has_forks else {_PATHS}

    def stream_order(self) -> dict[str, Any]:
        """Our own streams give the same steps to any number of workers."""
        return {}

    def data(self) -> None:
        """`order` has its fingerprint."""

    def settings(self) -> dict[str, Any]:
        """`order` has them, by their keys."""
        return {}

    def is_same(self, name: str, saved: Any, now: Any) -> bool:
        return saved in self._sources if name == _SOURCE else super().is_same(name, saved, now)

    def remedy(self, checkpoint: Checkpoint, is_data: bool) -> str:
        saved, restore = checkpoint.manifest["run"].get(_SOURCE, ""), "Restore it"
        name, _, commit = saved.partition("@")
        if name == self._recipe.model.name and saved not in self._sources:
            adapter = self._recipe.adapter
            key = f"revision in the adapter_config.json of {adapter.name}" if adapter else "model.revision"
            restore = f"Set {key} to {commit}"
        return f"{restore}, or start anew with resume=false overwrite=true or in another output_dir."


def _source_fingerprints(name: str, revision: str | None) -> list[str]:
    """A Hub name and its commit, or a digest of the ends of a folder's weight files, wherever that folder is.

    The first is the one to save. The others may have been saved for the same model.
    """
    folder = model_folder(name, revision)
    if not Path(name).is_dir():
        return [f"{name}@{folder and folder.name}", f"{name}@None"]
    digest = files_digest(weight_files(Path(name)))
    match Path(name).resolve().parts:
        case (*_, repository, "snapshots", commit) if repository.startswith("models--"):
            name = repository.removeprefix("models--").replace("--", "/")
            return [f"{name}@{commit}", f"{name}@None", digest]
    return [digest]


def _with_capacity(collator: Collator, max_length: int, rows: Any) -> dict[str, Any]:
    """The collator joins the rows without padding, so the batch no longer shows how full they were."""
    if not any(rows):
        return {**empty_batch(), CAPACITY: 0}
    return {**collator(rows), CAPACITY: len(rows) * max_length}
