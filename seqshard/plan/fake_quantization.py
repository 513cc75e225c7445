"""Plain linear layers that take the memory of bitsandbytes' in a dry run, so that a plan needs no bitsandbytes."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from seqshard.parallel.precision import matmul_dtype


def act_packed(model: nn.Module, layers: set[nn.Module], kind: str | None, autocasts: bool) -> None:
    """`layers` are within `model`, which may have an adapter around them. `kind` is as `packed_format` gives it."""
    for layer in layers:
        layer.forward = MethodType(_in_8_bits if kind == "int8" else _in_4_bits, layer)
    wrapper: Any
    for wrapper in model.modules():
        # PEFT's layers for bitsandbytes leave their input to autocast, where its plain one first casts it to fp32.
        if getattr(wrapper, "base_layer", None) in layers:
            wrapper.cast_input_dtype_enabled = not autocasts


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
