"""Attention whose keys an indexer chooses.

The stock layers score every query against every key and build a mask of that size, so they get a forward of our own.
"""

from collections.abc import Callable
from functools import cache
from inspect import unwrap
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import masking_utils

from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.mixers.sparse.mixer import IndexedAttention
from seqshard.patches.families.base import Family, Mixers, attended_pairs
from seqshard.patches.state import patch_of, stock_mixer_forward

Arguments = dict[str, Any]

BY_POSITION = not hasattr(masking_utils, "create_compression_mask")
"""Before it had this mask, which only counts tokens, transformers told an indexer by position ids what is past."""
# transformers 5.17 has the second name for the first.
_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention", "full_attention", "sliding_attention")


class IndexedFamily(Family):
    """Its attention modules without an indexer go through the attention interface, as any other model's do."""

    mixers: Mixers = (IndexedAttention,)

    def attend(self, attention: Any, hidden: Tensor, mixing: Mixing, arguments: Arguments) -> tuple[Any, ...]:
        """[1, local tokens, hidden] -> what the stock module returns. `arguments` are those of its call, by name."""
        raise NotImplementedError

    def sparsity(self, module: Any) -> tuple[IndexedAttention, int]:
        """Of an attention module or its indexer: the mixer, and how many blocks a query chooses."""
        raise NotImplementedError

    def pair_width(self, module: Any) -> int:
        """Of an attention module or its indexer: the multiplications for each pair of a query and a key."""
        raise NotImplementedError

    def is_indexer(self, module: nn.Module) -> bool:
        return type(module).__name__.endswith("Indexer")

    def is_indexed(self, module: nn.Module) -> bool:
        """Whether it is an attention module with an indexer, or one that takes an earlier layer's choice."""
        is_attention = type(module).__name__.endswith("Attention")
        return is_attention and (getattr(module, "indexer", None) is not None or getattr(module, "skip_topk", False))

    def mixer_forward(self, module: nn.Module) -> Callable[..., Any] | None:
        if self.is_indexed(module):
            return indexed_forward
        return staged_forward if self.is_indexer(module) else super().mixer_forward(module)

    def is_recurrent(self, module: nn.Module) -> bool:
        return not self.is_indexer(module) and not self.is_indexed(module) and super().is_recurrent(module)

    def mixer_flops(self, module: nn.Module, lengths: np.ndarray) -> float:
        if not self.is_indexer(module) and not self.is_indexed(module):
            return super().mixer_flops(module, lengths)
        mixer, budget = self.sparsity(module)
        if self.is_indexer(module):
            return 2 * self.pair_width(module) * attended_pairs(lengths, block=mixer.rate)
        pairs = mixer.rate * attended_pairs(lengths, budget + mixer.local_blocks, mixer.rate)
        if mixer.local_blocks:  # an unfinished block takes the place of a finished one, once all places are taken
            past = np.maximum(lengths - mixer.rate * (budget + mixer.local_blocks), 0)
            pairs -= mixer.rate * float((past - past // mixer.rate).sum())
        if mixer.has_tail or mixer.local_blocks:
            pairs += attended_pairs(lengths) - mixer.rate * attended_pairs(lengths, block=mixer.rate)
        return 2 * self.pair_width(module) * pairs

    def takes_no_gradient(self, module: nn.Module) -> bool:
        """An indexer only chooses keys."""
        return self.is_indexer(module) or super().takes_no_gradient(module)

    def decoder_arguments(self) -> dict[str, Any]:
        """The decoder takes a dict of masks as ready-made."""
        arguments = super().decoder_arguments()
        masks = dict.fromkeys((*_LAYER_TYPES, "linear_attention")) | arguments.get("attention_mask", {})
        return arguments | {"attention_mask": masks}


def indexed_forward(attention: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is None:
        return stock_mixer_forward(attention, hidden_states, *args, **kwargs)
    family = patch_of(attention).family
    assert isinstance(family, IndexedFamily)
    if args:
        kwargs["position_embeddings"] = args[0]
    return family.attend(attention, hidden_states, mixing, kwargs)


def staged_forward(
    module: nn.Module, /, *args: Any, seqshard_stage: Callable[..., Any] | None = None, **kwargs: Any
) -> Any:
    """`seqshard_stage(module, *args)`, as a call of the module, because sharded weights are gathered only during one.

    An indexer has a stage before the exchange, which projects tokens, and may have one after it, which pools blocks.
    """
    if seqshard_stage is None:
        return stock_mixer_forward(module, *args, **kwargs)
    return seqshard_stage(module, *args)


def rotate(module: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Each is [1, local tokens, heads, dim]."""
    return _rotation_of(type(module).forward)(query, key, cos, sin, unsqueeze_dim=2)


@cache
def _rotation_of(forward: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    """The function that the stock forward calls. Whether it interleaves differs by model, module and release."""
    forward = unwrap(forward)
    (name,) = (name for name in forward.__code__.co_names if name.startswith("apply_rotary_pos_emb"))
    return forward.__globals__[name]
