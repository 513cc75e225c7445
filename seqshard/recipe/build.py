"""`Trainer`, set up by a recipe."""

import os
import sys
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import PreTrainedConfig, TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from seqshard.errors import DataError, RecipeError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.recipe.data import Inputs
from seqshard.recipe.migration import ORDER, migrate
from seqshard.recipe.model import Collator
from seqshard.recipe.schema import Recipe
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.identity import source_fingerprints
from seqshard.trainer.methods.dropout import all_but_named
from seqshard.trainer.methods.grpo import GRPOTrainer
from seqshard.trainer.methods.ppo import PPOTrainer
from seqshard.trainer.methods.preference import DPOTrainer, RewardTrainer
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.sharding.master_weights import MasterWeights
from seqshard.trainer.sharding.select import launcher_shards_weights
from seqshard.trainer.trainer import Trainer

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "sgd": "sgd"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}
_ROOM = "seqshard_room"
_SOURCE = "the fingerprint of model.name"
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


def training_arguments(recipe: Recipe, mesh: Mesh, config: PreTrainedConfig) -> TrainingArguments:
    train = recipe.train
    # Left alone, TrainingArguments takes the precision from the accelerate config.
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = precision if train.mixed_precision == "auto" else train.mixed_precision.replace("none", "no")
    if recipe.model.dtype == "bfloat16":
        if precision == "fp16":
            raise RecipeError("The accelerate config's fp16 scales fp32 gradients. Set model.dtype to float32.")
        # That is how FSDP2 and ZeRO keep fp32 shards for the optimizer, and compute in bf16.
        if launcher_shards_weights():
            precision = "bf16"
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    available = ["none", *get_available_reporting_integrations()]
    if absent := [name for name in train.report_to or () if name not in available]:
        raise RecipeError(
            f"train.report_to has {absent[0]}, which is not installed or not known to transformers. Install it, or "
            f"choose from: {', '.join(available)}."
        )
    known = {field.name for field in fields(TrainingArguments)}
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
    arguments = TrainingArguments(
        output_dir=str(recipe.output_dir),
        use_cpu=mesh.device.type == "cpu",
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
        report_to=train.report_to or "none",
        logging_nan_inf_filter=False,  # it would wait for each batch's loss
        eval_strategy="steps" if train.eval_steps else "no",
        eval_steps=train.eval_steps,
        save_strategy="steps" if train.save_steps or train.minutes_between_saves else "no",
        save_steps=train.save_steps,
        save_total_limit=train.keep_checkpoints,
        seed=train.seed,
        remove_unused_columns=False,
        dataloader_num_workers=recipe.data.workers,
        ddp_find_unused_parameters=False,
        use_liger_kernel=recipe.model.liger_layers,
        torch_compile=recipe.model.compile_layers,
        tf32=False if recipe.model.compile_layers else None,  # torch_compile would turn it on
        # Trainer writes this into the config that it saves. No training forward builds a cache.
        use_cache=getattr(config, "use_cache", True),
        **{checkpointing: recipe.model.activation_checkpointing},
    )
    # A single rank uses one GPU, however many it sees.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def recipe_trainer(recipe: Recipe, inputs: Inputs, collator: Collator, **options: Any) -> "RecipeTrainer":
    """`options` are the model, its arguments, and any reference model and rewards."""
    if recipe.method == "sft":
        collator = partial(_with_room, collator, recipe.data.max_length)
        return RecipeTrainer(recipe, inputs, data_collator=collator, **options)
    options |= getattr(recipe, recipe.method).model_dump()
    options["disable_dropout"] = all_but_named(recipe.lora.dropout, recipe.model.config or {})
    if recipe.is_online:
        options |= recipe.rl.model_dump(include=set(OnlineSettings.model_fields))
    rows = _Rows(getattr(inputs.processor, "tokenizer", inputs.processor), collator)
    return _TRAINERS[recipe.method](recipe, inputs, _examples=rows, **options)


