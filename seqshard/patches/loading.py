"""Load only the weights that this rank will hold."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from transformers import PreTrainedModel

from seqshard.parallel.mesh import Mesh
from seqshard.patches.experts import expert_weights
from seqshard.patches.families.base import registered_family
from seqshard.patches.lazy_loading import NotLazyError, load_lazily
from seqshard.patches.lazy_weights import meta_like, read_weights
from seqshard.patches.parallelize import parallelize
from seqshard.patches.pipeline.split import LOADED_FOR, LoadedFor, Split, plan_split

_META = torch.device("meta")


def load_stage(
    load: Callable[..., PreTrainedModel],
    *args: Any,
    mesh: Mesh,
    layer_ranges: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """`load(*args, **options)`, a `from_pretrained`, with this stage's weights on the rank's device and no others read.

    The result is still the stock model, so that PEFT can be applied before `parallelize` or `Trainer` splits it. At
    ep > 1 the rank's own experts are read at that split.
    """
    if "device_map" in options:
        raise ValueError("load_stage puts the weights on the mesh's device. Leave device_map out.")
    options["use_kernels"] = False  # they come from the Hub, do not know the meta device, and `parallelize` undoes them
    load = partial(load, *args, **options)
    try:
        model = load_lazily(load)
    except NotLazyError:
        model, split = _load_by_device_map(load, mesh, layer_ranges)
    else:
        split = _plan(deepcopy(model) if mesh.pp_size > 1 else model, mesh, layer_ranges)
        _place(model, _places(split, mesh))
        read_weights(model, but=expert_weights(model).values() if mesh.ep_size > 1 else ())
    if split is not None or mesh.ep_size > 1:
        vars(model)[LOADED_FOR] = LoadedFor(mesh, None if split is None else split.ranges)
    return model


def _plan(model: PreTrainedModel, mesh: Mesh, layer_ranges: Any) -> Split | None:
    """At pp > 1 this patches the model, so as to refuse one before its weights are read."""
    if mesh.pp_size > 1:
        parallelize(model, replace(mesh, pp_rank=0, pp_size=1, ep_rank=0, ep_size=1))
    return plan_split(model, registered_family(model), mesh, layer_ranges)


def _places(split: Split | None, mesh: Mesh) -> dict[str, torch.device]:
    """A `device_map`."""
    if split is None:
        return {"": mesh.device}
    # A checkpoint may have a tied weight under only one of its names, and either end of the model needs it.
    ends = [f"{name}." for pair in split.tied for name in pair] if mesh.pp_rank in (0, mesh.pp_size - 1) else []
    return {
        part.name: mesh.device
        if part.stage in (None, mesh.pp_rank) or any(name.startswith(f"{part.name}.") for name in ends)
        else _META
        for part in split.parts
    }


def _place(model: PreTrainedModel, places: dict[str, torch.device]) -> None:
    empty: dict[torch.Tensor, torch.Tensor] = {}
    for name, device in places.items():
        if device != _META:
            model.get_submodule(name).to(device)
            continue
        for module in model.get_submodule(name).modules():  # `to` would untie what it moves to the meta device
            for key, tensor in list(chain(module._parameters.items(), module._buffers.items())):
                if tensor is not None:
                    setattr(module, key, empty.setdefault(tensor, meta_like(tensor)))


def _load_by_device_map(
    load: Callable[..., PreTrainedModel], mesh: Mesh, layer_ranges: Any
) -> tuple[PreTrainedModel, Split | None]:
    if mesh.pp_size == 1:
        model = load(device_map=mesh.device)
        return model, _plan(model, mesh, layer_ranges)
    skeleton = load(device_map={"": _META})
    # If the checkpoint has a tied weight under both names, transformers ties them only once it has compared them.
    skeleton.tie_weights()
    model = load(device_map=_places(split := _plan(skeleton, mesh, layer_ranges), mesh))
    # transformers took this for one process with two devices.
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    vars(model).pop("hf_device_map", None)
    return model, split
