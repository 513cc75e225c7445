"""The settings of each method. They are a recipe's keys and a trainer's keyword arguments alike."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from seqshard.trainer.fields import (
    Amount,
    Count,
    CountOrZero,
    Fraction,
    FreeTexts,
    Numbers,
    Positive,
    Section,
    broken_rule,
)

Settings = TypeVar("Settings", bound=Section)
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"]

# In full and with an adapter. The first are TRL's defaults, and both TRL and verl advise ten times that for LoRA.
_LEARNING_RATES = {
    "sft": (2e-5, 2e-5),
    "distill": (2e-5, 2e-5),
    "reward": (1e-4, 1e-4),
    "dpo": (1e-6, 1e-5),
    "grpo": (1e-6, 1e-5),
    "ppo": (3e-6, 3e-5),
}


def default_learning_rate(method: str, has_adapter: bool) -> float:
    return _LEARNING_RATES[method][has_adapter]


class DPOSettings(Section):
    beta: Positive = 0.1
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"


class RewardSettings(Section):
    center_coefficient: Amount = 0


class OnlineSettings(Section):
    free_texts = ("stop_strings",)

    max_new_tokens: Count = 256
    num_samples: Count = 8
    samples_per_forward: Count | None = None
    tokens_per_forward: Count | None = None
    decode_batch_size: Count | None = None
    gather_weights: bool = True
    temperature: Positive = 1
    top_k: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    stop_strings: FreeTexts | None = None
    eval_temperature: Amount | None = None
    eval_samples: Count | None = None
    updates: Count = 1
    mini_batches: Count = 1
    overlap_steps: CountOrZero = 0
    mask_truncated: bool = False
    clip_low: Annotated[Amount, Field(lt=1)] = 0.2
    clip_high: Amount = 0.2
    max_ratio: Positive | None = None
    max_importance_weight: Annotated[Amount, Field(ge=1)] | None = 2
    kl_coefficient: Amount = 0
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    entropy_coefficient: Amount = 0
    ratio: Literal["token", "sequence"] = "token"
    aggregation: Aggregation | None = None
    reward_weights: Numbers | None = None
    replay_routing: bool = False
    max_tool_calling_iterations: CountOrZero | None = None
    tool_timeout: Annotated[Positive, Field(le=10**6)] | None = 60
    tool_errors: Literal["end", "show"] = "end"
    log_prompts: CountOrZero | None = 32
    log_characters: Count | None = 20_000

    @property
    def steps_per_rollout(self) -> int:
        return self.updates * self.mini_batches

    @property
    def memory_options(self) -> dict[str, Any]:
        """The arguments of the built-in `generate` that would otherwise follow the free memory."""
        return {"max_batch_size": self.decode_batch_size, "gather_weights": None if self.gather_weights else False}

    def sampling(self, trains: bool) -> dict[str, Any]:
        """The arguments of `generate` in which training and evaluation differ."""
        if trains:
            own = {"num_samples": self.num_samples, "temperature": self.temperature}
            return own | {"record_routing": self.replay_routing}
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        num_samples = self.eval_samples or (self.num_samples if temperature else 1)
        return {"num_samples": num_samples, "temperature": temperature, "record_routing": False}

    def mistakes(self, reward_count: int, in_groups: bool) -> Iterator[str]:
        """Each message starts with a setting's name."""
        if self.reward_weights is not None and len(self.reward_weights) != reward_count:
            yield f"reward_weights has {len(self.reward_weights)} numbers for {reward_count} rewards. Give one each."
        if in_groups and self.num_samples < 2:
            yield "num_samples is 1, but GRPO compares the responses to one prompt. Set it to 2 or more."
        if self.max_ratio is not None and self.max_ratio < 1 + self.clip_high:
            yield f"max_ratio is {self.max_ratio}, which is below 1 + clip_high. Raise it; 3 is usual."
        if self.kl_estimator is not None and not self.kl_coefficient:
            yield "kl_estimator changes the KL penalty, which is off. Set kl_coefficient, or leave it out."
        if self.eval_temperature == 0 and (self.eval_samples or 1) > 1:
            yield f"eval_samples is {self.eval_samples}, but greedy responses are all equal. Leave it out."
        if "" in (self.stop_strings or ()):
            yield "stop_strings has an empty text, which would end every response at once. Remove it."

    def engine_mistakes(self, engine: str, has_engine: bool, has_rollout_func: bool) -> Iterator[str]:
        """`engine` is the name of what sets one."""
        given = self.model_dump(exclude_defaults=True)
        if self.overlap_steps and not has_engine:
            yield f"overlap_steps needs an engine that samples on other devices. Set {engine}, or leave it out."
        if given.get("max_importance_weight") and not (has_engine or has_rollout_func):
            yield f"max_importance_weight corrects for another sampler. Set {engine} or rollout_func, or leave it out."
        for name in sorted(given.keys() & {"decode_batch_size", "gather_weights"}) if has_engine else ():
            yield f"{name} is for the built-in engine. Leave it or {engine} out."

    def turn_mistakes(self, has_tools: bool, has_rollout_func: bool) -> Iterator[str]:
        """An environment counts as tools."""
        own = {"max_tool_calling_iterations", "tool_timeout", "tool_errors"}
        for name in () if has_tools else self.model_dump(include=own, exclude_defaults=True):
            yield f"{name} is set, but there are no tools. Set tools or environment_factory, or leave it out."
        if has_rollout_func and has_tools:
            yield "rollout_func takes the place of tools and environment_factory. Call those in it, or leave it out."
        if has_rollout_func and self.replay_routing:
            yield "replay_routing needs the experts of a rollout, which rollout_func does not give. Leave one out."


