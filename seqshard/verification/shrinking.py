"""A tiny model of the same architecture, from a config alone."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from seqshard.patches.inspection import auto_class_of, is_remote, switches_of
from seqshard.verification.narrowing import Settings, narrowed

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_NOISE = 0.15


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """Narrow, with the same head counts, and with only as many of the first layers as show every kind."""
    settings = config.to_dict()
    path = _text_path(config)
    narrowed(settings, _follow(settings, path))
    text = _follow(settings, path)
    if text.get("router_aux_loss_coef"):
        text["router_aux_loss_coef"] = 0.5  # or a wrong balance loss would hide under the limit
    narrow = type(config).from_dict(deepcopy(settings))
    if (key := next((name for name in _LAYER_COUNTS if type(text.get(name)) is int), None)) is None:
        return narrow
    kinds = _layer_kinds(narrow, text, key)
    count = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    if not kinds or count >= len(kinds):
        return narrow
    _keep_first_layers(text, key, count)
    # Some models count a kind from their last layer, and so cannot be cut short.
    try:
        short = type(config).from_dict(deepcopy(settings))
        return short if _layer_kinds(short, text, key) == kinds[:count] else narrow
    except Exception:
        return narrow


def _text_path(config: PreTrainedConfig) -> list[str]:
    text = config.get_text_config()
    return [name for name, value in vars(config).items() if value is text][:1]


def _follow(settings: Settings, path: list[str]) -> Settings:
    return settings[path[0]] if path else settings


def _layer_kinds(config: PreTrainedConfig, text: Settings, key: str) -> list[Any]:
    """Two layers are of one kind if they have the same modules, shapes and switches, and the same settings."""
    lists = (module for module in on_meta(config).get_decoder().modules() if isinstance(module, nn.ModuleList))
    layers: Any = next((found for found in lists if len(found) == text[key]), [])
    by_layer = [value for value in text.values() if isinstance(value, list) and len(value) == text[key]]
    return [
        (
            switches_of(layer),
            [weight.shape for weight in layer.parameters()],
            [bool(values[index]) if isinstance(values[index], float) else values[index] for values in by_layer],
        )
        for index, layer in enumerate(layers)
    ]


def _keep_first_layers(text: Settings, key: str, count: int) -> None:
    text |= {name: value[:count] for name, value in text.items() if isinstance(value, list) and len(value) == text[key]}
    if text.get("per_layer_config"):
        text["per_layer_config"] = {at: own for at, own in text["per_layer_config"].items() if int(at) < count}
    text[key] = count


def on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return _from_config(config)


def _from_config(config: PreTrainedConfig) -> PreTrainedModel:
    # Only eager attention applies every setting of a model, such as a soft cap. A remote config exists only
    # where its code was allowed to run.
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": is_remote(config)}
    return auto_class_of(config).from_config(deepcopy(config), **options)


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The same on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return randomise(_from_config(config))


@torch.no_grad()
def randomise(model: Any, only: str = "") -> Any:
    """Weights that keep the states' size. With transformers' small ones, a leak would hide under the limits."""
    generator = torch.Generator().manual_seed(0)
    width = model.get_input_embeddings().weight.shape[1]
    for name, weight in model.named_parameters():
        if only not in name:
            continue
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        if name.endswith("A_log"):
            # Some heads must remember for long, or a state lost at a shard's edge would not show.
            weight.copy_(torch.linspace(-6, 1, weight.numel()).view_as(weight))
        elif weight.ndim < 2 or (weight == 1).all():
            weight += _NOISE * noise
        else:
            weight.copy_(noise * width**-0.5)
    for name, buffer in model.named_buffers() if not only else ():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(_NOISE * torch.randn(buffer.shape, generator=generator))
        if name.endswith(".tid2eid"):  # DeepSeek-V4's experts for each token id
            experts = model.get_submodule(name.removesuffix(".tid2eid")).num_experts
            buffer.copy_(torch.rand(len(buffer), experts, generator=generator).topk(buffer.shape[1]).indices)
    return model
