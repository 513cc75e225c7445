"""Which of a recipe's weights train: freezing, and the LoRA adapter."""

import re
import warnings
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations import deepspeed

from seqshard.errors import RecipeError, first_line
from seqshard.patches.families.base import VisionFamily, registered_family
from seqshard.patches.parallelize import freeze_unreached
from seqshard.patches.structure import freeze, is_packed, layers_with_tied_weights, module_trains
from seqshard.pretrained import import_bitsandbytes
from seqshard.recipe.architecture import encoders_of
from seqshard.recipe.lora_targets import check_patterns_match, check_same_modules, keep_full_names, new_config
from seqshard.recipe.saved_adapter import SavedAdapter
from seqshard.recipe.schema import Recipe
from seqshard.recipe.vocabulary import (
    check_rows_are_kept,
    save_only_trained_rows,
    token_layers,
    writable,
)
from seqshard.trainer.output.model_files import cached_commit

# What PEFT puts into the name of a weight: around one that it wraps or copies, and after the module that it adapts.
_WRAPPING = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.default)(?=\.)")
_ADAPTING = re.compile(r"\.(lora_|trainable_tokens_).*")


def freeze_and_adapt(
    model: PreTrainedModel, recipe: Recipe, with_weights: bool = True, kinds: Collection[str] | None = None
) -> nn.Module:
    """Freeze what the recipe does not train. With LoRA, gives the PEFT model around the rest.

    Without `with_weights`, an adapter that `model.name` names is built, but not read. `kinds` are the media that the
    run trains on, by default all.
    """
    freeze_encoders(model, () if recipe.vision.freeze_tower else kinds)
    freeze_unreached(model)
    if recipe.moe.freeze_experts:
        _freeze_experts(model)
    for pattern in recipe.model.freeze or ():
        _freeze_matches(model, pattern)
    if recipe.model.special_tokens and not all(one.weight.requires_grad for one in token_layers(model).values()):
        raise RecipeError("model.freeze has the embeddings or the head, where model.special_tokens train. Remove one.")
    adapted = model if recipe.lora.rank is None or not module_trains(model) else _adapt(model, recipe, with_weights)
    if not any(weight.requires_grad for weight in adapted.parameters()):
        raise RecipeError("model.freeze leaves no weight to train. Remove a pattern, or narrow it.")
    return adapted


def freeze_encoders(model: PreTrainedModel, kinds: Collection[str] | None) -> None:
    """All but those of these kinds. Images and video may have an encoder each, over the same modules."""
    family = registered_family(model)
    if kinds is None or not isinstance(family, VisionFamily):
        return
    encoders = [encoder for own, encoder in encoders_of(model.config).items() if not set(own).isdisjoint(kinds)]
    for module in set(family.encoder_modules(model)).difference(*(one.modules(model) for one in encoders)):
        freeze(module)
    for weight in () if encoders else family.encoder_weights(model):  # such as the embedding of an image's newline
        weight.requires_grad_(False)


def _freeze_experts(model: PreTrainedModel) -> None:
    routed = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not routed:
        raise RecipeError("moe.freeze_experts is set, but the model has no module named experts. Remove it.")
    for module in routed:
        freeze(module)


def _freeze_matches(model: PreTrainedModel, pattern: str) -> None:
    """As with the lora keys, the end of a name is enough."""
    named = [*model.named_modules(), *model.named_parameters(remove_duplicate=False)]
    found = {name: one for name, one in named if fnmatchcase(f".{name}", f"*.{pattern}")}
    if not any(isinstance(one, nn.Parameter) or list(one.parameters()) for one in found.values()):
        names = [name for name, _ in model.named_parameters()]
        raise RecipeError(
            f"model.freeze has {pattern}, which matches no weight and no module with weights. Their names are like "
            f"{names[0]} and {names[len(names) // 2]}."
        )
    for name, one in found.items():
        if isinstance(one, nn.Module):
            freeze(one)
        elif name.endswith(".weight") and is_packed(layer := model.get_submodule(name.rpartition(".")[0])):
            freeze(layer)
        else:
            one.requires_grad_(False)


