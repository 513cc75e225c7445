"""The recipe format: its keys, and how settings and `key=value` overrides become a checked recipe."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

FORMAT_VERSION = 1
_EXPERT_PARALLEL_KEY = re.compile(r"(^|\.)ep(_size)?($|\.)|expert_(model_)?parallel")


class RecipeError(ValueError):
    """A recipe cannot be run. The message is one line."""


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _split_at_commas(value: Any) -> Any:
    return re.findall(r"[^\s,\[\]'\"]+", value) if isinstance(value, str) else value


def _one_or_several(value: Any) -> Any:
    """An override gives a list as `[a, b]`."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = [name.strip(" '\"") for name in value[1:-1].split(",")]
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str | Path) and name and "\0" not in str(name) for name in names):
        raise ValueError("should be a path or a hub name, or a list of them")
    return tuple(map(Path, names)) if len(names) > 1 else Path(names[0])


def _pairs(value: Any) -> Any:
    """An override gives a mapping as `a:b,c:d`."""
    if not isinstance(value, str):
        return value
    pairs = [[name.strip(" '\"") for name in pair.split(":")] for pair in value.strip("{}").split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ValueError("should be pairs of names, as in question:instruction,answer:output")
    return dict(map(tuple, pairs))  # type: ignore[arg-type]


DataNames = Annotated[Path | tuple[Path, ...], BeforeValidator(_one_or_several)]
Names = Annotated[list[str], BeforeValidator(_split_at_commas), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0)]
Amount = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _in_own_spelling(cls, keys: Any) -> Any:
        """A keyword may be in any case, and a section may be left with no keys under it."""
        if not isinstance(keys, dict):
            return keys
        keys = dict(keys)
        for key in keys.keys() & cls.model_fields.keys():
            kind = cls.model_fields[key].annotation
            if get_origin(kind) is Literal and isinstance(keys[key], str):
                keys[key] = {str(word): word for word in get_args(kind)}.get(keys[key].strip().lower(), keys[key])
            elif keys[key] is None and isinstance(kind, type) and issubclass(kind, _Section):
                keys[key] = {}
        return keys


class ModelSection(_Section):
    name: str
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss_backend: Literal["auto", "torch", "triton"] = "auto"
    activation_checkpointing: bool = False


class DataSection(_Section):
    train: DataNames
    eval: DataNames | None = None
    train_split: str | None = None
    eval_split: str | None = None
    subset: str | None = None
    revision: str | None = None
    format: Literal["auto", "messages", "sharegpt", "alpaca", "completion", "text", "tokens", "files"] = "auto"
    columns: Annotated[dict[str, str], BeforeValidator(_pairs)] | None = None
    max_length: Annotated[Count, Field(ge=2)] = 4096
    packing: bool = True
    overlong: Literal["refuse", "truncate", "split", "drop"] = "refuse"
    skip_invalid: bool = False
    chat_template: Path | None = None
    cache_dir: Path | None = None
    streaming: bool = False
    buffer_tokens: Count = 4_000_000
    workers: CountOrZero = 0


class VisionSection(_Section):
    freeze_tower: bool = False
    allow_urls: bool = False
    max_source_pixels: Count = 64_000_000
    image_pixels: Count | None = None
    frame_pixels: Count | None = None
    video_fps: Annotated[Amount, Field(gt=0)] | None = None
    max_frames: Annotated[Count, Field(multiple_of=2)] | None = None


class MoESection(_Section):
    balance_coefficient: Amount | None = None
    freeze_experts: bool = False


class LoRASection(_Section):
    rank: Count | None = None
    alpha: Annotated[Amount, Field(gt=0)] | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0
    target_modules: Names | None = None
    modules_to_save: Names | None = None
    merge: bool = False


class TrainSection(_Section):
    epochs: Annotated[Amount, Field(gt=0)] = 1
    max_steps: Count | None = None
    batch_size: Count = 1
    accumulation_steps: Count = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Amount = 2e-5
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: CountOrZero = 0
    weight_decay: Amount = 0
    max_grad_norm: Amount = 1
    mixed_precision: Literal["auto", "none", "bf16", "fp16"] = "auto"
    logging_steps: Count = 1
    report_to: Names | None = None
    eval_steps: Count | None = None
    save_steps: CountOrZero = 500
    keep_checkpoints: Count = 2
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42


