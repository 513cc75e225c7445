"""The settings of each method. They are a recipe's keys and a trainer's keyword arguments alike."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from seqshard.trainer.fields import Amount, Count, Fraction, Numbers, Positive, Section, broken_rule

Settings = TypeVar("Settings", bound=Section)
Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean"]

# In full and with an adapter. The first are TRL's defaults, and both TRL and verl advise ten times that for LoRA.
_LEARNING_RATES = {
    "sft": (2e-5, 2e-5),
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
    max_new_tokens: Count = 256
    num_samples: Count = 8
    samples_per_forward: Count | None = None
    tokens_per_forward: Count | None = None
    temperature: Positive = 1
    top_k: Count | None = None
    top_p: Annotated[Positive, Field(le=1)] | None = None
    updates: Count = 1
    clip_low: Annotated[Amount, Field(lt=1)] = 0.2
    clip_high: Amount = 0.2
    kl_coefficient: Amount = 0
    entropy_coefficient: Amount = 0
    ratio: Literal["token", "sequence"] = "token"
    aggregation: Aggregation | None = None
    reward_weights: Numbers | None = None
    replay_routing: bool = False

    def mistakes(self, reward_count: int, in_groups: bool) -> Iterator[str]:
        """Each message starts with a setting's name."""
        if self.reward_weights is not None and len(self.reward_weights) != reward_count:
            yield f"reward_weights has {len(self.reward_weights)} numbers for {reward_count} rewards. Give one each."
        if in_groups and self.num_samples < 2:
            yield "num_samples is 1, but GRPO compares the responses to one prompt. Set it to 2 or more."


class GRPOSettings(Section):
    scale_rewards: Literal["group", "batch", "none"] = "group"
    weighted_kl: bool = False


class PPOSettings(Section):
    gamma: Fraction = 1
    gae_lambda: Fraction = 0.95
    value_coefficient: Amount = 0.1
    value_clip: Positive | None = 0.2
    value_learning_rate: Amount | None = None
    value_head: Path | None = None


def take_settings(kind: type[Settings], arguments: dict[str, Any]) -> Settings:
    """Removes from a trainer's keyword arguments those that belong to `kind`."""
    try:
        return kind(**{name: arguments.pop(name) for name in kind.model_fields if name in arguments})
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}, but {broken_rule(first)}.") from None
