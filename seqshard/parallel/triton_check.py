"""Check that Triton can launch a kernel, and say how to fix it if not.

At its first launch on a GPU, Triton builds a launcher with the machine's C compiler. Many images have none.
"""

import os
import subprocess
import sysconfig
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from seqshard.errors import first_line, is_out_of_memory


@torch.compiler.disable
def check_triton(device: torch.device, *, otherwise: str) -> None:
    """`otherwise` says how to do without Triton."""
    if device.type == "cuda" and (failure := _launch_failure(device)):
        raise ValueError(f"Triton cannot launch a kernel on this machine: {failure}, or else {otherwise}.")


@cache
def _launch_failure(device: torch.device) -> str | None:
    """A real launch, so that Triton's own search, settings and cache decide."""
    if not find_spec("triton"):
        return "it is not installed. Install the version of triton that this torch asks for"
    if import_module("triton").knobs.runtime.interpret:
        return None
    try:
        import_module("seqshard.parallel.triton_probe").launch(device)
    except Exception as error:  # Triton has no class for these
        if is_out_of_memory(error):
            raise
        return _explain(error)
    return None


def _explain(error: Exception) -> str:
    if "C compiler" in str(error):
        return "it finds no C compiler. Install gcc or clang (on Debian, build-essential), or set CC to one"
    if isinstance(error, OSError) and error.filename == os.environ.get("CC", ""):
        return f"CC names {error.filename!r}, which cannot be run. Set CC to a C compiler"
    if not isinstance(error, subprocess.CalledProcessError):
        return f"{first_line(error)}. Repair the installation of Triton or of the GPU's driver"
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        return f"it needs Python's headers, and there is no {header}. Install them (on Debian, python3-dev)"
    return f"{error.cmd[0]} failed, for the reason printed above. Set CC to a C compiler that works"
