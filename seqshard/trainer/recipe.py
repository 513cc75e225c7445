"""The recipe format: its keys, and how a file and `key=value` overrides become a checked recipe."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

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


Names = Annotated[list[str], BeforeValidator(_split_at_commas), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0)]
Amount = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSection(_Section):
    name: str
    dtype: Literal["float32", "bfloat16"] = "float32"
    loss_backend: Literal["auto", "torch", "triton"] = "auto"
    activation_checkpointing: bool = False


class DataSection(_Section):
    train: Path
    eval: Path | None = None
    max_length: Annotated[Count, Field(ge=2)] = 4096
    packing: bool = True
    overlong: Literal["refuse", "truncate", "drop"] = "refuse"
    skip_invalid: bool = False
    chat_template: Path | None = None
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


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    settings = _read(path)
    for override in overrides:
        _override(settings, override)
    if isinstance(version := settings.get("version"), int) and version > FORMAT_VERSION:
        raise RecipeError(f"{path} is in recipe format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard.")
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and the spelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise RecipeError(f"{path}: {_explain(first)}") from None
    if recipe.train.eval_steps and not recipe.data.eval:
        raise RecipeError(f"{path}: train.eval_steps has nothing to evaluate. Set data.eval, or remove it.")
    if recipe.lora.rank is None and (given := recipe.lora.model_dump(exclude_defaults=True)):
        raise RecipeError(f"{path}: lora.{next(iter(given))} is set, but LoRA is off. Set lora.rank, or remove it.")
    if recipe.train.mixed_precision == "fp16" and recipe.model.dtype != "float32":
        raise RecipeError(f"{path}: train.mixed_precision fp16 scales fp32 gradients. Set model.dtype to float32.")
    return recipe


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise RecipeError(f"{path}: {error.strerror}. Give the path of a YAML recipe.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RecipeError(f"{path}{line}: {error.problem}. Mend the YAML there.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise RecipeError(f"{path} cannot be read as YAML. Save it as plain UTF-8 text.") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{path} holds no keys. docs/recipes.md shows a recipe.")
    return settings


def _override(settings: dict[str, Any], override: str) -> None:
    """The value stays text, which the key's own type then reads: `output_dir=007` is a folder."""
    key, equals, value = override.partition("=")
    if not equals or not key:
        raise RecipeError(f"{override!r} is not an override. Write key=value, as in train.learning_rate=1e-5.")
    *sections, name = key.split(".")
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
