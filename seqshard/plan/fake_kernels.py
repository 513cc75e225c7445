"""What a dry run puts in the place of kernels, long loops and collectives. Each allocates as the real one does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.loss.chunks import default_chunk_rows
from seqshard.mixers.attention import blockwise, exchange, kernels, schemes
from seqshard.mixers.attention.block_plan import block_scores
from seqshard.mixers.attention.fused_sdpa import KERNELS, Call, States, one_head_size
from seqshard.mixers.attention.kernels import Workload, aligned
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.recurrent import scan, tree_scan
from seqshard.parallel import devices
from seqshard.parallel.branches import Branches
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import matmul_dtype
from seqshard.parallel.prefix_tree import NO_PARENT
from seqshard.parallel.scores import Scores
from seqshard.patches.activations.tiled_mlp import Tiling
from seqshard.plan.fake_sparse import sparse_replacements
from seqshard.plan.meter import Meter, Transfer, Wait


@contextmanager
def fake_kernels(meter: Meter, on_gpu: bool) -> Iterator[None]:
    """For the whole process, so nothing else may train meanwhile."""
    all_tiles = Tiling.tiles
    query_blocks, key_blocks = blockwise._Tiles.query_blocks, blockwise._Tiles.key_blocks

    def all_to_all(received: Tensor, sent: Tensor, *sizes: Sequence[int], group: Any, async_op: bool) -> Any:
        incoming, outgoing = (np.array(rows) * sent.itemsize * sent.shape[1:].numel() for rows in sizes)
        events, wait = meter.events, Wait(len(meter.events))
        events.append(Transfer(outgoing, incoming))
        work = SimpleNamespace(wait=lambda: events.append(wait), held=sent)  # as a real one holds its input
        return work if async_op else work.wait()

    def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring, *more: int) -> Tensor:
        scores = _scores(spans, scoring.window) + block_scores(spans, scoring)
        flops = 2 * query.shape[1] * (query.shape[2] + value.shape[2]) * scores
        meter.events.append(flops)
        meter.attention_bytes += 2 * query.nbytes + key.nbytes + value.nbytes
        output = kernels.attend(query, key, value, spans, scoring, *more)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda _: meter.events.append(2 * flops))
        return output

    def workload(query: Tensor, value: Tensor, longest: int = 0) -> Workload:
        """An Ampere GPU, with torch's own kernels. flash-attn would spare some layers the blockwise one."""
        dim = aligned(max(query.shape[2], value.shape[2]))
        return (
            Workload("cuda", query.dtype, dim, (8, 0), longest=longest) if on_gpu else Workload("cpu", query.dtype, dim)
        )

    replacements = [
        (dist, "all_to_all_single", all_to_all),
        (exchange, "attend", attend),
        (Workload, "of", workload),
        (blockwise, "CPU_BLOCK", blockwise.ACCELERATOR_BLOCK if on_gpu else blockwise.CPU_BLOCK),
        (blockwise, "SMALLEST_CPU_BLOCK", blockwise.ACCELERATOR_BLOCK if on_gpu else blockwise.SMALLEST_CPU_BLOCK),
        # From the second tile on, a loop holds the same.
        (Tiling, "tiles", lambda tiling, states: all_tiles(tiling, states)[:2]),
        (blockwise._Tiles, "query_blocks", lambda tiles: islice(query_blocks(tiles), 2)),
        (blockwise._Tiles, "key_blocks", lambda tiles, queries: islice(key_blocks(tiles, queries), 2)),
        (scan.Recurrence, "last_state", lambda recurrence, state, chunks: state.clone()),
        (scan.Recurrence, "trace", _states_of_chunks),
        (tree_scan, "_advance", lambda operands, state, *_: state),
        *sparse_replacements(meter, on_gpu),
    ]
    if on_gpu:  # the cost model goes by the mesh's device, which here is the CPU
        rates = [name.removeprefix("CPU_") for name in vars(schemes) if name.startswith("CPU_")]
        replacements += [(schemes, f"CPU_{rate}", getattr(schemes, f"ACCELERATOR_{rate}")) for rate in rates]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(patch.dict(KERNELS, dict.fromkeys(KERNELS, _FusedKernel())))
        yield


def _scores(spans: Spans, window: int | None) -> int:
    """Of one head."""
    first, *others = spans.lengths
    paths = spans.branches or Branches([spans.past_keys + first, *others], [NO_PARENT] * len(spans.lengths))
    return Scores(paths, window).of((range(spans.past_keys, paths.edges[-1]),))


class _FusedKernel:
    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, None]:
        query, *_padded = one_head_size(*states)
        lse = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        return query.new_empty(query.shape)[..., : states[2].shape[2]], lse, None

    def backward(self, states: States, call: Call, *_: Any) -> States:
        query, key, _value = one_head_size(*states)
        of_query, of_key, of_value = (one.new_empty(one.shape) for one in states)
        if call.kernel != "cpu":
            # A GPU's kernel sums the queries' gradient in fp32, and takes the keys' and values' for each query head.
            workspace = [query.new_empty(query.shape, dtype=torch.float32)]
            if key.shape[1] != query.shape[1]:
                workspace.append(key.new_empty(4 if call.kernel == "efficient" else 2, len(key), *query.shape[1:]))
        return of_query, of_key, of_value


def _states_of_chunks(recurrence: Any, state: Tensor, chunks: Sequence[int]) -> tuple[Tensor, Tensor]:
    return state.new_empty(len(chunks), *state.shape), state.new_empty(*recurrence.reads.shape[:3], state.shape[2])


class FusedHead(torch.autograd.Function):
    """The loss of [tokens, hidden], all with a target. The chunk loop's own matmuls would be a CPU's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, on_gpu: bool, kept: list[Tensor]) -> Tensor:
        """`kept` gets the scratch memory that outlives the call."""
        (tokens, width), dtype = hidden.shape, matmul_dtype(hidden, weight)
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
        kept += [logits] if logits.nbytes <= devices.KEPT_BYTES else []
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
