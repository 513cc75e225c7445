"""Find a model's dropout, and turn it off where a loss compares its outputs with those of a forward that has none."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedConfig

from seqshard.notices import say_once

Disabled = bool | Literal["model", "lora"]
"""Which dropout is off: all, none, only the model's own, or only its LoRA layers'."""

_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_OF_OTHER_HEADS = ("classifier", "summary")


class Dropout:
    """Finds a model's dropout and router jitter once, so that a step need not walk the model.

    `model.eval()` would also turn off activation checkpointing, and the gradients of some models' experts.
    """

    def __init__(self, model: nn.Module, disabled: Disabled) -> None:
        if disabled not in (True, False, "model", "lora"):
            raise ValueError(f'disable_dropout is {disabled!r}. Pass True, False, "model" or "lora".')
        self._disabled = disabled
        named = model.named_modules()
        modules = [one for name, one in named if disabled in (True, "lora" if ".lora_dropout." in name else "model")]
        configs = [config for one in modules if isinstance(config := vars(one).get("config"), PreTrainedConfig)]
        owners = {id(owner): vars(owner) for owner in (*modules, *configs)}.values()
        self._rates = [(attributes, name) for attributes in owners for name in _rates(attributes, "drop")]
        """The attributes of a module or a config, and the name of a rate among them."""
        self._rates += [(vars(one), "p") for one in modules if isinstance(one, _LAYERS) and one.p]
        # No value turns every jitter off: at 0, PhiMoE still samples its experts, and weighs them otherwise.
        self._routers = [one for one in modules if _rates(vars(one), "jitter")]

    def __bool__(self) -> bool:
        return bool(self._rates or self._routers)

    def renewed(self, model: nn.Module, method: str) -> "Dropout":
        """At the start of training, as the model may have changed. Tells the user if it has any."""
        if found := Dropout(model, self._disabled):
            say_once(f"{method} trains without this model's dropout, which would add noise to what it compares.")
        return found

    @contextmanager
    def off(self) -> Iterator[None]:
        """It must cover backward, which runs checkpointed layers again. Afterwards the model is as it was."""
        with ExitStack() as stack:
            for attributes, name in self._rates:
                stack.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = 0.0
            for router in self._routers:
                stack.enter_context(_held_in_eval_mode(router))
            yield


@contextmanager
def _held_in_eval_mode(module: nn.Module) -> Iterator[None]:
    """This module but not its children, even though `Trainer` calls `train()` before each forward."""
    asked, module.training = module.training, False

    def train(mode: bool = True) -> nn.Module:
        nonlocal asked
        type(module).train(module, mode)
        asked, module.training = mode, False
        return module

    vars(module)["train"] = train
    try:
        yield
    finally:
        del vars(module)["train"]
        module.training = asked


def all_but_named(lora_dropout: float, config_overrides: Mapping[str, Any]) -> Disabled:
    """A recipe that sets a rate gets it. One key of the config keeps all of the model's: its modules are not known."""
    for key, value in config_overrides.items():
        with suppress(ValueError):  # an override is text, and need not be a number
            if ("drop" in key.lower() or "jitter" in key.lower()) and float(str(value)) > 0:
                return False if lora_dropout else "lora"
    return "model" if lora_dropout else True


def active_rate(model: nn.Module) -> str | None:
    """The name of a dropout rate or router jitter that a forward would apply now, if there is one."""
    configs: dict[int, PreTrainedConfig] = {}
    for name, module in model.named_modules():
        if not module.training:
            continue
        if isinstance(module, _LAYERS) and module.p:
            return name
        for rate in _rates(vars(module), "drop", "jitter"):
            return f"{name}.{rate}".lstrip(".")
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            configs[id(config)] = config
    rates = (rate for config in configs.values() for rate in _rates(vars(config), "drop"))
    return next((rate for rate in rates if not rate.startswith(_OF_OTHER_HEADS)), None)


def _rates(attributes: Mapping[str, Any], *words: str) -> list[str]:
    positive = [name for name, value in attributes.items() if isinstance(value, float) and value > 0]
    return [name for name in positive if any(word in name for word in words)]
