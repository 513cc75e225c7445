"""What a recipe's model is, from its config alone: its class, and which media it takes. No weight is read.

`train`, `plan` and `inspect` all start here, so they refuse the same recipes with the same words.
"""

from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer, PreTrainedConfig

from seqshard.errors import RecipeError
from seqshard.patches.families.base import FAMILIES, Family, VisionFamily, registered_family
from seqshard.patches.structure import auto_class_of, is_saved_classifier
from seqshard.patches.vision.encoder import NOUNS, VisionEncoder
from seqshard.pretrained import LoadError, from_pretrained
from seqshard.recipe.model_config import configured, root_cause
from seqshard.recipe.quantization import check_quantization
from seqshard.recipe.saved_adapter import SavedAdapter
from seqshard.recipe.schema import Recipe
from seqshard.trainer.output.model_files import cached_commit


class Architecture(NamedTuple):
    auto_class: Any
    config: PreTrainedConfig
    """With the recipe's changes."""
    takes_media: bool


def read_architecture(recipe: Recipe) -> Architecture:
    config = load_pretrained(AutoConfig, recipe)
    check_quantization(recipe, config)
    check_vision_keys(recipe, config)
    auto_class = _choose_class(recipe, config)
    if recipe.model.changes_config:
        _check_fits_weights(auto_class, recipe, config)
    return Architecture(auto_class, config, bool(encoders_of(config)))


def load_pretrained(auto_class: Any, recipe: Recipe, reward_model: str | None = None, **options: Any) -> Any:
    """From `model.name`, with the recipe's changes to its config, or from the name of a reward model or teacher."""
    if "config" in options:  # the caller's, which has the changes and its labels
        options.pop("num_labels", None)
    elif reward_model is None and recipe.model.changes_config:
        if auto_class is AutoConfig:
            return configured(_load_unchanged(AutoConfig, recipe, **options), recipe)
        if hasattr(auto_class, "from_config"):
            # Beside a config, from_pretrained would hand its keys to the model.
            labels = {name: options.pop(name) for name in options.keys() & {"num_labels"}}
            options["config"] = load_pretrained(AutoConfig, recipe, **labels)
    loaded = _load_unchanged(auto_class, recipe, reward_model, **options)
    tokens = recipe.model.special_tokens if reward_model is None else None
    if tokens and auto_class in (AutoTokenizer, AutoProcessor):
        tokenizer = getattr(loaded, "tokenizer", loaded)
        tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
    return loaded


def on_meta_device(auto_class: Any, config: PreTrainedConfig, **options: Any) -> Any:
    """The model, with shapes but no values. `config` stays as it is."""
    with torch.device("meta"):
        return auto_class.from_config(deepcopy(config), **options)


def encoders_of(config: PreTrainedConfig) -> dict[tuple[str, ...], VisionEncoder]:
    """The model's encoders that seqshard trains, by the kinds of media that each takes."""
    family = FAMILIES.get(config.model_type, Family)()
    encoders = family.encoders(config) if isinstance(family, VisionFamily) else ()
    return {tuple(NOUNS[kind] for kind in encoder.kinds): encoder for encoder in encoders}


def check_vision_keys(recipe: Recipe, config: PreTrainedConfig | None) -> None:
    """`config` is None for a tokenizer without a model."""
    kinds = [kind for own in encoders_of(config) for kind in own] if config else []
    model = f"a {config.model_type} model" if config else "this model"
    if not kinds and (keys := recipe.vision.model_dump(exclude_unset=True, exclude_none=True)):
        raise RecipeError(f"vision.{next(iter(keys))} is set, but seqshard trains {model} on text only. Remove it.")
    if recipe.vision.video_sound and "audio" not in kinds:
        raise RecipeError(f"vision.video_sound is set, but seqshard trains {model} on no audio. Remove it.")
    if others := [kind for kind in recipe.vision.media or () if kind not in kinds]:
        raise RecipeError(f"vision.media has {others[0]}, but the media of {model} are: {', '.join(kinds)}. Remove it.")


