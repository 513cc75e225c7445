"""bitsandbytes' linear layers: to and from plain ones. Importing this needs bitsandbytes."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, cast

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from seqshard.parallel.precision import matmul_dtype
from seqshard.patches.lazy_weights import lazy_weight, read


class Int8Linear(bnb.nn.Linear8bitLt):
    """Only the weight is rounded.

    The stock layer also rounds its input, but for outlier columns that it picks from all tokens of the matmul. A
    token's result would then depend on its shard and on other documents.
    """

    row_scales: Tensor
    """The bits of fp32 values, as integers, so that no cast of the model rounds them."""

    def forward(self, hidden: Tensor) -> Tensor:
        output = _Int8Matmul.apply(hidden.to(matmul_dtype(hidden)), self.weight, self.row_scales)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class _Int8Matmul(torch.autograd.Function):
    """Dequantises again in backward, where autograd would keep the full-size weight."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, row_scales: Tensor) -> Tensor:
        ctx.save_for_backward(weight, row_scales)
        return F.linear(hidden, _from_int8(weight, row_scales).to(hidden.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ _from_int8(*ctx.saved_tensors).to(gradient.dtype), None, None


def packed(linear: Any, kind: str, device: torch.device) -> nn.Module:
    """Quantised on `device`, and then put where `linear` is. One on the meta device gives a layer without values."""
    weight = read(linear.weight.detach().t() if isinstance(linear, Conv1D) else linear.weight.detach())
    (rows, columns), home = weight.shape, weight.device
    with torch.device("meta"):
        if kind == "int8":
            layer = bnb.nn.Linear8bitLt(columns, rows, bias=False, has_fp16_weights=False)
        else:
            layer = bnb.nn.Linear4bit(columns, rows, bias=False, compress_statistics=True, quant_type=kind)
    layer.bias, layer.source_cls = linear.bias, type(linear)
    if kind == "int8":
        if weight.is_meta:
            values, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(rows, dtype=torch.float32)
        else:
            values, scales, _ = bnb.functional.int8_vectorwise_quant(weight.to(device, torch.float16).contiguous())
        layer.weight = bnb.nn.Int8Params(values.to(home), requires_grad=False, SCB=scales.to(home))
    elif not weight.is_meta:
        layer.weight = bnb.nn.Params4bit(weight, quant_type=kind, module=layer).to(device).to(home)
    return layer


def packed_lazily(linear: Any, kind: str, device: torch.device) -> nn.Module:
    """For FSDP2, from a lazy weight. The layer keeps only its scales, and quantises again when its bytes are read."""

    def quantise(rows: range, place: torch.device) -> Iterator[Tensor]:
        yield cast(Any, packed(linear, kind, device)).weight.data[rows.start : rows.stop].to(place)

    layer: Any = packed(linear, kind, device)
    weight = layer.weight
    layer.weight = nn.Parameter(lazy_weight(quantise, weight.shape, weight.dtype), requires_grad=False)
    vars(layer.weight).update(vars(weight), CB=None)
    return layer


def unpacked(layer: Any, dtype: torch.dtype) -> nn.Module:
    """The plain layer that computes what `layer` does after `prepare`."""
    if isinstance(layer, bnb.nn.Linear8bitLt):
        weight = _from_int8(layer.weight.data, layer.row_scales).to(dtype)
    else:
        weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
    with torch.device("meta"):
        if layer.source_cls is Conv1D:
            linear, weight = Conv1D(layer.out_features, layer.in_features), weight.t()
        else:
            linear = nn.Linear(layer.in_features, layer.out_features)
    linear.weight = nn.Parameter(weight.contiguous())
    linear.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach().to(dtype))
    return linear


def unpacked_lazily(layer: Any, dtype: torch.dtype) -> nn.Module:
    """`unpacked`, with a weight that is dequantised when it is read."""
    _set_lazy_weight(linear := unpacked(layer, dtype), lambda: unpacked(layer, dtype))
    return linear


def round_lazily(linear: Any, kind: str, device: torch.device) -> None:
    """When its weight is read, it has the values that packing on `device` leaves."""
    exact, dtype = copy(linear), linear.weight.dtype
    exact._parameters = dict(linear._parameters)

    def rounded() -> nn.Module:
        prepare(layer := packed(exact, kind, device), dtype, dtype)
        return unpacked(layer, dtype)

    _set_lazy_weight(linear, rounded)


def _set_lazy_weight(linear: Any, make: Callable[[], Any]) -> None:
    def source(rows: range, place: torch.device) -> Iterator[Tensor]:
        yield make().weight.data[rows.start : rows.stop].to(place)

    linear.weight = nn.Parameter(lazy_weight(source, linear.weight.shape, linear.weight.dtype))


def prepare(layer: Any, dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
    """Make it compute one function of each token, in training, evaluation and sampling alike."""
    weight = layer.weight
    if isinstance(layer, bnb.nn.Linear8bitLt):
        layer.__class__ = Int8Linear
        scales = weight.SCB.to(weight.device, torch.float32)
        layer.register_buffer("row_scales", scales.view(torch.int32), persistent=False)
        layer.state.threshold, weight.CB = 0.0, None
        return
    layer.compute_dtype, layer.compute_type_is_set = compute_dtype, True
    # On such a CPU, evaluation would repack the weight for a bf16 kernel that has no gradient.
    layer.support_avx512bf16_for_cpu = False
    if weight.quant_state is not None:
        weight.quant_state.dtype = dtype
        # Bits that were saved as floats would not survive a cast of the model.
        weight.data = weight.data.view(torch.uint8).view(-1, 1)
        weight.quant_storage = layer.quant_storage = torch.uint8


def _from_int8(weight: Tensor, row_scales: Tensor) -> Tensor:
    return weight * (row_scales.view(torch.float32) / 127)[:, None]
