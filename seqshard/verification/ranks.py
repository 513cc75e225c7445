"""The processes that run checks."""

import logging
import math
import multiprocessing
import os
import signal
import tempfile
import threading
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
import transformers

from seqshard.errors import is_out_of_memory
from seqshard.parallel.mesh import Mesh, init_mesh, training_accelerator
from seqshard.patches.families.base import FAMILIES, Family
from seqshard.verification.compare import compare, summary
from seqshard.verification.subject import Subject
from seqshard.verification.verdict import Verdict


class Ranks(AbstractContextManager["Ranks"]):
    """The fewest ranks for `sp` and `ep`, on this machine: each on a device if there are enough, or all on the CPU."""

    def __init__(self, sp: int, ep: int = 1) -> None:
        self.sp, self.ep, count = sp, ep, math.lcm(sp, ep)
        accelerator = training_accelerator()
        is_enough = accelerator is not None and torch.accelerator.device_count() >= count
        self.count, self.device = count, accelerator.type if accelerator and is_enough else "cpu"
        self._processes: list[Any] = []
        self._connections: list[Connection] = []

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def outline(self) -> Mesh:
        """Their mesh without its process groups, for refusals that need no rank."""
        sizes = {"sp_size": self.sp, "dp_size": self.count // self.sp, "pp_size": 1, "ep_size": self.ep}
        return Mesh(None, torch.device(self.device), sp_rank=0, dp_rank=0, pp_rank=0, **sizes)  # type: ignore[arg-type]

    def compare(self, subject: Subject) -> Verdict:
        if not self._processes:
            self._start()
        # A family that the caller registered is not known to a new process.
        types = {subject.config.model_type, subject.config.get_text_config().model_type} & FAMILIES.keys()
        for connection in self._connections:
            connection.send((subject, {name: FAMILIES[name] for name in types}))
        replies: dict[int, Verdict] = {}
        while pending := [connection for rank, connection in enumerate(self._connections) if rank not in replies]:
            rank = self._connections.index(wait(pending)[0])  # type: ignore[arg-type]
            replies[rank], is_in_step = self._reply(rank)
            if not is_in_step:
                self._stop()
                return replies[rank]
        if replies[0].status == "refused":  # perhaps in the middle of a forward
            self._stop()
        return replies[0]

    def _reply(self, rank: int) -> tuple[Verdict, bool]:
        try:
            return self._connections[rank].recv()
        except (EOFError, ConnectionError):
            self._processes[rank].join()
            reason = (
                f"Rank {rank} stopped with status {self._processes[rank].exitcode}. If memory ran out, check a tiny "
                'model. A script must call verify under if __name__ == "__main__".'
            )
            return Verdict("not checkable", reason), False

    def _start(self) -> None:
        # Forking from a server that has imported transformers saves most of the time, but CUDA survives no fork.
        context: Any = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        context.set_forkserver_preload([__name__])
        self._folder = tempfile.TemporaryDirectory()
        threads = max(torch.get_num_threads() // self.count, 1)
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = (rank, self.count, self.sp, self.ep, self.device, threads, f"{self._folder.name}/store", theirs)
            (process := context.Process(target=_serve, args=arguments)).start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _stop(self) -> None:
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.join()
            connection.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []


def _serve(
    rank: int, count: int, sp: int, ep: int, device: str, threads: int, store: str, connection: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    torch.set_num_threads(threads)
    # Where ranks outnumber the cores, gloo's threads spin for less time if waking one interrupts no other.
    with suppress(AttributeError, OSError):  # only Linux has the policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # TF32 is far from the limits.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    logging.getLogger("seqshard").setLevel(logging.ERROR)  # its notices are advice for a training run
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.FileStore(store, count), rank=rank, world_size=count)
    while True:
        families: dict[str, type[Family]]
        try:
            subject, families = connection.recv()
            FAMILIES.update(families)
            connection.send((compare(init_mesh(sp=sp, ep=ep), subject), True))
        except EOFError:
            return
        except Exception as error:
            if is_out_of_memory(error):
                verdict = Verdict("not checkable", f"Rank {rank} ran out of memory. Check a tiny model.")
            else:
                verdict = Verdict("mismatch", f"rank {rank} failed ({summary(error)}).")
            connection.send((verdict, False))


def _end_with_parent() -> None:
    """Also within a collective, whose other ranks may be gone."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
