"""FP8 weights whose last block is shorter than the others, as in DeepSeek-V3's MLA."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations import finegrained_fp8

from seqshard.patches.state import shadowed


class Fp8Dequantize(finegrained_fp8.Fp8Dequantize):
    """transformers cuts a weight into equal blocks. Along an uneven axis, each row or column gets its block's scale."""

    def __init__(self, hf_quantizer: Any, block: Sequence[int] | None) -> None:
        super().__init__(hf_quantizer)
        self.block = block or ()

    def _dequantize_one(self, weight: Tensor, scales: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for axis, step in enumerate(self.block if weight.is_floating_point() else (), -2):
            if (size := weight.shape[axis]) % step and scales.ndim >= 2 and scales.shape[axis] == -(-size // step):
                scales = scales.float() if scales.is_floating_point() else scales
                scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
        return super()._dequantize_one(weight, scales, *args, **kwargs)


def partial_blocks(block: Sequence[int] | None) -> AbstractContextManager[None]:
    """For a model that is loaded within this, even if its weights are read later."""
    return shadowed(finegrained_fp8, "Fp8Dequantize", partial(Fp8Dequantize, block=block))
