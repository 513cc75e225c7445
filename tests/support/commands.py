"""Run programs as a user would."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT, check=True, timeout=600, **environment):
    """A variable given as None is unset."""
    variables = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_python(source, **environment):
    return run(sys.executable, "-c", textwrap.dedent(source), **environment)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
