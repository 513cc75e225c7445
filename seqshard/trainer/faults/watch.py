"""One rank's fault ends all ranks, also those that wait in a collective.

No collective can carry the news, as the others may be in any one. So it is left in the process group's store, which a
thread of each rank reads. That thread also sees the machine's other ranks die. It never guesses from silence.
"""

import json
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, NamedTuple

import psutil
import torch
import torch.distributed as dist
from tqdm import tqdm

from seqshard.errors import RankError, is_out_of_memory, one_line
from seqshard.parallel.sync import from_all_ranks
from seqshard.parallel.timeouts import run_timeout
from seqshard.trainer.faults import reporting
from seqshard.trainer.faults.signals import Terminated, sigterm_held
from seqshard.trainer.faults.store import Store, wait_until

GRACE_SECONDS = 10
"""How long a rank may take to raise an error of its own, before its process is ended."""
_POLL_SECONDS = 0.5


class Fault(NamedTuple):
    status: int
    message: str


class Watch:
    """Made by `watched`."""

    current: ClassVar["Watch | None"] = None

    def __init__(self, plan: Callable[[], str]) -> None:
        self.plan = plan
        self.what_is_kept: Callable[[], str] | None = None
        """Once set, a message ends with this sentence."""
        self._fault: Fault | None = None
        self._store = Store()
        self._neighbours: dict[int, psutil.Process] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()

    @contextmanager
    def running(self, is_alone: bool) -> Iterator[None]:
        if is_alone or dist.get_world_size() == 1:
            yield
            return
        self._meet()
        with _signal_pipe() as (signals, wake):
            thread = threading.Thread(target=self._watch, args=[signals], name="seqshard watch", daemon=True)
            thread.start()
            try:
                yield
                # `set` would not wait until it has arrived.
                self._store.ask("add", f"left/{dist.get_rank()}", 1, seconds=run_timeout().total_seconds())
            finally:
                self._closed.set()
                os.write(wake, b"\0")
                thread.join()

    def _meet(self) -> None:
        mine = uuid.uuid4().hex, socket.gethostname(), os.getpid(), psutil.Process().create_time()
        everyone = from_all_ranks(mine)
        self._store = Store(f"seqshard/{everyone[0][0]}")
        self._store.connect_apart()
        for rank, (_, host, pid, born) in enumerate(everyone):
            # In another container of this host, the number is another process's or none's.
            with suppress(psutil.Error):
                if (
                    host == mine[1]
                    and pid != mine[2]
                    and abs((process := psutil.Process(pid)).create_time() - born) < 2
                ):
                    self._neighbours[rank] = process

    def report(self, error: BaseException) -> Fault:
        """Gives the run's first fault, which may be another rank's."""
        if reporting.lost_contact(error) and not reporting.timed_out(error):
            _wait_briefly(lambda: self._look(has_lost_contact=True))
        message = reporting.explain(error, self.plan())
        if reporting.timed_out(error) and (stopped := self._stopped_neighbour()):
            message = reporting.explain_stop(*stopped)
        fault = self._post(Fault(reporting.status_of(error), message))
        self._let_go_of_store()
        return fault

    def _stopped_neighbour(self) -> tuple[int, int] | None:
        for rank, process in self._neighbours.items():
            with suppress(psutil.Error):
                if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    return rank, process.pid
        return None

    def _let_go_of_store(self) -> None:
        """It ends with rank 0 or its launcher. All must have heard by then, and torch logs a trace for a late call."""
        with self._lock:
            _wait_briefly(lambda: self._store.ask("add", "heard", 0) in (dist.get_world_size(), None))
            self._store.ask("add", "gone", 1)
            if dist.get_rank() == 0:
                _wait_briefly(lambda: self._store.ask("add", "gone", 0) == self._store.ask("add", "heard", 0))
            self._store.close()

    def _post(self, fault: Fault) -> Fault:
        """The first to be posted stands, and each machine prints it once."""
        with self._lock:
            if self._fault is None:
                first = self._store.ask("compare_set", "fault", "", json.dumps(fault))
                self._fault = Fault(*json.loads(first)) if first else fault
                if self._store.ask("add", f"said/{socket.gethostname()}/{os.environ.get('GROUP_RANK')}", 1) in (
                    1,
                    None,
                ):
                    kept = [sentence] if self.what_is_kept and (sentence := self.what_is_kept()) else []
                    # In training, rank 0 has a progress bar open, which no other process can clear.
                    say(self._fault.message, *kept, on_new_line=bool(kept) and dist.get_rank() != 0)
                self._store.ask("add", "heard", 1)
            return self._fault

    def _look(self, has_lost_contact: bool = False) -> Fault | None:
        if self._fault is not None:
            return self._fault
        if posted := self._store.read("fault"):
            return self._post(Fault(*json.loads(posted)))
        for rank, process in self._neighbours.items():
            # Without the store there is no telling whether it had finished, unless it was missed.
            if _has_ended(process) and (has_lost_contact or self._store.ask("check", [f"left/{rank}"]) is False):
                return self._post(Fault(1, reporting.explain_death(rank, process.pid, self.plan())))
        return self._fault

    def _watch(self, signals: int) -> None:
        has_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        while True:
            came = os.read(signals, 4096) if select.select([signals], [], [], _POLL_SECONDS)[0] else b""
            if self._closed.is_set():
                return
            if signal.SIGINT in came and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self.report(KeyboardInterrupt())
            if fault := self._look():
                break
            if has_launcher and self._store.is_gone:
                say(f"Rank {dist.get_rank()} has lost the first machine's launcher, and stops as on SIGTERM.")
                os.kill(os.getpid(), signal.SIGTERM)
                has_launcher = False
        deadline = time.monotonic() + GRACE_SECONDS
        self._let_go_of_store()
        if not self._closed.wait(deadline - time.monotonic()):
            _end_process(fault.status)


