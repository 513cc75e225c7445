"""Muon for a model's hidden matrices, and AdamW for its other weights, as one optimizer."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import yaml
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments
from transformers.pytorch_utils import Conv1D

from seqshard.errors import first_line
from seqshard.patches.state import patch_of
from seqshard.patches.structure import head_of, transformers_model

_MOMENTUM = "momentum_buffer"


def muon(model: nn.Module, args: TrainingArguments) -> tuple[type[Optimizer], dict[str, Any]]:
    """For a trainer's `optimizer_cls_and_kwargs`. `args.optim_args` has the settings of `torch.optim.Muon`."""
    return Muon, {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "settings": muon_settings(args.optim_args),
        "matrices": partial(hidden_matrices, model),  # not yet, as FSDP2 replaces the weights
        "device": args.device,
    }


def muon_settings(optim_args: str | None) -> dict[str, Any]:
    """From "momentum=0.9, ns_coefficients=[2, -1.5, 0.5]". By default its updates are as large as AdamW's."""
    known = [
        name for name in inspect.signature(torch.optim.Muon).parameters if name not in ("params", "lr", "weight_decay")
    ]
    try:
        given = yaml.safe_load("{" + (optim_args or "").translate(str.maketrans({"=": ": ", "(": "[", ")": "]"})) + "}")
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"Muon has no {unknown[0]}")
        settings = {"adjust_lr_fn": "match_rms_adamw", **given}
        if "eps" in settings:  # YAML reads 1e-7 as text
            settings["eps"] = float(settings["eps"])
        if not isinstance(settings.get("nesterov", True), bool):
            raise ValueError("nesterov must be true or false")
        matrix = torch.ones(2, 2, device="cpu")
        matrix.grad = matrix.clone()
        torch.optim.Muon([matrix], **settings).step()  # which alone checks some of them
    except (yaml.YAMLError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"optim_args is {optim_args!r}: {first_line(error).rstrip('.')}. Write name=value pairs with commas "
            f"between them, for any of {', '.join(known)}."
        ) from None
    return settings


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of linear layers and of fused experts, but none of an embedding, a head or a router."""
    inner = transformers_model(model)
    family, ends = patch_of(inner).family, (inner.get_input_embeddings(), head_of(inner))
    matrices, others = set[Tensor](), set[Tensor]()
    for name, module in inner.named_modules():
        if module in ends or family.is_router(module) or "embed" in name.rpartition(".")[2]:
            others.update(module.parameters())
        elif isinstance(module, nn.Linear | Conv1D) and min(module.weight.shape) > 1:  # a gate has one row
            matrices.add(module.weight)
        elif hasattr(module, "num_experts"):
            matrices.update(weight for weight in module.parameters(recurse=False) if weight.ndim == 3)
    return matrices - others


class Muon(Optimizer):
    """A group's "muon" is the settings of `torch.optim.Muon`, or None for `torch.optim.AdamW`. Those two do the work.

    Each given group is split in two by `matrices`. A weight with three axes is a matrix for each expert.
    A matrix that is offloaded to the host is orthogonalised on `device`.
    """

    steps_each_weight_alone = True

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        settings: dict[str, Any],
        matrices: Callable[[], Collection[Tensor]],
        device: torch.device,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0, "betas": betas, "eps": eps, "muon": None})
        self._device, hidden = device, matrices()
        self.param_groups = [
            group | {"params": [one for one in group["params"] if (one in hidden) == bool(own)], "muon": own}
            for group in self.param_groups
            for own in (settings, None)
        ]

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("Muon takes no closure. Call backward before step.")
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if group["muon"]:
                for weight in weights:
                    self._step_matrices(weight, group)
            elif weights:
                adamw = torch.optim.AdamW(weights, group["lr"], group["betas"], group["eps"], group["weight_decay"])
                adamw.state = self.state
                adamw.step()

    def _step_matrices(self, weight: Any, group: dict[str, Any]) -> None:
        if _MOMENTUM not in (state := self.state[weight]):
            state[_MOMENTUM] = torch.zeros_like(weight)
        device = self._device if weight.is_cpu else weight.device
        values, gradient, momentum = (one.detach().to(device) for one in (weight, weight.grad, state[_MOMENTUM]))
        matrices, gradients, momenta = (
            one.unbind() if one.ndim == 3 else [one] for one in (values, gradient, momentum)
        )
        stock = torch.optim.Muon(matrices, group["lr"], group["weight_decay"], **group["muon"])
        for matrix, own_gradient, own_momentum in zip(matrices, gradients, momenta, strict=True):
            matrix.grad, stock.state[matrix][_MOMENTUM] = own_gradient, own_momentum
        stock.step()
        if device != weight.device:
            weight.copy_(values)
            state[_MOMENTUM].copy_(momentum)
