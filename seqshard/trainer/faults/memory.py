"""Name the command that finds settings that fit, for a run that is out of memory."""

import os
import shlex

import torch
import torch.distributed as dist

from seqshard.errors import first_line
from seqshard.plan.settings import GPUS_PER_NODE


def explain_memory(error: BaseException, plan: str) -> str:
    return f"{first_line(error)}. The run is out of memory. To find settings that fit, run `{plan}`."


def plan_command(device: torch.device, model: str | None = None, length: int | None = None, *keys: str) -> str:
    """Capitals stand for what is not known yet. On a CPU, the plan is for GPUs of 80 GB."""
    ranks, memory = dist.get_world_size() if dist.is_initialized() else 1, "80GB"
    if device.type != "cpu":
        memory = f"{torch.get_device_module(device).get_device_properties(device).total_memory // 2**30}GiB"
    options = f"--length {length or 'LENGTH'} --gpus {ranks} --gpu-memory {memory}"
    if (per_node := int(os.environ.get("LOCAL_WORLD_SIZE", ranks))) != min(ranks, GPUS_PER_NODE):
        options += f" --gpus-per-node {per_node}"
    return f"seqshard plan {shlex.join([model or 'MODEL', *keys])} {options}"
