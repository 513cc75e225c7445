"""The dtypes that hand-written products use, where autocast cannot choose for them."""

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


# Batched products whose results are not rounded to half precision, as the scores within fused kernels are not.


def as_operand(states: Tensor) -> Tensor:
    """Only cuBLAS takes half precision and gives fp32. Elsewhere, states that are used often are widened once."""
    return states if states.is_cuda else states.to(accumulator_dtype(states.dtype))


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left` is cast to what `right` is as an operand. Autocast must be off."""
    right = as_operand(right)
    if right.dtype in HALF_DTYPES:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.to(right.dtype), right)
