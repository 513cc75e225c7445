"""The hardware and library versions that go with each case's figures."""

import os
import platform
import re
import resource
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ranks

_LIBRARIES = (
    "seqshard",
    "torch",
    "transformers",
    "triton",
    "deepspeed",
    "trl",
    "liger-kernel",
    "flash-attn",
    "axolotl-ringmaster",
)


def describe() -> dict[str, Any]:
    return {
        "device": ranks.DEVICE.type,
        "name": torch.cuda.get_device_name(ranks.DEVICE) if ranks.ON_GPU else _processor(),
        "ranks": ranks.SIZE,
        "cores": len(ranks.CORES) or os.cpu_count(),
        "dtype": str(ranks.DTYPE).removeprefix("torch."),
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES},
    }


def _processor() -> str:
    path = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", path.read_text()) if path.exists() else []
    return names[0] if names else platform.machine()


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def free_host_bytes() -> int:
    """What Linux says is available, within this container's limit."""
    info = Path("/proc/meminfo")
    if not info.exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = 1024 * int(re.findall(r"MemAvailable:\s+(\d+)", info.read_text())[0])
    limits = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    texts = [limit.read_text().strip() for limit in limits if limit.exists()]
    return min([free, *(int(text) for text in texts if text.isdigit())])


def host_peak_bytes() -> int:
    """This process's resident memory, of which pinned memory is a part."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
