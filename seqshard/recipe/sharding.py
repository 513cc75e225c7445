"""The recipe's `sharding`, as the variables that `accelerate launch` would give the ranks for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import groupby

import torch
import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin, patch_environment

from seqshard.errors import RecipeError
from seqshard.parallel.mesh import init_mesh, machine_of_each_rank
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.recipe.schema import Recipe
from seqshard.trainer.sharding.select import launcher_parallelism, launcher_uses
from seqshard.trainer.trainer import Trainer

# What the configs in recipes/accelerate/ set beyond accelerate's defaults.
_FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
}
_VARIABLES = {
    "ddp": {},
    "fsdp2": _FSDP2,
    "hsdp": _FSDP2,
    **{f"zero{n}": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": str(n)} for n in (1, 2, 3)},
}
# Without these accelerate takes one process for a run that is not distributed, and ignores FSDP2.
_ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@contextmanager
def sharding_environment(recipe: Recipe) -> Iterator[None]:
    """Make the `TrainingArguments`, load and train within this. Every rank must enter it."""
    with patch_environment(**({} if recipe.sharding is None else _variables(recipe, recipe.sharding))):
        yield


def configure_sharding(trainer: Trainer, recipe: Recipe) -> None:
    """The dtypes in which the shards are collected and saved."""
    if recipe.model.dtype == "float32":  # ZeRO-3 has loaded them in the type that it computes in
        trainer.sharding.save_as(torch.float32)
    trainer.checkpointer.exporter.keeps_source_dtypes = keeps_source_dtypes(recipe)


def keeps_source_dtypes(recipe: Recipe) -> bool:
    return "dtype" not in recipe.model.model_fields_set


def _variables(recipe: Recipe, sharding: str) -> dict[str, str]:
    device = init_mesh(recipe.sp, recipe.pp).device
    machines, have_bf16 = machine_of_each_rank(), from_all_ranks(_is_fast_in_bf16(device))
    with raise_on_all_ranks(RecipeError):
        launched = _launcher_sharding()
        _check(sharding, launched)
        variables = {} if launched else dict(_VARIABLES[sharding])
        if sharding == "hsdp":
            variables |= _hybrid_variables(recipe.shard_size, machines)
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:  # train.mixed_precision overrides it
        variables["ACCELERATE_MIXED_PRECISION"] = "bf16" if all(have_bf16) else "no"
    if sharding != "ddp" and dist.get_world_size() == 1 and "LOCAL_RANK" not in os.environ:
        variables |= _ONE_RANK
    return variables


def _is_fast_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "cpu"


def _launcher_sharding() -> str | None:
    """None if the launcher only starts the ranks."""
    if launcher_uses("DEEPSPEED"):
        return f"zero{DeepSpeedPlugin().zero_stage}"
    if not launcher_uses("FSDP"):
        return None
    return "hsdp" if (sizes := launcher_parallelism()) and sizes.dp_replicate_enabled else "fsdp2"


def _check(sharding: str, launched: str | None) -> None:
    if launched not in (None, sharding) and (launched, sharding) != ("fsdp2", "hsdp"):
        raise RecipeError(
            f"sharding is {sharding}, but the accelerate config asks for {launched}. Launch without that config "
            "(seqshard train RECIPE --ranks N, or torchrun), or add sharding=null to follow it."
        )
    if sharding.startswith("zero") and find_spec("deepspeed") is None:
        raise RecipeError(
            f"sharding is {sharding}, which needs DeepSpeed. Run `pip install deepspeed ninja`, or set it to fsdp2."
        )


def _hybrid_variables(shard_size: int | None, machines: list[object]) -> dict[str, str]:
    if (sizes := launcher_parallelism()) and (sizes.dp_replicate_enabled or sizes.dp_shard_enabled):
        if shard_size not in (None, sizes.dp_shard_size):
            raise RecipeError(
                f"shard_size is {shard_size}, but the accelerate config has dp_shard_size {sizes.dp_shard_size}. "
                "Keep one."
            )
        return {}
    if shard_size is None:
        counts = [len(list(ranks)) for _, ranks in groupby(machines)]
        if len(set(counts)) > 1 or len(counts) > len(set(machines)):
            raise RecipeError(
                "hsdp shards within each machine, but the machines do not have equal runs of neighbouring ranks. "
                "Launch them so, or set shard_size."
            )
        shard_size = counts[0]
    return {
        "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
        "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": str(len(machines) // shard_size),
        "PARALLELISM_CONFIG_DP_SHARD_SIZE": str(shard_size),
    }
