"""Plain linear layers that take the memory of bitsandbytes' in a dry run, so that a plan needs no bitsandbytes."""

from collections.abc import Iterable, Set
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from seqshard.parallel.precision import matmul_dtype


def act_packed(layers: Iterable[nn.Module], kind: str | None) -> None:
    """`kind` is as `packed_format` gives it."""
    for layer in layers:
        layer.forward = MethodType(_in_8_bits if kind == "int8" else _in_4_bits, layer)


def set_adapter_casts(model: nn.Module, layers: Set[nn.Module], is_on: bool) -> None:
    """PEFT casts an adapter's input to fp32, but around bitsandbytes' `layers` not under a GPU's autocast."""
    wrapper: Any
    for wrapper in model.modules() if layers else ():
        if getattr(wrapper, "base_layer", None) in layers:
            wrapper.cast_input_dtype_enabled = is_on


def _in_4_bits(layer: Any, hidden: Tensor) -> Tensor:
    return _linear(layer, hidden, layer.weight.dtype).to(hidden.dtype)


def _in_8_bits(layer: Any, hidden: Tensor) -> Tensor:
    return _linear(layer, hidden, torch.float32)


def _linear(layer: Any, hidden: Tensor, dequantized: torch.dtype) -> Tensor:
    weight = layer.weight.t() if isinstance(layer, Conv1D) else layer.weight
    output: Tensor = _PackedMatmul.apply(hidden.to(matmul_dtype(hidden)), weight, dequantized)
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


class _PackedMatmul(torch.autograd.Function):
    """Each pass dequantises the weight for the time of its matmul."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, dequantized: torch.dtype) -> Tensor:
        ctx.weight, ctx.dequantized = weight, dequantized
        return F.linear(hidden, weight.to(dequantized, copy=True).to(hidden.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.weight.to(ctx.dequantized, copy=True).to(gradient.dtype), None, None
