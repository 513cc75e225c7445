"""Start ranks on this machine, with torch's elastic launcher."""

import logging
import os
import signal
import socket
import sys
import uuid

from seqshard.cli.imports import quick_imports
from seqshard.cli.train import report
from seqshard.errors import BAD_INPUT

# From SIGTERM to SIGKILL. torch's 30 seconds would not cover a long step and a save.
_SECONDS_TO_SAVE = 3600
_STATUSES = (BAD_INPUT, 128 + signal.SIGTERM, 128 + signal.SIGINT)


def launch(arguments: list[str], ranks: int) -> int:
    """Run `python -m seqshard *arguments` on each rank, and give the exit status."""
    with quick_imports():
        import torch
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        from seqshard.parallel.mesh import training_accelerator

    if training_accelerator() is not None and ranks > (devices := torch.accelerator.device_count()):
        return report(
            f"--ranks is {ranks}, but this machine has {devices} devices, and each rank needs its own. "
            "Lower it, or set ACCELERATE_USE_CPU=1 to train on the CPU."
        )
    # torch's default is the cores that this process may use, which the ranks must share.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // ranks, 1)))
    if "lo" in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    # The ranks have said what went wrong, and the launcher's account would bury it.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=str(uuid.uuid4()),
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "seqshard", *arguments)
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # SIGTERM is how the launcher itself stops the others, and no rank can tell what killed another.
        for rank, status in statuses.items():
            if status < 0 and status != -signal.SIGTERM:
                report(f"Rank {rank} was killed by {error.failures[rank].signal_name()}.")
        return next((status for status in _STATUSES if status in statuses.values()), 1)
    except SignalException as error:
        report(f"All ranks have stopped, on {error.sigval.name}.")
        return 128 + error.sigval
    return 0
