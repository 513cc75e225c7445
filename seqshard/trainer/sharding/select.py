"""From the launcher's and the user's settings to the sharding strategy that they ask for, on any device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import DistributedType, FullyShardedDataParallelPlugin, ParallelismConfig, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import nn

from seqshard.parallel.mesh import Mesh
from seqshard.patches.checks.tied_lora import check_unsharded
from seqshard.trainer.sharding.base import ShardingStrategy
from seqshard.trainer.sharding.pipeline import PipelineStrategy


def launcher_uses(plugin: str) -> bool:
    return parse_flag_from_env(f"ACCELERATE_USE_{plugin}")


def launcher_shards_weights() -> bool:
    """Known before there are any `TrainingArguments`."""
    return launcher_uses("FSDP") or launcher_uses("DEEPSPEED")


def launcher_parallelism() -> ParallelismConfig | None:
    return ParallelismConfig() if launcher_uses("PARALLELISM_CONFIG") else None


def wants_fsdp(args: Any) -> bool:
    return args.fsdp_plugin_args is not None or launcher_uses("FSDP")


def prepare_deepspeed(args: Any) -> None:
    """Call before DeepSpeed is first used, which may be while the model loads."""
    if args.deepspeed_plugin is None or args.device.type != "cpu":
        return
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # It serves inference only, and takes half a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def deepspeed_allowed(args: Any) -> Iterator[None]:
    """Make the `Accelerator` within this. ACCELERATE_USE_CPU has chosen the device, and would turn DeepSpeed off."""
    prepare_deepspeed(args)
    if args.deepspeed_plugin is None:
        yield
        return
    # The precision of an accelerate config reaches DeepSpeed's but not these, and Trainer calls that a mismatch.
    args.bf16, args.fp16 = (args.mixed_precision == name for name in ("bf16", "fp16"))
    with patch_environment(ACCELERATE_USE_CPU="false"):
        yield


@contextmanager
def making_accelerator(args: Any) -> Iterator[None]:
    with deepspeed_allowed(args), _fsdp_sizes_withheld(args):
        yield


@contextmanager
def _fsdp_sizes_withheld(args: Any) -> Iterator[None]:
    """`FSDPStrategy` makes the mesh for these. accelerate would open one of its own, and refuses them on a CPU."""
    given = args.parallelism_config
    sizes = given or launcher_parallelism()
    if sizes is None or not wants_fsdp(args) or sizes.non_data_parallel_size > 1:
        yield
        return
    args.parallelism_config = None
    try:
        with patch_environment(ACCELERATE_USE_PARALLELISM_CONFIG="false"):
            yield
    finally:
        args.parallelism_config = given


def _shard_size(sizes: ParallelismConfig | None, world_size: int) -> int:
    if sizes is None or sizes.total_size == 1:
        return world_size
    if sizes.total_size != world_size:
        raise ValueError(
            f"parallelism_config has dp_replicate_size {sizes.dp_replicate_size} and dp_shard_size "
            f"{sizes.dp_shard_size}, but there are {world_size} ranks. Make that their product, whatever sp is."
        )
    return sizes.dp_shard_size


def switch_fsdp_on(accelerator: Any, plugin_arguments: dict[str, Any] | None = None) -> None:
    """accelerate does so only on GPUs, and else runs DDP without a word."""
    state = accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(**(plugin_arguments or {}))
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def select_strategy(model: nn.Module, mesh: Mesh, accelerator: Any, args: Any) -> ShardingStrategy:
    """Also sets what the sharding strategy needs in order to take one process's steps."""
    if mesh.pp_size > 1:
        return PipelineStrategy(model, mesh, accelerator)
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        check_unsharded(model)
    if accelerator.distributed_type == DistributedType.FSDP:
        from seqshard.trainer.sharding.fsdp import FSDPStrategy

        # Between syncs FSDP2 would keep the full gradient on every rank.
        accelerator.gradient_state.plugin_kwargs.setdefault("sync_each_batch", True)
        sizes = accelerator.parallelism_config or args.parallelism_config or launcher_parallelism()
        return FSDPStrategy(model, mesh, accelerator, _shard_size(sizes, mesh.world_size))
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from seqshard.trainer.sharding.zero import ZeROStrategy

        accelerator.state.deepspeed_plugin.deepspeed_config.setdefault("gradient_clipping", args.max_grad_norm)
        return ZeROStrategy(model, mesh, accelerator)
    return ShardingStrategy(model, mesh, accelerator)