class RecipeTrainer(Trainer):
    def __init__(self, recipe: Recipe, inputs: Inputs, **options: Any) -> None:
        self._recipe, self._inputs = recipe, inputs
        super().__init__(
            train_dataset=inputs.train_rows,
            eval_dataset=inputs.eval_rows,
            processing_class=inputs.processor,
            save_minutes=recipe.train.minutes_between_saves,
            **options,
        )
        self._sources = source_fingerprints(recipe.model.name)
        if recipe.model.dtype == "float32":  # ZeRO-3 has loaded them in the type that it computes in
            self._weights.save_as(torch.float32)
        if self._weights.is_sharded:
            return
        if any(weight.element_size() < 4 for weight in self._weights.trained().values()):
            inner, settings = self.get_optimizer_cls_and_kwargs(self.args)
            self.optimizer_cls_and_kwargs = MasterWeights, {"inner": inner, "ranks": self.mesh.stage_group, **settings}
        # DDP would otherwise hold a second copy of all gradients.
        self.accelerator.ddp_handler.gradient_as_bucket_view = True

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self._inputs.train_order(self.get_total_train_batch_size(self.args))

    def _take_room(self, batch: Any) -> int:
        return batch.pop(_ROOM, 0)

    def _read_meters(self) -> dict[str, float]:
        return {**super()._read_meters(), **self._inputs.sample_logs()}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # Trainer also asks for one at the last step, just before the model itself is saved.
        if self.state.global_step < self.state.max_steps:
            super()._save_checkpoint(model, trial)

    def _commit(self, target: Path) -> None:
        super()._commit(target)
        if self.args.should_save:
            tqdm.write(f"Saved {target}")  # recipes/slurm.sh reads this line
            sys.stdout.flush()

    def _init_training_state(self, max_steps: int, *args: Any) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, *args)
        # Trainer would go on logging, evaluating and saving as often as the checkpoint's run did.
        self.state.compute_steps(self.args, max_steps)
        return start

    def _begin_run(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            self._recipe = migrate(checkpoint.manifest["run"], self._recipe, self._inputs)
            self.train_dataset, self.args.learning_rate = self._inputs.train_rows, self._recipe.train.learning_rate
        with raise_on_all_ranks(DataError):
            self._data_fingerprint = self._inputs.fingerprint()
        super()._begin_run(checkpoint)

    def _run_identity(self) -> dict[str, Any]:
        keys = {key: attrgetter(key)(self._recipe) for key in _FIXED_KEYS}
        keys |= {_SOURCE: self._sources[0], ORDER: self._inputs.train_rows.order_version}
        return keys | {"the training data's fingerprint": self._data_fingerprint} | super()._run_identity()

    def _stream_identity(self) -> dict[str, Any]:
        """Our own streams give the same steps to any number of workers."""
        return {}

    def _run_settings(self) -> dict[str, Any]:
        """`_run_identity` has them, by their keys."""
        return {}

    def _data_identity(self) -> None:
        """Its fingerprint covers all of it."""

    def _is_same(self, name: str, saved: Any, now: Any) -> bool:
        return saved in self._sources if name == _SOURCE else super()._is_same(name, saved, now)

    def _identity_remedy(self, checkpoint: Checkpoint, is_data: bool) -> str:
        saved, restore = checkpoint.manifest["run"].get(_SOURCE, ""), "Restore it"
        name, _, commit = saved.partition("@")
        if name == self._recipe.model.name and saved not in self._sources:
            restore = f"Set model.name to the folder that `hf download {name} --revision {commit}` prints"
        return f"{restore}, or start anew with resume=false overwrite=true or in another output_dir."


class _DPO(RecipeTrainer, DPOTrainer): ...


class _Reward(RecipeTrainer, RewardTrainer): ...


class _PPO(RecipeTrainer, PPOTrainer): ...


class _GRPO(RecipeTrainer, GRPOTrainer): ...


_TRAINERS: dict[str, type[RecipeTrainer]] = {"dpo": _DPO, "reward": _Reward, "ppo": _PPO, "grpo": _GRPO}


@dataclass(frozen=True)
class _Rows:
    """A recipe's datasets hold rows, not records."""

    tokenizer: Any
    collate: Collator
    row = list


def _with_room(collator: Collator, max_length: int, rows: Any) -> dict[str, Any]:
    """The collator joins the rows without padding, so the batch no longer shows how full they were."""
    return {**collator(rows), _ROOM: len(rows) * max_length}
