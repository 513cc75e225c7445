"""Compressed convolutional attention (CCA): queries and keys are convolved, and half of the values are one token late.

Its projection takes no keyword arguments, so the batch's layout reaches it in place of a padding mask.
"""

from typing import Any

import torch
from torch import Tensor

from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.mixers.recurrent.windows import Windows
from seqshard.patches.state import stock_mixer_forward


def attention_forward(attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    if MIXING_ARGUMENT in kwargs:
        kwargs["attention_mask"] = {"conv": kwargs[MIXING_ARGUMENT]}
    return type(attention).forward(attention, *args, **kwargs)


def projection_forward(layer: Any, /, hidden: Tensor, cache: Any, mixing: Any = None) -> tuple[Tensor, ...]:
    """[1, local tokens, hidden] -> the queries, keys and values, each [1, local tokens, heads, dim]."""
    if not isinstance(mixing, Mixing):
        return stock_mixer_forward(layer, hidden, cache, mixing)
    query, key = layer.q_proj(hidden), layer.k_proj(hidden)
    windows = mixing.mix(Windows(layer.conv_kernel_size + 1), torch.cat([query, key], 2).squeeze(0))
    convolved = layer.conv_qk_grouped(layer.conv_qk_depthwise(windows)).permute(2, 0, 1)
    parts = (query, key, *convolved.tensor_split([query.shape[2]], 2))
    by_kv_head = (layer.num_key_value_heads, -1, layer.head_dim)
    query, key, mixed_query, mixed_key = (part.unflatten(2, by_kv_head) for part in parts)
    shared = (query + key) / 2

    first = layer.v_proj_delayed(hidden.new_zeros(1, 1, hidden.shape[2]))  # before a document's start
    delayed = mixing.mix(Windows(2), (layer.v_proj_delayed(hidden) - first).squeeze(0))[None, :, :, 0] + first
    value = torch.cat([layer.v_proj_current(hidden), delayed], 2).unflatten(2, (-1, layer.head_dim))
    return (mixed_query + shared).flatten(2, 3), mixed_key.squeeze(3) + shared.mean(3), value
