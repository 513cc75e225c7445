"""Which of a recipe's weights train: freezing, the LoRA adapter, and merging it."""

import re
import warnings
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.integrations import deepspeed
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from seqshard.errors import RecipeError, first_line
from seqshard.patches.families.base import VisionFamily, registered_family
from seqshard.patches.parallelize import freeze_unreached
from seqshard.patches.state import shadowed
from seqshard.patches.structure import freeze, head_of, is_linear, is_packed, layers_with_tied_weights, module_trains
from seqshard.pretrained import import_bitsandbytes
from seqshard.recipe.architecture import encoders_of, head_options, load_pretrained
from seqshard.recipe.lora_targets import check_patterns_match, check_same_modules, keep_full_names, new_config
from seqshard.recipe.quantization import load_dequantized
from seqshard.recipe.saved_adapter import SavedAdapter
from seqshard.recipe.schema import Recipe
from seqshard.recipe.sharding import keeps_source_dtypes
from seqshard.recipe.vocabulary import (
    check_rows_are_kept,
    fit_vocabulary,
    save_only_trained_rows,
    token_layers,
    writable,
)
from seqshard.trainer.export.dtypes import round_stochastically, source_dtypes, write_dtype, write_in_dtypes
from seqshard.trainer.export.exporter import generation_config_as_is
from seqshard.trainer.export.extra_weights import add_extra_weights
from seqshard.trainer.export.source import add_source_files, source_folder
from seqshard.trainer.export.weight_files import write_weights
from seqshard.trainer.output.model_files import cached_commit
from seqshard.trainer.sharding.collect import Weights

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


def save_merged(auto_class: Any, recipe: Recipe, adapter: Path, target: Path, processor: Any = None) -> None:
    """On one rank's host, from the files, so that it works however the weights were sharded."""
    from peft import PeftModel

    with shadowed(deepspeed, "_hf_deepspeed_config_weak_ref", None):  # or ZeRO-3 would shard it as it loads
        dtype = getattr(torch, recipe.model.dtype)
        load = partial(load_pretrained, auto_class, recipe, dtype=dtype, **head_options(auto_class))
        model = load_dequantized(load, recipe, load_pretrained(AutoConfig, recipe))
        fit_vocabulary(model, recipe)
        ends: tuple[Any, Any] = model.get_input_embeddings(), head_of(model)
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        _load_by_saved_names(adapted, adapter)
        shares_tokens = getattr(getattr(head_of(model), "token_adapter", None), "tied_adapter", None) is not None
        is_adapted = ends != (model.get_input_embeddings(), head_of(model))
        if was_tied := ends[0].weight is ends[1].weight and is_adapted and not shares_tokens:
            # The adapter changes the embeddings and the head apart, so they can no longer be one weight.
            ends[1].weight = nn.Parameter(ends[1].weight.detach().clone())
        merged = _merge(adapted)
        if was_tied:  # PEFT's ensure_weight_tying joins them again
            for config in (merged.config, merged.config.get_text_config()):
                config.tie_word_embeddings = head_of(merged).weight is merged.get_input_embeddings().weight
        weights, source = Weights.of(merged.state_dict(keep_vars=True)), source_folder(merged.config)
        dtypes = source_dtypes(merged, source) if source and keeps_source_dtypes(recipe) else None
        with generation_config_as_is(merged, target):
            merged.save_pretrained(target, state_dict={})
        saved_dtype = write_in_dtypes(partial(write_weights, model=merged, folder=target), weights, dtypes)
        write_dtype(target, saved_dtype)
        if processor is not None:
            processor.save_pretrained(target)
        if source is not None:
            add_extra_weights(source, target, merged)
            add_source_files(source, target, processor)


def _load_by_saved_names(adapted: nn.Module, folder: Path) -> None:
    """PEFT renames an adapter's weights as it would a checkpoint's, and so loses Mistral Large 4's shared experts'."""
    saved = load_file(folder / ADAPTER_SAFE_WEIGHTS_NAME)
    for name, weight in adapted.named_parameters():
        if ".lora_" in name and (values := saved.get(name.replace(".default", ""))) is not None:
            weight.data.copy_(values)


def _merge(adapted: Any) -> Any:
    """PEFT would add to 16-bit weights, and lose all of an update that is below their spacing."""
    from peft.tuners.lora import LoraLayer

    for name, layer in adapted.named_modules():
        base = layer.get_base_layer() if isinstance(layer, LoraLayer) else None
        if base is not None and is_linear(base) and (dtype := base.weight.dtype).itemsize < 4:
            base.weight.data = base.weight.data.float()
            layer.merge()
            base.weight.data = round_stochastically(base.weight.data, dtype, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Already following|All) adapters")  # that those are merged
        return adapted.merge_and_unload()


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
        if "dropout" in recipe.lora.model_fields_set and (recipe.lora.dropout or recipe.method == "sft"):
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
