"""MiniMax-M3."""

from typing import Any

from seqshard.patches.families.base import VisionFamily, register
from seqshard.patches.families.moe import MoE
from seqshard.patches.layers.block_sparse import BlockSparseFamily
from seqshard.patches.layers.indexed import BY_POSITION
from seqshard.patches.vision.grid import PatchEncoder


@register("minimax_m3_vl_text")
class MiniMaxM3(BlockSparseFamily, MoE):
    def objection(self, config: Any) -> str | None:
        if set(config.layer_types) == {"full_attention"}:
            return None
        if BY_POSITION:
            return "This transformers cuts MiniMax-M3's blocks by position ids, and not by tokens. Upgrade it."
        if config.index_n_heads != config.num_key_value_heads:
            return "MiniMax-M3's indexer chooses for each KV head. Set index_n_heads to num_key_value_heads."
        if not 0 < config.index_local_blocks < config.index_topk_blocks:
            return (
                "seqshard scores only finished blocks, and always attends to a query's own. Set index_local_blocks to "
                "at least 1, and to less than index_topk_blocks."
            )
        return None


class _MiniMaxEncoder(PatchEncoder):
    keeps_frames_apart = False  # its rotary positions count them


@register("minimax_m3_vl")
class MiniMaxM3VL(VisionFamily, MiniMaxM3):
    encoder_classes = (_MiniMaxEncoder,)
