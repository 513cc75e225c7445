"""The rows of the embeddings and the head for `model.special_tokens`, and for an adapter that has its own."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from seqshard.errors import RecipeError
from seqshard.patches.lazy_weights import is_unread, read
from seqshard.patches.state import shadowed
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.saved_adapter import SavedAdapter
from seqshard.recipe.schema import Recipe

_NOISE = 0.1
"""Of the old rows' spread. Near their mean, a new token barely changes what the model predicts."""


def special_token_ids(recipe: Recipe) -> list[int]:
    if not (tokens := recipe.model.special_tokens):
        return []
    return sorted(set(load_pretrained(AutoTokenizer, recipe).convert_tokens_to_ids(tokens)))


def token_layers(model: PreTrainedModel) -> dict[str, Any]:
    """By name: the embeddings, and then the head, unless the model is a classifier."""
    names = {module: name for name, module in model.named_modules()}
    return {names[one]: one for one in (model.get_input_embeddings(), model.get_output_embeddings()) if one is not None}


def fit_vocabulary(model: PreTrainedModel, recipe: Recipe) -> None:
    """In place, for a model as it was loaded. Spare rows serve as they are. Under ZeRO-3 this is a collective."""
    if recipe.adapter is None and not recipe.model.special_tokens:
        return
    layers, old = token_layers(model), model.config.get_text_config().vocab_size
    ids, size = special_token_ids(recipe), old
    if recipe.adapter is not None:
        ids += _token_ids(recipe.adapter.settings.get("trainable_token_indices"))
        size = _saved_rows(recipe.adapter, list(layers)) or old
    if (size := max(size, max(ids, default=-1) + 1)) == old:
        return
    is_tied = len({id(layer.weight) for layer in layers.values()}) == 1
    lazy = _set_lazy_weights_aside(layers)
    with ExitStack() as stack:
        # Resizing goes by the config, and would tie the head of a checkpoint that has one of its own.
        for config in () if is_tied else (model.config, model.config.get_text_config()):
            stack.enter_context(shadowed(config, "tie_word_embeddings", False))
        model.resize_token_embeddings(size, mean_resizing=False)
    for seed, (layer_name, layer) in enumerate(token_layers(model).items(), recipe.train.seed):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if is_tied and seed > recipe.train.seed and weight.ndim == 2:
                layer.weight = model.get_input_embeddings().weight
            elif (before := lazy.get((layer_name, name))) is not None:
                rows = torch.cat([before, _new_rows(read(before), size, seed)]) if size > old else before[:size]
                setattr(layer, name, nn.Parameter(rows, weight.requires_grad))
            elif size > old:
                with writable([weight]):
                    if not weight.is_meta:
                        weight.data[old:] = _new_rows(weight.data[:old], size, seed)


def save_only_trained_rows(adapted: Any, recipe: Recipe) -> None:
    """After a resize PEFT saves all of the embeddings and the head, though the adapter may have every new row."""
    if not (ids := _token_ids(adapted.active_peft_config.trainable_token_indices)):
        return
    model = adapted.get_base_model()
    layers = token_layers(model)
    old, new = (config.get_text_config().vocab_size for config in (load_pretrained(AutoConfig, recipe), model.config))
    if set(range(old, new)) <= set(ids) and not (recipe.adapter and _saved_rows(recipe.adapter, list(layers))):
        keys = [f"{name}.token_adapter.base_layer.weight" for name in layers]
        for name, layer in layers.items():
            if hasattr(layer, "token_adapter") and layer.token_adapter.tied_adapter is not None:
                keys.append(f"{name}.token_adapter.trainable_tokens_delta.default")
        adapted.register_state_dict_post_hook(partial(_leave_out, tuple(keys)))
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers` to `True` as the embedding layer has been")


def check_rows_are_kept(adapted: Any, state: dict[str, Tensor], recipe: Recipe) -> None:
    """Before a saved adapter's `state` is loaded. PEFT saves frozen embeddings again only if it sees a new size."""
    model = adapted.get_base_model()
    if getattr(model.config, "vocab_size", None) != getattr(load_pretrained(AutoConfig, recipe), "vocab_size", None):
        return
    for layer_name, layer in token_layers(model).items():
        for name, weight in layer.named_parameters(f"base_model.model.{layer_name}"):
            if (theirs := state.get(name)) is None or weight.is_meta or theirs.shape != weight.shape:
                continue
            # Either may have been rounded to bf16.
            if not torch.allclose(theirs.to(weight), weight.detach(), rtol=2**-7, atol=1e-6):
                raise RecipeError(
                    f"The adapter {recipe.adapter.name} has other values of {layer_name} than its base model, which "
                    "PEFT would not save again. Merge it into its base model, and name the result."
                )


@contextmanager
def writable(weights: list[nn.Parameter]) -> Iterator[None]:
    """Gathers those that ZeRO-3 has sharded. All ranks then keep what rank 0 has written."""
    if not (sharded := [weight for weight in weights if hasattr(weight, "ds_id")]):
        yield
        return
    from deepspeed import zero

    with zero.GatheredParameters(sharded, modifier_rank=0):
        yield


def _set_lazy_weights_aside(layers: dict[str, Any]) -> dict[tuple[str, str], Tensor]:
    """Meta weights take their place, because resizing would make full copies of them on every rank."""
    weights = {(end, name): one for end, layer in layers.items() for name, one in layer.named_parameters(recurse=False)}
    if not any(map(is_unread, weights.values())):
        return {}
    empty = {one: nn.Parameter(torch.empty_like(one, device="meta"), one.requires_grad) for one in weights.values()}
    for (end, name), weight in weights.items():
        setattr(layers[end], name, empty[weight])
    return {key: weight.detach() for key, weight in weights.items()}


def _new_rows(old: Tensor, size: int, seed: int) -> Tensor:
    noise = torch.randn(size - len(old), *old.shape[1:], generator=torch.Generator().manual_seed(seed), device="cpu")
    spread, mean = torch.std_mean(old, 0)
    return (mean + _NOISE * spread * noise.to(old.device)).to(old.dtype)


def _leave_out(endings: tuple[str, ...], model: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    for name in [name for name in state if name.endswith(endings)]:
        del state[name]


def _token_ids(indices: Any) -> list[int]:
    """Of PEFT's `trainable_token_indices`."""
    return [one for some in indices.values() for one in some] if isinstance(indices, dict) else indices or []


def _saved_rows(adapter: SavedAdapter, layers: list[str]) -> int | None:
    """PEFT saves all of the embeddings with an adapter if they were resized, which may also have cut spare rows."""
    inner = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    keys = [f"base_model.model.{layer}.{name}" for layer in layers for name in inner]
    if adapter.weights.suffix != ".safetensors":
        state = adapter.state()
        return next((len(state[key]) for key in keys if key in state), None)
    with adapter.reading(), safe_open(adapter.weights, "pt") as file:
        return next((file.get_slice(key).get_shape()[0] for key in keys if key in set(file.keys())), None)
