"""`model.quantization`, and checkpoints that ship quantised: which weights stay packed, and how they are loaded.

Only the functions that touch weights need bitsandbytes.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from seqshard.errors import RecipeError
from seqshard.notices import say_once
from seqshard.parallel.mesh import training_accelerator
from seqshard.patches.families.base import registered_family
from seqshard.patches.lazy_loading import load_lazily
from seqshard.patches.lazy_weights import read_weights
from seqshard.patches.structure import (
    can_be_packed,
    is_classifier,
    is_packed,
    is_saved_classifier,
    layers_with_tied_weights,
)
from seqshard.pretrained import import_bitsandbytes
from seqshard.recipe.schema import Recipe, lora_arguments

Load = Callable[..., PreTrainedModel]
"""A `from_pretrained` that has its name and its dtype."""

_BITSANDBYTES = ("nf4", "fp4", "int8")
_DEQUANTIZED = {"fp8": FineGrainedFP8Config, "mxfp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
_HOST = torch.device("cpu")
_BLOCK, _SCALES_BLOCK = 64, 256


class PackedBytes(NamedTuple):
    weight: int
    scales: int


def shipped_format(config: PreTrainedConfig) -> str | None:
    """One of bitsandbytes' types, or else transformers' name for the method."""
    if not (settings := _shipped_settings(config)):
        return None
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    method = settings.get("quant_method", "an unnamed format")
    return "int8" if settings.get("load_in_8bit") else str(getattr(method, "value", method)).lower()


def ships_packed(config: PreTrainedConfig) -> bool:
    return shipped_format(config) in _BITSANDBYTES


def needs_bitsandbytes(recipe: Recipe | None, config: PreTrainedConfig) -> bool:
    return ships_packed(config) or packed_format(recipe, config) is not None


def packed_format(recipe: Recipe | None, config: PreTrainedConfig, *, frozen: bool = False) -> str | None:
    """The type in which the run holds this model's linear layers. `frozen` is for a reward model or teacher."""
    if recipe is None:
        return None
    if (shipped := shipped_format(config)) in _BITSANDBYTES:
        return shipped if frozen or recipe.lora.rank is not None else None
    return recipe.model.quantization


