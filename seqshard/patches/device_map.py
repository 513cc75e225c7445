"""A model that a `device_map` spreads over the devices of one process.

accelerate has put a hook around its modules' forwards, which moves their arguments. Our forwards go beneath that
hook, and the choice of the current device around it. Devices are read from the hooks on each call, and kept nowhere.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import send_to_device
from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.devices import on_device, resolved
from seqshard.parallel.mesh import Mesh

CHECKPOINT = "_gradient_checkpointing_func"
_HOOK, _BENEATH_HOOK = "_hf_hook", "_old_forward"


def devices_of(root: nn.Module) -> Iterator[torch.device]:
    """Where a `device_map` runs this module and those within it, with repeats. Without a map, nothing."""
    for module in root.modules():
        if (device := _own_device(module)) is not None:
            yield device


def is_hooked(module: nn.Module) -> bool:
    return _HOOK in vars(module)


def is_mapped(root: nn.Module) -> bool:
    return any(_hooks(module) for module in root.modules())


def to_module(states: Tensor, module: nn.Module) -> Tensor:
    """What the module's hook would do. A wrapper such as PEFT's has none, and the fused head passes it by."""
    return states.to(device=next(devices_of(module), None))


def entry_device(decoder: nn.Module) -> torch.device | None:
    """Where a `device_map` has put the embeddings. The stock decoder wants its positions there too."""
    embeddings = (module for module in decoder.modules() if isinstance(module, nn.Embedding))
    return _own_device(next(embeddings, decoder))


def forward_attribute(module: nn.Module) -> str:
    """The attribute that holds the module's own forward."""
    return _BENEATH_HOOK if _hooked_forward(module) else "forward"


def restore_forward(module: nn.Module) -> None:
    """Give the module its class's forward again, beneath its hook if it has one."""
    attributes = vars(module)
    # That is where accelerate keeps the forward while its autocast wraps it.
    forward = attributes.pop("_original_forward", attributes.pop("forward", None))
    if _BENEATH_HOOK in attributes:
        attributes["forward"], attributes[_BENEATH_HOOK] = forward, type(module).forward.__get__(module)
        _forget_wrapped(module)


def check_placement(root: nn.Module, mesh: Mesh, modules: Mapping[str, nn.Module] | None = None) -> None:
    """`modules` are the root's, by name, if the caller has walked them already."""
    modules = modules or dict(root.named_modules())
    hooked = [(name, module) for name, module in modules.items() if is_hooked(module) and _hooks(module)]
    if hooked and mesh.sp_size * mesh.pp_size > 1:
        raise UnsupportedModelError(
            f"A device_map has placed this model's layers, but at sp={mesh.sp_size} and pp={mesh.pp_size} each rank "
            "computes on one device. Load it without a device_map, or make the mesh with sp=1 and pp=1."
        )
    for name, module in hooked:
        if any(hook.offload for hook in _hooks(module)):
            raise UnsupportedModelError(
                f"{name} ({type(module).__name__}) is offloaded to the CPU or the disk, so its weights exist only "
                "during its own call, and their gradients would be lost. Name only accelerators in the device_map, "
                "or load the model without one and offload with FSDP2 or ZeRO-3."
            )
        device = _own_device(module)
        for part, weight in module.named_parameters(name, recurse=False) if device else ():
            if weight.device != device:
                raise UnsupportedModelError(
                    f"{part} is on {weight.device}, but the device_map runs its module on {device}. Give modules "
                    "with tied weights the same device, and do not move the model after loading it."
                )


def select_devices(root: nn.Module) -> None:
    """Have each placed module make its device the current one. Checkpointing may have been turned on since."""
    for module in root.modules():
        if not (hooked := _hooked_forward(module)):
            continue
        _forget_wrapped(module)
        attributes = vars(module)
        # The outermost hook only brings the inputs in and the outputs back.
        if attributes[_HOOK].io_same_device:
            _drop_move_warnings(module)
            continue
        if _own_device(module) is None:
            continue
        if attributes["forward"] is hooked:
            attributes["forward"] = _OnOwnDevice(module, hooked)
        if not isinstance(attributes.get(CHECKPOINT), _CheckpointOnOwnDevice | None):
            attributes[CHECKPOINT] = _CheckpointOnOwnDevice(module, attributes[CHECKPOINT])


def unselect_devices(root: nn.Module) -> None:
    for attributes in map(vars, root.modules()):
        for name in ("forward", CHECKPOINT):
            if isinstance(attributes.get(name), _OnOwnDevice):
                attributes[name] = attributes[name].__wrapped__


class _OnOwnDevice:
    def __init__(self, module: nn.Module, wrapped: Callable[..., Any]) -> None:
        self.module, self.__wrapped__ = module, wrapped

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__wrapped__, *args, **kwargs)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with on_device(_own_device(self.module) or torch.device("cpu")):
            return function(*args, **kwargs)


class _CheckpointOnOwnDevice(_OnOwnDevice):
    """Newer transformers recomputes a layer without its hook. Older checkpoints it before the hook has moved the
    inputs, and torch would then restore the random state of the previous layer's device, not of this one."""

    def __call__(self, function: Callable[..., Any], /, *inputs: Any, **options: Any) -> Any:
        if (device := _own_device(self.module)) is not None:
            inputs = send_to_device(inputs, device)
        return self.__wrapped__(partial(self.run, function), *inputs, **options)


def _hooks(module: nn.Module) -> list[AlignDevicesHook]:
    if (outer := vars(module).get(_HOOK)) is None:
        return []
    return [hook for hook in getattr(outer, "hooks", [outer]) if isinstance(hook, AlignDevicesHook)]


def _own_device(module: nn.Module) -> torch.device | None:
    named = [hook.execution_device for hook in _hooks(module) if hook.execution_device is not None]
    return resolved(named[-1]) if named else None


def _hooked_forward(module: nn.Module) -> Callable[..., Any] | None:
    """accelerate's, unless something else has taken its place."""
    if not isinstance(vars(module).get(_HOOK), AlignDevicesHook):
        return None
    forward = vars(module).get("forward")
    forward = forward.__wrapped__ if isinstance(forward, _OnOwnDevice) else forward
    return forward if isinstance(forward, partial) and forward.func.__module__ == "accelerate.hooks" else None


def _forget_wrapped(module: nn.Module) -> None:
    """A hook that came after `parallelize` has copied our forward's `__func__`, by which autocast would pass it by."""
    if hooked := _hooked_forward(module):
        vars(hooked).pop("__func__", None)


def _drop_move_warnings(model: nn.Module) -> None:
    """accelerate's `to` and `cuda` are closures, so a copy's would change the original. `check_placement` stands in."""
    for name, value in list(vars(model).items()):
        if isinstance(value, FunctionType) and value.__globals__.get("__name__") == "accelerate.big_modeling":
            del vars(model)[name]
