"""DeepSpeed, axolotl-ringmaster and Liger on one Llama, each put together as its documentation does.

DeepSpeed brings its Ulysses for transformers, and its tiled loss and MLP. Each changes state for the whole process,
which is put back after each step.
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
from torch.distributed.device_mesh import init_device_mesh
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from benchmarks.harness import ranks
from benchmarks.harness.agreement import Unavailable, require_gpu
from benchmarks.harness.contender import Batch, Contender
from seqshard.loss.chunks import default_chunk_rows


def deepspeed(
    model: Any,
    tiled_loss: bool,
    tiled_mlp: bool,
    tile_tokens: int | None = None,
    loss_rows: int | None = None,
    sp: int = ranks.SIZE,
) -> Contender:
    """On one rank there is no exchange, and only the tiles are left.

    By default an MLP's tile is a square, and the loss's has as many rows as seqshard's chunk.
    """
    library = _library()
    for layer in model.model.layers if tiled_mlp else ():
        layer.mlp.forward = partial(_tiled_mlp, layer.mlp, tile_tokens or model.config.hidden_size)
    contender = Contender(model, sharded=True, loss=partial(_loss, tiled_loss, loss_rows, sp))
    if sp > 1:
        contender.patches = partial(_as_sdpa, _ulysses_attention(library, model, sp))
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


def _ulysses_attention(library: ModuleType, model: Any, sp: int) -> Callable[..., Any]:
    """DeepSpeed puts it in sdpa's place for every model in the process, so it is taken out again."""
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    # Its groups are globals too, which it refuses to make twice.
    parallel_state_sp._release_sequence_parallel_groups()
    try:
        library.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", sp, micro_batch_size=1)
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


def _loss(tiled: bool, loss_rows: int | None, sp: int, model: Any, batch: Batch) -> Tensor:
    """Of one row, which is cut as DeepSpeed's data loader cuts it."""
    tokens = batch["input_ids"].shape[1]
    if tokens % sp:
        raise Unavailable(f"Its data loader refuses {tokens} tokens, which {sp} ranks do not divide.")
    full = batch["input_ids"], batch.get("position_ids", torch.arange(tokens, device=ranks.DEVICE)[None])
    ids, positions, targets = (
        values.chunk(sp, 1)[ranks.RANK % sp] for values in (*full, F.pad(batch["labels"][:, 1:], (0, 1), value=-100))
    )
    scale = sp / _count_targets(batch)
    hidden = model.model(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state

    # The scale is in here because the tiled loss does not apply an upstream gradient to the weight's.
    def share(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float().flatten(0, -2)
        return F.cross_entropy(logits, targets.flatten(), reduction="sum") * scale

    if tiled:
        weights = [model.lm_head.weight]
        tiles = math.ceil(ids.shape[1] / (loss_rows or default_chunk_rows(*weights)))
        local = _library().TiledFusedLogitsLoss.apply(share, model, hidden, targets, None, tiles, weights, "sum")
    else:
        local = share(model, hidden, targets)
    return _mean_over_ranks(local)


def _count_targets(batch: Batch) -> Tensor:
    return (batch["labels"][:, 1:] != -100).sum()


def _mean_over_ranks(local: Tensor) -> Tensor:
    """With the gradient of `local`."""
    mean = local.detach() / ranks.SIZE
    if ranks.SIZE > 1:
        dist.all_reduce(mean)
    return mean + (local - local.detach())


def ringmaster(model: Any, sp: int, ring: bool = False) -> Contender:
    """Its own choice of a backend, or its ring. That passes keys on rank by rank, as its all-gather needs a GPU."""
    try:
        import ringmaster as library
    except ModuleNotFoundError as error:
        raise Unavailable("It needs `pip install axolotl-ringmaster`.") from error
    from ringmaster.runtime import set_runtime
    from ringmaster.shard import shard_collated_batch

    options = {"backend": library.Backend.RING, "rotate_method": library.RotateMethod.ALLTOALL} if ring else {}
    runtime = library.setup(
        library.RingmasterConfig(size=sp, **options),
        num_kv_heads=model.config.num_key_value_heads,
        device_mesh=init_device_mesh(ranks.DEVICE.type, (ranks.SIZE // sp, sp), mesh_dim_names=("dp", "cp")),
        inner_attn="sdpa",
    )
    library.teardown()
    model.set_attn_implementation(runtime.attn_implementation)
    library.ContextParallelContextManager([model], runtime.cp_group).install()

    @contextmanager
    def active() -> Iterator[None]:
        set_runtime(runtime)
        try:
            yield
        finally:
            library.teardown()

    def loss(model: Any, batch: Batch) -> Tensor:
        shard = shard_collated_batch(dict(batch), cp_rank=runtime.cp_rank, cp_size=sp)
        # Given `num_items_in_batch`, it would round the ranks' mean count of targets, and be off by that much.
        weight = sp * (shard["shift_labels"] != -100).sum() / _count_targets(batch)
        return _mean_over_ranks(model(**shard, use_cache=False).loss * weight)

    return Contender(model, sharded=True, loss=loss, patches=active)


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
