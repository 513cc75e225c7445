"""Liger's layers beside seqshard's patches. Its forward for the whole model never runs in the place of ours."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.loss.rows import check_liger
from seqshard.patches.placement import is_mapped

TOKEN_WISE_MODULES = tuple(
    f"liger_kernel.transformers.{name}"
    for name in ("dyt", "geglu", "layer_norm", "mlp", "poly_norm", "relu_squared", "rms_norm", "swiglu", "tiled_mlp")
)
"""Its other layers, such as its group norm, its attention and its parallel experts, mix tokens."""

_MODEL_FORWARDS = "liger_kernel.transformers.model."
_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")
_ACTIVATIONS = {"swiglu": ("silu", "swish"), "geglu": ("gelu_pytorch_tanh", "gelu_new")}


def apply_liger_layers(
    model: PreTrainedModel, device: torch.device, options: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Liger's patch for this model, without its losses. Gives `options` with those turned off.

    Liger itself would pass over a model or an option that it does not know.
    """
    check_liger(device)
    if is_mapped(model):
        raise ValueError(
            "Liger would replace the hooks by which a device_map moves a layer's input. Train without one of the two."
        )
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if (apply := MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)) is None:
        raise ValueError(f"Liger has no layers for {model.config.model_type} models. Train this one without it.")
    defaults = {name: given.default for name, given in signature(apply).parameters.items() if name != "model"}
    options = dict(options or {})
    if unknown := sorted(options.keys() - defaults.keys()):
        known = ", ".join(name for name in defaults if name not in _LOSSES)
        raise ValueError(f"Liger has no option {unknown[0]!r} for this model. Choose from: {known}.")
    if losses := [name for name in _LOSSES if options.get(name)]:
        raise ValueError(
            f"Liger's {losses[0]} would replace the loss that seqshard computes across shards. Leave it out, and "
            'call parallelize with loss_backend="liger" to run its kernel there.'
        )
    options |= {name: False for name in _LOSSES if name in defaults}
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    for name, activations in _ACTIVATIONS.items():
        if (defaults | options).get(name) and activation not in activations:
            raise ValueError(
                f"Liger's {name} would compute {activations[0]} where this model has {activation}. "
                f"Train it without Liger, or set {name} to False in liger_kernel_config."
            )
    with _classes_kept(model):
        apply(model=model, **options)
    return options


@contextmanager
def _classes_kept(model: nn.Module) -> Iterator[None]:
    """Liger also swaps classes in transformers, and a model that was loaded later would lose its MLPs' biases."""
    files = [vars(sys.modules[name]) for name in {type(module).__module__ for module in model.modules()}]
    classes = [{name: value for name, value in names.items() if isinstance(value, type)} for names in files]
    try:
        yield
    finally:
        for names, stock in zip(files, classes, strict=True):
            names.update(stock)


def drop_liger_forward(model: nn.Module) -> bool:
    """Whether this instance had Liger's forward. One that Liger has put on the class lies beneath ours anyway."""
    is_ligers = getattr(vars(model).get("forward"), "__module__", "").startswith(_MODEL_FORWARDS)
    if is_ligers:
        del model.forward
    return is_ligers


@torch.compiler.disable
def check_not_called_by_liger() -> None:
    """A decoder does not know its model, so only the stack shows that the model's forward has been replaced."""
    frames = walk_stack(None) if "liger_kernel.transformers.model" in sys.modules else ()
    if any(frame.f_globals.get("__name__", "").startswith(_MODEL_FORWARDS) for frame, _ in frames):
        raise UnsupportedModelError(
            "Liger has replaced the forward of this parallelized model, so each rank would run the whole head, and "
            "predict across documents. Call parallelize again, or apply Liger with fused_linear_cross_entropy=False."
        )
