"""A recipe's `train.arguments` and `lora.arguments`, read by the types of the classes that they are passed to."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches
from enum import Enum
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter, ValidationError

from seqshard.errors import shortened
from seqshard.recipe.spelling import LORA_KEYS, TRAIN_KEYS
from seqshard.trainer.fields import broken_rule, parsed

_NO_EFFECT = "It has no effect in a recipe. Remove it."
_TRAIN_REFUSALS = {
    **dict.fromkeys(
        (
            *("average_tokens_across_devices", "batch_eval_metrics", "dataloader_drop_last", "ddp_backend", "do_eval"),
            *("do_predict", "do_train", "eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"),
            *("include_for_metrics", "label_names", "length_column_name", "local_rank", "log_on_each_node"),
            *("disable_tqdm", "hub_always_push", "optim_target_modules"),
            *("prediction_loss_only", "remove_unused_columns", "train_sampling_strategy", "use_cache"),
        ),
        _NO_EFFECT,
    ),
    "accelerator_config": "The recipe's keys decide how batches are drawn and accumulated. Remove it.",
    "auto_find_batch_size": "One rank would restart alone. Remove it; seqshard plan finds what fits.",
    "dataloader_in_order": "The ranks of an SP group must read the same batches. Remove it.",
    "ddp_static_graph": "The graph changes with a batch's documents. Remove it.",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint. Remove it.",
    "hub_token": "A recipe is no place for a secret. Set HF_TOKEN, or run `hf auth login`.",
    "ignore_data_skip": "A recipe resumes at its place in the data without reading what came before. Remove it.",
    "label_smoothing_factor": "It needs logits, which seqshard never builds. Remove it.",
    "save_on_each_node": "Each rank saves its own part. Put output_dir on a file system that all machines share.",
    "save_only_model": "The run could not resume. To save disk space, lower train.keep_checkpoints.",
    "use_cpu": "The device is chosen at launch. Set ACCELERATE_USE_CPU=1.",
}
_LORA_REFUSALS = dict.fromkeys(
    ("auto_mapping", "fan_in_fan_out", "inference_mode", "peft_type", "peft_version", "task_type"),
    "It follows from the model and the method. Remove it.",
)
# Their annotations admit any text.
_CHOICES = {"lr_scheduler_type": "SchedulerType", "optim": "OptimizerNames", "save_strategy": "SaveStrategy"}
_CHOICES |= {"eval_strategy": "IntervalStrategy", "logging_strategy": "IntervalStrategy", "hub_strategy": "HubStrategy"}


def read_arguments(section: str, given: dict[str, Any] | None) -> tuple[dict[str, Any], list[str]]:
    """The good arguments, and the mistakes in the others. A library is imported only if there are any for it."""
    if not given:
        return {}, []
    if section == "lora":
        from peft import LoraConfig

        return _read("lora.arguments", given, LoraConfig, LORA_KEYS, _LORA_REFUSALS)
    from transformers import TrainingArguments

    return _read("train.arguments", given, TrainingArguments, TRAIN_KEYS, _TRAIN_REFUSALS)


def _read(
    section: str, given: dict[str, Any], owner: type, keys: Mapping[str, str], refusals: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """`keys` are the recipe's own for some of `owner`'s fields."""
    hints = get_type_hints(owner)
    kinds = {field.name: hints[field.name] for field in fields(owner) if field.init}
    for field in fields(owner):
        if kinds.get(field.name) is str and (words := field.metadata.get("choices")):
            kinds[field.name] = Literal[tuple(words)]
    arguments, mistakes = dict[str, Any](), list[str]()
    for name, value in _by_name(given).items():
        if name in keys:
            mistakes.append(f"{section}.{name} clashes with the recipe key {keys[name]}. Set that in its place.")
        elif name in refusals:
            mistakes.append(f"{section}.{name} is refused. {refusals[name]}")
        elif name not in kinds:
            near = [
                keys.get(one, f"{section}.{one}") for one in get_close_matches(name, kinds.keys() - refusals, 1, 0.7)
            ]
            hint = f"Did you mean {near[0]}?" if near else "Remove it."
            hint = f"Set {section}.warmup_steps to the ratio." if name == "warmup_ratio" else hint
            mistakes.append(f"{section}.{name} is no argument of {owner.__name__}. {hint}")
        else:
            try:
                arguments[name] = _typed(name, value, kinds[name])
            except ValueError as error:
                mistakes.append(f"{section}.{name} is {shortened(repr(value), 80)}, but {error}.")
    return arguments, mistakes


def _by_name(paths: dict[str, Any]) -> dict[str, Any]:
    """The keys within an argument may hold dots, as those of `rank_pattern` do. One that is null is unset."""
    arguments: dict[str, Any] = {}
    for path, value in paths.items():
        name, dot, inner = path.partition(".")
        if value is None or value == "":
            continue
        if dot:
            earlier = parsed(arguments.get(name))
            value = {**(earlier if isinstance(earlier, dict) else {}), inner: value}
        arguments[name] = value
    return arguments


def _typed(name: str, given: Any, kind: Any) -> Any:
    """A recipe's numbers are text, and so is all that the command line gives."""
    if isinstance(number := parsed(given), int | float) and number < 0 and kind not in (str, str | None):
        raise ValueError("should not be negative")
    if name in _CHOICES:
        return _chosen(name, given)
    kind = bool | str if name == "init_lora_weights" else kind  # its annotation has a pattern among the words
    adapter, rules = TypeAdapter(kind), list[str]()
    for value in _readings(name, given):
        try:
            # Only lax validation makes a dataclass of a mapping, but it would also take true for 1.
            return adapter.validate_python(value, strict=not isinstance(value, dict))
        except ValidationError as error:
            rules = rules or list(dict.fromkeys(map(broken_rule, error.errors())))
    raise ValueError(" or ".join([rules[0], *(rule.removeprefix("should be ") for rule in rules[1:])]))


def _readings(name: str, given: Any) -> Iterator[Any]:
    """The first that has the argument's type counts: `007` is a number of steps, or a run's name."""
    value = parsed(given)
    if name == "optim_args" and isinstance(value, dict):
        yield ",".join(f"{key}={one}" for key, one in value.items())
    yield value
    if isinstance(value, list):
        yield [str(one) for one in value]
    elif not isinstance(value, dict):
        yield from (given, [value], [given])


def _chosen(name: str, given: Any) -> str:
    from transformers import training_args

    members: type[Enum] = getattr(training_args, _CHOICES[name])
    choices = [member.value for member in members] + ["adamw", "muon"] * (name == "optim")
    if (word := "no" if given is False else str(given).strip().lower()) in choices:
        return word
    near = get_close_matches(word, choices, 4) if name == "optim" else []
    raise ValueError(
        f"should be one of {', '.join(near)} or the like" if near else f"should be one of {', '.join(choices)}"
    )
