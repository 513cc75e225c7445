"""The recipe format: its keys, and how a YAML file and `key=value` overrides become a checked recipe."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, Field, ValidationError

from seqshard.errors import RecipeError, one_line, shortened
from seqshard.mixers.attention.options import ExchangeName, KernelName
from seqshard.parallel.layer_ranges import given_ranges
from seqshard.trainer.fields import (
    Amount,
    ConfigKeys,
    Count,
    CountOrZero,
    DataNames,
    Names,
    Positive,
    Ranges,
    Renames,
    RopeScaling,
    Section,
    SwitchOrShare,
    broken_rule,
)
from seqshard.trainer.methods.settings import (
    DPOSettings,
    GRPOSettings,
    OnlineSettings,
    PPOSettings,
    RewardSettings,
    default_learning_rate,
)

FORMAT_VERSION = 1
MAX_BYTES, MAX_VALUES, MAX_NESTING = 2**20, 20_000, 20
_SECTION_METHODS = {"dpo": ["dpo"], "reward": ["reward"], "rl": ["grpo", "ppo"], "grpo": ["grpo"], "ppo": ["ppo"]}
_AUX_LOSS_KEYS = {"output_router_logits", "router_aux_loss_coef"}
_EXPERT_PARALLEL_KEY = re.compile(r"(^|\.)ep(_size)?($|\.)|expert_(model_)?parallel")


class ModelSection(Section):
    name: str
    trust_remote_code: bool = False
    dtype: Literal["float32", "bfloat16"] = "float32"
    rope_scaling: RopeScaling | None = None
    config: ConfigKeys | None = None
    loss_backend: Literal["auto", "torch", "triton", "liger"] = "auto"
    attention_kernel: KernelName = "auto"
    exchange: ExchangeName = "auto"
    share_prefixes: bool = True
    activation_checkpointing: bool = False
    tile_tokens: Count | None = None
    offload_activations: SwitchOrShare = False
    keep_attention: bool = False
    liger_layers: bool = False
    compile_layers: bool = False

    @property
    def changes_config(self) -> bool:
        return bool(self.rope_scaling or self.config)

    def parallelize_options(self) -> dict[str, Any]:
        names = {
            "loss_backend",
            "attention_kernel",
            "exchange",
            "share_prefixes",
            "tile_tokens",
            "offload_activations",
            "keep_attention",
        }
        return self.model_dump(include=names)


class DataSection(Section):
    train: DataNames
    eval: DataNames | None = None
    train_split: str | None = None
    eval_split: str | None = None
    subset: str | None = None
    revision: str | None = None
    format: Literal["auto", "messages", "sharegpt", "alpaca", "completion", "text", "tokens", "files"] = "auto"
    columns: Renames | None = None
    max_length: Annotated[Count, Field(ge=2)] = 4096
    packing: bool = True
    overlong: Literal["refuse", "truncate", "split", "drop"] = "refuse"
    skip_invalid: bool = False
    chat_template: Path | None = None
    reasoning: Literal["inline", "drop"] | None = None
    cache_dir: Path | None = None
    streaming: bool = False
    buffer_tokens: Count = 4_000_000
    workers: CountOrZero = 0


class VisionSection(Section):
    freeze_tower: bool = False
    allow_urls: bool = False
    max_source_pixels: Count = 64_000_000
    image_pixels: Count | None = None
    frame_pixels: Count | None = None
    video_fps: Positive | None = None
    max_frames: Annotated[Count, Field(multiple_of=2)] | None = None


class MoESection(Section):
    balance_coefficient: Amount | None = None
    freeze_experts: bool = False


class LoRASection(Section):
    rank: Count | None = None
    alpha: Positive | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0
    target_modules: Names | None = None
    modules_to_save: Names | None = None
    merge: bool = False


class RLSection(OnlineSettings):
    reward_functions: Names | None = None
    reward_models: Names | None = None


class TrainSection(Section):
    epochs: Positive = 1
    max_steps: Count | None = None
    batch_size: Count = 1
    accumulation_steps: Count = 1
    optimizer: Literal["adamw", "sgd"] = "adamw"
    offload_optimizer: bool = False
    learning_rate: Amount = default_learning_rate("sft", has_adapter=False)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: CountOrZero = 0
    weight_decay: Amount = 0
    max_grad_norm: Amount = 1
    mixed_precision: Literal["auto", "none", "bf16", "fp16"] = "auto"
    logging_steps: Count = 1
    report_to: Names | None = None
    eval_steps: Count | None = None
    save_steps: CountOrZero = 500
    save_minutes: Amount = 30
    keep_checkpoints: Count = 2
    seed: Annotated[CountOrZero, Field(lt=2**32)] = 42

    @property
    def minutes_between_saves(self) -> float:
        """`save_steps: 0` by itself asks for no checkpoints, and the default must not fill that user's disk."""
        return self.save_minutes if self.save_steps or "save_minutes" in self.model_fields_set else 0


