"""Which of a recipe's weights train: freezing, the LoRA adapter, and merging it."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    PreTrainedModel,
)
from transformers.integrations import deepspeed

from seqshard.errors import RecipeError, first_line
from seqshard.patches.families.base import VisionFamily, registered_family
from seqshard.patches.parallelize import freeze_unreached
from seqshard.patches.state import shadowed
from seqshard.patches.structure import head_of, is_classifier
from seqshard.recipe.architecture import head_options, load_pretrained
from seqshard.recipe.schema import Recipe
from seqshard.trainer.export.exporter import generation_config_as_is
from seqshard.trainer.export.extra_weights import add_extra_weights
from seqshard.trainer.export.source import add_source_files, source_folder


def freeze_and_adapt(model: PreTrainedModel, recipe: Recipe) -> nn.Module:
    """Freeze what the recipe does not train. With LoRA, gives the PEFT model around the rest."""
    family = registered_family(model)
    if isinstance(family, VisionFamily) and recipe.vision.freeze_tower:
        family.encoder(model).requires_grad_(False)
    freeze_unreached(model)
    if recipe.moe.freeze_experts:
        _freeze_experts(model)
    return model if recipe.lora.rank is None else _add_adapter(model, recipe)


def save_merged(auto_class: Any, recipe: Recipe, adapter: Path, target: Path, processor: Any = None) -> None:
    """On one rank's host, from the files, so that it works however the weights were sharded."""
    from peft import PeftModel

    with shadowed(deepspeed, "_hf_deepspeed_config_weak_ref", None):  # or ZeRO-3 would shard it as it loads
        model = load_pretrained(
            auto_class, recipe, dtype=getattr(torch, recipe.model.dtype), **head_options(auto_class)
        )
        ends: tuple[Any, Any] = model.get_input_embeddings(), head_of(model)
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        if ends[0].weight is ends[1].weight and ends != (model.get_input_embeddings(), head_of(model)):
            # The adapter changes the embeddings and the head apart, so they can no longer be one weight.
            ends[1].weight = nn.Parameter(ends[1].weight.detach().clone())
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        merged = adapted.merge_and_unload()
        with generation_config_as_is(merged, target):
            merged.save_pretrained(target)
        if processor is not None:
            processor.save_pretrained(target)
        if (source := source_folder(merged.config)) is not None:
            add_extra_weights(source, target, merged)
            add_source_files(source, target, processor)


def _freeze_experts(model: PreTrainedModel) -> None:
    routed = [module for name, module in model.named_modules() if name.endswith(".experts")]
    if not routed:
        raise RecipeError("moe.freeze_experts is set, but the model has no module named experts. Remove it.")
    for module in routed:
        module.requires_grad_(False)


def _add_adapter(model: PreTrainedModel, recipe: Recipe) -> nn.Module:
    """Only what would train without LoRA gets adapters, so a frozen vision encoder or frozen experts have none."""
    from peft import LoraConfig, get_peft_model

    keys, head = recipe.lora, head_of(model)
    assert keys.rank is not None
    modules = dict(model.named_modules())
    trained = [name for name, module in modules.items() if any(one.requires_grad for one in module.parameters())]
    saved = _matches(keys.modules_to_save or [], trained, "lora.modules_to_save")
    if keys.target_modules in (None, ["all-linear"]):
        is_router = registered_family(model).is_router
        linear = [name for name in trained if type(modules[name]).__name__ in ("Linear", "Conv1D")]
        excluded = tuple(f"{name}." for name in trained if name in saved or is_router(modules[name]))
        targets = [name for name in linear if modules[name] is not head and not f"{name}.".startswith(excluded)]
    else:
        targets = _matches(keys.target_modules or [], trained, "lora.target_modules")
    config = LoraConfig(
        task_type="SEQ_CLS" if is_classifier(model) else "CAUSAL_LM",
        r=keys.rank,
        lora_alpha=keys.alpha or 2 * keys.rank,
        lora_dropout=keys.dropout,
        target_modules=targets,
        modules_to_save=saved or None,
    )
    try:
        return get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"PEFT refuses the lora keys ({first_line(error)}). Name other modules.") from None


def _matches(endings: list[str], names: list[str], key: str) -> list[str]:
    """PEFT passes over a name that matches nothing, as long as another does."""
    found = {ending: [name for name in names if f".{name}".endswith(f".{ending}")] for ending in endings}
    if absent := [ending for ending, matches in found.items() if not matches]:
        known = ", ".join(sorted({last for name in names if (last := name.rpartition(".")[2]).isidentifier()}))
        raise RecipeError(f"{key} has {absent[0]}, but no trained module has that name. There are: {known}.")
    return [name for matches in found.values() for name in matches]
