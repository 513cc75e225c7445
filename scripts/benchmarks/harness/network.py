"""A network namespace for one run's ranks. Its loopback carries their bytes and no others, and can be made slow."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NAMESPACE = "SEQSHARD_BENCHMARK_NAMESPACE"
_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2", "tc": "iproute2"}


def check(throttles: bool) -> None:
    """Raises ValueError, with the remedy, if this machine cannot give ranks such a loopback."""
    with namespace() as enter:
        if throttles:
            _run([*enter, *_throttling(1e9)], "tc cannot throttle a loopback here. The kernel needs sch_tbf.")


@contextmanager
def namespace() -> Iterator[list[str]]:
    """Gives the words that run a command in a new one."""
    is_root, ip, nsenter = os.geteuid() == 0, _tool("ip"), _tool("nsenter")
    # It keeps the namespace alive until its input closes, as it does when this process ends in any way.
    holder = [_tool("unshare"), "-n" if is_root else "-rn", "/bin/sh", "-c", "echo ready && read _"]
    pipe = subprocess.PIPE
    with subprocess.Popen(holder, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        if not process.stdout.readline():
            raise ValueError(
                "This machine gives no network namespace. Run as root with CAP_SYS_ADMIN and CAP_NET_ADMIN, or allow "
                f"user namespaces. It said: {process.stderr.read().strip()}"
            )
        enter = [
            nsenter,
            f"--target={process.pid}",
            "--net",
            *([] if is_root else ["--user", "--preserve-credentials"]),
        ]
        enter += ["/usr/bin/env", f"{_NAMESPACE}={os.readlink(f'/proc/{process.pid}/ns/net')}"]
        _run(
            [*enter, ip, "link", "set", "lo", "up"], "A new namespace's loopback stays down. That needs CAP_NET_ADMIN."
        )
        yield enter


def sent_bytes() -> int:
    """By all ranks so far, with TCP's headers."""
    _require_own_namespace()
    counts = dict(line.strip().split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return int(counts["lo"].split()[8])


@contextmanager
def throttled(bytes_per_second: float) -> Iterator[None]:
    """All ranks and both directions share that rate. One rank calls this."""
    _require_own_namespace()
    _run(_throttling(bytes_per_second), "The loopback could not be throttled.")
    try:
        yield
    finally:
        _run([_tool("tc"), "qdisc", "del", "dev", "lo", "root"], "The loopback stays throttled.")


def _throttling(bytes_per_second: float) -> list[str]:
    return [
        _tool("tc"),
        *f"qdisc add dev lo root tbf rate {8 * bytes_per_second:.0f}bit burst 256kb latency 2s".split(),
    ]


def _require_own_namespace() -> None:
    if os.environ.get(_NAMESPACE) != os.readlink("/proc/self/ns/net"):
        raise RuntimeError("Other programs share this loopback. Start the case with scripts/benchmark.py.")


def _tool(name: str) -> str:
    # A user's PATH often lacks the folders of ip and tc.
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin"):
        return path
    raise ValueError(f"A loopback of its own needs Linux, and the program {name}. Install {_PACKAGES[name]}.")


def _run(command: list[str], problem: str) -> None:
    if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise ValueError(f"{problem} It said: {run.stderr.strip()}")