class Recipe(Section):
    version: Literal[1] = 1
    method: Literal["sft", "dpo", "reward", "ppo", "grpo"] = "sft"
    sp: Count = 1
    pp: Count = 1
    layer_ranges: Ranges | None = None
    output_dir: Path
    overwrite: bool = False
    resume: bool = True
    model: ModelSection
    data: DataSection
    vision: VisionSection = VisionSection()
    moe: MoESection = MoESection()
    lora: LoRASection = LoRASection()
    dpo: DPOSettings = DPOSettings()
    reward: RewardSettings = RewardSettings()
    rl: RLSection = RLSection()
    grpo: GRPOSettings = GRPOSettings()
    ppo: PPOSettings = PPOSettings()
    train: TrainSection = TrainSection()

    @property
    def needs_reference_model(self) -> bool:
        """With LoRA, the model without its adapter serves."""
        return self.lora.rank is None and (self.method == "dpo" or bool(self.rl.kl_coefficient))

    @property
    def is_online(self) -> bool:
        """Whether the model learns from its own responses."""
        return self.method in _SECTION_METHODS["rl"]

    @property
    def sample_length(self) -> int:
        """The most tokens that a document or a prompt of the data may have."""
        return self.data.max_length - (self.rl.max_new_tokens if self.is_online else 0)

    def with_default_rate(self, rate: float) -> "Recipe":
        """Unless `train.learning_rate` is set. It still counts as unset afterwards."""
        if "learning_rate" in (given := self.train.model_fields_set):
            return self
        train = TrainSection.model_construct(given, **{**dict(self.train), "learning_rate": rate})
        return self.model_copy(update={"train": train})

    def check_world_size(self, world_size: int) -> None:
        if world_size % (ranks := self.sp * self.pp):
            wanted, keys = (f"sp={self.sp}", "sp") if self.pp == 1 else (f"sp={self.sp} times pp={self.pp}", "sp or pp")
            raise RecipeError(
                f"The world size is {world_size}, which {wanted} does not divide. Launch a multiple of "
                f"{ranks} ranks (seqshard train RECIPE --ranks {ranks}), or change {keys}."
            )


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    try:
        return make_recipe(_read(path), overrides, str(path))
    except RecipeError as error:
        raise RecipeError(one_line(str(error))) from None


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
    if mistake := next(chain(_clashes(recipe), _method_mistakes(recipe)), None):
        raise RecipeError(f"{path}: {mistake}")
    return recipe.with_default_rate(default_learning_rate(recipe.method, recipe.lora.rank is not None))


def is_recipe(name: str | os.PathLike[str]) -> bool:
    """For a command that takes either a model or a recipe."""
    return Path(name).suffix.lower() in (".yaml", ".yml")


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        inner = field.annotation
        is_section = isinstance(inner, type) and issubclass(inner, BaseModel)
        keys += recipe_keys(inner, f"{name}.") if is_section else [prefix + name]  # type: ignore[arg-type]
    return keys


def _clashes(recipe: Recipe) -> Iterator[str]:
    """Keys that are each valid, but not beside the others."""
    model, data, train = recipe.model, recipe.data, recipe.train
    if train.eval_steps and not data.eval:
        yield "train.eval_steps has nothing to evaluate. Set data.eval, or remove it."
    if data.eval_split and not data.eval:
        yield "data.eval_split has no dataset. Set data.eval, perhaps to that of data.train."
    if data.streaming and train.max_steps is None:
        yield "with data.streaming, the length of an epoch is unknown. Set train.max_steps."
    if "buffer_tokens" in data.model_fields_set and not data.streaming:
        yield "data.buffer_tokens is only for a stream. Set data.streaming, or remove it."
    if len(set(names := list((data.columns or {}).values()))) < len(names):
        yield "data.columns gives two columns the same name. Keep one of them."
    if recipe.lora.rank is None and (given := recipe.lora.model_dump(exclude_defaults=True)):
        yield f"lora.{next(iter(given))} is set, but LoRA is off. Set lora.rank, or remove it."
    if train.mixed_precision == "fp16" and model.dtype != "float32":
        yield "train.mixed_precision fp16 scales fp32 gradients. Set model.dtype to float32."
    for key in ("offload_activations", "keep_attention"):
        if getattr(model, key) and not model.activation_checkpointing:
            yield f"model.{key} works on checkpoints. Set model.activation_checkpointing to true."
    overridden = {key.lower().rpartition(".")[2] for key in model.config or ()}
    if recipe.moe.balance_coefficient is not None and (clashing := sorted(overridden & _AUX_LOSS_KEYS)):
        yield f"moe.balance_coefficient takes the place of model.config's {clashing[0]}. Keep one."
    if recipe.layer_ranges is not None:
        try:
            given_ranges(recipe.layer_ranges, recipe.pp)
        except ValueError as error:
            yield str(error)


