"""What the tests of the exchanges share."""

from itertools import accumulate

import torch

from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout


def layout_of(lengths, mesh):
    offsets = torch.tensor([0, *accumulate(lengths)])
    return Layout.cut(find_documents((1, sum(lengths)), cu_seq_lens_q=offsets), mesh, mesh.device)