class GRPOSettings(Section):
    advantages: Literal["grpo", "rloo"] = "grpo"
    scale_rewards: Literal["group", "batch", "none"] | None = None
    weighted_kl: bool = False
    dynamic_sampling: bool = False
    max_sampling_rounds: Annotated[Count, Field(ge=2)] = 10

    @property
    def scale(self) -> str:
        return self.scale_rewards or ("none" if self.advantages == "rloo" else "group")

    def mistakes(self, has_kl: bool, is_stream: bool) -> Iterator[str]:
        """Each message starts with a setting's name."""
        if self.weighted_kl and not has_kl:
            yield "weighted_kl changes the KL penalty, which is off. Set kl_coefficient, or leave it out."
        if self.max_sampling_rounds != GRPOSettings().max_sampling_rounds and not self.dynamic_sampling:
            yield "max_sampling_rounds serves only dynamic sampling. Set dynamic_sampling, or leave it out."
        if self.dynamic_sampling and is_stream:
            yield (
                "dynamic_sampling draws further prompts from all of the training data, which a stream cannot give. "
                "Load the data without streaming, or leave dynamic_sampling out."
            )


class PPOSettings(Section):
    gamma: Fraction = 1
    gae_lambda: Fraction = 0.95
    value_coefficient: Amount = 0.1
    value_clip: Positive | None = 0.2
    value_learning_rate: Amount | None = None
    value_head: Path | None = None


POLICY_GRADIENT_SETTINGS = (
    *("clip_low", "clip_high", "max_ratio", "max_importance_weight", "kl_coefficient", "kl_estimator"),
    *("entropy_coefficient", "ratio", "aggregation", "reward_weights"),
)
"""Those of `OnlineSettings` that distillation has no use for."""


class DistillSettings(Section):
    on_policy: bool = False
    beta: Fraction | None = None
    temperature: Positive = 1
    cross_entropy_weight: Annotated[Amount, Field(lt=1)] = 0

    @property
    def resolved_beta(self) -> float:
        """By default the forward KL on a dataset, and the reverse KL on the student's own samples."""
        return float(self.on_policy if self.beta is None else self.beta)

    def mistakes(self) -> Iterator[str]:
        """Each message starts with a setting's name."""
        if self.on_policy and self.cross_entropy_weight:
            yield "cross_entropy_weight is for a dataset's labels, but on-policy they are the student's. Remove it."


def take_settings(kind: type[Settings], arguments: dict[str, Any]) -> Settings:
    """Removes from a trainer's keyword arguments those that belong to `kind`."""
    try:
        return kind(**{name: arguments.pop(name) for name in kind.model_fields if name in arguments})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}, but {broken_rule(first)}.") from None
