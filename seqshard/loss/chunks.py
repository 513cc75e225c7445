"""The fused head's chunk loop: the matmuls around a backend's step over rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqshard.parallel.devices import scratch
from seqshard.parallel.precision import HALF_DTYPES, accumulator_dtype

# A chunk has the most of these rows that fit these bytes, or else the fewest.
_CPU_CHUNKS = (1024, 512, 256), 2**25
_ACCELERATOR_CHUNKS = (4096, 2048), 5 * 2**28
_CPU_TILE_COLUMNS = 1024


class Term(NamedTuple):
    """One matmul of a head: features [tokens, width] and weight [vocabulary, width]."""

    features: Tensor
    weight: Tensor


@dataclass(frozen=True, eq=False)
class Projection:
    """Logits as a bias plus a sum of matmuls. A plain head has one term, and each LoRA adapter adds one."""

    terms: Sequence[Term]
    bias: Tensor | None = None

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        """The bias, then each term's features and weight."""
        return self.bias, *(tensor for term in self.terms for tensor in term)

    @classmethod
    def from_operands(cls, bias: Tensor | None, *tensors: Tensor) -> "Projection":
        return cls([Term(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)], bias)


class Chunk(NamedTuple):
    rows: Tensor
    """The tokens that this chunk covers."""
    features: list[Tensor]
    logits: Tensor
    """[rows, vocabulary], as a rule in scratch memory that the next chunk overwrites."""
    start: int = 0
    """How many rows the chunks before it cover."""


class ChunkLoop:
    """Computes the logits of `rows` a chunk at a time, and sums the gradients of the operands `wanted`."""

    def __init__(
        self,
        projection: Projection,
        rows: Tensor,
        dtype: torch.dtype,
        chunk_rows: int | None,
        wanted: Sequence[bool],
    ) -> None:
        self._features = [term.features for term in projection.terms]
        self._weights = [term.weight.to(dtype) for term in projection.terms]
        self._bias = None if projection.bias is None else projection.bias.to(dtype)
        self._rows = rows
        self._chunk_rows = chunk_rows or default_chunk_rows(self._weights[0])
        self._operands, self._wanted = projection.operands, wanted
        self._totals: list[Tensor | None] = [None] * len(wanted)

    @property
    def logits_are_smaller_than_gradient(self) -> bool:
        """Whether there is one chunk, which takes less memory than the weight's gradient would in fp32."""
        weight = self._weights[0]
        return self._wanted[2] and 0 < len(self._rows) <= min(self._chunk_rows, weight.shape[1] * 4 // weight.itemsize)

    def only_chunk(self, logits: Tensor | None = None) -> Chunk:
        """With the logits of an earlier call, or else with new ones, which the caller may keep."""
        if logits is not None:
            return Chunk(self._rows, self._features_of(self._rows), logits)
        weight = self._weights[0]
        (chunk,) = self._chunks_in(weight.new_empty(len(self._rows), len(weight)))
        return chunk

    @contextmanager
    def chunks(self) -> Iterator[Iterator[Chunk]]:
        """A block, because a traceback would keep a generator alive, and with it the device's scratch slot."""
        weight = self._weights[0]
        with scratch(weight, min(self._chunk_rows, len(self._rows)), len(weight)) as buffer:
            yield self._chunks_in(buffer)

    def _chunks_in(self, buffer: Tensor) -> Iterator[Chunk]:
        weight = self._weights[0]
        for start in range(0, len(self._rows), self._chunk_rows):
            rows = self._rows[start : start + self._chunk_rows]
            features = self._features_of(rows)
            logits = buffer[: len(rows)]
            _write_logits_(logits, features[0], weight, self._bias)
            for more_features, more_weight in zip(features[1:], self._weights[1:], strict=True):
                logits.addmm_(more_features, more_weight.T)
            yield Chunk(rows, features, logits, start)

    def _features_of(self, rows: Tensor) -> list[Tensor]:
        parts = (full if len(full) == len(rows) else full.index_select(0, rows) for full in self._features)
        return [part.to(self._weights[0].dtype) for part in parts]

    def accumulate(self, chunk: Chunk, is_final: bool = False) -> None:
        """Take in a chunk whose logits a backend has overwritten with their gradient.

        With `is_final`, nothing will be added to the gradients or scale them, so they need not be in fp32.
        """
        gradient, totals = chunk.logits, self._totals
        wide = accumulator_dtype(gradient.dtype)
        if self._wanted[0]:
            bias_gradient = gradient.sum(0, dtype=wide)
            totals[0] = bias_gradient if totals[0] is None else totals[0].add_(bias_gradient)
        for term, (features, weight) in enumerate(zip(chunk.features, self._weights, strict=True)):
            of_features, of_weight = 1 + 2 * term, 2 + 2 * term
            if self._wanted[of_features]:
                # On a CPU the matmul sums in fp32 as it is, and widening would copy the weight for every chunk.
                features_gradient = (gradient @ weight).to(wide) if weight.is_cpu else _wide_matmul(gradient, weight)
                if len(chunk.rows) == len(self._features[term]):
                    totals[of_features] = features_gradient
                else:
                    totals[of_features] = self._total(of_features).index_copy_(0, chunk.rows, features_gradient)
            if self._wanted[of_weight]:
                if totals[of_weight] is not None:
                    _add_matmul_(self._total(of_weight), gradient.T, features)
                elif is_final and self._operand(of_weight).dtype == gradient.dtype:
                    totals[of_weight] = gradient.T @ features
                else:
                    totals[of_weight] = _wide_matmul(gradient.T, features)

    def gradients(self) -> list[Tensor | None]:
        """One for each operand, and None where it is not wanted."""
        return [self._total(index) if is_wanted else None for index, is_wanted in enumerate(self._wanted)]

    def _operand(self, index: int) -> Tensor:
        operand = self._operands[index]
        assert operand is not None
        return operand

    def _total(self, index: int) -> Tensor:
        if (total := self._totals[index]) is not None:
            return total
        operand = self._operand(index)
        return operand.new_zeros(operand.shape, dtype=accumulator_dtype(self._weights[0].dtype))


def default_chunk_rows(weight: Tensor, dtype: torch.dtype | None = None) -> int:
    choices, most_bytes = _CPU_CHUNKS if weight.is_cpu else _ACCELERATOR_CHUNKS
    row_bytes = len(weight) * (dtype or weight.dtype).itemsize
    return next((rows for rows in choices if rows * row_bytes <= most_bytes), choices[-1])


def _write_logits_(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    # A CPU's BLAS is faster on tiles of the vocabulary that stay in its cache than on one very wide matmul.
    # Each tile packs the features anew, so a taller chunk takes wider ones.
    columns = max(_CPU_TILE_COLUMNS, 4 * len(logits))
    width = columns * torch.get_num_threads() if weight.is_cpu else len(weight)
    for start in range(0, len(weight), width):
        tile = slice(start, start + width)
        if bias is None:
            torch.mm(features, weight[tile].T, out=logits[:, tile])
        else:
            torch.addmm(bias[tile], features, weight[tile].T, out=logits[:, tile])


def _wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """With an fp32 result, cuBLAS does not round the partial sums of a long matmul to half precision either."""
    dtype = accumulator_dtype(left.dtype)
    if left.dtype in HALF_DTYPES and left.is_cuda:
        return torch.mm(left, right, out_dtype=dtype)
    return left.to(dtype) @ right.to(dtype)


def _add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without rounding the matmul to half precision first."""
    if left.dtype in HALF_DTYPES and left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
