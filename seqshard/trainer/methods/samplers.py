"""Which sampler a trainer's `tools`, `environment_factory` and `rollout_func` ask for."""

from collections.abc import Callable
from functools import partial
from typing import Any

from seqshard.data.formats.prompts import EMPTY_PROMPT
from seqshard.trainer.methods.episodes import EpisodeSampler
from seqshard.trainer.methods.own_rollouts import FunctionSampler
from seqshard.trainer.methods.responses import Sampler
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.methods.tools import Toolbox, user_function

_PLACEHOLDER_STEPS = 100


def sampler_kind(
    trainer: Any, settings: OnlineSettings, tools: Any, environment_factory: Any, rollout_func: Any
) -> Callable[..., Sampler]:
    """It takes `Sampler`'s arguments. Nothing of the user's is called yet."""
    has_tools = bool(tools) or environment_factory is not None
    for mistake in settings.turn_mistakes(has_tools, rollout_func is not None):
        raise ValueError(mistake)
    if rollout_func is not None:
        return partial(FunctionSampler, function=user_function(rollout_func, "rollout_func"), trainer=trainer)
    if has_tools:
        toolbox = Toolbox(tools, environment_factory, settings.tool_timeout, settings.tool_errors)
        return partial(EpisodeSampler, toolbox=toolbox)
    return Sampler


def empty_prompts(environment_factory: Any, step_prompts: int, max_steps: int) -> list[dict[str, Any]] | None:
    """The training data of a run whose environment makes up each task. Its length does not follow `max_steps`, which
    a resumed run may raise.
    """
    if environment_factory is None or isinstance(environment_factory, dict) or max_steps <= 0:
        return None
    return [{"prompt": EMPTY_PROMPT}] * (step_prompts * _PLACEHOLDER_STEPS)