def packed_bytes(model: PreTrainedModel, recipe: Recipe, *, frozen: bool = False) -> dict[str, PackedBytes]:
    """By the names of the layers that the run packs. `model` is a plain one, which may be on the meta device."""
    if (kind := packed_format(recipe, model.config, frozen=frozen)) is None:
        return {}
    is_nested = _shipped_settings(model.config).get("bnb_4bit_use_double_quant", True)
    sizes = {}
    for name in _packed_names(model, recipe, frozen):
        layer: Any = model.get_submodule(name)
        count, blocks = layer.weight.numel(), -(-layer.weight.numel() // _BLOCK)
        if kind == "int8":
            sizes[name] = PackedBytes(count, 4 * getattr(layer, "nf", len(layer.weight)))
        else:
            scales = blocks + 4 * -(-blocks // _SCALES_BLOCK) if is_nested else 4 * blocks
            sizes[name] = PackedBytes(-(-count // 2), scales)
    return sizes


def unread_format(config: PreTrainedConfig) -> str | None:
    """Why the checkpoint cannot be loaded, if so."""
    if (shipped := shipped_format(config)) in (None, *_BITSANDBYTES, *_DEQUANTIZED):
        return None
    return f"quantised with {shipped}, and seqshard reads only bitsandbytes, FP8 and MXFP4 checkpoints"


def check_quantization(
    recipe: Recipe, config: PreTrainedConfig, reward_model: str | None = None, sharding: str | None = None
) -> None:
    """`sharding` is what the launcher has chosen, where the recipe may not say."""
    subject = f"{recipe.frozen_key} {reward_model!r}" if reward_model else f"model.name {recipe.model.name!r}"
    if unread := unread_format(config):
        raise RecipeError(
            f"{subject} is {unread}. Name the model that it was made from. With LoRA, model.quantization: nf4 holds "
            "that in 4 bits."
        )
    shipped, asked, sharding = shipped_format(config), recipe.model.quantization, sharding or recipe.sharding
    if shipped is None and asked is None:
        return
    if asked and shipped in _BITSANDBYTES and asked != shipped and reward_model is None:
        raise RecipeError(
            f"model.quantization is {asked}, but {subject} is already in {shipped}, and would be rounded twice. "
            "Remove the key, or name the model that it was made from."
        )
    cause = f"{subject} is quantised" if shipped else f"model.quantization is {asked}"
    if sharding == "zero3":
        raise RecipeError(
            f"{cause}, and transformers does not shard a quantised model for ZeRO-3 as it loads. Set sharding to fsdp2."
        )
    if recipe.pp > 1 and (asked or shipped in _BITSANDBYTES):
        raise RecipeError(
            f"{cause}, but a pipeline stage loads the other stages' layers without values, and bitsandbytes' layers "
            "need theirs. Set pp to 1, and sharding to fsdp2."
        )
    has_dora = _lora_settings(recipe).get("use_dora")
    if has_dora and sharding in ("fsdp2", "hsdp") and reward_model is None and packed_format(recipe, config):
        raise RecipeError(
            f"{cause}, and DoRA needs the norms of the weights, which under FSDP2 only rank 0 loads. "
            "Set sharding to ddp, or remove use_dora."
        )


def check_bitsandbytes(recipe: Recipe | None, config: PreTrainedConfig) -> None:
    if not needs_bitsandbytes(recipe, config):
        return
    is_shipped = ships_packed(config)
    import_bitsandbytes()
    if find_spec("bitsandbytes") is None:
        cause = f"{config.name_or_path!r} is a bitsandbytes checkpoint" if is_shipped else "model.quantization is set"
        raise RecipeError(f"{cause}, but bitsandbytes is not installed. Run: pip install 'seqshard[bitsandbytes]'")


def check_scales_used(model: PreTrainedModel, unused_keys: Collection[str], name: str) -> None:
    """transformers takes an FP8 weight whose scale has an unknown name for an unscaled one."""
    weights = dict(model.named_parameters())
    for key in sorted(unused_keys):
        if ".weight_scale" in key and f"{key.partition('.weight_scale')[0]}.weight" in weights:
            raise RecipeError(
                f"{name} keeps its scales under names that transformers does not read, such as {key}, so its weights "
                "would be wrong. Name the model that it was made from."
            )


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    """In place."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def load_plain(load: Load, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """An FP8 or MXFP4 checkpoint is dequantised as it is read. Any other comes as it was saved."""
    if (settings := _DEQUANTIZED.get(shipped_format(config) or "")) is None:
        return load(**options)
    from seqshard.recipe.fp8 import partial_blocks

    with partial_blocks(_shipped_settings(config).get("weight_block_size")):
        model = load(quantization_config=settings(dequantize=True), **options)
    _mark_plain(model)
    for weight in model.parameters():  # transformers 5.17 leaves MXFP4 experts in bf16, which holds them exactly
        if weight.dtype == torch.bfloat16:
            weight.data = weight.data.to(model.get_input_embeddings().weight.dtype)
    return model


def load_packed(
    load: Load,
    skeleton: PreTrainedModel,
    recipe: Recipe | None,
    *,
    device: torch.device,
    compute_dtype: torch.dtype,
    on_host: bool = False,
    lazily: bool = False,
    frozen: bool = False,
) -> PreTrainedModel:
    """With the layers packed that the run holds so, and all others plain. `skeleton` is the plain meta model.

    A weight is quantised on `device` even for a model `on_host`: that is faster, and every launcher rounds alike.
    `lazily` leaves the plain weights in their files, unless the checkpoint is bitsandbytes'.
    """
    config, home = skeleton.config, _HOST if on_host else device
    shipped, kind = shipped_format(config), packed_format(recipe, config, frozen=frozen)
    names = _packed_names(skeleton, recipe, frozen) if recipe and kind else []
    check_bitsandbytes(recipe, config)
    if shipped in _BITSANDBYTES:
        model = _load_shipped(load, skeleton, home)
    elif kind is None:
        return load_plain(load, config, **({} if on_host else {"device_map": device}))
    else:  # no full-size weight is held for longer than its own quantisation
        model = _pack(load_lazily(load_plain, load, config).to(home), names, kind, device, lazily and on_host)
    _prepare(model, skeleton.dtype, compute_dtype)
    unpack(model, skeleton.dtype, keep=names)
    if not lazily:
        read_weights(model)
    return model


def pack(
    model: PreTrainedModel,
    recipe: Recipe,
    kind: str,
    compute_dtype: torch.dtype,
    *,
    frozen: bool = False,
    with_values: bool = True,
) -> PreTrainedModel:
    """A plain model, in place. It gets the layers that `load_packed` gives."""
    dtype, names = model.dtype, _packed_names(model, recipe, frozen)
    for name in () if with_values else names:
        model.get_submodule(name).to("meta")
    _pack(model, names, kind, model.get_input_embeddings().weight.device)
    _prepare(model, dtype, compute_dtype)
    return model


def unpack(model: PreTrainedModel, dtype: torch.dtype, keep: Collection[str] = (), lazily: bool = False) -> None:
    """In place. With no packed layer left, transformers and PEFT no longer take the model for a quantised one."""
    from seqshard.patches.quantized import unpacked, unpacked_lazily

    for name in [name for name, module in model.named_modules() if is_packed(module) and name not in keep]:
        model.set_submodule(name, (unpacked_lazily if lazily else unpacked)(model.get_submodule(name), dtype))
    if not keep:
        model.hf_quantizer.remove_quantization_config(model)
        _mark_plain(model)


def load_dequantized(load: Load, recipe: Recipe, config: PreTrainedConfig) -> PreTrainedModel:
    """A plain, lazily loaded model with the values that the run has computed with. An adapter is merged into this.

    A bitsandbytes checkpoint is held in full, but packed.
    """
    if ships_packed(config):
        model = load(device_map=_HOST)
        dtype = model.get_input_embeddings().weight.dtype
        _prepare(model, dtype, dtype)
        unpack(model, dtype, lazily=True)
        return model
    model = load_lazily(load_plain, load, config)
    if (kind := packed_format(recipe, config)) is not None:
        from seqshard.patches.quantized import round_lazily

        for name in _packed_names(model, recipe, False):
            round_lazily(model.get_submodule(name), kind, training_accelerator() or _HOST)
    return model


def announce(skeleton: PreTrainedModel, recipe: Recipe, name: str, *, frozen: bool = False) -> None:
    """Say what takes more memory than the user may expect."""
    shipped, kind = shipped_format(skeleton.config), packed_format(recipe, skeleton.config, frozen=frozen)
    if shipped is not None and shipped != kind:
        why = "seqshard trains through no FP8 or MXFP4 kernel" if shipped in _DEQUANTIZED else "all its weights train"
        say_once(f"{name} is in {shipped}, and is dequantised to {recipe.model.dtype} as it loads, because {why}.")
    if kind is None:
        return
    sizes = {name: weight.numel() for name, weight in skeleton.named_parameters()}
    share = sum(sizes[f"{name}.weight"] for name in _packed_names(skeleton, recipe, frozen)) / sum(sizes.values())
    if share < 0.5:
        has_experts = any(".experts." in name for name in sizes)
        rest = "fused experts, which bitsandbytes cannot quantise" if has_experts else "embeddings and the head"
        say_once(
            f"Only {share:.0%} of the weights of {name} are in {kind}. The rest stay in {recipe.model.dtype}, such as "
            f"{rest}."
        )


def _shipped_settings(config: PreTrainedConfig) -> dict[str, Any]:
    parts = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, parts), {}))


def _packed_names(model: PreTrainedModel, recipe: Recipe, frozen: bool) -> list[str]:
    """The decoder's linear layers, but for those that choose experts or blocks, are tied, or train in full."""
    family, modules = registered_family(model), dict(model.named_modules())
    saved = () if frozen else tuple(f".{ending}" for ending in _needed_in_full(recipe))
    spared = [
        module
        for name, module in modules.items()
        if family.is_router(module)
        or family.takes_no_gradient(module)
        or family.is_never_packed(name)
        or f".{name}".endswith((".gate", *saved))
    ]
    decoder = family.decoder(model)
    layers = set(decoder.modules()) - {one for module in spared for one in module.modules()}
    layers -= layers_with_tied_weights(decoder)
    skipped = list(model._keep_in_fp32_modules or ())
    if shipped_format(model.config) in _BITSANDBYTES:
        skipped += _shipped_settings(model.config).get("llm_int8_skip_modules") or ()
    names = [
        name
        for name, module in modules.items()
        if module in layers and can_be_packed(module) and should_convert_module(name, skipped)
    ]
    if not names and recipe.model.quantization:
        raise RecipeError(
            f"model.quantization is {recipe.model.quantization}, but this {model.config.model_type} model has no "
            "frozen layer that transformers can quantise. Remove the key."
        )
    return names


def _lora_settings(recipe: Recipe) -> dict[str, Any]:
    return recipe.adapter.settings if recipe.adapter else lora_arguments(recipe)


def _needed_in_full(recipe: Recipe) -> list[str]:
    """The ends of the names of the modules that PEFT copies, or to whose weights it adds."""
    settings = _lora_settings(recipe)
    saved = settings.get("modules_to_save") or recipe.lora.modules_to_save or ()
    return [*saved, *(name.removesuffix(".weight") for name in settings.get("target_parameters") or ())]


def _settings(model: PreTrainedModel, names: Collection[str], kind: str) -> BitsAndBytesConfig:
    skipped = [name for name, module in model.named_modules() if can_be_packed(module) and name not in names]
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=skipped
    )


def _load_shipped(load: Load, skeleton: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """A checkpoint's own list of plain layers lacks the new head of a reward model."""
    settings = _shipped_settings(config := deepcopy(skeleton.config))
    skipped = settings.get("llm_int8_skip_modules")
    if skipped is None or not is_classifier(skeleton) or is_saved_classifier(config):
        return load(device_map=device)
    without_quantization(config).quantization_config = settings | {"llm_int8_skip_modules": [*skipped, "score"]}
    return load(device_map=device, config=config)


def _pack(model: Any, names: Collection[str], kind: str, device: torch.device, lazily: bool = False) -> Any:
    """The result is marked as transformers marks a model that it has quantised, which Trainer and PEFT go by."""
    from seqshard.patches.quantized import packed, packed_lazily

    settings = _settings(model, names, kind)
    for name in names:
        model.set_submodule(name, (packed_lazily if lazily else packed)(model.get_submodule(name), kind, device))
    model.is_quantized, model.quantization_method = True, settings.quant_method
    model.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    model.hf_quantizer.postprocess_model(model)
    return model


def _mark_plain(model: PreTrainedModel) -> None:
    """What transformers leaves behind. With its conversions, 5.17 would quantise the weights again as it saves."""
    without_quantization(model.config)
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "_weight_conversions"):
        vars(model).pop(name, None)


def _prepare(model: PreTrainedModel, dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
    from seqshard.patches.quantized import prepare

    for layer in filter(is_packed, model.modules()):
        prepare(layer, dtype, compute_dtype)
    settings = model.config.quantization_config  # which is saved beside the adapter
    if settings.load_in_4bit:
        settings.bnb_4bit_compute_dtype = compute_dtype
    else:
        settings.llm_int8_threshold = 0.0
