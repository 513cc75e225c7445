"""The fused head's chunk loop: the matrix products, around a backend's step over rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqshard.parallel.precision import HALF_DTYPES, accumulator_dtype
from seqshard.parallel.scratch import scratch

_CPU_CHUNK_ROWS = 256
_CPU_TILE_COLUMNS = 1024
_ACCELERATOR_CHUNK_ROWS = (4096, 2048)
_ACCELERATOR_CHUNK_BYTES = 5 * 2**28


class Term(NamedTuple):
    """One product of a head: features [tokens, width] and weight [vocabulary, width]."""

    features: Tensor
    weight: Tensor


@dataclass(frozen=True, eq=False)
class Projection:
    """Logits as a bias plus a sum of products. A plain head has one term, and each LoRA adapter adds one."""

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
    """[rows, vocabulary], in scratch memory that the next chunk overwrites."""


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
        self._chunk_rows = chunk_rows or _default_chunk_rows(self._weights[0])
        self.gradients = [
            operand.new_zeros(operand.shape, dtype=accumulator_dtype(dtype))
            if operand is not None and is_wanted
            else None
            for operand, is_wanted in zip(projection.operands, wanted, strict=True)
        ]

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
            features = [source.index_select(0, rows).to(weight.dtype) for source in self._features]
            logits = buffer[: len(rows)]
            _write_logits_(logits, features[0], weight, self._bias)
            for more_features, more_weight in zip(features[1:], self._weights[1:], strict=True):
                logits.addmm_(more_features, more_weight.T)
            yield Chunk(rows, features, logits)

    def accumulate(self, chunk: Chunk) -> None:
        """Take in a chunk whose logits a backend has overwritten with their gradient."""
        gradient = chunk.logits
        if (bias_total := self.gradients[0]) is not None:
            bias_total += gradient.sum(0, dtype=bias_total.dtype)
        for features, weight, features_total, weight_total in zip(
            chunk.features, self._weights, self.gradients[1::2], self.gradients[2::2], strict=True
        ):
            if features_total is not None:
                features_total.index_copy_(0, chunk.rows, (gradient @ weight).to(features_total.dtype))
            if weight_total is not None:
                _add_product_(weight_total, gradient.T, features)


def _default_chunk_rows(weight: Tensor) -> int:
    if weight.is_cpu:
        return _CPU_CHUNK_ROWS
    large, small = _ACCELERATOR_CHUNK_ROWS
    return large if large * len(weight) * weight.element_size() <= _ACCELERATOR_CHUNK_BYTES else small


def _write_logits_(logits: Tensor, features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    # A CPU's BLAS is faster on tiles of the vocabulary that stay in its cache than on one very wide product.
    width = _CPU_TILE_COLUMNS * torch.get_num_threads() if weight.is_cpu else len(weight)
    for start in range(0, len(weight), width):
        tile = slice(start, start + width)
        if bias is None:
            torch.mm(features, weight[tile].T, out=logits[:, tile])
        else:
            torch.addmm(bias[tile], features, weight[tile].T, out=logits[:, tile])


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without rounding the product to half precision first."""
    if left.dtype in HALF_DTYPES and left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
