"""A recipe's model as training would set it up, but on the meta device: its weights, layer by layer."""

from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification

from seqshard.errors import UnsupportedModelError, first_line
from seqshard.mixers.base import Mixer
from seqshard.parallel.layer_ranges import given_ranges
from seqshard.parallel.mesh import Mesh
from seqshard.patches.checks.modules import family_of
from seqshard.patches.dropout import Dropout, all_but_named
from seqshard.patches.experts import expert_weights, routed_experts
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.parallelize import parallelize
from seqshard.patches.pipeline.split import Split
from seqshard.patches.prefixes import noise_of
from seqshard.patches.replay import check_replay
from seqshard.patches.state import patch_of
from seqshard.patches.structure import head_of, layer_list, switches_of, transformers_model
from seqshard.plan.choices import PlanError
from seqshard.plan.fake_quantization import act_packed
from seqshard.plan.media import RowMedia, largest_media
from seqshard.plan.optimizer_state import OptimizerState
from seqshard.plan.weights import Weight, Weights, as_frozen, elements, trained_of
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import load_pretrained, on_meta_device, read_architecture
from seqshard.recipe.model import configure_aux_loss
from seqshard.recipe.model_config import extension_keys, with_scaling
from seqshard.recipe.quantization import PackedBytes, packed_bytes, packed_format
from seqshard.recipe.saved_adapter import resolve_adapter
from seqshard.recipe.schema import ModelSection, Recipe, TrainSection
from seqshard.recipe.teacher import teacher_config
from seqshard.recipe.training_args import check_arguments
from seqshard.recipe.vocabulary import fit_vocabulary
from seqshard.trainer.bias_update import BiasUpdate
from seqshard.trainer.context_length import context_length
from seqshard.trainer.optimizers.muon import hidden_matrices


class Stage(NamedTuple):
    layers: range
    weights: Weights
    tied: Weights
    """Those that the other end of the pipeline has too."""
    teacher: "Stage | None" = None
    """The same stage of a distillation's teacher."""


def lone_mesh(sp: int = 1, sp_rank: int = 0, pp: int = 1, sp_nodes: tuple[int, ...] = ()) -> Mesh:
    """A mesh with no process group behind it."""
    groups: Any = SimpleNamespace(get_group=lambda name: None)
    return Mesh(
        groups, torch.device("cpu"), sp_rank, sp, dp_rank=0, dp_size=1, pp_rank=0, pp_size=pp, sp_nodes=sp_nodes
    )


