"""Choose a backend of the fused head by name, and check that it can run."""

from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import cast

import torch
from packaging.version import Version

from seqshard.loss.backends.base import Backend, DivergenceStep
from seqshard.notices import say_once
from seqshard.parallel.triton_check import check_triton

BACKEND_NAMES = ("auto", "torch", "triton", "liger")
_OLDEST_LIGER = "0.8.7"


def check_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"There is no loss backend {name!r}. Choose one of {', '.join(BACKEND_NAMES)}.")


def select_backend(name: str, device: torch.device) -> Backend:
    """`auto` takes Triton on a GPU that has it."""
    check_backend_name(name)
    if name == "liger":
        check_liger(device)
        return cast(Backend, import_module("seqshard.loss.backends.liger"))
    if name == "auto" and device.type == "cuda" and not find_spec("triton"):
        name = "torch"
        say_once(
            "The loss runs in plain torch, which reads each chunk's logits several times, as Triton is not "
            "installed. Install the version of triton that this torch asks for."
        )
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return cast(Backend, import_module("seqshard.loss.backends.torch"))
    if not find_spec("triton"):
        raise ValueError("The triton loss backend needs Triton. Install it, or choose the torch backend.")
    backend = import_module("seqshard.loss.backends.triton")
    if device.type == "cpu" and not backend.INTERPRETED:
        raise ValueError(
            "The triton loss backend needs a GPU, but the tensors are on the CPU. Choose the torch backend, "
            "or set TRITON_INTERPRET=1 before Python starts to run the kernels slowly for a test."
        )
    check_triton(device, otherwise="choose the torch loss backend, which is slower")
    return cast(Backend, backend)


def check_distils(name: str) -> None:
    if name == "liger":
        raise ValueError("The liger loss backend cannot distil. Choose auto, triton or torch as the loss_backend.")


def divergence_step(backend: Backend) -> DivergenceStep:
    """The same backend's row step for distillation."""
    name = cast(ModuleType, backend).__name__
    check_distils(name.rpartition(".")[2])
    return import_module(f"{name}_divergence").divergence_


@cache
def check_liger(device: torch.device) -> None:
    if not find_spec("liger_kernel") or Version(metadata.version("liger-kernel")) < Version(_OLDEST_LIGER):
        raise ValueError(
            f"Liger's kernels need liger-kernel {_OLDEST_LIGER} or later. Run `pip install -U liger-kernel`, or train "
            "without Liger."
        )
    if device.type == "cpu" and not import_module("triton").knobs.runtime.interpret:
        raise ValueError("Liger's kernels need a GPU, but the tensors are on the CPU. Train without Liger.")
    check_triton(device, otherwise="train without Liger")
