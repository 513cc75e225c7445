"""One rank's attention on a long sequence, a group of heads at a time.

A GPU kernel's backward has a workspace of up to four hidden states, which would be a tiled layer's peak. Groups divide
that, at the price of holding the output twice. Several ranks exchange their heads in groups anyway.
"""

from dataclasses import replace

import torch
from torch import Tensor

from seqshard.parallel.layout import Layout
from seqshard.parallel.scoring import Scoring
from seqshard.parallel.shares import group_sizes
from seqshard.parallel.ulysses import ulysses_attention


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """As `ulysses_attention`, and contiguous."""
    (tokens, heads, _), key_heads = query.shape, key.shape[1]
    key_sizes = group_sizes(key_heads, tokens * heads)
    if len(key_sizes) == 1 or layout.mesh.sp_size > 1:
        return ulysses_attention(query, key, value, layout, scoring).contiguous()
    sizes = [size * heads // key_heads for size in key_sizes]
    sinks = [None] * len(sizes) if scoring.sinks is None else scoring.sinks.split(sizes)
    parts = zip(query.split(sizes, 1), key.split(key_sizes, 1), value.split(key_sizes, 1), sinks, strict=True)
    outputs = [
        ulysses_attention(queries, keys, values, layout, replace(scoring, sinks=own))
        for queries, keys, values, own in parts
    ]
    return torch.cat(outputs, 1)
