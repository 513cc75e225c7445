"""Sparse attention in a dry run: its FLOPs, and what its Triton kernels allocate. Triton need not be installed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.sparse import attend, indexer, kernel, selection, tiles
from seqshard.mixers.sparse.seen import Seen
from seqshard.parallel.precision import HALF_DTYPES
from seqshard.plan.meter import Meter

CHUNK_PAIRS = 2**27
"""Of a query and a key, that a kernel holds at a time. Attention counts them for each head."""


def sparse_replacements(meter: Meter, on_gpu: bool) -> list[tuple[Any, str, Any]]:
    all_tiles, all_groups = tiles._tiles, kernel._Keys._groups

    def choose_blocks(index: indexer.Index, keys: Tensor, visibility: tiles.Visibility) -> Tensor | None:
        meter.indexer_flops += 2 * index.queries.shape[1] * keys.shape[1:].numel() * int(_keys(visibility.blocks).sum())
        return indexer.choose_blocks(index, keys, visibility)

    def attention_forward(call: kernel.Call, query: Tensor, tokens: Tensor, blocks: Tensor, *sinks: Any) -> Any:
        output, log_sum_exp = kernel.attention_forward(call, query, tokens, blocks, *sinks)
        meter.events.append(_flops(call, query, blocks, output))
        meter.attention_bytes += query.nbytes + output.nbytes
        return output, log_sum_exp

    def attention_backward(call: kernel.Call, query: Tensor, tokens: Tensor, blocks: Tensor, *others: Any) -> Any:
        meter.events.append(2 * _flops(call, query, blocks, others[-1]))
        return kernel.attention_backward(call, query, tokens, blocks, *others)

    def last_tile(bounds: np.ndarray, tree: Any, window: int, size: int) -> list[tiles.Tile]:
        """It sees the most keys."""
        return all_tiles(bounds, tree, window, tiles.ACCELERATOR_TILE if on_gpu else size)[-1:]

    def fused(kernels: type) -> Callable[..., Any]:
        return lambda name, first, *_, obstacle=None: (
            kernels if on_gpu and first.dtype in HALF_DTYPES and obstacle is None else None
        )

    return [
        (selection, "choose_blocks", choose_blocks),
        (attend, "attention_forward", attention_forward),
        (attend, "attention_backward", attention_backward),
        (indexer, "fused_kernels", fused(_FusedIndexer)),
        (kernel, "fused_kernels", fused(_FusedAttention)),
        (tiles, "_tiles", last_tile),
        (kernel._Keys, "_groups", lambda *arguments: all_groups(*arguments)[:2]),
        (indexer, "CPU_SCORES", indexer.ACCELERATOR_SCORES if on_gpu else indexer.CPU_SCORES),
        (kernel, "CPU_GATHERED", kernel.ACCELERATOR_GATHERED if on_gpu else kernel.CPU_GATHERED),
    ]


def _keys(seen: Seen) -> np.ndarray:
    """[queries]. In a prefix tree, some of these are other branches'."""
    return (seen.host_stops.astype(np.int64) - seen.host_starts).clip(0)


def _attended(chosen: Tensor | None, tokens: Seen, blocks: Seen, block_size: int) -> np.ndarray:
    return _keys(tokens) + _keys(blocks).clip(0, None if chosen is None else chosen.shape[1]) * block_size


def _flops(call: kernel.Call, query: Tensor, blocks: Tensor, output: Tensor) -> int:
    pairs = _attended(call.chosen, call.visibility.tokens, call.visibility.blocks, blocks.shape[1]).sum()
    return 2 * query.shape[1] * (query.shape[2] + output.shape[2]) * int(pairs)


def _in_a_chunk(widths: np.ndarray, heads: int = 1) -> int:
    return min(heads * len(widths) * int(widths.max(initial=0)), CHUNK_PAIRS)


class _FusedIndexer:
    @staticmethod
    def choose_blocks(queries: Tensor, weights: Tensor, keys: Tensor, seen: Seen, budget: int, _: bool) -> Tensor:
        weights, chosen = weights.float(), queries.new_empty(len(queries), budget, dtype=torch.int32)
        weights.new_empty(_in_a_chunk(_keys(seen)))
        return chosen


class _FusedAttention:
    @staticmethod
    def forward(query: Tensor, tokens: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        output = query.new_empty(*query.shape[:2], tokens[..., others[-1]].shape[2])
        return output, query.new_empty(query.shape[:2], dtype=torch.float32)

    @staticmethod
    def backward(query: Tensor, tokens: Tensor, blocks: Tensor, sinks: Tensor | None, *others: Any) -> tuple[Any, ...]:
        of_query = query.new_empty(query.shape)
        of_keys = [
            None if one is None else one.new_empty(one.shape, dtype=torch.float32) for one in (tokens, blocks, sinks)
        ]
        # The probabilities, and the scores' gradients.
        query.new_empty(2, _in_a_chunk(_attended(others[0], others[1], others[2], blocks.shape[1]), query.shape[1]))
        return of_query, *of_keys
