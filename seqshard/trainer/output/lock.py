"""One process at a time writes into an output folder.

The lock is the kernel's, so it ends with its process, however that dies. filelock closes it in forked children, such
as a data loader's workers, which may outlive a rank that was killed.
"""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import ClassVar
from weakref import WeakValueDictionary, finalize

from filelock import FileLock, SoftFileLease, Timeout

from seqshard.errors import CheckpointError

# Trainer's push_to_hub leaves out what starts with an underscore.
LOCK_FILE, _LEASE_FILE = "_seqshard.lock", "_seqshard.lease"
LEASE_SECONDS = 30
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderInUseError(CheckpointError):
    holder = ""
    """The process that holds the lock, in brackets, if that is known."""


class FolderLock:
    """Held for as long as anything refers to it. Then the folder is as it was, or gone if it was made only for this."""

    _held: ClassVar["WeakValueDictionary[Path, FolderLock]"] = WeakValueDictionary()

    def __init__(self, folder: Path) -> None:
        with ExitStack() as stack:
            stack.enter_context(_made(folder))
            stack.enter_context(_locked(folder))
            undo = stack.pop_all()
        self._finalizer = finalize(self, undo.close)

    @classmethod
    def on(cls, folder: Path) -> "FolderLock":
        """All users in one process share it. Raises an `OSError` if the folder cannot be written."""
        place = folder.resolve()
        if place in cls._held and not any((place / name).exists() for name in (LOCK_FILE, _LEASE_FILE)):
            cls._held.pop(place)._finalizer()  # the script has emptied the folder
        try:
            return cls._held.get(place) or cls._held.setdefault(place, cls(place))
        except Timeout:
            holder = _holder(place)
        error = FolderInUseError(
            f"{folder} is in use by another run{holder}. Choose another output_dir, or wait until that run has ended."
        )
        error.holder = holder
        raise error

    @classmethod
    def release_all(cls, unlock: bool = True) -> None:
        """A forked child must forget its parent's locks, and not `unlock` them."""
        for lock in list(cls._held.values()):
            lock._finalizer() if unlock else lock._finalizer.detach()
        cls._held.clear()


os.register_at_fork(after_in_child=lambda: FolderLock.release_all(unlock=False))


def _made(folder: Path) -> ExitStack:
    missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    undo = ExitStack()
    for path in reversed(missing):
        undo.callback(_attempt, path.rmdir)  # which leaves one that is not empty
    return undo


def _attempt(removal: Callable[[], None]) -> None:
    with suppress(OSError):
        removal()


def _locked(folder: Path) -> ExitStack:
    path, undo = folder / LOCK_FILE, ExitStack()
    try:
        # Anyone who may write here must be able to follow a run that was killed.
        lock = FileLock(path, timeout=0, mode=0o666, thread_local=False, fallback_to_soft=False)
        undo.enter_context(lock)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # As on Lustre without its flock option. The holder renews a lease, and a killed one's runs out within the wait.
        path.unlink(missing_ok=True)
        marker, wait = folder / _LEASE_FILE, 1.5 * LEASE_SECONDS
        undo.enter_context(SoftFileLease(marker, lease_duration=LEASE_SECONDS, timeout=wait, thread_local=False))
        return undo
    # While it is still held. filelock does not accept a lock on a file that has been removed.
    undo.callback(_attempt, path.unlink)
    with suppress(OSError):  # a full disk is for the first save to report
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    return undo


def _holder(folder: Path) -> str:
    with suppress(OSError, UnicodeError):
        if text := (folder / LOCK_FILE).read_text():
            return f" ({text})"
    return ""
