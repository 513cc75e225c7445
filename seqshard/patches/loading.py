"""Load only the weights that this rank will hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from transformers import PreTrainedModel

from seqshard.parallel.mesh import Mesh
from seqshard.patches.families.base import registered_family
from seqshard.patches.parallelize import parallelize
from seqshard.patches.pipeline.split import LOADED_FOR, LoadedFor, Split, plan_split


def load_stage(
    load: Callable[..., PreTrainedModel],
    *args: Any,
    mesh: Mesh,
    layer_ranges: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """`load(*args, **options)`, a `from_pretrained`, with this stage's weights on the rank's device and no others read.

    The result is still the stock model, so that PEFT can be applied before `parallelize` or `Trainer` splits it.
    """
    if "device_map" in options:
        raise ValueError("load_stage puts the weights on the mesh's device. Leave device_map out.")
    options["use_kernels"] = False  # they come from the Hub, do not know the meta device, and `parallelize` undoes them
    if mesh.pp_size == 1:
        model = load(*args, device_map=mesh.device, **options)
        plan_split(model, registered_family(model), mesh, layer_ranges)
        return model
    skeleton = load(*args, device_map={"": torch.device("meta")}, **options)
    # If the checkpoint has a tied weight under both names, transformers ties them only once it has compared them.
    skeleton.tie_weights()
    parallelize(skeleton, replace(mesh, pp_rank=0, pp_size=1))  # to refuse a model before its weights are read
    split = Split(skeleton, registered_family(skeleton), mesh, layer_ranges)
    # A checkpoint may have a tied weight under only one of its names, and either end of the model needs it.
    ends = [f"{name}." for pair in split.tied for name in pair] if mesh.pp_rank in (0, mesh.pp_size - 1) else []
    places = {
        part.name: mesh.device
        if part.stage in (None, mesh.pp_rank) or any(name.startswith(f"{part.name}.") for name in ends)
        else torch.device("meta")
        for part in split.parts
    }
    model = load(*args, device_map=places, **options)
    # transformers took this for one process with two devices.
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward
    vars(model).pop("hf_device_map", None)
    vars(model)[LOADED_FOR] = LoadedFor(mesh, split.ranges)
    return model
