"""What to tell the user of an error that ends a run, and the exit status that goes with it."""

import os
import re
import shlex
import signal
import traceback
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from seqshard.errors import (
    BAD_INPUT,
    BatchError,
    CheckpointError,
    DataError,
    EngineError,
    NonFiniteError,
    RankError,
    RecipeError,
    RewardError,
    RolloutError,
    UnsupportedModelError,
    first_line,
    is_out_of_memory,
    without_worker_traceback,
)
from seqshard.parallel.timeouts import TIMEOUT_VARIABLE
from seqshard.trainer.checkpoints.folders import complete_checkpoints
from seqshard.trainer.faults.signals import Terminated
from seqshard.trainer.fields import GPUS_PER_NODE

_MISTAKES = (BatchError, CheckpointError, DataError, RecipeError, RewardError, RolloutError, UnsupportedModelError)
# gloo raises plain RuntimeErrors, which name its source file.
_GLOO = re.compile(r"gloo/transport")
_TIMED_OUT = re.compile(r"Timed out waiting (\d+)ms")


def lost_contact(error: BaseException) -> bool:
    """Whether a collective failed, which is only the echo of a fault on another rank."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and bool(_GLOO.search(str(error))))


def timed_out(error: BaseException) -> bool:
    return bool(_TIMED_OUT.search(str(error)))


def needs_traceback(error: BaseException) -> bool:
    explained = (*_MISTAKES, EngineError, NonFiniteError, RankError, Terminated, KeyboardInterrupt)
    return not (isinstance(error, explained) or is_out_of_memory(error) or lost_contact(error))


def status_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt | Terminated):
        return 128 + (signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT)
    return BAD_INPUT if isinstance(error, _MISTAKES) else 1


def explain(error: BaseException, plan: str) -> str:
    """`plan` is the command that sizes this run."""
    rank = dist.get_rank()
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted. Ctrl-C does not save; SIGTERM does."
    if isinstance(error, Terminated):
        return error.message
    if is_out_of_memory(error):
        return explain_memory(error, plan)
    if found := lost_contact(error) and _TIMED_OUT.search(str(error)):
        return (
            f"Rank {rank} waited {int(found[1]) / 1000:g} s for another rank, which hangs or is much slower. Look for "
            f"work that only some ranks do, or if that is meant, raise {TIMEOUT_VARIABLE}."
        )
    if lost_contact(error):
        return (
            f"Rank {rank} lost contact with another rank ({first_line(error)}). Look for the cause in the other "
            "machines' logs, and check the network."
        )
    if not needs_traceback(error):
        return without_worker_traceback(str(error))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Rank {rank} raised {type(error).__name__} ({first_line(error)}) at {place.filename}:{place.lineno}, so all "
        "ranks stop. Fix that, and launch again."
    )


def explain_death(rank: int, pid: int, plan: str) -> str:
    return (
        f"Rank {rank} (process {pid}) died without an error, so all ranks stop. It crashed or was killed; the system's "
        f"log tells if the host ran out of memory, and `{plan}` what the run needs."
    )


def explain_stop(rank: int, pid: int) -> str:
    return (
        f"Rank {rank} (process {pid}) is stopped, as by SIGSTOP or a debugger, and the others have waited for it "
        f"until the timeout. End it with `kill -9 {pid}`, and launch again."
    )


def what_is_kept(output_dir: Path, run_id: str) -> str:
    with suppress(OSError, CheckpointError):
        if checkpoints := complete_checkpoints(output_dir, run_id=run_id):
            last = checkpoints[-1]
            return f"{'The run can resume from' if last.is_resumable else 'The last saved model is in'} {last.path}."
    return f"{output_dir} has no checkpoint to resume from."


def explain_memory(error: BaseException, plan: str) -> str:
    advice = f"To find the sp, sharding and memory options that fit, run `{plan}`."
    return f"{first_line(error)}. The run is out of memory. {advice}"


def plan_command(device: torch.device, model: str | None = None, length: int | None = None, *keys: str) -> str:
    """Capitals stand for what is not known yet. On a CPU, the plan is for GPUs of 80 GB."""
    ranks, memory = dist.get_world_size() if dist.is_initialized() else 1, "80GB"
    if device.type != "cpu":
        memory = f"{torch.get_device_module(device).get_device_properties(device).total_memory // 2**30}GiB"
    options = f"--length {length or 'LENGTH'} --gpus {ranks} --gpu-memory {memory}"
    if (per_node := int(os.environ.get("LOCAL_WORLD_SIZE", ranks))) != min(ranks, GPUS_PER_NODE):
        options += f" --gpus-per-node {per_node}"
    return f"seqshard plan {shlex.join([model or 'MODEL', *keys])} {options}"
