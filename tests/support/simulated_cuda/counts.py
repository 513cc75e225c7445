"""The work that the simulated device is given, and the host's waits for it. A GPU would have the same counts."""

import atexit
import json
import os
import sys
import sysconfig
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import placement

_ROOT = str(Path(__file__).parents[3])
_PLUMBING = (str(Path(__file__).parent), placement.__file__, "<")
_LIBRARIES = ("torch/", "triton/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(eq=False)
class Counts:
    launches: Counter = field(default_factory=Counter)
    """By the name of the operator or Triton kernel. A copy is one too."""
    syncs: Counter = field(default_factory=Counter)
    """By cause and source line."""
    collectives: Counter = field(default_factory=Counter)
    bytes_to_device: int = 0

    @classmethod
    def load(cls, folder, rank):
        saved = json.loads((Path(folder) / f"rank-{rank}.json").read_text())
        return cls(**{name: Counter(value) if isinstance(value, dict) else value for name, value in saved.items()})


class _Thread(threading.local):
    is_within_kernel = False


_thread = _Thread()
_open = []
_forbids_syncs = False


@contextmanager
def counted():
    """Gives the `Counts` of what any thread does within the block."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.remove(counts)


def save_at_exit(folder):
    """A launcher, which gives the device nothing to do, leaves no file."""

    def save():
        if counts.launches:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(vars(counts), indent=1))

    _open.append(counts := Counts())
    atexit.register(save)


def launch(name):
    for counts in () if _thread.is_within_kernel else _open:
        counts.launches[name] += 1


@contextmanager
def one_launch(name):
    """For what is one kernel on CUDA, and several operators on a CPU."""
    launch(name)
    before, _thread.is_within_kernel = _thread.is_within_kernel, True
    try:
        yield
    finally:
        _thread.is_within_kernel = before


def sync(cause):
    if _thread.is_within_kernel:
        return
    if _forbids_syncs:
        raise RuntimeError(f"called a synchronizing CUDA operation: {cause} at {source_line()}")
    for counts in _open:
        counts.syncs[f"{cause} at {source_line()}"] += 1


def collective(name):
    for counts in _open:
        counts.collectives[name] += 1


def copied_to_device(size):
    for counts in _open:
        counts.bytes_to_device += size


def set_sync_debug_mode(debug_mode):
    global _forbids_syncs
    _forbids_syncs = debug_mode in (2, "error")


def refuse(message):
    """The line is in the message, because a command may print that without the traceback."""
    raise placement.PlacementError(f"{message}, at {source_line()}")


def source_line():
    """The innermost that is not torch's, Triton's, Python's or the device's own."""
    frame = sys._getframe()
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    path = frame.f_code.co_filename.rpartition("site-packages/")[2].removeprefix(_ROOT + os.sep)
    return f"{path}:{frame.f_lineno}"


def _is_plumbing(path):
    if "site-packages/" in path:
        return path.rpartition("site-packages/")[2].startswith(_LIBRARIES)
    return path.startswith((*_PLUMBING, _STANDARD_LIBRARY))