def _method_mistakes(recipe: Recipe) -> Iterator[str]:
    method, data, rl = recipe.method, recipe.data, recipe.rl
    for section, methods in _SECTION_METHODS.items():
        if method not in methods and (given := getattr(recipe, section).model_dump(exclude_defaults=True)):
            key = f"{section}.{next(iter(given))}"
            yield f"{key} is set, but method is {method}. Set method to {' or '.join(methods)}, or remove it."
    if method == "sft":
        return
    unit = "prompts" if recipe.is_online else "pairs"
    if data.packing and "packing" in data.model_fields_set:
        yield f"data.packing is for sft. With {method}, train.batch_size counts {unit}, never padded. Remove it."
    if data.overlong == "split" or (data.overlong == "truncate" and recipe.is_online):
        yield f"data.overlong is {data.overlong}, which would change what {unit} mean. Set it to drop."
    if method == "reward" and recipe.moe.balance_coefficient:
        yield "moe.balance_coefficient is set, but a reward model has no load-balancing loss. Remove it."
    if method == "reward" and recipe.model.loss_backend not in ("auto", "torch"):
        yield f"model.loss_backend is {recipe.model.loss_backend}, but a reward model's head runs in torch. Remove it."
    if not recipe.is_online:
        return
    if recipe.model.rope_scaling == "dynamic":
        yield f"model.rope_scaling is dynamic, whose frequencies would change while {method} samples. Set it to yarn."
    if recipe.pp > 1:
        yield f"{method} samples responses, which needs all layers in one process. Set pp to 1."
    if recipe.sample_length < 1:
        yield f"data.max_length must hold a prompt and rl.max_new_tokens ({rl.max_new_tokens:,}). Raise it."
    if not (rewards := [*(rl.reward_functions or ()), *(rl.reward_models or ())]):
        yield f"{method} needs a reward. Set rl.reward_functions, as in my_rewards:accuracy, or rl.reward_models."
    yield from (f"rl.{mistake}" for mistake in rl.mistakes(len(rewards), in_groups=method == "grpo"))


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
    return f"{key} is {shown}, but {broken_rule(error)}."


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"{path}: {error.strerror}. Give the path of a YAML recipe.") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{path}: it has more than {MAX_BYTES:,} bytes. Give the path of a YAML recipe.")
    try:
        _check_size(text := content.decode(json.detect_encoding(content)))
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise RecipeError(f"{path}, {_where_and_why(error, text)}. Fix the YAML there.") from None
    except (yaml.YAMLError, OverflowError, ValueError):
        raise RecipeError(f"{path} cannot be read as YAML. Save it as plain UTF-8 text.") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{path} holds no keys. docs/recipes.md shows a recipe.")
    return settings


def _where_and_why(error: Any, text: str) -> str:
    """What PyYAML cannot scan is quoted with the line before, which shows a tab or a no-break space in either."""
    if not isinstance(error, yaml.scanner.ScannerError):
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    mark: Any = error.context_mark or error.problem_mark  # where the token starts
    quoted = "\n".join(shortened(one, 80) for one in text.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    return f"line {mark.line + 1}: {error.problem} in {quoted!r}"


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


def _as_text(loader: _Loader, node: Any) -> str:
    return loader.construct_scalar(node)


def _true_false_or_text(loader: _Loader, node: Any) -> bool | str:
    text = _as_text(loader, node)
    return {"true": True, "false": False}.get(text.lower(), text)


# Text is left for the key's own type to read. To PyYAML, 010 is eight, and neither no nor 2026-01-31 is a folder.
_Loader.add_constructor("tag:yaml.org,2002:bool", _true_false_or_text)
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_text)


def _check_size(text: str) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_VALUES  # for an alias inside its own anchor
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_VALUES or len(opened) > MAX_NESTING:
            problem = f"it has more than {MAX_VALUES:,} values with its aliases written out, or {MAX_NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
