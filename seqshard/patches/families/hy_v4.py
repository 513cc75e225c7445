"""HY-V4, on text alone: GLM-5's attention with sinks and an output gate, and several residual streams."""

from typing import Any

from torch import Tensor

from seqshard.patches.families.base import register
from seqshard.patches.families.deepseek_v32 import GLM5
from seqshard.patches.layers.indexed import Arguments
from seqshard.patches.layers.latent import Queries, as_input_of


@register("hy_v4", "hy_v4_vl")
class HYV4(GLM5):
    token_wise = ("HYV4HyperConnection", "HYV4HyperHead", "HYV4VLHyperConnection", "HYV4VLHyperHead")
    index_rotates_last = True

    def queries(self, attention: Any, hidden: Tensor, arguments: Arguments) -> Queries:
        return super().queries(attention, hidden, arguments)._replace(output_gate=attention.gate_proj(hidden))

    def index_keys(self, indexer: Any, hidden: Tensor) -> Tensor:
        return indexer.k_norm(as_input_of(indexer.k_norm, indexer.wk(hidden))).to(hidden.dtype)

    def streams(self, config: Any) -> tuple[int, ...]:
        return (config.hc_mult, config.hidden_size)
