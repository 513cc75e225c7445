"""A recipe's `model.config` and `model.rope_scaling`, applied to the model's config."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from difflib import get_close_matches
from functools import reduce
from operator import getitem
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from seqshard.errors import RecipeError, reason, shortened
from seqshard.recipe.schema import Recipe
from seqshard.trainer.context_length import Settings, context_length, has_rope, scaled, scalings
from seqshard.trainer.fields import parsed

_ROPE_TYPES = get_type_hints(RopeParameters)
_SET_ELSEWHERE = {
    "dtype": "Set model.dtype.",
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], "It follows the tokenizer."),
    **dict.fromkeys(
        ["architectures", "auto_map", "model_type", "quantization_config", "transformers_version", "_name_or_path"],
        "It describes the model's files.",
    ),
}


def configured(config: PreTrainedConfig, recipe: Recipe) -> PreTrainedConfig:
    """As the saved model's config will be read. The scaling comes last, so it starts from an overridden limit."""
    if overrides := recipe.model.config:
        settings = config.to_dict()
        changes = dict(_read_override(config, settings, key, value) for key, value in overrides.items())
        config = _changed(config, changes, "model.config")
    if (kind := recipe.model.rope_scaling) is not None:
        config = with_scaling(config, kind, recipe.data.max_length)
    return config


def with_scaling(config: PreTrainedConfig, kind: str, length: int) -> PreTrainedConfig:
    key, limit = f"model.rope_scaling is {kind}", context_length(config)
    if limit is None or not has_rope(config):
        raise RecipeError(f"{key}, but this {config.model_type} model has no rotary positions to scale. Remove it.")
    if length <= limit:
        raise RecipeError(
            f"{key}, but data.max_length ({length:,}) is within the model's context of {limit:,} tokens, so there is "
            "nothing to extend. Remove it, or raise data.max_length."
        )
    try:
        return _scaled_config(config, kind, length)
    except RecipeError as error:
        raise RecipeError(f"{error} In its place, set {spelled(extension_keys(config, length))}.") from None


def extension_keys(config: PreTrainedConfig, length: int) -> Settings:
    """The recipe keys with which a model with rotary positions takes documents of `length` tokens."""
    kind = min(scalings(config), default="yarn")
    if has_rope(config) and kind in ("yarn", "linear", "dynamic"):
        with suppress(RecipeError):
            _scaled_config(config, kind, length)
            return {"model.rope_scaling": kind}
    # Llama 3's scaling has a factor too. LongRoPE has one for each frequency, which only a search can find.
    changes = scaled(config, kind, length) if kind == "llama3" else {"max_position_embeddings": length}
    return {f"model.config.{_text_prefix(config)}{path}": value for path, value in changes.items()}


def spelled(keys: Settings) -> str:
    return " and ".join(f"{key}={value}" for key, value in keys.items())


def root_cause(error: Exception) -> str:
    """A strict dataclass wraps the error that says what is wrong."""
    inner = error.__cause__ if isinstance(error.__cause__, Exception) else error
    return f"{type(inner).__name__}: {shortened(reason(inner), 200)}"


def _scaled_config(config: PreTrainedConfig, kind: str, length: int) -> PreTrainedConfig:
    if others := sorted(scalings(config) - {kind}):
        raise RecipeError(
            f"model.rope_scaling is {kind}, which would discard the {others[0]} scaling that the model has learned."
        )
    changes = {_text_prefix(config) + path: value for path, value in scaled(config, kind, length).items()}
    return _changed(config, changes, f"model.rope_scaling: {kind}", remedy="")


