"""OLMo Hybrid: Gated DeltaNet with a projection for each input."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.layers.delta_net import DeltaNetFamily, Projections, separate_qkv, softplus_decay


@register("olmo_hybrid")
class OlmoHybrid(DeltaNetFamily):
    def project(self, layer: Any, hidden: Tensor) -> Projections:
        # A rate above 1 flips the state along the key: a negative eigenvalue.
        rate = layer.b_proj(hidden).sigmoid() * (2 if layer.allow_neg_eigval else 1)
        log_decay = softplus_decay(layer, layer.a_proj(hidden))
        return Projections(separate_qkv(layer, hidden), layer.g_proj(hidden), rate, log_decay)

    def output_modules(self, layer: Any) -> tuple[Any, Any]:
        return layer.o_norm, layer.o_proj
