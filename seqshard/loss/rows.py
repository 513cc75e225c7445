"""What a backend of the fused head supplies: the step over a chunk's rows of logits."""

import math
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

import torch
from packaging.version import Version
from torch import Tensor

from seqshard.notices import say_once
from seqshard.parallel.triton_check import check_triton

BACKEND_NAMES = ("auto", "torch", "triton", "liger")
_OLDEST_LIGER = "0.8.7"


@dataclass(frozen=True)
class LogitTransform:
    """Logits are scaled, then soft-capped, then divided by the temperature."""

    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")

    @property
    def slope(self) -> float:
        """The transform's derivative at 0, and everywhere if there is no cap."""
        return self.logit_scale / self.temperature

    @property
    def cap(self) -> float | None:
        """With a cap, the whole transform is `cap * tanh(slope * logits / cap)`."""
        return None if self.softcap is None else self.softcap / self.temperature


class RowStatistics(NamedTuple):
    """One entry for each row, in at least fp32."""

    log_probs: Tensor
    entropy: Tensor | None
    normaliser: Tensor | None
    """The log-sum-exp, in whatever form the backend's own gradient step reads it."""


class RowGradients(NamedTuple):
    """The loss's gradient with respect to each row's statistics."""

    log_probs: Tensor
    entropy: Tensor | None


class Backend(Protocol):
    """`logits` are [rows, vocabulary], contiguous and not yet transformed. Every row has a target."""

    def statistics(
        self, logits: Tensor, targets: Tensor, transform: LogitTransform, with_entropy: bool
    ) -> RowStatistics: ...

    def gradient_(
        self,
        logits: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        statistics: RowStatistics,
        upstream: RowGradients,
    ) -> None:
        """Overwrite `logits` with the loss's gradient with respect to them."""


def check_backend_name(name: str) -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"There is no loss backend {name!r}. Choose one of {', '.join(BACKEND_NAMES)}.")


def select_backend(name: str, device: torch.device) -> Backend:
    """`auto` takes Triton on a GPU that has it."""
    check_backend_name(name)
    if name == "liger":
        check_liger(device)
        return cast(Backend, import_module("seqshard.loss.liger_rows"))
    if name == "auto" and device.type == "cuda" and not find_spec("triton"):
        name = "torch"
        say_once(
            "The loss runs in plain torch, which reads each chunk's logits several times, as Triton is not "
            "installed. Install the version of triton that this torch asks for."
        )
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return cast(Backend, import_module("seqshard.loss.torch_rows"))
    if not find_spec("triton"):
        raise ValueError("The triton loss backend needs Triton. Install it, or choose the torch backend.")
    backend = import_module("seqshard.loss.triton_rows")
    if device.type == "cpu" and not backend.INTERPRETED:
        raise ValueError(
            "The triton loss backend needs a GPU, but the tensors are on the CPU. Choose the torch backend, "
            "or set TRITON_INTERPRET=1 before Python starts to run the kernels slowly for a test."
        )
    check_triton(device, otherwise="choose the torch loss backend, which is slower")
    return cast(Backend, backend)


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
