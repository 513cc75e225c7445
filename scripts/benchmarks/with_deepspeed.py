"""DeepSpeed's Ulysses for transformers, with its tiled loss and MLP, put together as its documentation does."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from benchmarks import ranks
from benchmarks.agreement import Unavailable
from benchmarks.steps import Batch, Contender
from seqshard.loss.chunks import default_chunk_rows


def deepspeed(
    model: Any, tiled_loss: bool, tiled_mlp: bool, tile_tokens: int | None = None, loss_rows: int | None = None
) -> Contender:
    """On one rank there is no exchange, and only the tiles are left.

    By default an MLP's tile is a square, and the loss's has as many rows as seqshard's chunk.
    """
    library = _library()
    for layer in model.model.layers if tiled_mlp else ():
        layer.mlp.forward = partial(_tiled_mlp, layer.mlp, tile_tokens or model.config.hidden_size)
    contender = Contender(model, sharded=True, loss=partial(_loss, tiled_loss, loss_rows))
    if ranks.SIZE > 1:
        contender.patches = partial(_as_sdpa, _ulysses_attention(library, model))
    return contender


@cache
def _library() -> ModuleType:
    if not ranks.ON_GPU or ranks.SIZE == 1:
        # The tiles are plain torch on any device. For CUDA, the import would also probe the compiler for each op.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    if ranks.SIZE > 1:
        # It serves inference only, and takes half a minute to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
    return ulysses_sp


def _ulysses_attention(library: ModuleType, model: Any) -> Callable[..., Any]:
    """DeepSpeed puts it in sdpa's place for every model in the process, so it is taken out again."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    # Its groups are globals too, which it refuses to make twice.
    parallel_state_sp._release_sequence_parallel_groups()
    try:
        library.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", ranks.SIZE, micro_batch_size=1)
    except ValueError as error:
        raise Unavailable(f"It refuses: {error}.") from error
    attention = ALL_ATTENTION_FUNCTIONS["sdpa"]
    del ALL_ATTENTION_FUNCTIONS["sdpa"]
    return attention


@contextmanager
def _as_sdpa(attention: Callable[..., Any]) -> Iterator[None]:
    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def _tiled_mlp(mlp: nn.Module, tile_tokens: int, hidden: Tensor) -> Tensor:
    tiles = math.ceil(hidden.shape[1] / tile_tokens)
    return _library().TiledMLP.apply(type(mlp).forward, mlp, hidden, tiles, list(mlp.parameters()))


def _loss(tiled: bool, loss_rows: int | None, model: Any, batch: Batch) -> Tensor:
    """Of one document whose tokens are all targets. It is cut as DeepSpeed's data loader cuts it."""
    tokens = batch["input_ids"].shape[1]
    if tokens % ranks.SIZE:
        raise Unavailable(f"Its data loader refuses {tokens} tokens, which {ranks.SIZE} ranks do not divide.")
    whole = batch["input_ids"], torch.arange(tokens, device=ranks.DEVICE)[None]
    ids, positions, targets = (
        values.chunk(ranks.SIZE, 1)[ranks.RANK]
        for values in (*whole, F.pad(batch["labels"][:, 1:], (0, 1), value=-100))
    )
    hidden = model.model(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state

    # The scale is in here because the tiled loss does not apply an upstream gradient to the weight's.
    def share(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float().flatten(0, -2)
        return F.cross_entropy(logits, targets.flatten(), reduction="sum") * (ranks.SIZE / (tokens - 1))

    if tiled:
        weights = [model.lm_head.weight]
        tiles = math.ceil(ids.shape[1] / (loss_rows or default_chunk_rows(*weights)))
        local = _library().TiledFusedLogitsLoss.apply(share, model, hidden, targets, None, tiles, weights, "sum")
    else:
        local = share(model, hidden, targets)
    mean = local.detach() / ranks.SIZE
    if ranks.SIZE > 1:
        dist.all_reduce(mean)
    return mean + (local - local.detach())
