"""A batch's documents as a prefix tree, in which the tokens that they share stand once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from seqshard.prefixes import LEAST_SAVING, alike_groups, depth_first

NO_PARENT = -1


@dataclass(frozen=True, eq=False)
class PrefixTree:
    """The distinct tokens, which are the ones computed, in depth-first order. Held on the host.

    They come in branches. A token follows the one before it in its branch, and a branch's first token follows its
    parent, which lies in an earlier branch. A branch ends with a leaf, and all that descends from a token comes
    directly after it. With `P` for a prompt, and `a`, `b` and `c` for responses of which the last two begin alike:

        tokens    P P P P a a | b b b | c c
        lengths   6             3       2
        parents   none          3       6
    """

    lengths: list[int]
    """Of the branches."""
    parents: list[int]
    """For each branch, the distinct token before its first, or `NO_PARENT`."""
    sources: Tensor
    """[distinct tokens]: a real token of the batch that each one is."""
    nodes: Tensor
    """[real tokens]: which distinct token each one is."""
    shared: list[int]
    """The length of each prefix that a document takes from another, and so does not compute."""

    @property
    def saved(self) -> int:
        return len(self.nodes) - len(self.sources)


def find_prefix_tree(lengths: list[int], ids: Tensor, marks: Sequence[Tensor] = ()) -> PrefixTree | None:
    """Of documents with these `lengths`, or None if they share too little for it to pay.

    Tokens are equal if their `ids` and all their `marks` are. Each is [real tokens], or [real tokens, several].
    """
    edges = [0, *accumulate(lengths)]
    if len(lengths) < 2 or len(alike_groups(_split(ids.numpy(), edges))) == len(lengths):
        return None
    walk = depth_first(_split(_side_by_side([ids, *marks]), edges))
    shared = [count for _, count in walk if count]
    if sum(shared) < LEAST_SAVING * edges[-1]:
        return None

    nodes, sources = np.empty(edges[-1], np.int64), np.empty(edges[-1] - sum(shared), np.int64)
    sizes: list[int] = []
    parents: list[int] = []
    found = before = 0
    for document, depth in walk:
        start, stop = edges[document], edges[document + 1]
        nodes[start : start + depth], before = nodes[before : before + depth], start
        if not (new := stop - start - depth):
            continue
        nodes[start + depth : stop] = np.arange(found, found + new)
        sources[found : found + new] = np.arange(start + depth, stop)
        parent = int(nodes[start + depth - 1]) if depth else NO_PARENT
        if depth and parent == found - 1:  # the document before is this one's beginning
            sizes[-1] += new
        else:
            sizes.append(new)
            parents.append(parent)
        found += new
    return PrefixTree(sizes, parents, torch.from_numpy(sources), torch.from_numpy(nodes), shared)


def _split(values: np.ndarray, edges: list[int]) -> list[np.ndarray]:
    return [values[start:stop] for start, stop in pairwise(edges)]


def _side_by_side(marks: list[Tensor]) -> np.ndarray:
    """[real tokens, marks], in 32 bits unless a value needs more."""
    columns = [column for mark in marks for column in mark.numpy().reshape(len(mark), -1).T]
    is_narrow = all(column.max() < 2**31 for column in columns)
    return np.stack(columns, 1, dtype=np.int32 if is_narrow else np.int64, casting="unsafe")
