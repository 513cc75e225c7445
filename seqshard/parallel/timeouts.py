"""One timeout for all of a run's process groups, whichever library makes them."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

TIMEOUT_VARIABLE = "SEQSHARD_TIMEOUT_SECONDS"
# A replica with a short batch waits for another's forward and backward, which at 2M tokens take 10 and 25 minutes.
_DEFAULT = timedelta(hours=2)
# A stage waits for a micro-batch to pass through all later stages and back.
_FOR_EACH_STAGE = timedelta(hours=1)
# What NCCL, gloo, accelerate, DeepSpeed, transformers and seqshard give a group when nobody chooses.
_UNCHOSEN = (timedelta(minutes=10), timedelta(minutes=30), _DEFAULT)
_TORCHS_HEARTBEAT_SECONDS = 480
_LONGEST_HEARTBEAT_SECONDS = 10**6  # torch counts its milliseconds in 32 bits


def run_timeout(stages: int = 1, asked: timedelta | None = None) -> timedelta:
    """The first choice among the variable, `asked` and the default group's own, or else the default."""
    if given := os.environ.get(TIMEOUT_VARIABLE):
        if not (given.isascii() and given.isdigit() and 0 < int(given) < 10**9):
            raise ValueError(
                f"{TIMEOUT_VARIABLE} is {given!r}. Set it to a whole number of seconds above 0, or unset it."
            )
        return timedelta(seconds=int(given))
    own = _timeout_of(dist.group.WORLD) if dist.is_initialized() else None
    return asked or (own if own and own not in _UNCHOSEN else max(_DEFAULT, stages * _FOR_EACH_STAGE))


def share_timeout(timeout: timedelta) -> None:
    """Give it to the default group, to the other groups that have chosen none, and to those that are made later."""
    # DeviceMesh and DeepSpeed pass no timeout when they make a group, which then gets one of these.
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    if not dist.is_initialized():
        return
    replaced = (*_UNCHOSEN, _timeout_of(dist.group.WORLD))
    for group in c10d._world.pg_map:
        if (own := _timeout_of(group)) is not None and own in replaced:
            group.set_timeout(timeout)
            # NCCL connects in a group's first collective, so that one waits for the other ranks in the store.
            group.get_group_store().set_timeout(timeout)


def extend_heartbeat(timeout: timedelta) -> None:
    """A CUDA call that waits for a long kernel can block NCCL's watchdog, and torch ends the process 8 minutes later.

    Each NCCL group reads this variable when it is made.
    """
    seconds = min(max(int(timeout.total_seconds()), _TORCHS_HEARTBEAT_SECONDS), _LONGEST_HEARTBEAT_SECONDS)
    os.environ.setdefault("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", str(seconds))


def _timeout_of(group: Any) -> timedelta | None:
    """None for a backend that has no timeout to change."""
    if dist.get_backend(group) in ("mpi", "ucc", "fake"):
        return None
    return group._get_backend(group._device_types[0]).options._timeout