class MetaModel:
    """It raises what `seqshard train` would raise for this model and these keys."""

    def __init__(self, recipe: Recipe, media_share: float | None = None) -> None:
        self.recipe = recipe = resolve_adapter(recipe)
        self.optimizer = OptimizerState.of(recipe)
        unplanned = _unplanned(recipe)
        check_arguments(_for_this_machine(unplanned, self.optimizer))
        auto_class, self.config, self.takes_media = read_architecture(unplanned)
        self.media = RowMedia.of(unplanned, self.config, media_share)
        self.model = model = self._build(auto_class, self.config)
        self.family = family_of(model)
        configure_aux_loss(model, recipe.moe, dict)
        self.packed_format, packed = packed_format(recipe, self.config), _packed_layers(model, recipe)
        fit_vocabulary(model, unplanned)
        with torch.device("meta"):
            freeze_and_adapt(model, recipe, with_weights=False, kinds=self.media.trained)
        self.packed_layers = set(packed)
        act_packed(packed, self.packed_format)
        parallelize(model, lone_mesh())
        if recipe.moe.bias_update_rate:
            BiasUpdate(model, recipe.moe.bias_update_rate, accelerator=None)  # to raise
        if recipe.is_online and recipe.rl.replay_routing:
            check_replay(transformers_model(model))
        model.train()
        self.decoder: Any = self.family.decoder(model)
        self.layers = layer_list(self.decoder)
        if not self.layers:
            raise UnsupportedModelError(
                f"{type(self.decoder).__name__} has no list of layers, so it cannot be planned."
            )
        self._weights_of = weights_of = _Describer(
            {layer.weight: sizes for layer, sizes in packed.items()},
            {module.weight for module in model.modules() if isinstance(module, nn.Embedding)},
            hidden_matrices(model),
            set(expert_weights(model).values()),
        )
        self.weights = weights_of(model.parameters())
        self.layer_weights = [weights_of(layer.parameters()) for layer in self.layers]
        self.teacher_config = teacher_config(unplanned) if recipe.distill.teacher else None
        self.teacher = MetaModel(_of_teacher(recipe), media_share=0) if recipe.distill.teacher else None
        """As if it were trained, for the dry run of its forward."""
        counts = [module.num_experts for module in routed_experts(model)]
        self.expert_count: int = gcd(*counts, self.teacher.expert_count if self.teacher else 0)
        """It divides the routed experts of each layer, and of a teacher's. 0 if there are none."""
        self.largest_module = max(elements(weights_of(one.parameters(recurse=False))) for one in model.modules())
        ends = model.get_input_embeddings(), head_of(model)
        self.embeddings, self.head = (weights_of(end.parameters()) for end in ends)
        self.is_tied = not set(ends[0].parameters()).isdisjoint(ends[1].parameters())
        self.largest_media = largest_media(unplanned, model.config, self.media.kinds)
        encoders = self.family.encoder_weights(model) if isinstance(self.family, VisionFamily) else ()
        self.trains_encoder = any(weight.requires_grad for weight in encoders)
        """Then it runs on a batch of text too, so that its weights get a gradient."""
        needs_gradient = self.trains_encoder or bool(trained_of(self.embeddings))
        self.kinds = _first_of_kind(self.layers, self.decoder.config, needs_gradient)
        """For each layer, the one that a dry run takes for it."""
        self.position_limit = patch_of(model).position_limit
        self.context_length = context_length(self.config) if self.position_limit is None else None
        """Of rotary positions, which a recipe can extend."""
        self.stages = cache(self._stages)

    def runs(self, kind: type[Mixer]) -> bool:
        return any(issubclass(mixer, kind) for mixer in self.family.mixers)

    @property
    def has_blocks(self) -> bool:
        """Whether the tokens of an image attend to each other both ways."""
        return isinstance(self.family, VisionFamily) and self.family.block_argument(self.config) is not None

    def attention_size(self, name: str) -> Any:
        """The decoder's setting of this name, or None. Where layers differ, as Gemma 4's do, it is the largest."""
        config = self.decoder.config
        if name in (getattr(config, "per_layer_attributes", None) or ()):
            return max(getattr(layer, name) or 0 for layer in config.per_layer_config)
        return getattr(config, name, None)

    def as_in_training(self) -> AbstractContextManager[None]:
        """Without the dropout that the recipe's method turns off."""
        recipe = self.recipe
        disabled = recipe.data_method != "sft" and all_but_named(recipe.lora.dropout, recipe.model.config or {})
        return Dropout(self.model, disabled).off()

    @cached_property
    def why_unshared(self) -> str | None:
        """Why training would compute a common prefix for each row, if so."""
        if not self.recipe.model.share_prefixes:
            return "model.share_prefixes is false"
        with self.as_in_training():
            rate = noise_of(transformers_model(self.model), with_media=bool(self.largest_media))
        return rate and f"{rate} is on, and each row draws its own noise"

    def context_keys(self, length: int) -> dict[str, Any]:
        """The recipe keys that documents of this length need. A scaling that the user has chosen is kept."""
        kind = self.recipe.model.rope_scaling
        if self.context_length is None or length <= self.context_length:
            return {}
        if kind is None:
            return extension_keys(self.config, length)
        with_scaling(self.config, kind, length)  # to raise if the model does not take it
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
    def reward_configs(self) -> dict[str, Any]:
        return {name: load_pretrained(AutoConfig, self.recipe, name) for name in self.recipe.rl.reward_models or ()}

    @cached_property
    def reward_models(self) -> list[Any]:
        configs = (self.reward_configs[name] for name in self.recipe.rl.reward_models or ())
        return [self._build(AutoModelForSequenceClassification, config).requires_grad_(False) for config in configs]

    @cached_property
    def reward_weights(self) -> Weights:
        return sum(map(self._frozen, self.reward_models), Weights())

    def _frozen(self, model: Any) -> Weights:
        packed = {layer.weight: sizes for layer, sizes in _packed_layers(model, self.recipe, frozen=True).items()}
        return as_frozen(_Describer(packed, routed=set(expert_weights(model).values()))(model.parameters()))

    def frozen_weights(self, stage: Stage) -> Weights:
        """Of the reference, the reward models and the teacher, which the method holds beside the trained one."""
        recipe, reference = self.recipe, Weights()
        if stage.teacher is not None:
            reference = stage.teacher.weights
        elif recipe.needs_reference_model:
            reference = stage.weights
        elif recipe.adapter is not None and (recipe.method == "dpo" or recipe.rl.kl_coefficient):
            reference = trained_of(stage.weights)  # the adapter as it came
        return as_frozen(reference) + self.reward_weights

    def _stages(self, pp: int) -> list[Stage]:
        """Raises `ValueError` where the layers cannot be split so."""
        stages = self._own_stages(pp)
        if self.teacher is None:
            return stages
        theirs = self.teacher.stages(pp)
        if pp == 1:  # only then may it be quantised
            theirs = [theirs[0]._replace(weights=self._frozen(self.teacher.model))]
        return [own._replace(teacher=other) for own, other in zip(stages, theirs, strict=True)]

    def _own_stages(self, pp: int) -> list[Stage]:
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
            Stage(layers, self._weights_of(own), self._weights_of(own & tied))
            for layers, own in zip(split.ranges, held, strict=True)
        ]


