"""DeepSeek-V4: compressed attention, several residual streams, and experts chosen by token id."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from transformers.models import deepseek_v4

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.parallel.blocks import BlockPlan
from seqshard.parallel.layout import Layout
from seqshard.patches.compressed_attention import PLAN_ARGUMENT, attention_forward, compressor_forward
from seqshard.patches.family import Family, register
from seqshard.patches.flops import attended_pairs


@register("deepseek_v4")
class DeepSeekV4(Family):
    # The stock balance loss leaves the hash routers out.
    router = "TopKRouter"
    # Our forward of the indexer reads the scorer's projection, and never calls the scorer.
    token_wise = ("DeepseekV4HashRouter", "DeepseekV4HyperConnection", "DeepseekV4HyperHead", "DeepseekV4IndexerScorer")

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        name = type(module).__name__
        if name.endswith("DeepseekV4Attention"):
            _check_grouped_projection(module)
            return attention_forward
        return compressor_forward if "DeepseekV4" in name and name.endswith(("Compressor", "Indexer")) else None

    def mixer_flops(self, module: Any, lengths: np.ndarray) -> float:
        if self.takes_no_gradient(module):  # an indexer scores every block so far
            return 2 * module.num_heads * module.head_dim * attended_pairs(lengths, block=module.compress_rate)
        if not type(module).__name__.endswith("DeepseekV4Attention"):
            return 0
        pairs = attended_pairs(lengths, module.sliding_window)
        if (compressor := module.compressor) is not None:
            indexer = getattr(compressor, "indexer", None)
            pairs += attended_pairs(lengths, indexer and indexer.index_topk, compressor.compress_rate)
        return 4 * module.config.num_attention_heads * module.head_dim * pairs

    def mixer_arguments(self, config: Any, layout: Layout) -> dict[str, Any]:
        # Before it had this mask, transformers told by the position ids which blocks are past.
        by_position = not hasattr(deepseek_v4.modeling_deepseek_v4, "create_compression_mask")
        # The decoder takes a dict of masks as ready-made.
        return {
            PLAN_ARGUMENT: BlockPlan(layout, by_position=by_position),
            "attention_mask": {"sliding_attention": None},
        }

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        if "inputs_embeds" in arguments and "hash_moe" in config.mlp_layer_types:
            raise BatchError(
                "This DeepSeek-V4 chooses the experts of its hash_moe layers by token id, which inputs_embeds does "
                "not have. Pass input_ids."
            )

    def takes_no_gradient(self, module: nn.Module) -> bool:
        """The indexer only chooses blocks."""
        return type(module).__name__.endswith("DeepseekV4Indexer")

    def streams(self, config: Any) -> tuple[int, ...]:
        return (config.hc_mult, config.hidden_size)


def _check_grouped_projection(attention: Any) -> None:
    """PEFT takes it for the `nn.Linear` that it derives from, and the shapes then clash in the middle of a forward."""
    layer = attention.o_a_proj
    # A wrapper of the weight itself has a `parameter_name`.
    if hasattr(layer, "lora_A") and not hasattr(layer, "parameter_name") and attention.config.o_groups > 1:
        raise UnsupportedModelError(
            "self_attn.o_a_proj has a LoRA adapter for a plain linear layer, but it projects each group of heads "
            'apart. Leave it out of target_modules, as exclude_modules=["o_a_proj"] does for "all-linear", or adapt '
            'it with target_parameters=["o_a_proj.weight"].'
        )
