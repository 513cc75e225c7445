"""A recipe's model as training would set it up, but on the meta device: its weights, layer by layer."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache, cached_property
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from seqshard.errors import UnsupportedModelError, first_line
from seqshard.parallel.layer_ranges import given_ranges
from seqshard.parallel.mesh import Mesh
from seqshard.patches.checks.modules import family_of
from seqshard.patches.dropout import Dropout, all_but_named
from seqshard.patches.parallelize import parallelize
from seqshard.patches.pipeline.split import Split
from seqshard.patches.prefixes import noise_of
from seqshard.patches.state import patch_of
from seqshard.patches.structure import head_of, layer_list, switches_of, transformers_model
from seqshard.plan.choices import PlanError
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import load_pretrained, on_meta_device, read_architecture
from seqshard.recipe.model import configure_aux_loss
from seqshard.recipe.model_config import extension_keys, with_scaling
from seqshard.recipe.schema import Recipe
from seqshard.trainer.context_length import context_length


class Weight(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    is_trained: bool

    @property
    def elements(self) -> int:
        return prod(self.shape)


Weights = Counter[Weight]


class Stage(NamedTuple):
    layers: range
    weights: Weights
    tied: Weights
    """Those that the other end of the pipeline has too."""


def lone_mesh(sp: int = 1, sp_rank: int = 0, pp: int = 1, sp_nodes: tuple[int, ...] = ()) -> Mesh:
    """A mesh with no process group behind it."""
    groups: Any = SimpleNamespace(get_group=lambda name: None)
    return Mesh(
        groups, torch.device("cpu"), sp_rank, sp, dp_rank=0, dp_size=1, pp_rank=0, pp_size=pp, sp_nodes=sp_nodes
    )


class MetaModel:
    """It raises what `seqshard train` would raise for this model and these keys."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        # The RoPE scaling waits for the plan's length.
        unscaled = recipe.model_copy(update={"model": recipe.model.model_copy(update={"rope_scaling": None})})
        auto_class, self._config, self.has_vision_encoder = read_architecture(unscaled)
        self.model = model = self._build(auto_class, self._config)
        self.family = family_of(model)
        configure_aux_loss(model, recipe.moe, dict)
        with torch.device("meta"):
            freeze_and_adapt(model, recipe)
        parallelize(model, lone_mesh())
        model.train()
        self.decoder: Any = self.family.decoder(model)
        self.layers = layer_list(self.decoder)
        if not self.layers:
            raise UnsupportedModelError(
                f"{type(self.decoder).__name__} has no list of layers, so it cannot be planned."
            )
        self.weights = weights_of(model.parameters())
        self.layer_weights = [weights_of(layer.parameters()) for layer in self.layers]
        self.largest_module = max(elements(weights_of(one.parameters(recurse=False))) for one in model.modules())
        ends = model.get_input_embeddings(), head_of(model)
        self.embeddings, self.head = (weights_of(end.parameters()) for end in ends)
        self.is_tied = not set(ends[0].parameters()).isdisjoint(ends[1].parameters())
        self.kinds = _first_of_kind(self.layers, self.decoder.config)
        """For each layer, the one that a dry run takes for it."""
        self.position_limit = patch_of(model).position_limit
        self.context_length = context_length(self._config) if self.position_limit is None else None
        """Of rotary positions, which a recipe can extend."""
        self.stages = cache(self._stages)

    def as_in_training(self) -> AbstractContextManager[None]:
        """Without the dropout that the recipe's method turns off."""
        recipe = self.recipe
        disabled = recipe.method != "sft" and all_but_named(recipe.lora.dropout, recipe.model.config or {})
        return Dropout(self.model, disabled).off()

    @cached_property
    def why_unshared(self) -> str | None:
        """Why training would compute a common prefix for each row, if so."""
        if not self.recipe.model.share_prefixes:
            return "model.share_prefixes is false"
        with self.as_in_training():
            rate = noise_of(transformers_model(self.model))
        return rate and f"{rate} is on, and each row draws its own noise"

    def context_keys(self, length: int) -> dict[str, Any]:
        """The recipe keys that documents of this length need. A scaling that the user has chosen is kept."""
        kind = self.recipe.model.rope_scaling
        if self.context_length is None or length <= self.context_length:
            return {}
        if kind is None:
            return extension_keys(self._config, length)
        with_scaling(self._config, kind, length)  # to raise if the model does not take it
        return {"model.rope_scaling": kind}

    def _build(self, auto_class: Any, config: Any) -> Any:
        settings = self.recipe.model
        try:
            dtype = getattr(torch, settings.dtype)
            return on_meta_device(auto_class, config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        except Exception as error:  # a model's constructor raises whatever a wrong config leads it to
            raise PlanError(
                f"{auto_class.__name__} cannot build a {config.model_type} model from the config of {settings.name!r} "
                f"({first_line(error)}). Name a language model that transformers can load."
            ) from None

    @cached_property
    def reward_models(self) -> Weights:
        found = Weights()
        for name in self.recipe.rl.reward_models or ():
            model = self._build(AutoModelForSequenceClassification, load_pretrained(AutoConfig, self.recipe, name))
            found += weights_of(model.requires_grad_(False).parameters())
        return found

    def frozen_weights(self, stage: Stage) -> Weights:
        """Of the reference and reward models, which the method holds beside the trained one."""
        reference = Weights()
        if self.recipe.needs_reference_model:
            for weight, count in stage.weights.items():
                reference[weight._replace(is_trained=False)] += count
        return reference + self.reward_models

    def _stages(self, pp: int) -> list[Stage]:
        """Raises `ValueError` where the layers cannot be split so."""
        ranges = self.recipe.layer_ranges if pp == self.recipe.pp else None
        if pp == 1:
            (layers,) = given_ranges(ranges or [range(len(self.layers))], 1, len(self.layers))
            return [Stage(layers, self.weights, Weights())]
        split = Split(self.model, self.family, lone_mesh(pp=pp), ranges)
        held: list[set[Tensor]] = [set() for _ in split.ranges]
        for part in split.parts:
            if part.stage is not None:
                held[part.stage].update(part.module.parameters())
        tied = held[0] & held[-1]
        return [
            Stage(layers, weights_of(own), weights_of(own & tied))
            for layers, own in zip(split.ranges, held, strict=True)
        ]


def weights_of(tensors: Iterable[Tensor]) -> Weights:
    return Counter(Weight(tuple(one.shape), one.itemsize, one.requires_grad) for one in tensors)


def elements(weights: Weights, trained: bool | None = None) -> int:
    return sum(one.elements * count for one, count in weights.items() if trained in (None, one.is_trained))


def size(weights: Weights, trained: bool | None = None) -> int:
    """In bytes, as they are loaded."""
    chosen = ((one, count) for one, count in weights.items() if trained in (None, one.is_trained))
    return sum(one.elements * one.itemsize * count for one, count in chosen)


def _first_of_kind(layers: nn.ModuleList, config: Any) -> list[int]:
    """The first layer is a kind of its own, because the decoder also holds its input."""
    types = getattr(config, "layer_types", None) or ()
    firsts: dict[Any, int] = {}
    kinds = [0]
    for index, layer in list(enumerate(layers))[1:]:
        shapes = [(name, one.shape, one.requires_grad) for name, one in layer.named_parameters()]
        kinds.append(firsts.setdefault((*types[index : index + 1], *switches_of(layer), *shapes), index))
    return kinds
