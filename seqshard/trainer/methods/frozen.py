"""The models that a trainer runs but never trains: the reference, and reward models.

Calling one is a forward without gradients or dropout, which every rank must make.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from seqshard.patches.parallelize import options_of, parallelize
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.state import in_eval_mode
from seqshard.patches.structure import head_of, is_classifier, transformers_model
from seqshard.trainer.methods.value_head import is_value_head
from seqshard.trainer.trainer import Trainer

_STARTS_THAT_KEEP_THE_BASE = (True, False, "eva", "gaussian", "orthogonal")


def reference_for(trainer: Trainer, given: nn.Module | None) -> "FrozenModel | TrainedModel":
    """`given`, or else the model with its adapter off, or else a copy of the model as it is now."""
    model = trainer.model
    if given is not None:
        inner, policy = transformers_model(given), transformers_model(model)
        with full_structure(inner), full_structure(policy):
            differs = is_classifier(inner) or head_of(inner).out_features != head_of(policy).out_features
        if differs:
            raise ValueError("reference_model does not predict the model's tokens. Pass one with its vocabulary.")
        return FrozenModel(given, trainer)
    if adapters := set(getattr(model, "peft_config", ())):
        with full_structure(model):  # so that all stages agree
            trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
        if other := next((n for n in trained if adapters.isdisjoint(n.split(".")) and not is_value_head(n)), None):
            raise ValueError(
                f"{other} is trained outside the adapter, so the model with its adapter off would drift and be no "
                "reference. Freeze it, name it in modules_to_save, or pass reference_model."
            )
        starts = (getattr(config, "init_lora_weights", True) for config in model.peft_config.values())
        if start := next((one for one in starts if one not in _STARTS_THAT_KEEP_THE_BASE), None):
            raise ValueError(
                f"init_lora_weights={start!r} rewrites the base weights, so the model with its adapter off is no "
                "reference. Pass reference_model."
            )
        if hasattr(model, "disable_adapter"):
            return TrainedModel(model, adapter=False)
        raise ValueError(
            "This model's adapter cannot be turned off. Add it with get_peft_model, or pass reference_model."
        )
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise ValueError("ZeRO-3 has sharded this model, so it cannot be copied. Load it again as reference_model.")
    return FrozenModel(deepcopy(model), trainer)


class FrozenModel:
    """Parallelized and sharded as the trained model is."""

    def __init__(self, model: nn.Module, trainer: Trainer) -> None:
        if not set(model.parameters()).isdisjoint(trainer.model.parameters()):
            raise ValueError("A reference or reward model shares weights with the trained model. Pass a copy.")
        # A copy of the trained model sees as many tokens at once, and so needs its tiles and its kernel.
        is_alike = transformers_model(model).config.model_type == transformers_model(trainer.model).config.model_type
        shared = {name: options_of(trainer.model)[name] for name in ("tile_tokens", "attention_kernel") if is_alike}
        options = options_of(model) or shared
        options |= {name: getattr(trainer._patch, name) for name in ("loss_backend", "exchange", "share_prefixes")}
        # In eval mode from the start: its batches are counted before its first call, and dropout would share nothing.
        self.model = parallelize(model.requires_grad_(False).eval(), trainer.mesh, **options)
        trainer.add_frozen_model(self.model)
        self._sharding, self._accelerator, self._is_placed = trainer.sharding, trainer.accelerator, False

    @torch.no_grad()
    def place(self) -> None:
        """At the first use, because this talks to other ranks, and one of them may yet refuse its settings."""
        if not self._is_placed:
            self._sharding.hold_frozen(self.model)
            self._is_placed = True

    @torch.no_grad()
    def __call__(self, inputs: dict[str, Any]) -> Any:
        self.place()
        with self._accelerator.autocast():
            return self.model.eval()(**inputs, return_dict=True)


class TrainedModel:
    """The trained model as it is now, or with `adapter=False` as it was before it got its adapter."""

    def __init__(self, model: Any, adapter: bool = True) -> None:
        self.model, self._adapter = model, adapter

    @torch.no_grad()
    def __call__(self, inputs: dict[str, Any]) -> Any:
        with in_eval_mode(self.model), nullcontext() if self._adapter else _adapter_off(self.model):
            return self.model(**inputs, return_dict=True)


@contextmanager
def _adapter_off(model: Any) -> Iterator[None]:
    """PEFT also freezes the adapter meanwhile and thaws all of it after. FSDP2 would remember the first."""
    trained = {weight: weight.requires_grad for weight in model.parameters()}

    def restore() -> None:
        for weight, flag in trained.items():
            weight.requires_grad_(flag)

    try:
        with model.disable_adapter():
            restore()
            yield
    finally:
        restore()