def is_reward_model(config: PreTrainedConfig) -> bool:
    return is_saved_classifier(config) and config.num_labels == 1


def head_options(auto_class: Any) -> dict[str, Any]:
    return {"num_labels": 1} if auto_class is AutoModelForSequenceClassification else {}


def _load_unchanged(auto_class: Any, recipe: Recipe, reward_model: str | None = None, **options: Any) -> Any:
    key, name, revision = "model.name", recipe.model.name, recipe.model.revision
    expected = "a hub name, or a folder with a transformers model and its tokenizer or processor"
    if reward_model is not None:
        key, name, revision = recipe.frozen_key, reward_model, None
    elif (adapter := recipe.adapter) is not None and _has_own(adapter, auto_class):
        name, revision = str(adapter.folder), None
    elif adapter is not None:
        key = f"model.name {adapter.name!r} is an adapter, whose base model"
        expected = "that model's hub name or folder as base_model_name_or_path, in the adapter_config.json"
    try:
        loaded = from_pretrained(
            auto_class,
            name,
            trust_remote_code=recipe.model.trust_remote_code,
            how_to_trust="set model.trust_remote_code to true",
            expected=expected,
            **options | ({} if revision is None else {"revision": revision}),
        )
    except LoadError as error:
        raise RecipeError(f"{key} {error}") from None
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if revision is not None and isinstance(config := getattr(model, "config", model), PreTrainedConfig):
        config._commit_hash = cached_commit(name, revision)  # saving finds the source by it
    return loaded


def _has_own(adapter: SavedAdapter, auto_class: Any) -> bool:
    """The tokenizer or processor that it was trained with, which has its chat template and added tokens."""
    if auto_class is AutoProcessor:
        return adapter.has_processor
    return auto_class is AutoTokenizer and adapter.has_tokenizer


def _choose_class(recipe: Recipe, config: PreTrainedConfig) -> Any:
    """For a reward model, `config` gets one label."""
    name, method = recipe.model.name, recipe.method
    if is_saved_classifier(config) and not (method == "reward" and is_reward_model(config)):
        raise RecipeError(
            f"model.name {name!r} is a classifier with {config.num_labels} label(s), which method {method} would "
            "train with a random head. Name a language model."
        )
    if method != "reward":
        return auto_class_of(config)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise RecipeError(
            f"transformers has no sequence classifier for {config.model_type} models, so {name!r} cannot become a "
            "reward model. Choose a model of another family."
        )
    config.num_labels = 1
    return AutoModelForSequenceClassification


def _check_fits_weights(auto_class: Any, recipe: Recipe, config: PreTrainedConfig) -> None:
    """The changed `config` must fit the weights that were saved with the original one. This reads none of them."""
    keys, source = recipe.model, _load_unchanged(AutoConfig, recipe, num_labels=config.num_labels)
    build = partial(on_meta_device, auto_class, trust_remote_code=keys.trust_remote_code)
    before = {name: weight.shape for name, weight in build(source).named_parameters()}
    try:
        model = build(config)
    except Exception as error:  # a model's constructor raises whatever a wrong config leads it to
        key = "model.config" if keys.config else "model.rope_scaling"
        raise RecipeError(f"transformers cannot build the model with {key} ({root_cause(error)}). Change it.") from None
    after = {name: weight.shape for name, weight in model.named_parameters()}
    if differing := [name for name in before | after if before.get(name) != after.get(name)]:
        raise RecipeError(
            f"model.config changes which weights the model has, or their shapes, as that of {differing[0]}. "
            f"Those of {keys.name} would no longer fit, so remove the key that does this."
        )
    decoder = registered_family(model).decoder(model)
    if keys.rope_scaling and not any(hasattr(module, "rope_type") for module in decoder.modules()):
        raise RecipeError(
            f"model.rope_scaling is {keys.rope_scaling}, but this {config.model_type} model does not use the "
            "rope_parameters of its config. Remove it."
        )
