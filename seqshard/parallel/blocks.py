"""Blocks: runs of tokens that attend to each other both ways, as an image's do in Gemma 3."""

from bisect import bisect_right

import numpy as np
from torch import Tensor

from seqshard.parallel.branches import Branches
from seqshard.parallel.prefix_tree import PrefixTree
from seqshard.parallel.ranges import Ranges, common, rows_of

Blocks = tuple[range, ...]
"""Ascending, and with no token in common. Unlike `Ranges`, two may touch."""


def block_at(blocks: Blocks, token: int) -> range:
    """A token outside all blocks is one by itself."""
    at = bisect_right(blocks, token, key=lambda block: block.start) - 1
    return blocks[at] if at >= 0 and token in blocks[at] else range(token, token + 1)


def place_blocks(given: Tensor, tree: PrefixTree | None, paths: Branches, roots: list[int] | None) -> Blocks:
    """`Documents.blocks`, among the tokens of `paths` once its `roots` are in that order."""
    if not len(given):
        return ()
    pairs = given.numpy() - (0, 1)
    pairs = pairs[pairs[:, 1] > pairs[:, 0]]  # a token attends to itself anyway
    nodes = pairs if tree is None else tree.nodes.numpy()[pairs]
    firsts, lasts = np.unique(nodes, axis=0).T
    cuts = np.union1d(paths.edges, np.add(paths.parents, 1))
    is_cut = cuts.searchsorted(firsts, "right") != cuts.searchsorted(lasts, "right")
    if is_cut.any() or (np.diff(nodes) != np.diff(pairs)).any() or (firsts[1:] <= lasts[:-1]).any():
        raise ValueError("Blocks must not overlap, and no document may start or fork within one.")
    shifts = np.zeros_like(firsts)
    if roots is not None:
        edges = np.array(paths.root_edges)
        lengths, moves = np.diff(edges)[roots], np.empty(len(roots), np.int64)
        moves[roots] = lengths.cumsum() - lengths - edges[roots]
        shifts = moves[edges.searchsorted(firsts, "right") - 1]
    return tuple(map(range, np.sort(firsts + shifts).tolist(), np.sort(lasts + shifts + 1).tolist()))


def blocks_among(blocks: Blocks, keys: Ranges, first_query: int) -> Blocks:
    """Those with a query, as rows of a tensor of these `keys`, whose last rows are the queries.

    The last query's block keeps its end, which may lie beyond them.
    """
    rows = [block for block in rows_of(common(blocks, keys), keys) if block.stop > first_query]
    if later := block_at(blocks, keys[-1][-1]).stop - keys[-1].stop:
        rows[-1] = range(rows[-1].start, rows[-1].stop + later)
    return tuple(rows)
