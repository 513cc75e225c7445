"""DeepSpeed and Liger on one Llama, each put together as its documentation does.

DeepSpeed brings its Ulysses for transformers, and its tiled loss and MLP. Both replace names in transformers for the
whole process, which are put back after each step.
"""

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
from transformers.models.llama import modeling_llama

from benchmarks.harness import ranks
from benchmarks.harness.agreement import Unavailable, require_gpu
from benchmarks.harness.contender import Batch, Contender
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
    full = batch["input_ids"], torch.arange(tokens, device=ranks.DEVICE)[None]
    ids, positions, targets = (
        values.chunk(ranks.SIZE, 1)[ranks.RANK] for values in (*full, F.pad(batch["labels"][:, 1:], (0, 1), value=-100))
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


def liger(model: Any, with_loss: bool = True) -> Contender:
    """It does not shard, so each rank takes the full step."""
    require_gpu()
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    before = dict(vars(modeling_llama))
    with _names(before):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=with_loss)
        changed = {name: value for name, value in vars(modeling_llama).items() if value is not before.get(name, value)}
    return Contender(model, patches=partial(_names, changed))


def liger_layers(model: Any) -> Contender:
    """Its norms, rotary embedding and SwiGLU."""
    return liger(model, with_loss=False)


@contextmanager
def _names(values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(modeling_llama, name) for name in values}
    vars(modeling_llama).update(values)
    try:
        yield
    finally:
        vars(modeling_llama).update(before)