def _unplanned(recipe: Recipe) -> Recipe:
    """Without the keys that wait for the plan."""
    model = recipe.model.model_copy(update={"rope_scaling": None})
    return recipe.model_copy(update={"pp": 1, "ep": 1, "sharding": None, "shard_size": None, "model": model})


def _of_teacher(recipe: Recipe) -> Recipe:
    shared = recipe.model.model_dump(include={"trust_remote_code", "dtype", "exchange", "share_prefixes"})
    model = ModelSection(name=str(recipe.distill.teacher), **shared)
    train = TrainSection(mixed_precision=recipe.train.mixed_precision)
    return Recipe(output_dir=recipe.output_dir, model=model, data=recipe.data, train=train)


def _for_this_machine(recipe: Recipe, optimizer: OptimizerState) -> Recipe:
    """The trackers and bitsandbytes need only be installed where the recipe trains."""
    changes: dict[str, Any] = {"report_to": None}
    if optimizer.needs_bitsandbytes:
        changes["arguments"] = (recipe.train.arguments or {}) | {"optim": "adamw_torch"}
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=changes)})


@dataclass(frozen=True)
class _Describer:
    """Knows what a tensor does not say of itself."""

    packed: Mapping[Tensor, PackedBytes]
    embeddings: Set[Tensor] = frozenset()
    matrices: Set[Tensor] = frozenset()
    routed: Set[Tensor] = frozenset()

    def __call__(self, tensors: Iterable[Tensor]) -> Weights:
        return Weights(map(self._weight, tensors))

    def _weight(self, one: Tensor) -> Weight:
        roles = one in self.embeddings, one in self.matrices
        return Weight(
            tuple(one.shape), one.itemsize, one.requires_grad, *roles, self.packed.get(one), one in self.routed
        )


def _packed_layers(model: Any, recipe: Recipe, frozen: bool = False) -> dict[Any, PackedBytes]:
    return {model.get_submodule(name): sizes for name, sizes in packed_bytes(model, recipe, frozen=frozen).items()}


def _first_of_kind(layers: nn.ModuleList, config: Any, needs_gradient: bool) -> list[int]:
    """The first layer is a kind of its own, because the decoder also holds its input.

    `needs_gradient` is of that input. A frozen layer keeps nothing for backward, unless a trained one comes before it.
    """
    types = getattr(config, "layer_types", None) or ()
    firsts: dict[Any, int] = {}
    kinds = [0]
    for index, layer in list(enumerate(layers))[1:]:
        shapes = [(name, one.shape, one.requires_grad) for name, one in layer.named_parameters()]
        needs_gradient = needs_gradient or any(one.requires_grad for one in layers[index - 1].parameters())
        kind = needs_gradient, *types[index : index + 1], *switches_of(layer), *shapes
        kinds.append(firsts.setdefault(kind, index))
    return kinds
