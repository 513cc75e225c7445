"""The weights of a model with an adapter as those of a plain model, merged one layer at a time on the host."""

import re
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.patches.state import shadowed
from seqshard.patches.structure import base_of, transformers_model
from seqshard.trainer.sharding.collect import Weights, meta_like


def merged_weights(model: Any, weights: Weights) -> Weights:
    """`weights` are all of `model`'s, which is not changed. What the adapter changes is untied, and in fp32."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    inner, modules = transformers_model(model), dict(model.named_modules(remove_duplicate=False))
    prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is inner)
    layers = [f"{name}." for name, module in modules.items() if isinstance(module, BaseTunerLayer)]
    layers = [name for name in layers if ".base_layer." not in name]
    sources = _sources(model, weights, prefix)

    @lru_cache(maxsize=1)  # a layer of experts has several weights
    def merged(layer: str) -> dict[str, Tensor]:
        return _merge(modules[layer[:-1]], weights, layer)

    owners = {name: next((one for one in layers if source.startswith(one)), None) for name, source in sources.items()}

    def read(name: str) -> Tensor:
        source, layer = sources[name], owners[name]
        return weights.read(source) if layer is None else merged(layer)[source.rpartition(".")[2]]

    layout = {name: weights.layout[source] for name, source in sources.items()}
    return Weights(
        layout | {name: meta_like(layout[name], dtype=torch.float32) for name in layout if owners[name]}, read
    )


def _sources(model: Any, weights: Weights, prefix: str) -> dict[str, str]:
    """For each name of the plain model, the weight that it comes from. A trained copy replaces its original."""
    adapters, sources = set(model.peft_config), {}
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    copy = re.compile(rf"\.modules_to_save\.({'|'.join(map(re.escape, active))})(?=\.)")
    for name in sorted(weights.layout, key=lambda name: (bool(copy.search(name)), ".token_adapter." in name)):
        plain = re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", copy.sub("", name))
        if adapters.isdisjoint(plain.split(".")):
            sources[plain.removeprefix(prefix)] = name
    return sources


@torch.no_grad()
def _merge(layer: Any, weights: Weights, prefix: str) -> dict[str, Tensor]:
    """The base layer's weights. PEFT merges in place, so for a while the layer holds full copies."""
    with ExitStack() as stack:
        for path, module in layer.named_modules(prefix=prefix[:-1]):
            names = {name: f"{path}.{name}" for name in module._parameters if f"{path}.{name}" in weights.layout}
            copies = {name: nn.Parameter(weights.read(full).float(), False) for name, full in names.items()}
            stack.enter_context(shadowed(module, "_parameters", {**module._parameters, **copies}))
            if "merged_adapters" in vars(module):
                stack.enter_context(shadowed(module, "merged_adapters", []))
            for name in vars(module).keys() & {"get_delta_factors", "get_delta_weight"}:  # ep's give one rank's part
                stack.enter_context(shadowed(module, name, partial(getattr(type(module), name), module)))
        base, part = base_of(layer), layer
        while part is not base:
            part.merge()
            part = part.base_layer
        return {name: weight.data for name, weight in base._parameters.items() if weight is not None}
