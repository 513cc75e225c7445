"""The hardware and the libraries. It also pays for the first, slow import of torch."""

import platform
import shutil
import subprocess
import sys
from importlib import metadata

import psutil
import torch

from gpu_check.work import NO_GPU, Work

_LIBRARIES = (
    *("torch", "triton", "transformers", "accelerate", "datasets", "pyarrow", "numpy", "huggingface-hub", "peft"),
    *("kernels", "liger-kernel", "trl", "flash-attn", "flash-linear-attention"),
)


def run(work: Work) -> None:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    work.say(
        f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"{shutil.disk_usage(work.folder).free / 2**30:.0f} GiB of free disk. Python {platform.python_version()}, "
        f"{', '.join(f'{name} {package.version}' for name, package in installed.items() if package)}. "
        f"Absent: {', '.join(name for name, package in installed.items() if not package) or 'none'}. "
        f"Commit: {_output('git', 'describe', '--always', '--dirty')}."
    )
    if work.device == "cpu":
        return
    if not torch.cuda.is_available():
        work.fail(
            f"torch {torch.__version__} in {sys.executable} finds no GPU. Set PYTHON to an interpreter whose torch "
            "does, or try the check itself at tiny sizes with `--rehearse cpu` or `--rehearse simulated`."
        )
        sys.exit(NO_GPU)
    work.say(f"nvidia-smi: {_output('nvidia-smi', '--query-gpu=name,driver_version', '--format=csv,noheader')}.")
    free, total = torch.cuda.mem_get_info()
    work.say(
        f"The first of {torch.cuda.device_count()} GPU(s) is used: {torch.cuda.get_device_name()}, compute capability "
        f"{_dotted(torch.cuda.get_device_capability())}, {free / 2**30:.1f} of {total / 2**30:.1f} GiB free. CUDA "
        f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {_dotted(torch.cuda.nccl.version())}."
    )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _output(*command: str) -> str:
    try:
        return "; ".join(subprocess.check_output(command, text=True, timeout=10).splitlines())
    except (OSError, subprocess.SubprocessError):
        return "unknown"
