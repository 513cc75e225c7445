"""Inputs of the sparse kernels, and dense references that share no code with them."""

from typing import NamedTuple

import numpy as np
import torch

from seqshard.mixers.sparse.seen import Seen


class Heads(NamedTuple):
    count: int
    groups: int
    key_dim: int
    width: int
    values: slice
    size: int = 1
    """Of a block."""
    window: int = 0
    has_sinks: bool = False
    budget: int | None = None


class Indexer(NamedTuple):
    heads: int
    dim: int
    budget: int
    members: int = 1
    rectified: bool = True


ATTENTIONS = {
    "deepseek_v4": Heads(64, 1, 512, 512, slice(0, 512), window=128, has_sinks=True, budget=512),
    "deepseek_v4_all_blocks": Heads(128, 1, 512, 512, slice(0, 512), window=128, has_sinks=True),
    "deepseek_v32": Heads(128, 1, 576, 576, slice(0, 512), budget=2048),
    "glm5": Heads(64, 1, 576, 576, slice(0, 512), budget=2048),
    "mla_without_rotary": Heads(64, 1, 512, 512, slice(0, 512), budget=2048),
    "qwen4": Heads(16, 2, 256, 512, slice(256, 512), size=4, window=3, budget=512),
    "minimax_m3": Heads(64, 4, 128, 256, slice(128, 256), size=128, window=127, budget=16),
}
INDEXERS = {
    "deepseek_v4": Indexer(64, 128, 512),
    "deepseek_v32": Indexer(64, 128, 2048),
    "glm5": Indexer(32, 128, 2048),
    "qwen4": Indexer(16, 256, 512),
    "minimax_m3": Indexer(4, 128, 16, members=128, rectified=False),
}


def seen_of(starts, stops, places=None, ends=None, device="cpu"):
    parts = [
        None if part is None else torch.tensor(part, dtype=torch.int32, device=device)
        for part in (starts, stops, places, ends)
    ]
    return Seen(*parts, np.array(starts, dtype=np.int32), np.array(stops, dtype=np.int32))


def paths_in(nodes):
    """For each token in depth-first order, the tokens from its document's start to itself.

    A node is (length, index of its parent or None). Packed documents are nodes without parents.
    """
    paths, tips = [], []
    for length, parent in nodes:
        path = [] if parent is None else tips[parent]
        for _ in range(length):
            paths.append(path := [*path, len(paths)])
        tips.append(path)
    return paths


def sight_of(nodes, queries, window, rate, device):
    """For tokens and then for blocks of `rate` tokens: (`Seen`, the [queries, keys] mask that it stands for)."""
    paths = paths_in(nodes)
    last_descendants = {token: at for at, path in enumerate(paths) for token in path}
    closers = [token for token, path in enumerate(paths) if len(path) % rate == 0]
    is_tree = any(parent is not None for _, parent in nodes)

    def of(keys, reach):
        seen = [set(reach(paths[query])) for query in queries]
        mask = torch.tensor([[key in own for key in keys] for own in seen], dtype=torch.bool).view(len(seen), len(keys))
        indices = [row.nonzero().flatten().tolist() or [0, -1] for row in mask]
        tree = (list(queries), [last_descendants[key] + 1 for key in keys]) if is_tree else ()
        bounds = [own[0] for own in indices], [own[-1] + 1 for own in indices]
        return seen_of(*bounds, *tree, device=device), mask.to(device)

    return of(range(len(paths) if window else 0), lambda path: path[-window:]), of(closers, lambda path: path)


def dense_scores(queries, weights, keys, mask, rectified):
    """[queries, blocks] in fp64, and -inf where one is not seen."""
    products = torch.einsum("qhd,bmd->qbmh", queries.double(), keys.double())
    sums = ((products.relu() if rectified else products) * weights.double()[:, None, None]).sum(3)
    return sums.amax(2).masked_fill(~mask, -torch.inf)


def best_of(scores, budget):
    """As lists, in the order of the blocks and then -1s."""
    rows = []
    for row in scores.tolist():
        ranked = sorted((block for block, score in enumerate(row) if score > -np.inf), key=lambda block: -row[block])
        rows.append(sorted(ranked[:budget]) + [-1] * (budget - len(ranked)))
    return rows


def dense_attention(query, tokens, blocks, sinks, token_mask, block_mask, scale, values):
    """The output and the log-sum-exp."""
    rows = torch.cat([tokens, blocks.flatten(0, 1)]).repeat_interleave(query.shape[1] // tokens.shape[1], 1)
    mask = torch.cat([token_mask, block_mask.repeat_interleave(blocks.shape[1], 1)], 1)
    scores = scale * torch.einsum("qhd,khd->qhk", query, rows[..., : query.shape[2]])
    sink = query.new_full(query.shape[1:2], -torch.inf) if sinks is None else sinks.to(query.dtype)
    scores = torch.cat([scores.masked_fill(~mask[:, None], -torch.inf), sink.expand(len(query), -1)[..., None]], 2)
    weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(2)[..., :-1] * mask[:, None]
    return torch.einsum("qhk,khd->qhd", weights, rows[..., values]), scores.logsumexp(2)
