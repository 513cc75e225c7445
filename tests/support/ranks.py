"""Pools of real ranks that stay alive across tests: on NCCL where there is a GPU, else on gloo.

A pool can also have the simulated CUDA device, whatever the machine has.
"""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist

import seqshard
from seqshard.trainer.output.lock import FolderLock
from tests.support import simulated_cuda

TIMEOUT_SECONDS = 240
GRACE_SECONDS = 3
LARGEST_RANK_BYTES = 600 * 2**20
"""Of its own: a rank shares the libraries with the server that forked it."""
PRELOADED = ["tests.support.preload"]


def _serve(rank, size, store_path, gpus, simulated, connection):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # as in conftest.py
    if simulated:
        simulated_cuda.install(simulated)
    elif 0 < gpus < size:
        # NCCL refuses two ranks on one GPU of a host. As hosts of their own, they talk over loopback.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = torch.accelerator.current_accelerator() if gpus or simulated else "cpu"
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(store_path, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=TIMEOUT_SECONDS),
    )
    modules = 0
    while True:
        # accelerate and DeepSpeed collect garbage in every run, and would spend half of it walking the libraries.
        if len(sys.modules) > modules + 100:
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        try:
            sizes, function, args, kwargs = pickle.loads(connection.recv_bytes())
            reply = pickle.dumps((True, function(seqshard.init_mesh(*sizes), *args, **kwargs)))
        except EOFError:
            return
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        FolderLock.release_all()  # as at the end of a script
        connection.send_bytes(reply)


class Pool:
    def __init__(self, size, simulated=None):
        gpus = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
        # Forking from a server that has imported transformers saves most of a rank's start-up, but CUDA
        # does not survive a fork.
        context = multiprocessing.get_context("spawn" if gpus else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder, self._pauses = tempfile.mkdtemp(), not gpus
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, f"{self.folder}/store", gpus, simulated, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments))
            with patch.dict(os.environ, simulated_cuda.INTERPRETER if simulated else {}):
                self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def run(self, sp, function, args, kwargs, pp=1, ep=1):
        FolderLock.release_all()  # those of a trainer that the test has run in this process
        task = pickle.dumps(((sp, pp, ep), function, args, kwargs))
        self._signal(signal.SIGCONT)
        for connection in self.connections:
            connection.send_bytes(task)
        replies, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while pending := [c for rank, c in enumerate(self.connections) if rank not in replies]:
            if not (ready := wait(pending, max(deadline - time.monotonic(), 0))):
                break
            for connection in ready:
                try:
                    reply = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    reply = (False, "the process died")
                replies[self.connections.index(connection)] = reply
                if not reply[0]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        outcomes = [replies.get(rank, (False, "no answer")) for rank in range(len(self.connections))]
        if failures := {text: rank for rank, (passed, text) in enumerate(outcomes) if not passed}:
            self.close()  # its collectives may be out of step
            raise AssertionError("\n".join(f"rank {rank}: {text}" for text, rank in failures.items()))
        self._signal(signal.SIGSTOP)
        return [result for _, result in outcomes]

    def _signal(self, number):
        """Each gloo group has a thread that wakes 100 times a second. Those of idle pools would take a core."""
        for process in self.processes if self._pauses else ():
            with suppress(ProcessLookupError):  # `run` reports a rank that has died
                os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass
class Ranks:
    pool: Pool
    sp: int
    dp: int
    pp: int = 1
    ep: int = 1

    def run(self, function, *args, **kwargs):
        """Each rank's result of `function(mesh, *args, **kwargs)`."""
        return self.pool.run(self.sp, function, args, kwargs, self.pp, self.ep)


class Pools:
    def __init__(self):
        self.pools = {}

    def get(self, sp=1, dp=1, pp=1, simulated=None, ep=1):
        key = sp * dp * pp, simulated
        if key not in self.pools or not self.pools[key].processes:
            self.pools[key] = Pool(*key)
        return Ranks(self.pools[key], sp, dp, pp, ep)

    def get_simulated(self, sp=1, dp=1, pp=1, ep=1, **machine):
        """Unless `machine` says otherwise, each rank has an H100."""
        return self.get(sp, dp, pp, simulated_cuda.Machine(**{"devices": sp * dp * pp, **machine}), ep)

    def close_grown(self):
        """Ranks keep the memory of their largest test, and all pools together would fill the machine."""
        if torch.accelerator.is_available():  # its libraries alone are over the limit
            return
        for pool in self.pools.values():
            if any(psutil.Process(rank.pid).memory_full_info().uss > LARGEST_RANK_BYTES for rank in pool.processes):
                pool.close()

    def close_unusual(self):
        """Few tests want another simulated machine than the default."""
        for (size, simulated), pool in self.pools.items():
            if simulated not in (None, simulated_cuda.Machine(devices=size)):
                pool.close()

    def close(self):
        for pool in self.pools.values():
            pool.close()