class Recipe(_Section):
    version: Literal[1] = 1
    sp: Count = 1
    output_dir: Path
    overwrite: bool = False
    resume: bool = True
    model: ModelSection
    data: DataSection
    vision: VisionSection = VisionSection()
    moe: MoESection = MoESection()
    lora: LoRASection = LoRASection()
    train: TrainSection = TrainSection()

    def check_world_size(self, world_size: int) -> None:
        if world_size % self.sp:
            raise RecipeError(
                f"The world size is {world_size}, which sp={self.sp} does not divide. Launch a multiple of "
                f"{self.sp} ranks (seqshard train RECIPE --ranks {self.sp}), or change sp."
            )


def make_recipe(settings: dict[str, Any], overrides: Sequence[str], path: str) -> Recipe:
    """`path` is what an error calls the settings."""
    settings = _in_lower_case(settings, path)
    for override in overrides:
        _override(settings, override)
    if re.fullmatch(r"[0-9]{1,9}", version := str(settings.get("version"))) and int(version) > FORMAT_VERSION:
        raise RecipeError(f"{path} is in recipe format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard.")
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise RecipeError(f"{path}: {_explain(first)}") from None
    if recipe.train.eval_steps and not recipe.data.eval:
        raise RecipeError(f"{path}: train.eval_steps has nothing to evaluate. Set data.eval, or remove it.")
    if recipe.data.eval_split and not recipe.data.eval:
        raise RecipeError(f"{path}: data.eval_split has no dataset. Set data.eval, perhaps to that of data.train.")
    if recipe.data.streaming and recipe.train.max_steps is None:
        raise RecipeError(f"{path}: with data.streaming, the length of an epoch is unknown. Set train.max_steps.")
    if "buffer_tokens" in recipe.data.model_fields_set and not recipe.data.streaming:
        raise RecipeError(f"{path}: data.buffer_tokens is only for a stream. Set data.streaming, or remove it.")
    if len(set(names := list((recipe.data.columns or {}).values()))) < len(names):
        raise RecipeError(f"{path}: data.columns gives two columns the same name. Keep one of them.")
    if recipe.lora.rank is None and (given := recipe.lora.model_dump(exclude_defaults=True)):
        raise RecipeError(f"{path}: lora.{next(iter(given))} is set, but LoRA is off. Set lora.rank, or remove it.")
    if recipe.train.mixed_precision == "fp16" and recipe.model.dtype != "float32":
        raise RecipeError(f"{path}: train.mixed_precision fp16 scales fp32 gradients. Set model.dtype to float32.")
    return recipe


def _in_lower_case(keys: dict[Any, Any], path: str, section: str = "") -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in keys.items():
        if str(key).startswith("\xa0"):
            raise RecipeError(f"{path}: {key!r} is indented with a no-break space. Indent it with plain spaces.")
        if (name := str(key).strip().lower()) in plain:
            raise RecipeError(f"{path}: {section + name!r} is given twice, in different spellings. Keep one.")
        plain[name] = _in_lower_case(value, path, f"{name}.") if isinstance(value, dict) and not section else value
    return plain


def _override(settings: dict[str, Any], override: str) -> None:
    """The value stays text, which the key's own type then reads: `output_dir=007` is a folder."""
    key, equals, value = override.partition("=")
    if not equals or not key:
        raise RecipeError(f"{override!r} is not an override. Write key=value, as in train.learning_rate=1e-5.")
    *sections, name = key.lower().split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise RecipeError(f"{key} is no recipe key, because {section} is not a section. See docs/recipes.md.")
    settings[name] = None if value in ("", "null") else value


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        inner = field.annotation
        is_section = isinstance(inner, type) and issubclass(inner, BaseModel)
        keys += recipe_keys(inner, f"{name}.") if is_section else [prefix + name]  # type: ignore[arg-type]
    return keys


def _explain(error: Any) -> str:
    key, given = ".".join(map(str, error["loc"])), error["input"]
    if error["type"] == "extra_forbidden":
        if isinstance(given, dict) and given:
            key += f".{next(iter(given))}"
        if _EXPERT_PARALLEL_KEY.search(key):
            return f"{key} asks for expert parallelism, but in seqshard every rank runs all experts. Remove it."
        keys = recipe_keys()
        misplaced = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
        near = misplaced or get_close_matches(key, keys, 1)
        return f"{key!r} is no recipe key. " + (f"Did you mean {near[0]}?" if near else "See docs/recipes.md.")
    inside = [known for known in recipe_keys() if known.startswith(f"{key}.")]
    if error["type"] == "missing":
        return f"{inside[0] if inside else key} is missing. Add it; see docs/recipes.md."
    if inside:
        return f"{key} is a section. Give it keys, such as {inside[0]}."
    shown = f"a {type(given).__name__}" if isinstance(given, list | dict) else repr(given)
    rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key} is {shown}, but {rule}."