@contextmanager
def watched(plan: Callable[[], str], is_alone: bool = False) -> Iterator[Watch]:
    """Every rank must enter this block, unless one `is_alone`. Within another, it only gives the outer one's watch.

    `plan` gives the command that sizes the run.
    """
    if Watch.current is not None:
        yield Watch.current
        return
    watch = Watch.current = Watch(plan)
    try:
        with watch.running(is_alone):
            try:
                yield watch
            except BaseException as error:
                with suppress(Terminated), sigterm_held():  # which a launcher sends once one rank has ended
                    fault = watch.report(error)
                if is_out_of_memory(error) and not isinstance(error, MemoryError):  # a script may catch that
                    raise torch.OutOfMemoryError(reporting.explain(error, watch.plan())) from error
                if reporting.lost_contact(error):
                    raise RankError(fault.message) from error
                raise
    finally:
        Watch.current = None


@contextmanager
def reported_at_once() -> Iterator[None]:
    """For collectives inside `raise_on_all_ranks`, where a rank that failed alone would wait before it could tell."""
    try:
        yield
    except Exception as error:
        if Watch.current is not None:
            Watch.current.report(error)
        raise


@contextmanager
def _signal_pipe() -> Iterator[tuple[int, int]]:
    """Python runs no handler while the main thread is in a collective, but writes the signal's number here."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False) if is_main else -1
    if previous != -1:  # an event loop's
        signal.set_wakeup_fd(previous)
    try:
        yield reader, writer
    finally:
        if is_main and previous == -1:
            signal.set_wakeup_fd(-1)
        os.close(reader)
        os.close(writer)


def _forget_in_child() -> None:
    """Or a forked process's signals would pass for the rank's."""
    if Watch.current is not None:
        Watch.current = None
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_in_child)


def _wait_briefly(condition: Callable[[], Any]) -> None:
    wait_until(condition, 4 * _POLL_SECONDS)


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def say(*sentences: str, on_new_line: bool = False) -> None:
    line = " ".join(one_line(" ".join(sentence.splitlines())) for sentence in sentences)
    with suppress(OSError):  # the log may be on the disk that is full
        tqdm.write("\n" * on_new_line + f"seqshard: {line}", sys.stderr, nolock=True)
        sys.stderr.flush()


def _end_process(status: int) -> None:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    say(f"Rank {dist.get_rank()} was still at {frame.f_code.co_filename}:{frame.f_lineno}, and is ended.")
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(status)
