"""Assign a model's modules to the pipeline stages, and keep only this rank's. Reads no weight."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.layer_ranges import balanced_ranges, given_ranges
from seqshard.parallel.mesh import Mesh
from seqshard.patches.families.base import Family, VisionFamily
from seqshard.patches.lazy_weights import meta_like, storage_of
from seqshard.patches.pipeline.stage import Role, Stage, StandIn
from seqshard.patches.state import is_patched, override, patch_of
from seqshard.patches.structure import encoder_host, has_split_experts, head_of, layer_list

LOADED_FOR = "_seqshard_loaded_for"


class LoadedFor(NamedTuple):
    """What `load_stage` notes on a model, under the attribute `LOADED_FOR`."""

    mesh: Mesh
    ranges: list[range] | None
    """None at pp=1."""


class Part(NamedTuple):
    name: str
    module: nn.Module
    stage: int | None
    """None for a module without weights, such as a rotary embedding, which every stage keeps."""
    role: Role
    """Of its stand-in."""


def mesh_of(model: PreTrainedModel) -> Mesh | None:
    """The one that the model was parallelized with, or else loaded for."""
    note = patch_of(model) if is_patched(model) else vars(model).get(LOADED_FOR)
    return None if note is None else note.mesh


def plan_split(model: PreTrainedModel, family: Family, mesh: Mesh, layer_ranges: Any) -> "Split | None":
    """None if there is nothing to split: at pp=1, or because the model is split in this way already."""
    if (stage := patch_of(model).stage if is_patched(model) else None) is not None:
        wanted = stage.ranges if layer_ranges is None else given_ranges(layer_ranges, mesh.pp_size)
        if (mesh.pp_size, mesh.pp_rank, wanted) != (len(stage.ranges), stage.index, stage.ranges):
            raise stage.refusal("Another split of the layers")
        return None
    if loaded := vars(model)[LOADED_FOR].ranges if LOADED_FOR in vars(model) else None:
        if len(loaded) != mesh.pp_size or (layer_ranges and given_ranges(layer_ranges, mesh.pp_size) != loaded):
            raise ValueError(
                f"load_stage has read this model's weights for the layer ranges {[(r.start, r.stop) for r in loaded]}. "
                "Pass the same mesh, and leave layer_ranges out."
            )
        layer_ranges = loaded
    if mesh.pp_size > 1:
        return Split(model, family, mesh, layer_ranges)
    if layer_ranges is not None:
        given_ranges(layer_ranges, 1, len(_splittable_layers(family.decoder(model))))
    return None


class Split:
    """A plan, which has changed nothing yet."""

    def __init__(self, model: PreTrainedModel, family: Family, mesh: Mesh, layer_ranges: Any = None) -> None:
        self._model, self._family, self._mesh = model, family, mesh
        self._decoder: Any = family.decoder(model)
        if obstacle := family.split_obstacle(self._decoder.config):
            raise UnsupportedModelError(
                f"The layers of this {type(model).__name__} cannot be split. {obstacle}, and only one state passes "
                "from stage to stage. Use pp=1."
            )
        self._layers = _splittable_layers(self._decoder)
        is_vision = isinstance(family, VisionFamily) and encoder_host(model, family) is not None
        self._encoders = family.encoder_modules(model) if is_vision else []  # type: ignore[attr-defined]
        others = list(self._outside_layers(model, ""))
        least_first = max(family.first_stage_layers(model.config), 1)
        starts = [layer for layer in range(1, len(self._layers)) if family.may_start_stage(self._decoder.config, layer)]
        dependent = set(range(1, len(self._layers))) - set(starts)
        if layer_ranges is None:
            sizes = [_size(layer.parameters()) for layer in self._layers]
            for place, stage in ((0, 0), (-1, mesh.pp_size - 1)):
                sizes[place] += _size(chain(*(part.module.parameters() for part in others if part.stage == stage)))
            self.ranges = balanced_ranges(sizes, mesh.pp_size, least_first, dependent)
        else:
            self.ranges = given_ranges(layer_ranges, mesh.pp_size, len(self._layers))
        if len(self.ranges[0]) < least_first:
            raise ValueError(
                f"This model adds image features after each of its first {least_first} layers, and only the first "
                f"stage has those. Stop the first of layer_ranges at {least_first} or later."
            )
        if cut := next((layers.start for layers in self.ranges if layers.start in dependent), None):
            remedy = f"Start the later of layer_ranges at layers among {starts}." if starts else "Use pp=1."
            raise ValueError(
                f"No stage can start at layer {cut}: it reuses what an earlier layer has computed, such as its choice "
                f"of keys, and only the hidden state passes from stage to stage. {remedy}"
            )
        prefix = next(name for name, module in model.named_modules() if module is self._layers)
        self.parts = others + [
            Part(f"{prefix}.{layer}", self._layers[layer], stage, _layer_role(stage, mesh))
            for stage, layers in enumerate(self.ranges)
            for layer in layers
        ]
        self.tied = self._find_ties()

    def _outside_layers(self, parent: nn.Module, prefix: str) -> Iterator[Part]:
        last, embeddings = self._mesh.pp_size - 1, self._model.get_input_embeddings()
        if name := next((name for name, _ in parent.named_parameters(recurse=False)), None):
            raise UnsupportedModelError(
                f"{prefix}{name} belongs to no layer or module, so no stage can own it. Use pp=1."
            )
        for name, child in parent.named_children():
            inner = set(child.modules())
            if child is self._layers:
                continue
            if self._layers in inner:
                yield from self._outside_layers(child, f"{prefix}{name}.")
            elif not child.state_dict():
                yield Part(prefix + name, child, None, "after")
            elif parent is not self._decoder:  # the heads, or a vision encoder
                is_last = (parent is self._model and child not in self._encoders) or head_of(self._model) in inner
                yield Part(prefix + name, child, last if is_last else 0, "after")
            elif embeddings in inner:
                yield Part(prefix + name, child, 0, "token embeddings")
            elif any(isinstance(module, nn.Embedding) for module in inner):
                yield Part(prefix + name, child, 0, "position embeddings")
            elif name in self._family.before_layers:
                yield Part(prefix + name, child, 0, "before")
            else:
                yield Part(prefix + name, child, last, "after")

    def _find_ties(self) -> list[tuple[str, str]]:
        holders: dict[Tensor, dict[int | None, str]] = {}
        first_views: dict[tuple[Any, int], Tensor] = {}
        for part in self.parts:
            for name, weight in part.module.named_parameters(part.name):
                holders.setdefault(weight, {}).setdefault(part.stage, name)
                first = first_views.setdefault((storage_of(weight), int(weight.storage_offset())), weight)
                if first is not weight and part.stage not in holders[first]:
                    raise UnsupportedModelError(
                        f"{next(iter(holders[first].values()))} and {name} share their storage, as "
                        "PEFT's ensure_weight_tying makes them, and would drift apart on two stages. Untie them, or "
                        "use pp=1."
                    )
        last, shared = self._mesh.pp_size - 1, [names for names in holders.values() if len(names) > 1]
        if other := next((names for names in shared if names.keys() != {0, last}), None):
            raise UnsupportedModelError(
                f"{' and '.join(other.values())} are one weight, but only the first and the last stage can share one. "
                "Choose layer_ranges that keep them together."
            )
        return [(names[0], names[last]) for names in shared]

    def apply(self) -> Stage:
        model, family, config = self._model, self._family, self._decoder.config
        routers = [next(filter(family.is_router, layer.modules()), None) for layer in self._layers]
        # A router's matrix has a row for each expert.
        experts = next((len(one) for router in routers if router for one in router.parameters() if one.ndim == 2), 0)
        adapters = frozenset(getattr(model, "peft_config", ()))
        routed = [router is not None for router in routers]
        stage = Stage(self.ranges, self._mesh.pp_rank, self.tied, routed, experts, adapters, family.layer_output)
        like = torch.empty(0, dtype=embedding_dtype(model))
        # With this, deepcopy makes a skeleton: the same modules and settings, with tensors that hold nothing.
        shared = [patch_of(module) for module in model.modules() if is_patched(module)] + [model.config, config]
        memo: dict[int, Any] = {id(value): value for value in shared}
        memo |= {id(tensor): meta_like(tensor) for tensor in chain(model.parameters(), model.buffers())}
        absent = [part for part in self.parts if part.stage not in (None, stage.index)]
        for part, skeleton in zip(absent, deepcopy([part.module for part in absent], memo), strict=True):
            model.set_submodule(part.name, StandIn(skeleton, part.role, stage, config.hidden_size, like))
        override(model, "resize_token_embeddings", _refuse_resizing)
        return stage


def guard_saving(model: nn.Module) -> None:
    """`save_pretrained` would write this rank's weights as if they were all. It works when it is given all of them."""
    for module in model.modules():  # PEFT's wrapper has a method of its own
        if hasattr(type(module), "save_pretrained"):
            override(module, "save_pretrained", _save_unless_split)


