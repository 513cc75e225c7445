"""What the Triton kernels of the indexer and of sparse attention share."""

from collections.abc import Iterator

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from seqshard.mixers.sparse.seen import Seen
from seqshard.parallel.precision import HALF_DTYPES, is_ampere_or_later

INTERPRETED: bool = triton.knobs.runtime.interpret
# The interpreter has no bf16 arithmetic, and cuts the bits off where a GPU rounds to bf16.
_LACKS_BF16 = tl.constexpr(INTERPRETED)
# A grid's second and third axes end at 65,535.
MOST_QUERIES = 2**15


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _LACKS_BF16:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _LACKS_BF16 and dtype == tl.bfloat16:
        x = (x.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    return x.to(dtype)


def operand_obstacle(*operands: Tensor) -> str | None:
    """The kernels are exact in fp32 too, but their tiles are sized for tensor cores, which would round it."""
    if not is_ampere_or_later(operands[0].device):
        return f"they need a GPU of compute capability 8.0 or later, and the tensors are on {operands[0].device}"
    dtypes = {operand.dtype for operand in operands}
    if len(dtypes) > 1 or dtypes.isdisjoint(HALF_DTYPES):
        return f"they need all inputs in bf16 or all in fp16, not in {' and '.join(sorted(map(str, dtypes)))}"
    return None


def tile_size(count: int, most: int | None = None) -> int:
    """A power of two that a matmul takes, and that holds `count` unless that is over `most`."""
    return max(triton.next_power_of_2(count if most is None else min(count, most)), 16)


def with_dense_rows(states: Tensor) -> Tensor:
    return states if states.stride(-1) == 1 else states.contiguous()


def bounds(seen: Seen) -> tuple[Tensor | None, ...]:
    """As one argument of a kernel. Triton compiles anew for each pattern of pointers that are not aligned."""
    parts = seen.starts, seen.stops, seen.places, seen.ends
    return tuple(part.clone() if part is not None and part.storage_offset() % 4 else part for part in parts)


def spans(seen: Seen) -> np.ndarray:
    """[queries]: how many keys lie within each one's bounds."""
    return (seen.host_stops.astype(np.int64) - seen.host_starts).clip(0)


def chunks(widths: np.ndarray, limit: int, multiple: int = 1) -> Iterator[tuple[slice, int]]:
    """Runs of queries, each with its largest width. Queries × that width is within `limit`, or they are `multiple`."""
    start = 0
    while start < len(widths):
        widest = np.maximum.accumulate(widths[start : start + MOST_QUERIES])
        count = int(np.count_nonzero(widest * np.arange(1, len(widest) + 1) <= limit))
        if count < len(widest):
            count = min(max(count - count % multiple, multiple), len(widest))
        yield slice(start, start + count), int(widest[count - 1])
        start += count
