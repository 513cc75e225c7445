"""The dtypes of hand-written matmuls and sums, where autocast cannot choose them."""

from functools import cache, reduce

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


def matmul_dtype(*operands: Tensor) -> torch.dtype:
    """Autocast's dtype while it is on, else the widest of the operands'."""
    dtype = reduce(torch.promote_types, (operand.dtype for operand in operands))
    device_type = operands[0].device.type
    if torch.is_autocast_enabled(device_type) and dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return dtype


@cache
def is_ampere_or_later(device: torch.device) -> bool:
    """What the fused half-precision kernels need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for softmax and for sums: at least fp32."""
    return torch.promote_types(dtype, torch.float32)


def as_operand(states: Tensor) -> Tensor:
    """Cast an operand of `wide_matmul` once, ahead of many calls. Only cuBLAS takes half precision and gives fp32."""
    return states if states.is_cuda else states.to(accumulator_dtype(states.dtype))


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A batched matmul whose result is not rounded to half precision, like the scores within a fused kernel.

    `left` is cast to the dtype of `as_operand(right)`. Autocast must be off.
    """
    right = as_operand(right)
    if right.dtype in HALF_DTYPES:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.to(right.dtype), right)
