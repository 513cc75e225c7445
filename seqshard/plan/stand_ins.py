"""What a dry run puts in the place of kernels, long loops and exchanges. Each allocates as the real one does."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.loss.chunks import default_chunk_rows
from seqshard.parallel import attention, blocks, blockwise, scan, scratch, selection, shares
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import product_dtype
from seqshard.parallel.scoring import Scoring
from seqshard.patches.tiles import Tiling


@dataclass
class Meter:
    """The work that the stand-ins have left undone."""

    sent: np.ndarray
    """Bytes, to each rank of the SP group."""
    attention_flops: int = 0
    attention_bytes: int = 0


@contextmanager
def standing_in(meter: Meter, on_gpu: bool) -> Iterator[None]:
    """For the whole process, so nothing else may train meanwhile."""
    all_tiles, all_query_tiles, choose_kernel = Tiling.tiles, blocks._tiles, attention.choose_kernel
    query_blocks, key_blocks = blockwise._Tiles.query_blocks, blockwise._Tiles.key_blocks
    device = torch.device("cuda" if on_gpu else "cpu")

    def exchange(received: Tensor, sent: Tensor, received_sizes: Any, sizes: Sequence[int], **_: Any) -> None:
        meter.sent += np.array(sizes) * (sent.nbytes // max(len(sent), 1))

    def kernel(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        mean_keys = min(spans.lead + spans.longest // 2, scoring.window or spans.longest_keys)
        meter.attention_flops += 4 * query.numel() * mean_keys
        meter.attention_bytes += 2 * query.nbytes + key.nbytes + value.nbytes
        on_device: Any = SimpleNamespace(shape=query.shape, dtype=query.dtype, device=device)
        if (chosen := choose_kernel(on_device, spans, scoring)) is blockwise.blockwise_attention:
            return chosen(query, key, value, spans, scoring)
        if on_gpu and not attention._runs_flash(on_device):
            key, value = attention._repeat_heads(key, query), attention._repeat_heads(value, query)
        return _FusedAttention.apply(query, key, value, on_gpu)

    def last_query_tile(bounds: Tensor, size: int) -> list[blocks.Tile]:
        """It sees the most keys."""
        return all_query_tiles(bounds, blocks.ACCELERATOR_TILE if on_gpu else size)[-1:]

    replacements = [
        (dist, "all_to_all_single", exchange),
        (attention, "choose_kernel", lambda *_: kernel),
        # A GPU from Ampere on, with torch's own kernels. flash-attn would spare some layers the blockwise one.
        (attention, "is_ampere_or_later", lambda _: on_gpu),
        (attention, "flash_kernel", lambda *_: None),
        (attention, "_cudnn_pays", lambda *_: False),
        (blockwise, "CPU_BLOCK", blockwise.ACCELERATOR_BLOCK if on_gpu else blockwise.CPU_BLOCK),
        # From the second tile on, a loop holds the same.
        (Tiling, "tiles", lambda tiling, states: all_tiles(tiling, states)[:2]),
        (blockwise._Tiles, "query_blocks", lambda tiles: islice(query_blocks(tiles), 2)),
        (blockwise._Tiles, "key_blocks", lambda tiles, queries: islice(key_blocks(tiles, queries), 2)),
        (scan._Recurrence, "last_state", lambda recurrence, state, chunks: state.clone()),
        (scan._Recurrence, "trace", _states_of_chunks),
        (blocks, "_tiles", last_query_tile),
        (selection, "CPU_SCORES", selection.ACCELERATOR_SCORES if on_gpu else selection.CPU_SCORES),
        (shares._Work, "token_at", _token_at),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


class _FusedAttention(torch.autograd.Function):
    """Every such kernel saves its inputs, its output and a log-sum-exp."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, on_gpu: bool) -> Tensor:
        output = query.new_empty(query.shape)
        ctx.save_for_backward(query, key, value, output, query.new_empty(query.shape[:2], dtype=torch.float32))
        ctx.on_gpu = on_gpu
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = saved = ctx.saved_tensors
        gradients = [states.new_empty(states.shape) for states in (query, key, value)]
        if ctx.on_gpu:
            # flash-attn sums the queries' gradient in fp32, and takes the keys' and values' for each query head.
            workspace = [query.new_empty(query.shape, dtype=torch.float32)]
            if key.shape[1] != query.shape[1]:
                workspace.append(key.new_empty(2, len(key), *query.shape[1:]))
        del saved
        return *gradients, None


def _states_of_chunks(recurrence: Any, state: Tensor, chunks: Sequence[int]) -> tuple[Tensor, Tensor]:
    return state.new_empty(len(chunks), *state.shape), state.new_empty(*recurrence.reads.shape[:3], state.shape[2])


def _token_at(work: Any, part: int, parts: int) -> int:
    """The same token by bisection. Costing every token for each of a thousand ranks would take minutes."""
    if not part:
        return 0
    wanted = -(-int(work._cost_before[-1]) * part // parts)
    document = int(np.searchsorted(work._cost_before, wanted)) - 1
    within = bisect_left(range(work._lengths[document] + 1), wanted - work._cost_before[document], key=work._cost)
    return int(work._starts[document]) + within


class FusedHead(torch.autograd.Function):
    """The loss of [tokens, hidden], all with a target. The chunk loop's own products would be a CPU's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, on_gpu: bool, kept: list[Tensor]) -> Tensor:
        """`kept` gets the scratch memory that outlives the call."""
        (tokens, width), dtype = hidden.shape, product_dtype(hidden, weight)
        most = default_chunk_rows(torch.empty(len(weight), 0, dtype=dtype, device="meta" if on_gpu else "cpu"))
        operand, logits = weight.to(dtype), hidden.new_empty(min(tokens, most), len(weight), dtype=dtype)
        ctx.save_for_backward(hidden, weight)
        if dtype == torch.bfloat16 and weight.requires_grad and tokens <= min(most, 2 * width):
            ctx.chunk, ctx.sums = logits, [None, None]
            return hidden.new_empty((), dtype=torch.float32)
        ctx.sums = [
            one.new_empty(one.shape, dtype=torch.float32) if one.requires_grad else None for one in (hidden, weight)
        ]
        features_and_gradient = hidden.new_empty(len(logits), width * (dtype.itemsize + 4), dtype=torch.uint8)
        kept += [logits] if logits.nbytes <= scratch.KEPT_BYTES else []
        del operand, features_and_gradient
        return hidden.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if not one.requires_grad else one.new_empty(one.shape) if total is None else total.to(one.dtype)
            for one, total in zip(ctx.saved_tensors, ctx.sums, strict=True)
        ]
        ctx.chunk = ctx.sums = None
        return *gradients, None, None
