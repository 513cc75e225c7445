"""A recipe's `TrainingArguments`, and the checks of them that need neither the model nor the other ranks."""

import os
from collections.abc import Iterator
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import PreTrainedConfig, TrainingArguments, get_scheduler
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from seqshard.errors import RecipeError, first_line, listed
from seqshard.parallel.mesh import Mesh
from seqshard.recipe.lora_settings import check_lora_arguments, lora_config
from seqshard.recipe.schema import Recipe, train_arguments
from seqshard.trainer.optimizers.names import check_optimizer
from seqshard.trainer.sharding.select import launcher_shards_weights, launcher_uses

_OPTIMIZERS = {"adamw": "adamw_torch_fused", "muon": "adamw_torch_fused"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant_with_warmup"}
_TRACKER_PACKAGES = {"azure_ml": "azureml-core", "flyte": "flytekit", "kubeflow": "kubeflow"}
"""Where the name is not the tracker's."""
_LOWER_IS_BETTER = ("loss", "perplexity", "kl")
# For the first, transformers wants saves and evaluations to coincide, but each new best step is saved here.
_APPLIED_HERE = ("load_best_model_at_end", "push_to_hub")
_BY_METRIC = ("reduce_lr_on_plateau", "greedy")


class _Unplaced(TrainingArguments):
    """Constructing the stock class would choose a device, and join the other ranks."""

    device = torch.device("cpu")


def check_arguments(recipe: Recipe, ranks: int = 1) -> None:
    """Lets the libraries judge what is passed on to them."""
    if mistakes := [*_tracker_mistakes(recipe), *_train_mistakes(recipe, ranks), *_lora_mistakes(recipe)]:
        raise RecipeError(listed(mistakes, "The recipe"))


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
    arguments = TrainingArguments(
        use_cpu=mesh.device.type == "cpu",
        # Trainer writes this into the config that it saves. No training forward builds a cache.
        use_cache=getattr(config, "use_cache", True),
        **_keywords(recipe),
    )
    arguments.load_best_model_at_end = train_arguments(recipe).get("load_best_model_at_end", bool(train.early_stopping))
    # A single rank uses one GPU, however many it sees.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _keywords(recipe: Recipe) -> dict[str, Any]:
    train, given = recipe.train, train_arguments(recipe)
    known = {field.name for field in fields(TrainingArguments)}
    checkpointing = "activation_checkpointing" if "activation_checkpointing" in known else "gradient_checkpointing"
    keywords = {
        "output_dir": str(recipe.output_dir),
        "num_train_epochs": train.epochs,
        "max_steps": train.max_steps or -1,
        "per_device_train_batch_size": train.batch_size,
        "per_device_eval_batch_size": train.batch_size,
        "gradient_accumulation_steps": train.accumulation_steps,
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": _SCHEDULES[train.schedule],
        "warmup_steps": train.warmup_steps,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "logging_steps": train.logging_steps,
        "report_to": train.report_to or "none",
        "logging_nan_inf_filter": False,  # it would wait for each batch's loss
        "eval_strategy": "steps" if train.eval_steps else "no",
        "eval_steps": train.eval_steps,
        "eval_on_start": recipe.data.has_held_out,
        "save_strategy": "steps" if train.save_steps or train.minutes_between_saves else "no",
        "save_steps": train.save_steps,
        "save_total_limit": train.keep_checkpoints,
        "seed": train.seed,
        "remove_unused_columns": False,
        "dataloader_num_workers": recipe.data.workers,
        "ddp_find_unused_parameters": False,
        "use_liger_kernel": recipe.model.liger_layers,
        "torch_compile": recipe.model.compile_layers,
        "tf32": False if recipe.model.compile_layers else None,  # torch_compile would turn it on
        checkpointing: recipe.model.activation_checkpointing,
    }
    if train.early_stopping or _comparing(given):
        metric = given.get("metric_for_best_model", _default_metric(recipe))
        keywords |= {"metric_for_best_model": metric, "greater_is_better": not metric.endswith(_LOWER_IS_BETTER)}
    keywords |= {name: value for name, value in given.items() if name not in _APPLIED_HERE}
    if keywords["lr_scheduler_type"] in _BY_METRIC:  # they would take any metric for a loss
        mode = "max" if keywords["greater_is_better"] else "min"
        keywords["lr_scheduler_kwargs"] = {"mode": mode, **given.get("lr_scheduler_kwargs", {})}
    return keywords | {"optim": _OPTIMIZERS.get(train.optimizer_name, train.optimizer_name)}


def _default_metric(recipe: Recipe) -> str:
    if recipe.sft.loss == "dft":  # that loss also falls as the targets become unlikely
        return "token_accuracy"
    return "reward" if recipe.is_rewarded else "loss"


def _comparing(given: dict[str, Any]) -> str | None:
    """An argument for which evaluations are compared with each other."""
    if given.get("lr_scheduler_type") in _BY_METRIC:
        return "lr_scheduler_type"
    if given.get("save_strategy") == "best":
        return "save_strategy"
    return next((name for name in ("load_best_model_at_end", "metric_for_best_model") if given.get(name)), None)


def _tracker_mistakes(recipe: Recipe) -> Iterator[str]:
    if not (names := recipe.train.report_to):
        return
    for name in sorted(set(names) - {"none", *get_available_reporting_integrations()}):
        if name in INTEGRATION_TO_CALLBACK:
            package = _TRACKER_PACKAGES.get(name, name)
            yield f"train.report_to has {name}, which is not installed. Run `pip install {package}`."
        elif near := get_close_matches(name.lower(), INTEGRATION_TO_CALLBACK, 1):
            yield f"train.report_to has {name}, which transformers does not know. Did you mean {near[0]}?"
        else:
            known = ", ".join(sorted(INTEGRATION_TO_CALLBACK))
            yield f"train.report_to has {name}, which transformers does not know. Choose from: {known}."
    if "none" in names and len(names) > 1:
        yield "train.report_to has none beside a tracker. Remove one of them."


def _train_mistakes(recipe: Recipe, ranks: int) -> Iterator[str]:
    given = train_arguments(recipe)
    if not isinstance(given.get("lr_scheduler_kwargs", {}), dict):
        yield "train.arguments.lr_scheduler_kwargs should have keys under it, such as min_lr."
        return
    keywords = _keywords(recipe)
    if mistakes := [*_clashes(recipe, given), *_evaluation_mistakes(recipe, given, keywords)]:
        yield from mistakes
        return
    try:
        with patch_environment(ACCELERATE_USE_DEEPSPEED="false", ACCELERATE_USE_FSDP="false"):
            args = _Unplaced(use_cpu=True, **keywords)
    except (OSError, TypeError, ValueError) as error:
        yield f"transformers refuses train.arguments ({first_line(error)}). Change them."
        return
    yield from _schedule_mistakes(args)
    is_fsdp = recipe.sharding in ("fsdp2", "hsdp") or launcher_uses("FSDP")
    is_zero = str(recipe.sharding).startswith("zero") or launcher_uses("DEEPSPEED")
    try:
        check_optimizer(recipe.train.optimizer_name, args, ranks=ranks, pp=recipe.pp, is_fsdp=is_fsdp, is_zero=is_zero)
    except ValueError as error:
        yield str(error)


def _clashes(recipe: Recipe, given: dict[str, Any]) -> Iterator[str]:
    """Arguments that say more than a key can, and so may stand in its place, and those that depend on a key."""
    train, model = recipe.train, recipe.model
    keys = {"optim": "optimizer", "lr_scheduler_type": "schedule", "warmup_steps": "warmup_steps"}
    keys |= {"eval_strategy": "eval_steps", "save_strategy": "save_steps", "logging_strategy": "logging_steps"}
    for name, key in keys.items():
        is_set = key in train.model_fields_set and getattr(train, key) is not None
        if is_set and given.get(name, "steps") != "steps":
            yield f"train.arguments.{name} clashes with train.{key}. Remove one, as with train.{key}=null."
    if given.get("warmup_steps", 0) >= 1:
        yield "train.arguments.warmup_steps is for a share of all steps, below 1. For a count, set train.warmup_steps."
    needs = {
        "checkpointing_kwargs": ("model.activation_checkpointing", model.activation_checkpointing),
        "torch_compile_": ("model.compile_layers", model.compile_layers),
        "liger_kernel_": ("model.liger_layers", model.liger_layers),
        "persistent_workers": ("data.workers", recipe.data.workers),
        "multiprocessing_context": ("data.workers", recipe.data.workers),
        "project": ("train.report_to", train.report_to),
        "trackio_": ("train.report_to", train.report_to),
        "hub_": ("train.arguments.push_to_hub", given.get("push_to_hub")),
    }
    for part, (key, is_on) in needs.items():
        for name in (name for name in given if part in name and not is_on):
            yield f"train.arguments.{name} has no effect without {key}. Set that, or remove it."
    if given.get("hub_strategy", "end") != "end":
        yield (
            "train.arguments.hub_strategy would put an unfinished model into output_dir, and the run could not "
            "resume. Remove it, and the model is pushed at the end."
        )
    if given.get("push_to_hub") and model.changes_config and recipe.lora.rank and not recipe.lora.merge:
        yield (
            "train.arguments.push_to_hub would publish an adapter, which cannot carry model.rope_scaling or "
            "model.config. Set lora.merge, so that the full model is pushed too."
        )
    if launcher_shards_weights() or recipe.sharding not in (None, "ddp") or recipe.pp > 1:
        for name in given.keys() & {"ddp_broadcast_buffers", "ddp_bucket_cap_mb", "ddp_find_unused_parameters"}:
            yield f"train.arguments.{name} is for DDP, which this run does not use. Remove it."
    if given.get("neftune_noise_alpha") and recipe.method != "sft":
        yield f"train.arguments.neftune_noise_alpha is for sft, but method is {recipe.method}. Remove it."


def _evaluation_mistakes(recipe: Recipe, given: dict[str, Any], keywords: dict[str, Any]) -> Iterator[str]:
    train = recipe.train
    names = [name for name in given if "eval" in name and given[name] not in (False, "no")]
    if names and not recipe.data.has_held_out:
        yield f"train.arguments.{names[0]} has nothing to evaluate. Set data.eval or data.eval_fraction, or remove it."
    if given.get("eval_strategy") == "steps" and not train.eval_steps:
        yield "train.arguments.eval_strategy is steps, but not how many. Set train.eval_steps."
    if given.get("eval_strategy") == "epoch" and recipe.data.streaming:
        yield "with data.streaming, the length of an epoch is unknown. Set train.eval_steps in eval_strategy's place."
    if given.get("per_device_eval_batch_size") == 0:
        yield "train.arguments.per_device_eval_batch_size is 0. Set it to 1 or more."
    if "metric_for_best_model" not in keywords:
        if "greater_is_better" in given:
            yield "train.arguments.greater_is_better has no metric. Set metric_for_best_model beside it, or remove it."
        return
    if keywords["eval_strategy"] == "no":
        key = "train.early_stopping" if train.early_stopping else f"train.arguments.{_comparing(given)}"
        data = "" if recipe.data.has_held_out else ", and data.eval or data.eval_fraction"
        yield f"{key} compares evaluations during training. Set train.eval_steps{data}."


def _schedule_mistakes(args: TrainingArguments) -> Iterator[str]:
    name, options = args.lr_scheduler_type.value, args.lr_scheduler_kwargs
    if args.warmup_steps and name in ("constant", *_BY_METRIC):
        yield f"train.arguments.lr_scheduler_type is {name}, which has no warmup. Remove warmup_steps."
    if options and name in ("constant", "constant_with_warmup"):
        yield "train.arguments.lr_scheduler_kwargs has no effect on a constant rate. Set lr_scheduler_type beside it."
    if name in _BY_METRIC and (options["mode"] == "max") != args.greater_is_better:
        yield f"train.arguments.lr_scheduler_kwargs.mode is the wrong way for {args.metric_for_best_model}. Remove it."
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=args.learning_rate)
    try:
        scheduler = get_scheduler(name, optimizer, 1, 1000, options)
        for rate_at in getattr(scheduler, "lr_lambdas", ()):  # most options are first used after the warmup
            float(rate_at(999))
        for metric in (1.0, 1.0) if name in _BY_METRIC else ():
            scheduler.step(metric)
    except (ArithmeticError, AssertionError, TypeError, ValueError) as error:
        cause = first_line(error)
        yield f"transformers cannot make the {name} schedule ({cause}). Change train.arguments.lr_scheduler_kwargs."


def _lora_mistakes(recipe: Recipe) -> Iterator[str]:
    try:
        if given := check_lora_arguments(recipe):
            lora_config(target_modules=["any"], **given)
    except RecipeError as error:
        yield str(error)
