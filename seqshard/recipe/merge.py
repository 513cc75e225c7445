"""Merge a recipe's adapter into its base model, whose weights are read and changed only as their file is written."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.integrations import deepspeed
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from seqshard.patches.lazy_weights import in_pieces, lazy_weight, read, read_weights
from seqshard.patches.state import shadowed
from seqshard.patches.structure import head_of, is_linear
from seqshard.recipe.architecture import head_options, load_pretrained
from seqshard.recipe.quantization import load_dequantized
from seqshard.recipe.schema import Recipe
from seqshard.recipe.sharding import keeps_source_dtypes
from seqshard.recipe.vocabulary import fit_vocabulary
from seqshard.trainer.bias_update import hold_biases_in_fp32
from seqshard.trainer.export.dtypes import round_stochastically, source_dtypes, write_dtype, write_in_dtypes
from seqshard.trainer.export.exporter import generation_config_as_is
from seqshard.trainer.export.extra_weights import add_extra_weights
from seqshard.trainer.export.source import add_source_files, source_folder
from seqshard.trainer.export.weight_files import without_progress_bar, write_weights
from seqshard.trainer.sharding.collect import Weights


def save_merged(auto_class: Any, recipe: Recipe, adapter: Path, target: Path, processor: Any = None) -> None:
    """On one rank's host, from the files, so that it works however the weights were sharded."""
    from peft import PeftModel

    with shadowed(deepspeed, "_hf_deepspeed_config_weak_ref", None):  # or ZeRO-3 would shard it as it loads
        dtype = getattr(torch, recipe.model.dtype)
        load = partial(load_pretrained, auto_class, recipe, dtype=dtype, **head_options(auto_class))
        model = load_dequantized(load, recipe, load_pretrained(AutoConfig, recipe))
        fit_vocabulary(model, recipe)
        ends: tuple[Any, Any] = model.get_input_embeddings(), head_of(model)
        if updated_biases := bool(recipe.moe.bias_update_rate):
            hold_biases_in_fp32(model)
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
        _load_by_saved_names(adapted, adapter)
        shares_tokens = getattr(getattr(head_of(model), "token_adapter", None), "tied_adapter", None) is not None
        is_adapted = ends != (model.get_input_embeddings(), head_of(model))
        if was_tied := ends[0].weight is ends[1].weight and is_adapted and not shares_tokens:
            # The adapter changes the embeddings and the head apart, so they can no longer be one weight.
            ends[1].weight = nn.Parameter(ends[1].weight.detach().clone())
        merged = _merge(adapted, ends)
        if was_tied:  # PEFT's ensure_weight_tying joins them again
            for config in (merged.config, merged.config.get_text_config()):
                config.tie_word_embeddings = head_of(merged).weight is merged.get_input_embeddings().weight
        weights, source = Weights.of(merged.state_dict(keep_vars=True)), source_folder(merged.config)
        casts = keeps_source_dtypes(recipe)
        dtypes = source_dtypes(merged, source, updated_biases=updated_biases) if source and casts else None
        with generation_config_as_is(merged, target), without_progress_bar():
            merged.save_pretrained(target, state_dict={})
        write_dtype(target, write_in_dtypes(partial(write_weights, model=merged, folder=target), weights, dtypes))
        if processor is not None:
            processor.save_pretrained(target)
        if source is not None:
            add_extra_weights(source, target, merged)
            add_source_files(source, target, processor)


def _load_by_saved_names(adapted: nn.Module, folder: Path) -> None:
    """PEFT renames an adapter's weights as it would a checkpoint's, and so loses Mistral Large 4's shared experts'."""
    with safe_open(folder / ADAPTER_SAFE_WEIGHTS_NAME, "pt") as file:
        saved = set(file.keys())
        for name, weight in adapted.named_parameters():
            if ".lora_" in name and (key := name.replace(".default", "")) in saved:
                weight.data.copy_(file.get_tensor(key))


def _merge(adapted: Any, ends: tuple[nn.Module, nn.Module]) -> Any:
    """The embeddings and the head are merged at once, because PEFT then looks whether they are still tied."""
    from peft.tuners.lora import Linear, LoraLayer, ParamWrapper

    later: dict[tuple[nn.Module, str], dict[str, Any]] = {}
    with ExitStack() as stack:
        for name, layer in adapted.named_modules():
            if not isinstance(layer, LoraLayer):
                continue
            base = layer.get_base_layer()
            if isinstance(layer, ParamWrapper):
                changed = [layer.parameter_name]
            else:  # one within another adapted layer is for that layer to merge
                is_plain = isinstance(layer, Linear) and ".base_layer." not in name
                changed = ["weight", *["bias"] * any(layer.lora_bias.values())] if is_plain else []
            if changed and base not in ends:
                stack.enter_context(shadowed(layer, "merge", lambda *_, **__: None))
                for weight_name in changed:
                    later.setdefault((base, weight_name), {})[name] = layer
            elif _is_16_bit_linear(base):
                read_weights(base)
                _merge_layer(layer, name)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(Already following|All) adapters")  # that those are merged
            merged = adapted.merge_and_unload()
    originals = {base: dict(base._parameters) for base, _ in later}
    for (base, name), layers in later.items():
        old = base.get_parameter(name)
        (layer_name, layer), *others = layers.items()
        if isinstance(layer, ParamWrapper) and layer.num_experts > 1 and not others:
            source = partial(_merged_experts, old, layer, layer_name)
        else:
            source = partial(_merged_rows, base, originals[base], name, layers)
        setattr(base, name, nn.Parameter(lazy_weight(source, old.shape, old.dtype), requires_grad=False))
    return merged


def _merged_experts(old: Tensor, layer: Any, name: str, rows: range, device: torch.device) -> Iterator[Tensor]:
    """A few at a time, because a layer's experts may be larger than a file."""
    with shadowed(layer, "get_param", lambda: torch.empty(0, dtype=torch.float32)):  # whose dtype the factors take
        left, right, scaling = layer.get_delta_factors(*layer.active_adapters)
    for piece in in_pieces(rows, old.nbytes // len(old)):
        cut = slice(piece.start, piece.stop)
        exact = torch.bmm(left[cut], right[cut]).detach().mul_(scaling).add_(read(old.detach()[cut]))
        yield round_stochastically(exact, old.dtype, f"{name}{piece.start}").to(device)


def _merged_rows(
    base: nn.Module, originals: dict[str, Any], name: str, layers: dict[str, Any], rows: range, device: torch.device
) -> Iterator[Tensor]:
    """PEFT merges in place, so it is given copies, which are lazy until it writes to them."""
    copies = originals | {
        key: nn.Parameter(one.detach().clone(), False) for key, one in originals.items() if one is not None
    }
    with shadowed(base, "_parameters", copies):
        copies[name] = nn.Parameter(read(copies[name]), requires_grad=False)
        for layer_name, layer in layers.items():
            layer.merged_adapters.clear()
            _merge_layer(layer, layer_name)
    yield copies[name].detach()[rows.start : rows.stop].to(device)


def _is_16_bit_linear(module: Any) -> bool:
    return is_linear(module) and module.weight.itemsize < 4


def _merge_layer(layer: Any, name: str) -> None:
    """PEFT would add to 16-bit weights, and lose all of an update that is below their spacing."""
    if not _is_16_bit_linear(base := layer.get_base_layer()):
        layer.merge()
        return
    dtype, base.weight.data = base.weight.dtype, base.weight.data.float()
    layer.merge()
    base.weight.data = round_stochastically(base.weight.data, dtype, name)
