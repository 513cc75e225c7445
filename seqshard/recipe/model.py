"""A recipe's models: the trained one, and the frozen reference, reward models and teacher.

Each is loaded with the least memory that its sharding strategy allows.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    TrainingArguments,
    set_seed,
)
from transformers.integrations import deepspeed
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from seqshard.errors import RecipeError
from seqshard.loss.backends.select import check_liger, select_backend
from seqshard.parallel.mesh import init_mesh
from seqshard.parallel.sync import from_first_rank
from seqshard.patches.experts import expert_weights
from seqshard.patches.families.base import registered_family
from seqshard.patches.lazy_loading import load_lazily
from seqshard.patches.lazy_weights import read_weights
from seqshard.patches.loading import load_stage
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.structure import auto_class_of, head_of, is_packed, is_quantised, is_remote
from seqshard.pretrained import ZERO3_KEY_MAPPINGS
from seqshard.recipe import quantization
from seqshard.recipe.architecture import head_options, is_reward_model, load_pretrained
from seqshard.recipe.schema import MoESection, Recipe
from seqshard.recipe.teacher import check_context, teacher_config, teacher_tokenizer
from seqshard.recipe.tools import turn_options
from seqshard.recipe.vocabulary import fit_vocabulary
from seqshard.trainer.checks import SHARDED_STAGES
from seqshard.trainer.fields import parsed
from seqshard.trainer.integrations import check_layer_kernels
from seqshard.trainer.methods.reward_loading import import_reward, with_settings
from seqshard.trainer.sharding.base import MIXED_PRECISION_DTYPES
from seqshard.trainer.sharding.select import prepare_deepspeed, wants_fsdp

Collator = Callable[[Any], dict[str, Any]]


def load_model(
    auto_class: Any, recipe: Recipe, config: PreTrainedConfig, args: TrainingArguments, reward_model: str | None = None
) -> PreTrainedModel:
    _check_kernels(recipe, config, args.device)
    model = _load_weights(auto_class, recipe, config, args, reward_model)
    if reward_model is None:
        fit_vocabulary(model, recipe)
    return model


def match_first_rank(model: PreTrainedModel) -> None:
    """For ranks with a skeleton. Only loading decides which weights stay in fp32, and whether the head is tied."""
    head: Any = head_of(model)
    dtypes = {name: tensor.dtype for name, tensor in _unpacked_tensors(model).items()}
    dtypes, is_tied = from_first_rank((dtypes, head.weight is model.get_input_embeddings().weight))
    if not is_tied and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    for name, tensor in _unpacked_tensors(model).items():
        tensor.data = tensor.data.to(dtypes[name])


def configure_aux_loss(model: PreTrainedModel, keys: MoESection, collator: Collator) -> Collator:
    """Gives the collator to train with, whose batches say whether the load-balancing loss is on.

    The config, which is saved, stays as it is.
    """
    family, model_type = registered_family(model), model.config.model_type
    given = keys.model_dump(exclude_unset=True, exclude_none=True)
    if given and not any(map(family.is_router, model.modules())):
        raise RecipeError(f"moe.{next(iter(given))} is set, but this {model_type} model has no experts. Remove it.")
    if (coefficient := keys.balance_coefficient) is None:
        return collator
    model.router_aux_loss_coef = coefficient
    if family.balance_coefficient(model) != coefficient:
        raise RecipeError(
            f"moe.balance_coefficient is set, but a {model_type} model has no load-balancing loss. Remove it."
        )
    return partial(_with_flag, collator, coefficient > 0)


class FrozenModels:
    """Construction finds all that is quick to find, so that a wrong name fails before any model is loaded."""

    def __init__(self, recipe: Recipe, config: PreTrainedConfig) -> None:
        """`config` is the trained model's."""
        self._recipe, self._teacher = recipe, None
        if recipe.distill.teacher is not None:
            own = teacher_config(recipe)
            quantization.check_bitsandbytes(recipe, own)
            self._teacher = own, teacher_tokenizer(recipe, own, config)
            check_context(recipe, own, config)
        try:
            self._functions = [import_reward(path) for path in recipe.rl.reward_functions or ()]
        except ValueError as error:
            raise RecipeError(f"rl.reward_functions: {error}") from None
        try:
            self._functions = with_settings(self._functions, parsed(recipe.rl.reward_kwargs or {}))
        except ValueError as error:
            raise RecipeError(f"rl.reward_kwargs: {error}") from None
        self._turn_options = turn_options(recipe)
        self._reward_models = [self._describe(name) for name in recipe.rl.reward_models or ()]
        self.models: list[PreTrainedModel] = []

    def _describe(self, name: str) -> tuple[str, PreTrainedConfig, Any]:
        if (Path(name) / "adapter_config.json").is_file():
            raise RecipeError(
                f"rl.reward_models {name!r} is an adapter. Train it with lora.merge, and name the merged model."
            )
        config = load_pretrained(AutoConfig, self._recipe, name)
        if not is_reward_model(config):
            raise RecipeError(
                f"rl.reward_models {name!r} is not a sequence classifier with one label, so its scores would be "
                "random. Train it with method: reward first."
            )
        quantization.check_quantization(self._recipe, config, name)
        quantization.check_bitsandbytes(self._recipe, config)
        return name, config, load_pretrained(AutoTokenizer, self._recipe, name)

    def load(self, auto_class: Any, config: PreTrainedConfig, args: TrainingArguments) -> dict[str, Any]:
        """The trainer's keyword arguments. `auto_class` and `config` are the trained model's."""
        recipe, options = self._recipe, dict(self._turn_options)
        for name, own, _ in self._reward_models:
            self.models.append(load_model(AutoModelForSequenceClassification, recipe, own, args, name))
        if recipe.is_rewarded:
            tokenizers = [tokenizer for _, _, tokenizer in self._reward_models]
            options["rewards"] = [*self._functions, *zip(self.models, tokenizers, strict=True)]
        if self._teacher is not None:
            own, options["teacher_tokenizer"] = self._teacher
            options["teacher"] = load_model(auto_class_of(own), recipe, own, args, recipe.distill.teacher)
            self.models.append(options["teacher"])
        if recipe.needs_reference_model:
            set_seed(recipe.train.seed)  # as for the trained model, in case the checkpoint lacks a weight
            options["reference_model"] = load_model(auto_class, recipe, config, args)
            self.models.append(options["reference_model"])
        return options


