"""The recipe format: its keys, and how a YAML file and `key=value` overrides become a checked recipe."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, ValidationError

from seqshard.errors import RecipeError, listed, one_line
from seqshard.mixers.attention.options import ExchangeName, KernelName
from seqshard.parallel.layer_ranges import given_ranges
from seqshard.recipe.arguments import read_arguments
from seqshard.recipe.data_keys import DataSection
from seqshard.recipe.mistakes import key_mistakes
from seqshard.recipe.yaml_file import read_settings
from seqshard.servers import server_mistakes
from seqshard.trainer.fields import (
    Amount,
    ConfigKeys,
    Count,
    CountOrZero,
    Names,
    Positive,
    Quantization,
    Ranges,
    RopeScaling,
    Section,
    Sharding,
    SwitchOrShare,
    Texts,
    by_path,
)
from seqshard.trainer.methods.settings import (
    POLICY_GRADIENT_SETTINGS,
    DistillSettings,
    DPOSettings,
    GRPOSettings,
    OnlineSettings,
    PPOSettings,
    RewardSettings,
    default_learning_rate,
)

FORMAT_VERSION = 1
_SECTION_METHODS = {
    "sft": ["sft"],
    "dpo": ["dpo"],
    "reward": ["reward"],
    "rl": ["grpo", "ppo"],
    "grpo": ["grpo"],
    "ppo": ["ppo"],
    "distill": ["distill"],
    "vllm": ["grpo", "ppo"],
}
_AUX_LOSS_KEYS = {"output_router_logits", "router_aux_loss_coef"}


class ModelSection(Section):
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: Literal["float32", "bfloat16"] = "float32"
    quantization: Quantization | None = None
    freeze: Texts | None = None
    special_tokens: Texts | None = None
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

    @property
    def may_be_adapter(self) -> bool:
        """Of a Hub name, only the Hub can tell."""
        if os.path.isdir(self.name):
            return os.path.isfile(os.path.join(self.name, "adapter_config.json"))
        return self.name.count("/") == 1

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


class VisionSection(Section):
    freeze_tower: bool = False
    allow_urls: bool = False
    max_source_pixels: Count = 64_000_000
    image_pixels: Count | None = None
    frame_pixels: Count | None = None
    video_fps: Positive | None = None
    max_frames: Annotated[Count, Field(multiple_of=2)] | None = None
    video_sound: bool = False
    media: Names | None = None


class MoESection(Section):
    balance_coefficient: Amount | None = None
    bias_update_rate: Amount = 0
    freeze_experts: bool = False


class LoRASection(Section):
    rank: Count | None = None
    alpha: Positive | None = None
    dropout: Annotated[Amount, Field(lt=1)] = 0
    target_modules: Names | None = None
    modules_to_save: Names | None = None
    merge: bool = False
    arguments: ConfigKeys | None = None


class SFTSection(Section):
    loss: Literal["nll", "dft"] = "nll"


def _path_or_paths(value: Any) -> Any:
    paths = list(value.values()) if isinstance(value, dict) else [] if value is None else [value]
    if value == {} or not all(isinstance(path, str) for path in paths):
        raise ValueError("should be an import path, or one under each environment's name")
    return value


class RLSection(OnlineSettings):
    reward_functions: Names | None = None
    reward_kwargs: dict[str, Any] | None = None
    reward_models: Names | None = None
    tools: Names | None = None
    environment_factory: Annotated[Any, AfterValidator(_path_or_paths)] = None
    rollout_func: str | None = None

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)


class DistillSection(DistillSettings):
    teacher: str | None = None


class VLLMSection(Section):
    url: str | None = None
    weights: Literal["auto", "nccl", "folder", "adapter"] = "auto"
    folder: Path | None = None
    timeout: Annotated[Positive, Field(lt=1e9)] = 900
    max_requests: Count = 256
    max_mismatch: Annotated[Positive, Field(lt=1e9)] | None = None


class TrainSection(Section):
    epochs: Positive = 1
    max_steps: Count | None = None
    batch_size: Count = 1
    accumulation_steps: Count = 1
    optimizer: Literal["adamw", "sgd", "muon"] = "adamw"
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
    early_stopping: Count | None = None
    save_steps: CountOrZero = 500
    save_minutes: Amount = 30
    keep_checkpoints: Count = 2
    seed: Annotated[CountOrZero, Field(lt=2**32)] = 42
    arguments: ConfigKeys | None = None

    @property
    def optimizer_name(self) -> str:
        """A value of `optimizer`, or of transformers' `optim`."""
        return str((self.arguments or {}).get("optim") or self.optimizer).strip().lower()

    @property
    def minutes_between_saves(self) -> float:
        """`save_steps: 0` by itself asks for no checkpoints, and the default must not fill that user's disk."""
        return self.save_minutes if self.save_steps or "save_minutes" in self.model_fields_set else 0


