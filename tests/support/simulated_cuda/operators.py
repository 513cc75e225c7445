"""The operators that have a kernel only on CUDA, or take more there, as functions of host tensors."""

import torch

from tests.support import cuda_attention

aten = torch.ops.aten


def _wide_matmul(left, right, out_dtype):
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(f"cuBLAS cannot multiply {left.dtype} by {right.dtype} into {out_dtype}")
    return left.to(out_dtype) @ right.to(out_dtype)


def _wide_addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    return torch.add(beta * total, _wide_matmul(left, right, out_dtype), alpha=alpha, out=out)


def _histc(values, *bins):
    return torch.histc(values.double(), *bins).to(values.dtype)


CUDA_OPERATORS = {
    aten.mm.dtype: _wide_matmul,
    aten.bmm.dtype: _wide_matmul,
    aten.addmm.dtype: _wide_addmm,
    aten.addmm.dtype_out: _wide_addmm,
    aten.histc.default: _histc,
    **cuda_attention.OPERATORS,
}
