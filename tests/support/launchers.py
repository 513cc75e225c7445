"""The shipped accelerate configs, as the environment that `accelerate launch` gives its ranks."""

import os
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch.distributed as dist
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from seqshard.patches.experts import split_weights
from tests.support.commands import ROOT, free_port

EXTRAS = [pytest.mark.extras, pytest.mark.slow]
FSDP2, ZERO1, ZERO2, ZERO3 = (
    pytest.param("fsdp2", marks=pytest.mark.slow),
    *(pytest.param(f"zero{stage}", marks=EXTRAS) for stage in (1, 2, 3)),
)
OFFLOAD = {
    "fsdp2": ("--fsdp_offload_params=true",),
    "zero2": ("--offload_optimizer_device=cpu",),
    "zero3": ("--offload_optimizer_device=cpu", "--offload_param_device=cpu"),
}


@cache
def launcher(name, *flags, precision="no"):
    """The variables for recipes/accelerate/`name`.yaml, with these flags of `accelerate launch`."""
    config = f"--config_file={ROOT}/recipes/accelerate/{name}.yaml"
    options = f"--mixed_precision={precision}", f"--main_process_port={free_port()}"
    arguments, *_ = _validate_launch_command(launch_command_parser().parse_args([config, *options, *flags, "script"]))
    for flag in flags:  # the file wins over a flag, in its nested sections
        setattr(arguments, *flag.removeprefix("--").split("="))
    arguments.deepspeed_fields_from_accelerate_config = ""
    with patch.dict(os.environ):
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # a recipe that ran in this process has set it
        before = dict(os.environ)
        after = prepare_deepspeed_cmd_env(arguments)[1] if arguments.use_deepspeed else prepare_multi_gpu_env(arguments)
    return {key: value for key, value in after.items() if before.get(key) != value}


@contextmanager
def launched(environment):
    """Other tests use this rank next, so it is left as it was."""
    with patch.dict(os.environ, environment, HF_HUB_DISABLE_TELEMETRY="1"):
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def scale_down(trainer):
    """ZeRO-3 keeps small weights whole, which would be all of a tiny model's. Its buckets would take gigabytes."""
    if trainer.is_deepspeed_enabled:
        sizes = {"stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**4, "sub_group_size": 3000}
        trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"].update(sizes)


def assert_sharded(trainer, frozen=None):
    """After training: this rank holds about its share of what the environment's way of sharding splits.

    That is of the trained model, or of a `frozen` one beside it, which only FSDP2 and ZeRO-3 split.
    """
    weights, ranks = list((frozen or trainer.model).parameters()), dist.get_world_size()
    if os.environ.get("ACCELERATE_USE_FSDP"):
        weights = [weight for weight in weights if weight not in set(split_weights(frozen or trainer.model).values())]
        assert all(isinstance(weight, DTensor) and weight.device_mesh.size() == ranks for weight in weights)
        held, whole = (sum(weight.numel() for weight in part) for part in (map(DTensor.to_local, weights), weights))
        ranks = int(os.environ.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", ranks))
        assert all(weight.device_mesh.shape[-1] == ranks for weight in weights)
    elif stage := os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE"):
        zero = trainer.model_wrapped.optimizer
        if stage == "3":
            held, whole = sum(one.ds_tensor.numel() for one in weights), sum(one.ds_numel for one in weights)
            trainer.model_wrapped.empty_partition_cache()  # an evaluation leaves small weights gathered
            assert any(weight.numel() == 0 for weight in weights)
        elif frozen:
            return
        else:
            assert zero.partition_gradients == (stage == "2")
            held = sum(flat.numel() for flat in zero.single_partition_of_fp32_groups)
            whole = sum(weight.numel() for weight in weights if weight.requires_grad)
    else:
        assert type(trainer.model_wrapped).__name__ == "DistributedDataParallel"
        return
    assert held <= 1.2 * whole / ranks
