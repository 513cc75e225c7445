"""Where a rollout steps into a parallelized model: its outermost call, and its token mixers."""

from typing import Protocol

from torch import Tensor

from seqshard.parallel.blocks import BlockPlan
from seqshard.parallel.compression import Compression
from seqshard.parallel.crossings import Crossings
from seqshard.parallel.scoring import Scoring

MEMORY_ARGUMENT = "seqshard_memory"
WORK_ARGUMENT = "seqshard_work"
"""A function to run in place of the model's forward, and so within its wrappers' hooks and autocast."""


class Memory(Protocol):
    """Mixes tokens in the training kernels' place, and keeps state. Layers call it in their order.

    It must not be a dataclass, which FSDP2 would copy on the way into each layer.
    """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """As `ulysses_attention`."""

    def convolve(self, states: Tensor, weight: Tensor, crossings: Crossings) -> Tensor:
        """As `silu_convolution`. The same layer's `delta_rule` comes next."""

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, crossings: Crossings
    ) -> Tensor:
        """As `gated_delta_rule`."""

    def attend_compressed(
        self, query: Tensor, key: Tensor, compression: Compression | None, plan: BlockPlan, scoring: Scoring
    ) -> Tensor:
        """As `compressed_attention`, for its output alone."""
