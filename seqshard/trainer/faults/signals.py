"""Put SIGTERM off until the run has saved, in a rank and in its data loader's workers."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakMethod

REPRIEVE_SECONDS = 10
"""How long a script may take from SIGTERM to `save_model`. Launchers send SIGKILL after 30 s."""


class Terminated(SystemExit):
    """Ends a script with SIGTERM's status, where a return would let it take the model for a finished one."""

    def __init__(self, message: str) -> None:
        super().__init__(128 + signal.SIGTERM)
        self.message = message


@dataclass
class _Hold:
    """SIGTERM's handler within `sigterm_held`, and after it for as long as there is something to `rescue`."""

    previous: Any
    came: bool = False
    is_in_block: bool = False
    rescue: WeakMethod[Callable[[], None]] | None = None
    timer: threading.Timer | None = None
    is_due: bool = False

    def __call__(self, *_: Any) -> None:
        self.came = True
        if self.is_in_block:
            return
        if (rescue := self.rescue and self.rescue()) and not self.is_due:
            self.start_timer()
            return
        self.is_in_block = True  # a further signal must not cut the rescue short
        try:
            if rescue:
                rescue()
        finally:
            signal.signal(signal.SIGTERM, self.previous)
            signal.raise_signal(signal.SIGTERM)

    def start_timer(self) -> None:
        """It is no daemon, so a script that ends meanwhile, as by another rank's end, still gets its rescue."""
        if self.timer is None:
            self.timer = threading.Timer(REPRIEVE_SECONDS, self._signal_again)
            self.timer.start()

    def _signal_again(self) -> None:
        self.is_due = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(0.1)  # or an ending interpreter may be past running handlers

    def stop_timer(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer, self.is_due = None, False

    def raise_if_came(self) -> None:
        if self.came and self.rescue is None:
            raise Terminated("Stopped by SIGTERM, once the work at hand was done.")


def _hold() -> _Hold | None:
    return hold if isinstance(hold := signal.getsignal(signal.SIGTERM), _Hold) else None


def sigterm_came() -> bool:
    """On this rank, and it has been put off."""
    return (hold := _hold()) is not None and hold.came


def sigterm_is_held() -> bool:
    return (hold := _hold()) is not None and hold.is_in_block


def rescue_on_sigterm(rescue: Callable[[], None] | None) -> None:
    """Within `sigterm_held`. Until this is called with None, the signal stays put off after the block, for a while.

    If no other such block has begun by then, the method `rescue` runs before the signal takes its course.
    """
    if (hold := _hold()) is not None:
        hold.rescue = None if rescue is None else WeakMethod(rescue)


@contextmanager
def sigterm_held() -> Iterator[Callable[[], None]]:
    """A signal that came within the outermost block reaches the script's own handler at its end, and ends the run.

    Gives a function that raises at once what the end of this block would.
    """
    previous = signal.getsignal(signal.SIGTERM)
    is_ours_to_take = previous not in (None, signal.SIG_IGN) and threading.current_thread() is threading.main_thread()
    if sigterm_is_held() or not is_ours_to_take:
        yield lambda: None
        return
    hold = _hold() or _Hold(previous)
    hold.is_in_block = True
    hold.stop_timer()
    signal.signal(signal.SIGTERM, hold)
    try:
        yield hold.raise_if_came
    finally:
        if hold.rescue is not None:
            hold.is_in_block = False
            if hold.came:
                hold.start_timer()
        else:
            signal.signal(signal.SIGTERM, hold.previous)
            if hold.came and callable(hold.previous):
                hold.previous(signal.SIGTERM, None)
    hold.raise_if_came()


@dataclass
class _ErrorHook:
    previous: Callable[..., Any]
    rescue: WeakMethod[Callable[[], None]]

    def __call__(self, kind: type[BaseException], *details: Any) -> None:
        self.previous(kind, *details)
        if issubclass(kind, Exception) and (rescue := self.rescue()):
            with suppress(Terminated), sigterm_held():  # which a launcher sends once another rank has ended
                rescue()


def rescue_on_error(rescue: Callable[[], None]) -> None:
    """The method runs if an error ends the script. So a rank learns that SIGTERM has ended another."""
    hook = sys.excepthook
    sys.excepthook = _ErrorHook(hook.previous if isinstance(hook, _ErrorHook) else hook, WeakMethod(rescue))


def _release_in_child() -> None:
    """Or a reward function's pool could no longer terminate its processes."""
    if (hold := _hold()) is not None:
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
