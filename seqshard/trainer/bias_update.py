"""Auxiliary-loss-free load balancing, from the DeepSeek-V3 report.

After each optimizer step, an expert's routing bias moves by `rate * sign(mean load - load)`. Each rank counts its own
tokens during the step, and one all-reduce gives the loads of all micro-batches and replicas.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from seqshard.errors import UnsupportedModelError
from seqshard.patches.families.base import registered_family
from seqshard.patches.lazy_weights import read
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.routers import routed_layers
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import idle_modules, transformers_model


class _Bias(NamedTuple):
    layer: nn.Module
    owner: nn.Module
    attribute: str
    name: str

    @property
    def values(self) -> Tensor:
        """Moving or sharding a model replaces its buffers."""
        return getattr(self.owner, self.attribute)


class BiasUpdate(TrainerCallback):
    """Made before the model is sharded."""

    def __init__(self, model: nn.Module, rate: float, accelerator: Any) -> None:
        inner = transformers_model(model)
        self._model, self._patch, self.rate, self._accelerator = model, patch_of(inner), rate, accelerator
        with full_structure(model):  # so that all stages judge alike
            _check(model, list(_biases_in_use(model)))
        self._experts = self._patch.family.router_sizes(self._patch.family.decoder(inner).config).experts
        self._loads: dict[nn.Module, Tensor] = {}
        self.gradient_norm: Tensor | float = 0.0
        """That of the step at hand."""
        self._biases = list(_biases_in_use(model))
        hold_biases_in_fp32(model)

    def buffers(self) -> dict[str, Tensor]:
        """This stage's biases, for a checkpoint."""
        return {bias.name: bias.values for bias in self._biases}

    def counting(self) -> AbstractContextManager[None]:
        """Within this, each forward with gradients adds to the step's loads."""
        return shadowed(self._patch, "expert_loads", self._loads)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._loads.clear()
        if rounded := next((bias for bias in self._biases if bias.values.element_size() < 4), None):
            raise UnsupportedModelError(
                f"{rounded.name} has been cast to {rounded.values.dtype}, which would round off the steps of "
                "bias_update_rate. Cast the model before making the Trainer, and set no buffer_dtype in DeepSpeed."
            )

    @torch.no_grad()
    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        mesh, counted = self._patch.mesh, self._loads.copy()
        self._loads.clear()
        if not self._biases or self._accelerator.optimizer_step_was_skipped:  # an overflow in fp16
            return
        loads = torch.zeros(len(self._biases), self._experts, dtype=torch.long, device=mesh.device)
        for load, bias in zip(loads, self._biases, strict=True):
            if bias.layer in counted:
                load.copy_(counted[bias.layer][: self._experts])
        if mesh.stage_size > 1:
            dist.all_reduce(loads, group=mesh.stage_group)
        # In integers, so that an expert with just the mean load stays.
        signs = (loads.sum(1, keepdim=True) - loads * self._experts).sign()
        if self._accelerator.scaler is not None:  # a fused optimizer skips such a step without telling accelerate
            signs *= torch.as_tensor(self.gradient_norm, device=mesh.device).isfinite()
        for sign, bias in zip(signs, self._biases, strict=True):
            bias.values.view(-1)[: self._experts].add_(sign.to(bias.values), alpha=self.rate)


def hold_biases_in_fp32(model: nn.Module) -> None:
    """As buffers, which no sharding strategy cuts or rounds. Some families have frozen parameters, or bf16."""
    for bias in _biases(model):
        if isinstance(values := bias.values, DTensor):  # only in a frozen model that another trainer has sharded
            continue
        dtype = torch.promote_types(values.dtype, torch.float32)
        if hasattr(values, "ds_id"):
            from deepspeed import zero

            with zero.GatheredParameters([values]):
                values = values.detach().clone()
        delattr(bias.owner, bias.attribute)
        bias.owner.register_buffer(bias.attribute, read(values.detach()).to(dtype))


def _biases(model: nn.Module) -> Iterator[_Bias]:
    family = registered_family(inner := transformers_model(model))
    names, idle = {module: name for name, module in model.named_modules()}, idle_modules(inner, family)
    for layer in routed_layers(family.decoder(inner), family):
        for owner in (module for module in layer.modules() if module not in idle):
            for attribute in family.routing_biases:
                # Not `getattr`, which PEFT's wrappers pass on.
                if owner._buffers.get(attribute, owner._parameters.get(attribute)) is not None:
                    yield _Bias(layer, owner, attribute, f"{names[owner]}.{attribute}")


def _biases_in_use(model: nn.Module) -> Iterator[_Bias]:
    """PEFT keeps the original of a module in `modules_to_save`, which a reference model runs, and which must stay."""
    for bias in _biases(model):
        if _is_in_adapter(model, bias) or {"original_module", "modules_to_save"}.isdisjoint(bias.name.split(".")):
            yield bias


def _is_in_adapter(model: Any, bias: _Bias) -> bool:
    if ".modules_to_save." not in bias.name:
        return False
    wrapper, _, rest = bias.name.partition(".modules_to_save.")
    return rest.partition(".")[0] in model.get_submodule(wrapper).active_adapters


def _check(model: nn.Module, biases: list[_Bias]) -> None:
    if not biases:
        raise UnsupportedModelError(
            f"bias_update_rate is set, but this {transformers_model(model).config.model_type} model has no bias that "
            "chooses experts. Leave it out."
        )
    for bias in biases:
        if hasattr(model, "peft_config") and not _is_in_adapter(model, bias):
            owner = bias.name.replace(".base_layer", "").split(".")[-3:-1]
            raise UnsupportedModelError(
                f"bias_update_rate would change {bias.name} in the base model, which an adapter does not save and a "
                f"reference model may share. Add {'.'.join(part for part in owner if not part.isdigit())} to "
                "modules_to_save, or leave bias_update_rate out."
            )
        if isinstance(bias.values, DTensor):
            raise UnsupportedModelError(
                f"FSDP2 has sharded {bias.name} as a weight, but bias_update_rate needs all of it in fp32. Pass the "
                "model unsharded, and let the Trainer shard it."
            )