def check_loss_backend(recipe: Recipe, device: torch.device) -> None:
    try:
        if recipe.method != "reward":  # a classifier has no fused head
            select_backend(recipe.model.loss_backend, device)
    except ValueError as error:
        raise RecipeError(f"model.loss_backend: {error}") from None


def _check_kernels(recipe: Recipe, config: PreTrainedConfig, device: torch.device) -> None:
    """`Trainer` does so too, but only after minutes of loading."""
    try:
        if recipe.model.liger_layers:
            check_liger(device)
        check_layer_kernels(config, device, runs_inductor=recipe.model.compile_layers)
    except ValueError as error:
        raise RecipeError(str(error)) from None


def _load_weights(
    auto_class: Any, recipe: Recipe, config: PreTrainedConfig, args: TrainingArguments, reward_model: str | None
) -> PreTrainedModel:
    dtype = getattr(torch, recipe.model.dtype)
    load = partial(_load_complete, auto_class, recipe, reward_model, dtype=dtype, **head_options(auto_class))
    prepare_deepspeed(args)
    if is_quantised(config) or recipe.model.quantization:
        # Under ZeRO-3 even the skeleton would be built in collectives.
        quantization.check_quantization(recipe, config, reward_model, _launched_sharding(args))
        skeleton, frozen = _skeleton(auto_class, recipe, config), reward_model is not None
        quantization.check_bitsandbytes(recipe, config)
        quantization.announce(skeleton, recipe, reward_model or recipe.model.name, frozen=frozen)
        if quantization.needs_bitsandbytes(recipe, config):
            return _load_packed(load, skeleton, recipe, args, frozen)
        load = partial(quantization.load_plain, load, config)
    if recipe.pp > 1:
        return _load_stage(load, recipe, args, None if reward_model else recipe.layer_ranges)
    if deepspeed.is_deepspeed_zero3_enabled():  # transformers shards each layer as it builds it
        return load_lazily(load, key_mapping=ZERO3_KEY_MAPPINGS.get(config.model_type))
    model = load_lazily(load)  # Trainer reads what is left, once it knows this rank's part
    if not wants_fsdp(args):
        read_weights(model.to(args.device), but=expert_weights(model).values() if recipe.ep > 1 else ())
    return model


