"""Which key a user means by one that a recipe does not have: a slip, or another library's name for it."""

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

TRAIN_KEYS = {
    "output_dir": "output_dir",
    "resume_from_checkpoint": "resume",
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "parallelism_config"), "sharding"),
    **dict.fromkeys(("activation_checkpointing", "gradient_checkpointing"), "model.activation_checkpointing"),
    "use_liger_kernel": "model.liger_layers",
    "torch_compile": "model.compile_layers",
    "dataloader_num_workers": "data.workers",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.accumulation_steps",
    **dict.fromkeys(("bf16", "fp16"), "train.mixed_precision"),
    "save_total_limit": "train.keep_checkpoints",
    **dict.fromkeys(("seed", "data_seed"), "train.seed"),
    **{name: f"train.{name}" for name in ("max_steps", "learning_rate", "weight_decay", "max_grad_norm")},
    **{name: f"train.{name}" for name in ("logging_steps", "report_to", "eval_steps", "save_steps")},
}
"""The arguments of `TrainingArguments` that have a key which can say all that they can."""
LORA_KEYS = {
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "target_modules": "lora.target_modules",
    "modules_to_save": "lora.modules_to_save",
    "base_model_name_or_path": "model.name",
    "revision": "model.revision",
}
"""The same for `LoraConfig`."""
# Abbreviations, and the names in TRL, axolotl, LLaMA-Factory and ms-swift.
_OTHER_NAMES = {
    "method": "stage rlhf_type",
    "sp": "cp sequence_parallel_size sequence_parallel_degree context_parallel_size",
    "pp": "pipeline_parallel_size",
    "sharding": "zero zero_stage strategy",
    "overwrite": "overwrite_output_dir",
    "model.name": "base_model model_name model_name_or_path model_id",
    "model.revision": "model_revision revision_of_model",
    "model.dtype": "torch_dtype",
    "model.quantization": "load_in_4bit load_in_8bit quantization_bit quant_bits quantisation quantize qlora",
    "model.freeze": "freeze_parameters frozen_parameters",
    "model.special_tokens": "tokens new_special_tokens add_special_tokens additional_special_tokens",
    "model.attention_kernel": "attn_implementation attn_impl flash_attention flash_attn",
    "data.train": "dataset datasets dataset_name train_file train_dataset",
    "data.eval": "val validation test_datasets val_dataset eval_dataset validation_file",
    "data.eval_fraction": "val_set_size val_size test_size split_dataset_ratio",
    "data.max_length": "sequence_len seq_len max_seq_len max_seq_length cutoff_len block_size",
    "data.packing": "sample_packing",
    "data.chat_template": "template",
    "data.last_turn_only": "mask_history last_turn",
    "data.workers": "num_workers",
    "vision.freeze_tower": "freeze_vit freeze_vision_tower",
    "lora.rank": "lora_r lora_rank",
    "lora.target_modules": "lora_target lora_target_modules",
    "lora.arguments.use_dora": "dora peft_use_dora",
    "lora.arguments.use_rslora": "rslora peft_use_rslora",
    "sft.loss": "dft use_dft_loss enable_dft_loss",
    "rl.num_samples": "num_generations group_size",
    "rl.max_new_tokens": "max_completion_length",
    "rl.kl_coefficient": "kl_coef",
    "train.epochs": "num_epochs",
    "train.max_steps": "steps",
    "train.batch_size": "bs micro_batch_size",
    "train.accumulation_steps": "grad_accum",
    "train.learning_rate": "lr",
    "train.schedule": "scheduler lr_scheduler",
    "train.weight_decay": "wd",
    "train.max_grad_norm": "clip grad_clip gradient_clipping",
    "train.mixed_precision": "precision",
    "train.early_stopping": "patience early_stopping_patience early_stopping_steps early_stop_interval",
    "train.arguments": "args training_args",
    "train.arguments.warmup_steps": "warmup_ratio",
    "train.arguments.adam_beta1": "beta1",
    "train.arguments.adam_beta2": "beta2",
    "train.arguments.adam_beta1 and adam_beta2": "betas",
    "train.arguments.adam_epsilon": "eps epsilon",
    "train.arguments.neftune_noise_alpha": "neftune",
}
_MEANINGS = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()} | TRAIN_KEYS | LORA_KEYS
_ALIKE = 0.75


def intended_key(key: str, keys: Sequence[str]) -> str | None:
    """Only the last names are compared, or every key of the same section would look alike."""
    section, _, name = re.sub(r"[-\s]+", "_", key).rpartition(".")
    siblings = [known for known in keys if known.rpartition(".")[0] == section]
    ordered = [*siblings, *keys]
    if same := [known for known in ordered if _last(known) == name]:
        # Among several, `datas.revision` is nearest to `data.revision`.
        return max(same, key=lambda known: SequenceMatcher(None, key, known).ratio())
    if name in _MEANINGS:
        return _MEANINGS[name]
    if passed_on := _library_argument(name):
        return passed_on
    named = {_last(known): known for known in reversed(ordered)}
    named |= {known.replace(".", "_"): known for known in keys}
    if near := nearest(name, [_last(known) for known in siblings]) or nearest(name, [*named, *_MEANINGS]):
        return named.get(near) or _MEANINGS[near]
    return next((known for known in siblings if set(name.split("_")) <= set(_last(known).split("_"))), None)


def nearest(name: str, names: Collection[str]) -> str | None:
    ratios = {other: SequenceMatcher(None, name[:100], other).ratio() for other in names}
    return max((other for other in ratios if ratios[other] >= _ALIKE), key=ratios.__getitem__, default=None)


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _library_argument(name: str) -> str | None:
    """By the usual beginnings of their names. Importing the libraries would make a mistake cost seconds."""
    if re.match(
        r"adam_|hub_|lr_scheduler_|neftune_|optim(_|$)|push_to_hub|run_name|tf32$|\w+_(best_model|strategy$)", name
    ):
        return f"train.arguments.{name}"
    if re.match(r"use_(dora|rslora)$|\w+_pattern$|bias$|exclude_modules$|init_lora_weights$|layers_to_", name):
        return f"lora.arguments.{name}"
    return None
