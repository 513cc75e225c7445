"""Put SIGTERM off until the run has saved, in a rank and in its data loader's workers."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class Terminated(SystemExit):
    """Ends a script with SIGTERM's status, where a return would let it take the model for a finished one."""

    def __init__(self, message: str) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.message = message


@dataclass
class _Hold:
    previous: Any
    came: bool = False

    def __call__(self, *_: Any) -> None:
        self.came = True

    def raise_if_came(self) -> None:
        if self.came:
            raise Terminated("Stopped by SIGTERM, once the work at hand was done.")


def sigterm_came() -> bool:
    """On this rank, within `sigterm_held`."""
    return isinstance(hold := signal.getsignal(signal.SIGTERM), _Hold) and hold.came


@contextmanager
def sigterm_held() -> Iterator[Callable[[], None]]:
    """A signal that came within the outermost block reaches the script's own handler at its end, and ends the run.

    Gives a function that raises at once what the end of this block would.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_ours_to_take = previous not in (None, signal.SIG_IGN) and threading.current_thread() is threading.main_thread()
    if isinstance(previous, _Hold) or not is_ours_to_take:
        yield lambda: None
        return
    signal.signal(signal.SIGTERM, hold := _Hold(previous))
    try:
        yield hold.raise_if_came
    finally:
        signal.signal(signal.SIGTERM, previous)
        if hold.came and callable(previous):
            previous(signal.SIGTERM, None)
    hold.raise_if_came()


def _release_in_child() -> None:
    """Or a reward function's pool could no longer terminate its processes."""
    if isinstance(hold := signal.getsignal(signal.SIGTERM), _Hold):
        signal.signal(signal.SIGTERM, hold.previous)


os.register_at_fork(after_in_child=_release_in_child)


def serve_only_the_rank() -> None:
    """For a data loader's worker: it ends when its rank says so or dies, and on no one else's SIGTERM.

    Launchers signal a rank's process group and schedulers every process, and torch raises in a rank whose worker died.
    """
    if (rank := multiprocessing.parent_process()) is None:
        return
    os.setpgid(0, 0)
    if not hasattr(signal, "sigtimedwait"):  # macOS
        return
    parent = os.getppid()

    def wait() -> None:
        while rank.is_alive() and os.getppid() == parent:
            if (sent := signal.sigtimedwait([signal.SIGTERM], 1)) and sent.si_pid == rank.pid:
                break
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()