def _load_complete(auto_class: Any, recipe: Recipe, reward_model: str | None, **options: Any) -> PreTrainedModel:
    """transformers gives a weight that it does not find new values, and only warns. A score head is meant to be new."""
    model, report = load_pretrained(auto_class, recipe, reward_model, output_loading_info=True, **options)
    if is_remote(model) and model.config.model_type in CONFIG_MAPPING_NAMES:
        raise RecipeError(
            f"{reward_model or recipe.model.name} brings its own {type(model).__name__}, but the family for "
            f"{model.config.model_type!r} is known to be exact only for transformers' class. Set "
            "model.trust_remote_code to false, or give it a model type and a family of its own: docs/design.md."
        )
    quantization.check_scales_used(model, report["unexpected_keys"], reward_model or recipe.model.name)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("score.")):
        others = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise RecipeError(
            f"{reward_model or recipe.model.name} lacks the weight {missing[0]}{others}, which would start untrained. "
            "Give a complete checkpoint, or if you mean that, load this one with transformers and save it again."
        )
    return model


def _skeleton(auto_class: Any, recipe: Recipe, config: PreTrainedConfig) -> PreTrainedModel:
    """The plain model, with its weights on the meta device."""
    dtype = getattr(torch, recipe.model.dtype)
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(deepcopy(config), dtype=dtype, trust_remote_code=recipe.model.trust_remote_code)
    model.tie_weights()
    return model


def _unpacked_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """bitsandbytes lists a packed weight's scales beside it, which a layer without values lacks."""
    layers = [name for name, module in model.named_modules() if is_packed(module)]
    packed = tuple(f"{name}.{part}" for name in layers for part in ("weight", "SCB"))
    return {name: one for name, one in model.state_dict(keep_vars=True).items() if not name.startswith(packed)}


def _load_packed(
    load: quantization.Load, skeleton: PreTrainedModel, recipe: Recipe, args: Any, frozen: bool
) -> PreTrainedModel:
    """Under FSDP2 only rank 0 quantises, and Trainer sends the others their shards of those layers."""
    config, is_fsdp = skeleton.config, wants_fsdp(args)
    compute_dtype = MIXED_PRECISION_DTYPES.get(args.mixed_precision, skeleton.dtype)
    # bitsandbytes' checkpoints cannot be read in parts, so there the first rank to hold some experts sends those too.
    if not is_fsdp or dist.get_rank() < (recipe.ep if quantization.ships_packed(config) else 1):
        options = {"device": args.device, "compute_dtype": compute_dtype, "on_host": is_fsdp, "frozen": frozen}
        return quantization.load_packed(load, skeleton, recipe, lazily=is_fsdp or recipe.ep > 1, **options)
    model = skeleton if quantization.ships_packed(config) else load_lazily(quantization.load_plain, load, config)
    if kind := quantization.packed_format(recipe, config, frozen=frozen):
        return quantization.pack(model, recipe, kind, compute_dtype, frozen=frozen, with_values=False)
    quantization.without_quantization(config)
    return model


def _launched_sharding(args: TrainingArguments) -> str | None:
    if deepspeed.is_deepspeed_zero3_enabled():
        return "zero3"
    return "fsdp2" if wants_fsdp(args) else None


def _load_stage(load: Callable[..., PreTrainedModel], recipe: Recipe, args: Any, ranges: Any) -> PreTrainedModel:
    if wants_fsdp(args) or args.deepspeed_plugin is not None:
        raise RecipeError(SHARDED_STAGES)
    try:
        return load_stage(load, mesh=init_mesh(recipe.sp, recipe.pp, recipe.ep), layer_ranges=ranges)
    except ValueError as error:
        raise RecipeError(str(error)) from None


def _with_flag(collator: Collator, with_aux_loss: bool, rows: Any) -> dict[str, Any]:
    return {**collator(rows), ROUTER_FLAG: with_aux_loss}
