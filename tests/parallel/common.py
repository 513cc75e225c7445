"""What the tests of the exchanges share."""

from itertools import accumulate

import torch

from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.prefix_tree import find_prefix_tree


def layout_of(lengths, mesh, freedom="none"):
    offsets = torch.tensor([0, *accumulate(lengths)])
    return Layout.cut(find_documents((1, sum(lengths)), cu_seq_lens_q=offsets), mesh, mesh.device, None, freedom)


def tree_layout_of(documents, mesh, freedom="none"):
    """`layout.tree.nodes` then takes values of the distinct tokens to those of the documents, end to end."""
    lengths = [len(document) for document in documents]
    tree = find_prefix_tree(lengths, torch.cat([document.ids for document in documents]))
    assert tree is not None
    return Layout.cut(layout_of(lengths, mesh).documents, mesh, mesh.device, tree, freedom)


def tokens_of(ranges):
    return [token for one in ranges for token in one]
