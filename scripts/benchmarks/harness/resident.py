"""A process's resident memory, and the layouts of weights under which loading and saving are measured by it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import ranks
from benchmarks.harness.counters import MIB
from benchmarks.harness.report import Report

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def can_measure(case: str, report: Report) -> bool:
    if not _RESET.exists():
        report.unmeasured(case, "Only Linux lets a process reset its peak of resident memory.")
    return _RESET.exists()


def rise(work: Callable[[], object]) -> float:
    """In MiB, of the peak over the start."""

    def mib(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0]) / 1024

    ranks.release_memory()
    # glibc keeps freed blocks of up to 32 MiB, which is nothing beside a large model's files, but much beside these.
    (libc := ctypes.CDLL(None)).mallopt(_MMAP_THRESHOLD, MIB)
    libc.malloc_trim(0)
    _RESET.write_text("5")
    before = mib("VmRSS")
    work()
    peak = mib("VmHWM")
    libc.mallopt(_MMAP_THRESHOLD, 32 * MIB)
    libc.mallopt(_TRIM_THRESHOLD, 64 * MIB)
    return peak - before


def layouts() -> dict[str, dict[str, Any]]:
    """Whether each has FSDP2, and its mesh."""
    size, found = ranks.SIZE, {"DDP": {"fsdp": False}, "FSDP2": {"fsdp": True}}
    if size % 2:
        return dict(found)
    return found | {
        f"DDP, ep={size}": {"fsdp": False, "ep": size},
        "FSDP2, ep=2": {"fsdp": True, "ep": 2},
        f"pp=2, ep={size // 2}": {"fsdp": False, "pp": 2, "ep": size // 2},
    }
