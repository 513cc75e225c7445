"""One rank's attention on a long sequence, a group of heads at a time.

A GPU kernel's backward has a workspace of up to four hidden states, which would be a tiled layer's peak. Groups divide
that, at the price of holding the output twice. Several ranks exchange their heads in groups anyway.
"""

from dataclasses import replace

import torch
from torch import Tensor

from seqshard.parallel.layout import Layout, even_split
from seqshard.parallel.scoring import Scoring
from seqshard.parallel.shares import GROUP_QUERIES
from seqshard.parallel.ulysses import ulysses_attention

_MOST_GROUPS = 4


def attend_in_groups(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """As `ulysses_attention`."""
    (tokens, heads, _), key_heads = query.shape, key.shape[1]
    groups = min(tokens * heads // GROUP_QUERIES, key_heads, _MOST_GROUPS)
    if groups < 2 or layout.mesh.sp_size > 1:
        return ulysses_attention(query, key, value, layout, scoring)
    key_sizes = even_split(key_heads, groups)
    sizes = [size * heads // key_heads for size in key_sizes]
    sinks = [None] * groups if scoring.sinks is None else scoring.sinks.split(sizes)
    parts = zip(query.split(sizes, 1), key.split(key_sizes, 1), value.split(key_sizes, 1), sinks, strict=True)
    outputs = [
        ulysses_attention(queries, keys, values, layout, replace(scoring, sinks=own))
        for queries, keys, values, own in parts
    ]
    return torch.cat(outputs, 1)
