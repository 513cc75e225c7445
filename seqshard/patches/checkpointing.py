"""Put the levers into the checkpointing of a decoder's layers, for one forward.

Nothing stays on the model, so it does not matter when or by whom checkpointing was turned on.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import unwrap
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from seqshard.errors import UnsupportedModelError
from seqshard.patches.checkpointed import REENTRANT, LayerCall
from seqshard.patches.host_memory import HostPool, Parked, Shelf
from seqshard.patches.placement import CHECKPOINT
from seqshard.patches.state import Patch, patch_of, shadowed

# Beside the patches, because streams and pinned memory must not be copied or pickled.
_POOLS: "WeakKeyDictionary[Patch, dict[torch.device, HostPool]]" = WeakKeyDictionary()


def checkpointed_layers(root: Any, modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Those of the root's `modules` that the levers work on now. It raises if they would do nothing for a backward."""
    patch = patch_of(root)
    names = patch.levers.on_checkpoints
    if not names or not torch.is_grad_enabled():
        return []
    decoder = patch.family.decoder(root)
    prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is decoder)
    inside = [module for name, module in modules.items() if name.startswith(prefix)]
    if any(isinstance(one, ActivationWrapper) for one in inside):
        raise UnsupportedModelError(
            f"{names} cannot reach into torch's checkpoint_wrapper, which accelerate's FSDP2 plugin also applies. "
            "Call model.gradient_checkpointing_enable() instead, or train with seqshard.Trainer, which does so."
        )
    layers: list[nn.Module] = [one for one in inside if isinstance(one, GradientCheckpointingLayer)]
    layers = [layer for layer in layers if layer.gradient_checkpointing and layer.training]
    # A stage may have only layers that `every_n_layers` passes over, and all stages must judge alike.
    is_on = layers or (patch.stage is not None and decoder.training and decoder.gradient_checkpointing)
    if not is_on and (patch.stage is not None or any(weight.requires_grad for weight in root.parameters())):
        raise UnsupportedModelError(
            f"{names} would do nothing, because no layer is checkpointed. Call model.gradient_checkpointing_enable() "
            "and model.train(), or run a forward that needs no backward under torch.no_grad()."
        )
    if patch.levers.keep_attention and any(_is_reentrant(getattr(layer, CHECKPOINT)) for layer in layers):
        raise UnsupportedModelError(REENTRANT)
    return layers


def check_shared_keys(root: Any, modules: Iterable[nn.Module]) -> None:
    """A reentrant checkpoint's forward builds no graph, so keys that leave it sideways would lose their gradient."""
    family = patch_of(root).family
    if not torch.is_grad_enabled() or not family.layers_share_keys(root.config.get_text_config()):
        return
    layers = (one for one in modules if isinstance(one, GradientCheckpointingLayer) and one.training)
    if any(layer.gradient_checkpointing and _is_reentrant(getattr(layer, CHECKPOINT)) for layer in layers):
        raise UnsupportedModelError(
            "This model's last layers use the keys and values of earlier ones, whose gradient reentrant checkpointing "
            'loses. Call model.gradient_checkpointing_enable({"use_reentrant": False}).'
        )


def _is_reentrant(function: Any) -> bool:
    """As far as can be told before it runs."""
    function = unwrap(function, stop=lambda one: isinstance(one, partial))
    is_torch = isinstance(function, partial) and function.func is checkpoint
    return is_torch and function.keywords.get("use_reentrant") is not False


@contextmanager
def levered_checkpoints(patch: Patch, layers: list[nn.Module]) -> Iterator[None]:
    if not layers:
        yield
        return
    forward = _Forward(patch)
    offloaded = patch.levers.offloaded_layers(len(layers), backward_follows=patch.mesh.is_last_stage)
    with ExitStack() as stack:
        stack.callback(forward.release)
        for index, layer in enumerate(layers):
            levered = partial(forward.checkpoint, getattr(layer, CHECKPOINT), index < offloaded)
            stack.enter_context(shadowed(layer, CHECKPOINT, levered))
        yield


def drop_host_memory(patch: Patch) -> None:
    _POOLS.pop(patch, None)


class _Forward:
    def __init__(self, patch: Patch) -> None:
        self._pools, self._levers = _POOLS.setdefault(patch, {}), patch.levers
        self._shelves: dict[torch.device, Shelf] = {}
        self._leaving: list[Parked] = []

    @torch.compiler.disable
    def checkpoint(self, stock: Callable[..., Any], offloads: bool, /, *args: Any, **options: Any) -> Any:
        earlier = [ref(parked) for parked in self._leaving]
        call = LayerCall(self._shelf_of if offloads else None, self._levers, earlier)
        output, leaving = call.checkpoint(stock, *args, **options)
        # A layer late, so that each copy has a whole layer's work to hide behind.
        self.release()
        self._leaving = leaving
        return output

    def release(self) -> None:
        for parked in self._leaving:
            parked.release()
        self._leaving = []

    def _shelf_of(self, device: torch.device) -> Shelf:
        if device not in self._pools:
            self._pools[device] = HostPool(device)
        return self._shelves.setdefault(device, Shelf(self._pools[device]))
