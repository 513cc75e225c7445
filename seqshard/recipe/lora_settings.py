"""Which settings of PEFT's `LoraConfig` a recipe can train exactly, and save so that they load on the base model."""

import re
from dataclasses import fields
from typing import Any

from seqshard.errors import RecipeError, first_line
from seqshard.recipe.schema import Recipe, lora_arguments

_SUPPORTED = {
    *("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "task_type"),
    *("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "bias", "lora_bias", "init_lora_weights"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("trainable_token_indices", "ensure_weight_tying"),
}
# PEFT fills these in, or reads them only beside another setting, which is then the one to refuse.
_INCIDENTAL = {
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size", "eva_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")
_REWRITING_STARTS = ("pissa", "olora", "loftq", "corda", "lora_ga", "astra")
_UNKNOWN = "which seqshard does not know to be exact on a part of a sequence and on sharded weights"


def check_lora_arguments(recipe: Recipe) -> dict[str, Any]:
    """Gives `lora.arguments`, typed. This needs no model."""
    arguments = lora_arguments(recipe)
    if (start := arguments.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise RecipeError(f"lora.arguments has {_start_fault(start)}. Choose true, gaussian or orthogonal.")
    if others := sorted(arguments.keys() - _SUPPORTED):
        cause = "which PEFT sets or passes over here" if others[0] in _INCIDENTAL else _UNKNOWN
        raise RecipeError(f"lora.arguments has {others[0]}, {cause}. Remove it.")
    patterns = [*arguments.get("rank_pattern", ()), *arguments.get("alpha_pattern", ())]
    for pattern in [*patterns, *(one for one in [arguments.get("exclude_modules")] if isinstance(one, str))]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise RecipeError(f"lora.arguments has {pattern}, which is no regular expression ({error}).") from None
    for key in ("rank_pattern", "alpha_pattern"):
        kinds = (int,) if key == "rank_pattern" else (int, float)
        if bad := [one for one in arguments.get(key, {}).values() if type(one) not in kinds or one <= 0]:
            raise RecipeError(f"lora.arguments.{key} has {bad[0]}. Give each pattern a number above 0.")
    if "trainable_token_indices" in arguments and recipe.model.special_tokens:
        raise RecipeError(
            "model.special_tokens sets lora.arguments.trainable_token_indices. Remove that, and list its tokens too."
        )
    return arguments


def unsupported_setting(config: Any) -> str | None:
    """Of a saved adapter's `LoraConfig`, with the cause. How it began matters only if that changed the base."""
    if str(config.init_lora_weights).startswith(_REWRITING_STARTS):
        return _start_fault(config.init_lora_weights)
    others = (field.name for field in fields(config) if field.name not in _SUPPORTED | _INCIDENTAL)
    return next((f"{name}, {_UNKNOWN}" for name in others if getattr(config, name)), None)


def lora_config(**settings: Any) -> Any:
    from peft import LoraConfig

    try:
        return LoraConfig(**settings)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"PEFT refuses the lora keys ({first_line(error)}). Change them.") from None


def _start_fault(start: Any) -> str:
    if str(start).startswith(_REWRITING_STARTS):
        return f"init_lora_weights={start}, which rewrites the base weights, so the adapter does not fit the saved ones"
    return f"init_lora_weights={start}, which starts from data or weights that a rank may not have"