class Recipe(Section):
    version: Literal[1] = 1
    method: Literal["sft", "dpo", "reward", "ppo", "grpo", "distill"] = "sft"
    sp: Count = 1
    pp: Count = 1
    ep: Count = 1
    layer_ranges: Ranges | None = None
    sharding: Sharding | None = None
    shard_size: Count | None = None
    output_dir: Path
    overwrite: bool = False
    resume: bool = True
    model: ModelSection
    data: DataSection
    vision: VisionSection = VisionSection()
    moe: MoESection = MoESection()
    lora: LoRASection = LoRASection()
    sft: SFTSection = SFTSection()
    dpo: DPOSettings = DPOSettings()
    reward: RewardSettings = RewardSettings()
    rl: RLSection = RLSection()
    grpo: GRPOSettings = GRPOSettings()
    ppo: PPOSettings = PPOSettings()
    distill: DistillSection = DistillSection()
    vllm: VLLMSection = VLLMSection()
    train: TrainSection = TrainSection()
    _adapter: Any = PrivateAttr(None)

    @property
    def adapter(self) -> Any:
        """The saved adapter whose training goes on, once `continuing` has put its base in `model.name`."""
        return self._adapter

    def continuing(self, adapter: Any, model: ModelSection, lora: LoRASection) -> "Recipe":
        """For a `model.name` that is an adapter: `model` names its base, and `lora` has its settings."""
        recipe = self.model_copy(update={"model": model, "lora": lora})
        recipe._adapter = adapter
        return recipe.with_default_rate(default_learning_rate(self.method, has_adapter=True))

    def lora_mistakes(self) -> Iterator[str]:
        """Keys that need LoRA. Only a `model.name` that is known to be no adapter can show that it is off."""
        if self.lora.rank is None and (given := self.lora.model_dump(exclude_defaults=True)):
            yield f"lora.{next(iter(given))} is set, but LoRA is off. Set lora.rank, or remove it."
        if self.lora.rank is None and self.model.quantization:
            yield "model.quantization freezes the weights, so only an adapter can train. Set lora.rank, or remove it."

    @property
    def needs_reference_model(self) -> bool:
        """With LoRA, the model without its adapter serves."""
        return self.lora.rank is None and (self.method == "dpo" or bool(self.rl.kl_coefficient))

    @property
    def is_online(self) -> bool:
        """Whether the model learns from its own responses."""
        return self.data_method in _SECTION_METHODS["rl"]

    @property
    def is_rewarded(self) -> bool:
        return self.method in _SECTION_METHODS["rl"]

    @property
    def data_method(self) -> str:
        """The method whose data, batches and sections this recipe has. Distillation has those of SFT or of GRPO."""
        return self.method if self.method != "distill" else "grpo" if self.distill.on_policy else "sft"

    @property
    def frozen_key(self) -> str:
        """The key that names the models other than `model.name`."""
        return "distill.teacher" if self.method == "distill" else "rl.reward_models"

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
        if world_size // self.pp % self.ep:
            raise RecipeError(
                f"ep={self.ep} does not divide the {world_size // self.pp} ranks that hold a layer. Launch a multiple "
                f"of {math.lcm(self.sp, self.ep) * self.pp} ranks, or change ep."
            )
        if world_size % (self.shard_size or 1):
            raise RecipeError(
                f"The world size is {world_size}, which shard_size={self.shard_size} does not divide. Launch a "
                "multiple of it, or change it."
            )


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    return make_recipe(read_settings(path), overrides, str(path))


def make_recipe(settings: dict[str, Any], overrides: Sequence[str], path: str) -> Recipe:
    """`path` is what an error calls the settings. It names all bad keys at once."""
    try:
        settings = _in_lower_case(settings, path)
        for override in overrides:
            _override(settings, override)
    except RecipeError as error:
        raise RecipeError(one_line(str(error))) from None
    if re.fullmatch(r"[0-9]{1,9}", version := str(settings.get("version"))) and int(version) > FORMAT_VERSION:
        upgrade = f"{path} is in recipe format {version}, and this is {FORMAT_VERSION}. Upgrade seqshard."
        raise RecipeError(one_line(upgrade))
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        mistakes = [*key_mistakes(error.errors(), recipe_keys()), *_argument_mistakes(settings)]
        raise RecipeError(listed(mistakes, path)) from None
    if mistakes := [*_argument_mistakes(settings), *_clashes(recipe), *_method_mistakes(recipe)]:
        raise RecipeError(listed(mistakes, path))
    if recipe.distill.on_policy and "num_samples" not in (given := recipe.rl.model_fields_set):  # it needs no groups
        recipe = recipe.model_copy(update={"rl": RLSection.model_construct(given, **dict(recipe.rl, num_samples=1))})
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


