"""`torch.compile` for the token-wise work of a decoder's layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.fx.experimental import _config as shape_config
from transformers.modeling_layers import GradientCheckpointingLayer

from seqshard.errors import UnsupportedModelError
from seqshard.patches.apply import transformers_model
from seqshard.patches.family import Family, registered_family

Model = TypeVar("Model", bound=nn.Module)


def compile_layers(model: Model, *, dynamic: bool | None = True, **options: Any) -> Model:
    """Compile the attention modules, MLPs and norms of the decoder's layers in place, and return the model.

    The layers share their graphs, which serve any length and any documents. `options` are those of `torch.compile`.
    """
    if options.get("fullgraph"):
        raise ValueError("Attention and its exchange run between two graphs, so fullgraph cannot hold. Leave it out.")
    inner = transformers_model(model)
    family = registered_family(inner)
    layers = [one for one in family.decoder(inner).modules() if isinstance(one, GradientCheckpointingLayer)]
    if not layers:
        raise UnsupportedModelError(
            f"{type(inner).__name__} has no GradientCheckpointingLayer, by which seqshard knows a decoder layer. "
            "Call compile(dynamic=True) on the modules that you want compiled."
        )
    # Not the layer itself: Dynamo gives up all of a checkpointed function that has a graph break in it.
    for layer in layers:
        for module in _parts(layer, family):
            module.compile(dynamic=dynamic, **options)
            module._compiled_call_impl = partial(_without_duck_sizes, module._compiled_call_impl)
    return model


def _without_duck_sizes(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would tie sizes that are equal by chance, such as a shard's length and start, and then recompile."""
    with shape_config.patch(use_duck_shape=False):  # type: ignore[attr-defined]
        return compiled(*args, **kwargs)


def _parts(parent: nn.Module, family: Family) -> Iterator[nn.Module]:
    """A router gets a new hook in each forward, and the experts' and other mixers' shapes follow the data."""
    for module in parent.children():
        if family.is_router(module) or type(module).__name__.endswith("Experts") or family.mixer_forward(module):
            continue
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(map(family.is_router, module.modules())):
            yield from _parts(module, family)
        else:
            yield module
