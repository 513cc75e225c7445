"""Batched products whose results are not rounded to half precision, as the scores within fused kernels are not."""

import torch
from torch import Tensor

from seqshard.parallel.precision import HALF_DTYPES, accumulator_dtype


def as_operand(states: Tensor) -> Tensor:
    """Only cuBLAS takes half precision and gives fp32. Elsewhere, states that are used often are widened once."""
    return states if states.is_cuda else states.to(accumulator_dtype(states.dtype))


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left` is cast to what `right` is as an operand. Autocast must be off."""
    right = as_operand(right)
    if right.dtype in HALF_DTYPES:
        return torch.bmm(left.to(right.dtype), right, out_dtype=torch.float32)
    return torch.bmm(left.to(right.dtype), right)