def _adapt(model: PreTrainedModel, recipe: Recipe, with_weights: bool) -> nn.Module:
    """Only what would train without LoRA trains with it. A saved adapter keeps its other parts as they are."""
    from peft import get_peft_model

    import_bitsandbytes()
    frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    frozen |= {name for name, module in model.named_modules() if not module_trains(module)}
    names = [name for name, _ in model.named_modules()]
    if (saved := recipe.adapter) is None:
        config = new_config(model, recipe)
    else:
        config = saved.config()
        config.inference_mode, config.base_model_name_or_path = False, None
        config.task_type = config.task_type or "CAUSAL_LM"
        if config.init_lora_weights == "orthogonal":  # the saved weights replace it, and it fails on packed layers
            config.init_lora_weights = True
        if "dropout" in recipe.lora.model_fields_set and (recipe.lora.dropout or recipe.data_method == "sft"):
            config.lora_dropout = recipe.lora.dropout
    config.revision = recipe.model.revision and cached_commit(recipe.model.name, recipe.model.revision)
    if config.init_lora_weights == "orthogonal" and any(map(is_packed, model.modules())):
        raise RecipeError("PEFT cannot start an orthogonal adapter on quantised layers. Remove init_lora_weights.")
    ends, tied = token_layers(model), layers_with_tied_weights(registered_family(model).decoder(model))
    if config.trainable_token_indices and deepspeed.is_deepspeed_zero3_enabled():
        raise RecipeError(
            "With LoRA, single tokens train by PEFT's trainable_token_indices, which reads the embeddings outside "
            "their forward, where ZeRO-3 has only a shard. Set sharding to fsdp2, or name the embeddings and the head "
            "in lora.modules_to_save."
        )
    try:
        adapted = get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        if saved is not None:
            raise RecipeError(_misfit(saved, recipe, first_line(error))) from None
        raise RecipeError(f"PEFT refuses the lora keys ({first_line(error)}). Name other modules.") from None
    if saved is None:
        check_patterns_match(adapted, config)
    else:
        check_same_modules(adapted, names, recipe)
        if with_weights:
            _load_adapter(adapted, saved, recipe, ends)
    for name in adapted.targeted_module_names if recipe.lora.merge else ():
        base = model.get_submodule(name).get_base_layer()
        if config.lora_bias and getattr(base, "bias", None) is None:
            raise RecipeError("The adapter has lora_bias, and a layer has no bias to merge it into. Remove lora.merge.")
        if base in tied:
            raise RecipeError(
                f"{name} shares its weight with other layers, so a merge would add each one's adapter to all of them. "
                "Remove lora.merge, or leave that module out of lora.target_modules."
            )
    keep_full_names(adapted)
    save_only_trained_rows(adapted, recipe)
    for name, weight in model.named_parameters():
        if _ADAPTING.sub("", _WRAPPING.sub("", name)) in frozen:
            weight.requires_grad_(False)
    return adapted


def _load_adapter(adapted: Any, saved: SavedAdapter, recipe: Recipe, ends: dict[str, nn.Module]) -> None:
    """PEFT only warns of a weight that is missing, and leaves it new. `ends` are the base's, which it may replace."""
    from peft import set_peft_model_state_dict

    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    written = {*trained.values(), *(weight for end in ends.values() for weight in end.parameters())}
    state = saved.state()
    try:
        with writable([weight for weight in adapted.parameters() if weight in written]), warnings.catch_warnings():
            # Of the layers that this rank does not hold.
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            check_rows_are_kept(adapted, state, recipe)
            report = set_peft_model_state_dict(adapted, state)
    except KeyError as error:
        raise RecipeError(_misfit(saved, recipe, f"it lacks {error.args[0]}")) from None
    except RuntimeError as error:
        if (mismatch := re.search(r"size mismatch for (\S+):", str(error))) is None:
            raise
        raise RecipeError(_misfit(saved, recipe, f"its {mismatch[1]} has another shape")) from None
    missing = [name for name in report.missing_keys if name in trained and "default" in name.split(".")]
    # After a resize, PEFT saves what it trains of the embeddings and the head twice, once under a name that it ignores.
    twice = tuple(f"base_model.model.{end}.{part}" for end in ends for part in ("token_adapter.", "modules_to_save."))
    unexpected = [name for name in report.unexpected_keys if not name.startswith(twice)]
    if missing or unexpected:
        cause = f"it lacks {missing[0]}" if missing else f"the model has no place for {unexpected[0]}"
        raise RecipeError(_misfit(saved, recipe, cause))


def _misfit(saved: SavedAdapter, recipe: Recipe, cause: str) -> str:
    return (
        f"The adapter {saved.name} does not fit {recipe.model.name} ({cause}). Correct base_model_name_or_path in its "
        "adapter_config.json, or merge it into the model that it was trained on and name the result."
    )
