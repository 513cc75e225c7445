"""Train without dropout, where a loss compares the model's outputs with those of a forward that has none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedConfig

Disabled = bool | Literal["model", "lora"]
"""Which dropout is off: all, none, only the model's own, or only its LoRA layers'."""


class Dropout:
    """Finds a model's dropout and router jitter once, so that a step need not walk the model.

    `model.eval()` would also turn off activation checkpointing, and the gradients of some models' experts.
    """

    def __init__(self, model: nn.Module, disabled: Disabled) -> None:
        self._changes: list[tuple[dict[str, Any], str, Any]] = []
        """The attributes of a module or config, the name of one, and its value without dropout."""
        owners: dict[int, dict[str, Any]] = {}
        for name, module in model.named_modules():
            if disabled not in (True, "lora" if ".lora_dropout." in name else "model"):
                continue
            attributes = vars(module)
            # A router's jitter has no value that is off: PhiMoE then still samples its experts, and weighs them anew.
            if (isinstance(module, nn.modules.dropout._DropoutNd) and module.p) or _rates(attributes, "jitter"):
                self._changes.append((attributes, "training", False))
            owners[id(module)] = attributes
            if isinstance(config := attributes.get("config"), PreTrainedConfig):
                owners[id(config)] = vars(config)
        self._changes += [(one, name, 0.0) for one in owners.values() for name in _rates(one, "drop")]

    def __bool__(self) -> bool:
        return bool(self._changes)

    @contextmanager
    def off(self) -> Iterator[None]:
        """It must cover backward, which runs checkpointed layers again. Afterwards the model is as it was."""
        before = [(attributes, name, attributes[name]) for attributes, name, _ in self._changes]
        for attributes, name, value in self._changes:
            attributes[name] = value
        try:
            yield
        finally:
            for attributes, name, value in before:
                attributes[name] = value


def all_but_named(lora_dropout: float, config_overrides: Mapping[str, Any]) -> Disabled:
    """A recipe that sets a rate gets it. One key of the config keeps all of the model's: its modules are not known."""
    for key, value in config_overrides.items():
        with suppress(ValueError):  # an override is text, and need not be a number
            if ("drop" in key.lower() or "jitter" in key.lower()) and float(str(value)) > 0:
                return False if lora_dropout else "lora"
    return "model" if lora_dropout else True


def _rates(attributes: Mapping[str, Any], word: str) -> list[str]:
    return [name for name, value in attributes.items() if word in name and isinstance(value, float) and value > 0]
