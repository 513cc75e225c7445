"""The models that a trainer runs but never trains: the reference, reward models, and a teacher.

Calling one is a forward without gradients or dropout, which every rank must make.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from seqshard.patches.parallelize import options_of, parallelize
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.state import in_eval_mode
from seqshard.patches.structure import head_of, is_classifier, transformers_model
from seqshard.trainer.bias_update import hold_biases_in_fp32
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.identity import ROLE
from seqshard.trainer.methods.adapter_copy import copy_active, copy_adapter, trained_digest
from seqshard.trainer.methods.value_head import is_value_head

_ADAPTER = "the fingerprint of the adapter that the run began with, which is its reference,"
_COPIED = "_seqshard_copied_adapter"


def reference_for(trainer: Any, given: nn.Module | None) -> "FrozenModel | StartingAdapter":
    """`given`, or else the model as it starts: with LoRA on the same base weights, and else as a copy."""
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
                f"{other} is trained outside the adapter, so a reference on the same base weights would "
                "drift. Freeze it, name it in modules_to_save, or pass reference_model."
            )
        if hasattr(model, "disable_adapter"):
            return StartingAdapter(trainer)
        raise ValueError(
            "This model's adapter cannot be turned off. Add it with get_peft_model, or pass reference_model."
        )
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise ValueError("ZeRO-3 has sharded this model, so it cannot be copied. Load it again as reference_model.")
    return FrozenModel(deepcopy(model), trainer)


class FrozenModel:
    """Parallelized and sharded as the trained model is."""

    def __init__(self, model: nn.Module, trainer: Any, role: str | None = None) -> None:
        """`role` is what errors call it, unless it is a reference or reward model."""
        if not set(model.parameters()).isdisjoint(trainer.model.parameters()):
            subject = (role or "a reference or reward model").capitalize()
            raise ValueError(f"{subject} shares weights with the trained model. Pass a copy.")
        # A copy of the trained model sees as many tokens at once, and so needs its tiles and its kernel.
        is_alike = transformers_model(model).config.model_type == transformers_model(trainer.model).config.model_type
        shared = {name: options_of(trainer.model)[name] for name in ("tile_tokens", "attention_kernel") if is_alike}
        options = options_of(model) or shared
        options |= {name: getattr(trainer._patch, name) for name in ("loss_backend", "exchange", "share_prefixes")}
        # In eval mode from the start: its batches are counted before its first call, and dropout would share nothing.
        self.model = parallelize(model.requires_grad_(False).eval(), trainer.mesh, **options)
        if trainer.checkpointer.exporter.updates_biases:  # or it would round them, and route otherwise than the model
            hold_biases_in_fp32(self.model)
        trainer.sharding.take_in(self.model)
        vars(self.model)[ROLE] = role
        trainer.add_frozen_model(self.model)
        self._sharding, self._accelerator, self._is_placed = trainer.sharding, trainer.accelerator, False

    def settle(self) -> None:
        """As `StartingAdapter`'s. This one is known from the start."""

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
    """The trained model as it is now."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @torch.no_grad()
    def __call__(self, inputs: dict[str, Any]) -> Any:
        with in_eval_mode(self.model):
            return self.model(**inputs, return_dict=True)


class StartingAdapter(TrainedModel):
    """The trained model as the run found it: with its adapter off if that was new, and else with a frozen copy."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.model)
        self._sharding, self._is_settled = trainer.sharding, False
        self._digest: str | None = None
        trainer.checkpointer.settle_reference = self.settle

    def settle(self, resumed: Checkpoint | None = None) -> dict[str, Any]:
        """Before the first use, because this talks to other ranks. Gives what a resumed run must share."""
        if resumed is not None and resumed.manifest.get("settings", {}).get(_ADAPTER) is None:
            self._digest = None  # that run had the base as its reference, whatever adapter the script has loaded
        elif not self._is_settled and (digest := trained_digest(self.model, self._sharding)):
            copy_adapter(self.model, self._sharding)
            self._digest = vars(self.model)[_COPIED] = digest
        self._is_settled = True
        return {_ADAPTER: self._digest}

    def __call__(self, inputs: dict[str, Any]) -> Any:
        self.settle()
        if self._digest not in (None, vars(self.model).get(_COPIED)):
            raise ValueError("A later trainer of this model has replaced this one's reference. Use that trainer.")
        with _adapter_off(self.model) if self._digest is None else copy_active(self.model):
            return super().__call__(inputs)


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