def train_arguments(recipe: Recipe) -> dict[str, Any]:
    """Keywords of `TrainingArguments`, and `optim="muon"`. `make_recipe` has refused any mistake in them."""
    return read_arguments("train", recipe.train.arguments)[0]


def lora_arguments(recipe: Recipe) -> dict[str, Any]:
    """The same for `LoraConfig`."""
    return read_arguments("lora", recipe.lora.arguments)[0]


def _argument_mistakes(settings: dict[str, Any]) -> Iterator[str]:
    for section in ("train", "lora"):
        if isinstance(keys := settings.get(section), dict) and isinstance(given := keys.get("arguments"), dict):
            yield from read_arguments(section, by_path(given))[1]


def _clashes(recipe: Recipe) -> Iterator[str]:
    """Keys that are each valid, but not beside the others."""
    model, data, train = recipe.model, recipe.data, recipe.train
    yield from data.mistakes(recipe.method, recipe.data_method)
    if train.eval_steps and not data.has_held_out:
        yield "train.eval_steps has nothing to evaluate. Set data.eval or data.eval_fraction, or remove it."
    if data.streaming and train.max_steps is None:
        yield "with data.streaming, the length of an epoch is unknown. Set train.max_steps."
    if not model.may_be_adapter:
        yield from recipe.lora_mistakes()
    if train.mixed_precision == "fp16" and model.dtype != "float32":
        yield "train.mixed_precision fp16 scales fp32 gradients. Set model.dtype to float32."
    for key in ("offload_activations", "keep_attention"):
        if getattr(model, key) and not model.activation_checkpointing:
            yield f"model.{key} works on checkpoints. Set model.activation_checkpointing to true."
    overridden = {key.lower().rpartition(".")[2] for key in model.config or ()}
    if recipe.moe.balance_coefficient is not None and (clashing := sorted(overridden & _AUX_LOSS_KEYS)):
        yield f"moe.balance_coefficient takes the place of model.config's {clashing[0]}. Keep one."
    if recipe.shard_size and recipe.sharding != "hsdp":
        yield "shard_size is only for HSDP. Set sharding to hsdp, or remove it."
    if recipe.pp > 1 and recipe.sharding not in (None, "ddp"):
        yield f"sharding is {recipe.sharding}, but at pp > 1 a weight belongs to one stage. Set it to ddp, or pp to 1."
    if recipe.ep > 1 and str(recipe.sharding).startswith("zero"):
        yield f"sharding is {recipe.sharding}, but ZeRO takes all ranks to hold the same experts. Use fsdp2, or ep: 1."
    if (recipe.shard_size or recipe.ep) % recipe.ep:
        yield f"ep={recipe.ep} does not divide shard_size={recipe.shard_size}, the ranks of one copy. Change either."
    if recipe.layer_ranges is not None:
        try:
            given_ranges(recipe.layer_ranges, recipe.pp)
        except ValueError as error:
            yield str(error)


def _method_mistakes(recipe: Recipe) -> Iterator[str]:
    method, data, rl = recipe.method, recipe.data, recipe.rl
    for section, methods in _SECTION_METHODS.items():
        is_for_sampling = method == "distill" and methods == _SECTION_METHODS["rl"]
        if method in methods or (is_for_sampling and recipe.is_online):
            continue
        if given := getattr(recipe, section).model_dump(exclude_defaults=True):
            remedy = "distill.on_policy to true" if is_for_sampling else f"method to {' or '.join(methods)}"
            yield f"{section}.{next(iter(given))} is set, but method is {method}. Set {remedy}, or remove it."
    if method == "distill":
        yield from _distillation_mistakes(recipe)
    if recipe.data_method == "sft":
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
    yield from _vllm_mistakes(recipe)
    if recipe.model.rope_scaling == "dynamic":
        yield f"model.rope_scaling is dynamic, whose frequencies would change while {method} samples. Set it to yarn."
    if recipe.pp > 1:
        yield f"{method} samples responses, which needs all layers in one process. Set pp to 1."
    if recipe.sample_length < 1:
        yield f"data.max_length must hold a prompt and rl.max_new_tokens ({rl.max_new_tokens:,}). Raise it."
    rewards = [*(rl.reward_functions or ()), *(rl.reward_models or ())]
    if not rewards and method != "distill" and not rl.environment_factory:
        yield f"{method} needs a reward. Set rl.reward_functions, as in my_rewards:accuracy, or rl.reward_models."
    yield from (f"rl.{mistake}" for mistake in rl.mistakes(len(rewards), in_groups=method == "grpo"))
    yield from (f"grpo.{mistake}" for mistake in recipe.grpo.mistakes(bool(rl.kl_coefficient), data.streaming))
    yield from (f"rl.{mistake}" for mistake in rl.turn_mistakes(rl.has_tools, rl.rollout_func is not None))