def _refuse_resizing(model: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedModelError(
        "resize_token_embeddings needs both ends of the model, but its layers are split. Call it before parallelize."
    )


def _save_unless_split(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(module, StandIn) for module in model.modules()):
        raise UnsupportedModelError(
            "save_pretrained needs the full model, but at pp > 1 this rank holds only its own layers. "
            "Call the Trainer's save_model on every rank."
        )
    if has_split_experts(model) and kwargs.get("state_dict") is None:
        raise UnsupportedModelError(
            "save_pretrained needs the full model, but at ep > 1 this rank holds only its own experts. "
            "Call the Trainer's save_model on every rank."
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def embedding_dtype(model: PreTrainedModel) -> torch.dtype:
    """The same on every stage."""
    embeddings = model.get_input_embeddings()
    return next(one.dtype for one in chain(embeddings.parameters(), embeddings.buffers()) if one.is_floating_point())


def _splittable_layers(decoder: Any) -> nn.ModuleList:
    layers, count = layer_list(decoder), decoder.config.num_hidden_layers
    # A second list of that length would hold something of each layer, too.
    if [child for child in decoder.children() if isinstance(child, nn.ModuleList) and len(child) == count] != [layers]:
        raise UnsupportedModelError(
            f"{type(decoder).__name__} does not keep its {count} layers in one list, so seqshard cannot split them. "
            "Set config.num_hidden_layers to the number of layers, or use pp=1."
        )
    return layers


def _layer_role(stage: int, mesh: Mesh) -> Role:
    return "earlier layer" if stage < mesh.pp_rank else "later layer"


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in set(weights))
