"""GLM-5 Next: KDA layers, an indexer of pooled blocks, and several residual streams."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.sparse.mixer import IndexedAttention
from seqshard.patches.families.base import register
from seqshard.patches.families.glm4v import GLMTokens
from seqshard.patches.families.moe import MoE
from seqshard.patches.layers.delta_net import KDAFamily
from seqshard.patches.layers.latent import LatentFamily
from seqshard.patches.vision.grid import PatchEncoder


@register("glm5_next")
class GLM5Next(LatentFamily, KDAFamily, GLMTokens, MoE):
    encoder_classes = (PatchEncoder,)
    token_wise = (*KDAFamily.token_wise, "Glm5NextTextHyperConnection", "Glm5NextTextHyperHead")
    passes_choice = True
    splits_at_jumps = False

    def objection(self, config: Any) -> str | None:
        if config.index_kpool > 1 and not config.index_kpool_always_select_tail:
            return "Without index_kpool_always_select_tail, a document's first tokens attend to no key. Turn it on."
        return super().objection(config)

    def sparsity(self, module: Any) -> tuple[IndexedAttention, int]:
        rate = module.config.index_kpool
        return IndexedAttention(rate=rate, has_tail=rate > 1), module.config.index_topk // rate

    def index_keys(self, indexer: Any, hidden: Tensor) -> Tensor:
        return torch.cat([super().index_keys(indexer, hidden), F.linear(hidden, indexer.index_kpool_compress_gate)], 2)

    def pool(self, indexer: Any) -> Callable[[Tensor], Tensor]:
        return partial(indexer, seqshard_stage=_pool)

    def may_start_stage(self, config: Any, layer: int) -> bool:
        return config.layer_types[layer] == "linear_attention" or super().may_start_stage(config, layer)

    def streams(self, config: Any) -> tuple[int, ...]:
        return (config.hc_mult, config.hidden_size)


def _pool(indexer: Any, members: Tensor) -> Tensor:
    keys, gates = members.chunk(2, 2)
    shares = (gates.float() + indexer.index_kpool_compress_ape.float()).softmax(1)
    return (shares.to(keys.dtype) * keys).sum(1)
