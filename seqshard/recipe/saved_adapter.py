"""A `model.name` that is a PEFT adapter: the recipe then loads that adapter's base model, and trains the adapter on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from seqshard.data.digests import files_digest
from seqshard.errors import RecipeError, first_line
from seqshard.hub_errors import hub_failure
from seqshard.recipe.lora_settings import check_lora_arguments, unsupported_setting
from seqshard.recipe.schema import LoRASection, ModelSection, Recipe
from seqshard.trainer.export import adapter_base
from seqshard.trainer.export.source import TOKENIZER_FILES, read_json
from seqshard.trainer.output.model_files import BASE_QUANTIZATION

_WEIGHTS = (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    """As the recipe gave it."""
    folder: Path
    """For a Hub name, its snapshot in the cache."""
    settings: dict[str, Any]
    """Its adapter_config.json."""

    @property
    def weights(self) -> Path:
        return next(path for name in _WEIGHTS if (path := self.folder / name).is_file())

    @property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer_config.json").is_file()

    @property
    def has_processor(self) -> bool:
        return self.has_tokenizer and any(self.folder.glob("*processor_config.json"))

    def fingerprint(self) -> str:
        """Of all of its weights, wherever they are."""
        return files_digest([self.weights], full=True)

    def state(self) -> dict[str, torch.Tensor]:
        with self.reading():
            if self.weights.suffix == ".safetensors":
                return load_file(self.weights)
            return torch.load(self.weights, "cpu", weights_only=True)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            raise RecipeError(f"{self.weights} is damaged ({first_line(error)}). Copy or download it again.") from None

    def config(self) -> Any:
        """A new `LoraConfig`."""
        from peft import LoraConfig

        try:
            return LoraConfig.from_pretrained(str(self.folder))
        except (ImportError, TypeError, ValueError) as error:
            raise RecipeError(f"PEFT cannot read the config of {self.name} ({first_line(error)}).") from None


def resolve_adapter(recipe: Recipe) -> Recipe:
    """The recipe as it is, unless `model.name` is an adapter. Then it names the base, and has `Recipe.adapter`."""
    if recipe.adapter is not None:
        return recipe
    keys = recipe.model
    if keys.revision is not None and os.path.isdir(keys.name):
        raise RecipeError(f"model.revision is for a model on the Hub, but {keys.name} is a folder. Remove it.")
    if not keys.may_be_adapter or (folder := _adapter_folder(keys)) is None:
        if mistake := next(recipe.lora_mistakes(), None):
            raise RecipeError(mistake)
        return recipe
    adapter = _read(keys.name, folder)
    _check_can_go_on(adapter, recipe.method)
    return recipe.continuing(adapter, _base_keys(adapter, keys), _lora_keys(adapter, recipe))


def _adapter_folder(keys: ModelSection) -> Path | None:
    name, config = keys.name, None
    if os.path.isdir(name):
        if adapter_base.model_weights(Path(name)):
            raise RecipeError(f"model.name {name!r} holds both a model and an adapter. Move one to another folder.")
        return Path(name)
    # Without that file it is a model. If the Hub fails, loading the model's config says why, or finds it in the cache.
    with suppress(Exception):
        config = Path(hf_hub_download(name, ADAPTER_CONFIG_NAME, revision=keys.revision))
    if config is None:
        return None
    try:
        files = [ADAPTER_SAFE_WEIGHTS_NAME, BASE_QUANTIZATION, *TOKENIZER_FILES]
        snapshot_download(name, revision=config.parent.name, allow_patterns=files)
        if not (config.parent / ADAPTER_SAFE_WEIGHTS_NAME).exists():
            snapshot_download(name, revision=config.parent.name, allow_patterns=ADAPTER_WEIGHTS_NAME)
    except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
        cause = hub_failure(error, name, "model", keys.revision) or first_line(error)
        raise RecipeError(f"model.name {name!r} cannot be loaded: {cause}") from None
    return config.parent


def _read(name: str, folder: Path) -> SavedAdapter:
    try:
        settings = dict(read_json(folder / ADAPTER_CONFIG_NAME))
    except (OSError, TypeError, ValueError) as error:
        raise RecipeError(
            f"The {ADAPTER_CONFIG_NAME} of {name} cannot be read ({first_line(error)}). Copy or download it again."
        ) from None
    if not any((folder / file).is_file() for file in _WEIGHTS):
        raise RecipeError(f"model.name {name!r} is an adapter without {_WEIGHTS[0]}. Copy or download it again.")
    return SavedAdapter(name, folder, settings)


def _check_can_go_on(adapter: SavedAdapter, method: str) -> None:
    kind, task = adapter.settings.get("peft_type"), adapter.settings.get("task_type") or "CAUSAL_LM"
    if kind != "LORA":
        cause = f"is a {kind} adapter, and seqshard trains only LoRA"
    elif task != (wanted := "SEQ_CLS" if method == "reward" else "CAUSAL_LM"):
        cause = f"is an adapter for {task}, but method {method} trains one for {wanted}"
    elif setting := unsupported_setting(adapter.config()):
        cause = f"is an adapter with {setting}"
    else:
        return
    raise RecipeError(f"model.name {adapter.name!r} {cause}. Merge it into its base model, and name the result.")


def _base_keys(adapter: SavedAdapter, keys: ModelSection) -> ModelSection:
    base, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
    remedy = f"Put the model that it was trained on in base_model_name_or_path, in its {ADAPTER_CONFIG_NAME}."
    if not base or not isinstance(base, str):
        raise RecipeError(f"model.name {adapter.name!r} is an adapter that names no base model. {remedy}")
    # An adapter that has been moved still has its own base with it.
    if Path(base).name.startswith(adapter_base.PREFIX) and (own := adapter.folder / Path(base).name).is_dir():
        base = str(own)
    if os.path.isfile(os.path.join(base, ADAPTER_CONFIG_NAME)):
        raise RecipeError(f"model.name {adapter.name!r} is an adapter whose base, {base}, is an adapter too. {remedy}")
    changes = {"name": base, "revision": None if os.path.isdir(base) else revision}
    if "quantization" not in keys.model_fields_set and (quantization := _trained_quantization(adapter)):
        changes["quantization"] = quantization
    return keys.model_copy(update=changes)


def _trained_quantization(adapter: SavedAdapter) -> str | None:
    """The adapter has learned to make up for that rounding, and its user may have no room for the full weights."""
    settings = read_json(adapter.folder / BASE_QUANTIZATION)
    if settings.get("load_in_8bit"):
        return "int8"
    if settings.get("load_in_4bit") and settings.get("bnb_4bit_quant_type") == "nf4":
        return "nf4"
    if settings:
        raise RecipeError(
            f"model.name {adapter.name!r} was trained on a base that was quantised as no recipe can: see its "
            f"{BASE_QUANTIZATION}. Set model.quantization to nf4 or int8, or to null for the full weights."
        )
    return None


def _lora_keys(adapter: SavedAdapter, recipe: Recipe) -> LoRASection:
    """A key may repeat what the adapter has. Those that name modules are compared once there is a model."""
    keys, config = recipe.lora, adapter.config()
    own = {"rank": config.r, "alpha": float(config.lora_alpha)}
    given = [(f"lora.{key}", getattr(keys, key), own[key]) for key in own if getattr(keys, key) is not None]
    given += [(f"lora.arguments.{key}", new, getattr(config, key)) for key, new in check_lora_arguments(recipe).items()]
    for key, new, old in given:
        if _comparable(new) != _comparable(old):
            raise RecipeError(contradiction(adapter, key, new, old))
    # The other methods compare forwards with each other, and keep only dropout that the recipe asks for.
    if recipe.data_method == "sft" and "dropout" not in keys.model_fields_set:
        own["dropout"] = config.lora_dropout
    return keys.model_copy(update=own)


def contradiction(adapter: SavedAdapter, key: str, new: Any, old: Any) -> str:
    return (
        f"{key} is {new}, but model.name {adapter.name!r} is an adapter with {old}. Remove the key to train that "
        "adapter on. For a new one, merge it into its base model and name the result."
    )


def _comparable(value: Any) -> Any:
    return sorted(value) if isinstance(value, list | set | tuple) else value
