"""Liger's layers beside seqshard's patches. Its forward for the model itself never runs in the place of ours."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from seqshard.loss.backends.select import check_liger
from seqshard.patches.checks.authors import authors
from seqshard.patches.device_map import is_mapped
from seqshard.patches.families.base import registered_family

TOKEN_WISE_MODULES = tuple(
    f"liger_kernel.transformers.{name}"
    for name in ("dyt", "geglu", "layer_norm", "mlp", "poly_norm", "relu_squared", "rms_norm", "swiglu", "tiled_mlp")
)
"""Its other layers, such as its group norm, its attention and its parallel experts, mix tokens."""

MODEL_FORWARDS = "liger_kernel.transformers.model"
_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")
_ACTIVATIONS = {"swiglu": nn.SiLU(), "geglu": nn.GELU("tanh")}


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
    if "swiglu" in defaults and registered_family(model).router is not None:
        # It would also bring Liger's fused experts, whose matmuls round fp32 to TF32.
        options.setdefault("swiglu", False)
    repair = Repairs(model)
    with _undone_on_error(*(vars(module) for module in model.modules()), *_files_of(model)):
        apply(model=model, **options)
        _check_activations(model)
    repair()
    return options


class Repairs:
    """Made before Liger's patch is applied, and called after it."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = [
            (names, {name: value for name, value in names.items() if isinstance(value, type)})
            for names in _files_of(model)
        ]

    def __call__(self) -> None:
        # Liger also swaps classes in transformers, and a model that was loaded later would lose its MLPs' biases.
        for names, classes in self._classes:
            names.update(classes)


def in_place_layers(model: nn.Module) -> list[nn.Module]:
    """Liger's norms, which by default overwrite their output's gradient. In GLM-4V that is also the residual's."""
    able = (module for module in model.modules() if "in_place" in vars(module))
    return [module for module in able if any(name in TOKEN_WISE_MODULES for name in authors(module.forward))]


def _liger_file(module: nn.Module) -> str:
    return getattr(vars(module).get("forward"), "__module__", "").removeprefix("liger_kernel.transformers.")


def _files_of(model: nn.Module) -> list[dict[str, Any]]:
    files = {type(module).__module__ for module in model.modules()}
    return [vars(sys.modules[name]) for name in files if name.startswith("transformers.models.")]


@contextmanager
def _undone_on_error(*namespaces: dict[str, Any]) -> Iterator[None]:
    copies = [dict(names) for names in namespaces]
    try:
        yield
    except Exception:
        for names, before in zip(namespaces, copies, strict=True):
            for added in names.keys() - before.keys():
                del names[added]
            names.update(before)
        raise


def _check_activations(model: nn.Module) -> None:
    """Liger gives an MLP its own activation, whichever the config names."""
    probe = torch.linspace(-3, 3, 13, device="cpu")
    for name, module in model.named_modules():
        option = _liger_file(module)
        own = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
        if option in _ACTIVATIONS and own and not torch.allclose(own(probe), _ACTIVATIONS[option](probe), atol=1e-6):
            raise ValueError(
                f"Liger's {option} would replace the activation of {name} ({type(own).__name__}) with another. "
                f"Train this model without Liger, or set {option} to False in liger_kernel_config."
            )


def drop_liger_forward(model: nn.Module) -> bool:
    """Whether this instance had Liger's forward. One that Liger has put on the class lies beneath ours anyway."""
    is_ligers = getattr(vars(model).get("forward"), "__module__", "").startswith(MODEL_FORWARDS)
    if is_ligers:
        del model.forward
    return is_ligers
