"""ZAYA: attention with convolved queries and keys, and routers that pass a state from layer to layer."""

from collections.abc import Callable
from typing import Any

from torch import nn

from seqshard.mixers.recurrent.windows import Windows
from seqshard.patches.families.base import RouterSizes, register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.layers.cca import attention_forward, projection_forward


@register("zaya")
class Zaya(UnbalancedMoE):
    token_wise = ("ZayaResidualScaling",)
    mixers = (Windows,)
    routing_biases = ("balancing_biases",)

    def router_sizes(self, config: Any) -> RouterSizes:
        return super().router_sizes(config)._replace(empty=1)

    def routing(self, layer: Any, result: Any) -> Any:
        """A token that skips the experts comes as one for the first, with a weight of 0."""
        logits, weights, chosen, _ = result
        return logits, weights, chosen.masked_fill((chosen == 0) & (weights == 0), logits.shape[1] - 1)

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        return projection_forward if type(module).__name__.endswith("ZayaCCAProjection") else None

    def module_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        return attention_forward if type(module).__name__.endswith("ZayaAttention") else None

    def split_obstacle(self, config: Any) -> str | None:
        return "Each of its routers reads the state of the one before"