def _changed(config: PreTrainedConfig, changes: Settings, key: str, remedy: str = " Change it.") -> PreTrainedConfig:
    """Built anew, so that transformers validates it and derives from it as it will on loading."""
    settings = config.to_dict()
    for path, value in changes.items():
        *sections, name = path.split(".")
        reduce(getitem, sections, settings)[name] = value
    try:
        rebuilt = type(config).from_dict(settings)
    except Exception as error:  # the validators' errors have no base class in common
        raise RecipeError(f"A {config.model_type} config does not take {key} ({root_cause(error)}).{remedy}") from None
    kept = dict(_entries(rebuilt.to_dict()))
    for path, value in changes.items():
        if kept.get(path) != value:
            raise RecipeError(
                f"A {config.model_type} config does not take {key}: it turns {path}={value} into {kept.get(path)}."
                + remedy
            )
    vars(rebuilt).update({name: vars(config)[name] for name in vars(config).keys() & {"_commit_hash"}})
    return rebuilt


def _read_override(config: PreTrainedConfig, settings: Settings, key: str, given: Any) -> tuple[str, Any]:
    """The key's path in `settings`, and its value in the type that belongs there."""
    known, prefix = dict(_entries(settings)), _text_prefix(config)
    spellings = {path.lower(): path for path in known}
    for start, part in (("", config), (prefix, config.get_text_config())):
        spellings |= {start + alias: start + name for alias, name in part.attribute_map.items()}
    parent, _, name = (path := spellings.get(key.lower(), key)).rpartition(".")
    is_rope = f"{parent}.rope_type" in known and name in _ROPE_TYPES
    if name in _SET_ELSEWHERE:
        raise RecipeError(f"model.config.{key} cannot be overridden. {_SET_ELSEWHERE[name]}")
    if not is_rope and (path not in known or _is_unread(config, known, path)):
        raise RecipeError(f"model.config.{key} is no key that a {config.model_type} config reads. {_hint(known, path)}")
    if isinstance(known.get(path), dict):
        inside = next((other for other in known if other.startswith(f"{path}.")), f"{path}.KEY")
        raise RecipeError(f"model.config.{key} is a section. Give it keys, such as model.config.{inside}.")
    if given is None and not is_rope:
        return path, None  # the config's class says whether it may be
    try:
        value = _typed(given, known.get(path), _ROPE_TYPES[name] if is_rope else None)
    except ValueError as error:
        raise RecipeError(f"model.config.{key} is {given!r}, but {error}.") from None
    if is_rope and name == "rope_type" and value not in (kinds := ["default", *ROPE_INIT_FUNCTIONS]):
        raise RecipeError(f"model.config.{key} is {given!r}, but should be one of {', '.join(kinds)}.")
    return path, value


def _is_unread(config: PreTrainedConfig, known: Settings, path: str) -> bool:
    """A config keeps some keys of older layouts, beside the ones that the model now reads."""
    parent, _, name = path.rpartition(".")
    if name in ("rope_theta", "partial_rotary_factor"):
        ropes = f"{parent}.rope_parameters.".lstrip(".")
        return any(other.startswith(ropes) and other.endswith(f".{name}") for other in known)
    is_field = name in {field.name for field in fields(config)}
    return not parent and not is_field and bool(prefix := _text_prefix(config)) and prefix + name in known


def _hint(known: Settings, path: str) -> str:
    name = path.rpartition(".")[2]
    if "rope_scaling" in path.split("."):
        return "Set model.rope_scaling, or the keys under rope_parameters."
    others = [other for other in known if other != path]
    near = [other for other in others if other.rpartition(".")[2] == name] or get_close_matches(path, others, 1)
    return f"Did you mean model.config.{' or '.join(near)}?" if near else "Its keys are those of config.json."


def _typed(given: Any, old: Any, kind: Any) -> Any:
    """A recipe's numbers are text, and so is all that the command line gives."""
    value = given if isinstance(old, str) else parsed(given)
    if kind is None and old is not None:
        kind = float if type(old) is int and type(value) is float else type(old)  # the config's class may want an int
    if kind is None:
        return value
    if value is None:
        raise ValueError("should have a value")
    try:
        return TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Input ")) from None


def _entries(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(name, str):
            yield prefix + name, value
            if isinstance(value, dict):
                yield from _entries(value, f"{prefix}{name}.")


def _text_prefix(config: PreTrainedConfig) -> str:
    text = config.get_text_config()
    return next((f"{name}." for name, value in vars(config).items() if value is text), "")
