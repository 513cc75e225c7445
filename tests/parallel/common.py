"""What the tests of the exchanges share."""

from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout, Spans


def layout_of(lengths, mesh):
    offsets = Spans.of(lengths, mesh.device).offsets
    return Layout.cut(find_documents((1, sum(lengths)), cu_seq_lens_q=offsets), mesh, mesh.device)
