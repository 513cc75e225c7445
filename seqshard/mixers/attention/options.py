"""An attention layer's options: what it does to its scores, and which kernel and exchange its user asks for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:  # a recipe is checked before torch is imported
    from torch import Tensor

KernelName = Literal[
    "auto", "flash_attn_3", "flash_attn_4", "cudnn", "flash", "flash_attn_2", "efficient", "cpu", "blockwise"
]
ExchangeName = Literal["auto", "all_to_all"]
BlockAttention = Literal["in window", "whole"] | None


@dataclass(frozen=True, eq=False)
class Scoring:
    scale: float
    window: int | None = None
    """How many tokens a query sees, itself included."""
    softcap: float | None = None
    sinks: "Tensor | None" = None
    """[heads]: one more score in each softmax, which has no value."""
    dropout: float = 0.0
    causal: bool = True
    """If not, a query sees all of its document, as in an encoder. There is then no window."""
    kernel: str = "auto"
    exchange: str = "auto"
    has_holes: bool = False
    """Whether `hide_holes` has marked some keys, in a channel that a soft cap must not weaken."""
    blocks: BlockAttention = None
    """Whether a query also sees the later tokens of its block. With "whole", so it does those before its window."""


def check_kernel_name(name: str) -> None:
    if name not in get_args(KernelName):
        raise ValueError(f"There is no attention kernel {name!r}. Choose one of {', '.join(get_args(KernelName))}.")


def check_exchange_name(name: str) -> None:
    if name not in get_args(ExchangeName):
        raise ValueError(f"There is no exchange {name!r}. Choose one of {', '.join(get_args(ExchangeName))}.")