def _distillation_mistakes(recipe: Recipe) -> Iterator[str]:
    if not recipe.distill.teacher:
        yield "distill needs a teacher. Set distill.teacher to a Hub name or a folder."
    yield from (f"distill.{mistake}" for mistake in recipe.distill.mistakes())
    if recipe.model.loss_backend == "liger":
        yield "model.loss_backend is liger, which cannot distil. Remove it."
    given = recipe.rl.model_dump(exclude_defaults=True) if recipe.is_online else {}
    if "temperature" in given:
        yield "rl.temperature is set, but distill samples at the temperature of its loss. Set distill.temperature."
    for name in (name for name in given if name in POLICY_GRADIENT_SETTINGS or name.startswith("reward_")):
        yield f"rl.{name} is for grpo and ppo, and distill's only loss is the teacher's. Remove it."


def _vllm_mistakes(recipe: Recipe) -> Iterator[str]:
    vllm, rl = recipe.vllm, recipe.rl
    mistakes = rl.engine_mistakes("vllm.url", vllm.url is not None, rl.rollout_func is not None)
    yield from (f"rl.{mistake}" for mistake in mistakes)
    if vllm.url is None:
        if given := vllm.model_dump(exclude_defaults=True):
            yield f"vllm.{next(iter(given))} is set, but no server is named. Set vllm.url, or remove it."
        return
    yield from (f"vllm.{mistake}" for mistake in server_mistakes(vllm.url, vllm.weights, vllm.folder))
    if rl.replay_routing:
        yield "rl.replay_routing needs the built-in engine's record of the experts. Remove it, or vllm.url."
    if vllm.weights == "adapter" and recipe.lora.rank is None and not recipe.model.may_be_adapter:
        yield "vllm.weights is adapter, but LoRA is off. Set lora.rank, or remove it."


def _in_lower_case(keys: dict[Any, Any], path: str, section: str = "") -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in keys.items():
        if str(key).startswith("\xa0"):
            raise RecipeError(f"{path}: {key!r} is indented with a no-break space. Indent it with plain spaces.")
        if (name := _lowered(section + str(key).strip()).removeprefix(section)) in plain:
            raise RecipeError(f"{path}: {section + name!r} is given twice, in different spellings. Keep one.")
        has_keys = isinstance(value, dict) and (not section or (name == "arguments" and section.count(".") == 1))
        plain[name] = _in_lower_case(value, path, f"{section}{name}.") if has_keys else value
    return plain


def _lowered(key: str) -> str:
    """The keys within an argument are names of modules or options, whose case counts."""
    parts = key.split(".", 3)
    if len(parts) > 3 and parts[1].lower() == "arguments":
        return ".".join([*(part.lower() for part in parts[:3]), parts[3]])
    return key.lower()


def _override(settings: dict[str, Any], override: str) -> None:
    """The value stays text, which the key's own type then reads: `output_dir=007` is a folder."""
    key, equals, value = override.partition("=")
    if not equals or not key:
        raise RecipeError(f"{override!r} is not an override. Write key=value, as in train.learning_rate=1e-5.")
    *sections, name = _lowered(key).split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        settings = settings[section]
        if not isinstance(settings, dict):
            raise RecipeError(f"{key} is no recipe key, because {section} is not a section. See docs/recipes.md.")
    if value == "null" and _has_plain_default(sections, name):
        settings.pop(name, None)
    else:
        settings[name] = None if value in ("", "null") else value


def _has_plain_default(sections: Sequence[str], name: str) -> bool:
    """Whether this is a key for which null is no value of its own."""
    if ".".join([*sections, name]) not in recipe_keys():
        return False
    owner: Any = Recipe.model_fields[sections[0]].annotation if sections else Recipe
    field = owner.model_fields[name]
    return not field.is_required() and type(None) not in get_args(field.annotation)
