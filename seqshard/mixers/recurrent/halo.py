"""The halo exchange: what a convolution, window or recurrence needs of a document that spans several shards."""

from bisect import bisect_right
from copy import copy
from itertools import pairwise

import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import Movable
from seqshard.parallel.layout import Layout, Spans, overlap


class Halo(Movable):
    """This rank's neighbours in its first and last documents, worked out once for a forward.

    A piece is the part of a document that one rank holds. The halo is the `reach` tokens before the shard, as far as
    they are in the same document.
    """

    def __init__(self, layout: Layout, reach: int) -> None:
        self.mesh, self.reach = layout.mesh, reach
        self.holes = layout.local_holes
        rank, device = self.mesh.sp_rank, layout.device
        offsets, edges = layout.spans.host_offsets.tolist(), layout.counts.edges
        start, stop = edges[rank], edges[rank + 1]
        first, last = bisect_right(offsets, start) - 1, bisect_right(offsets, stop - 1) - 1

        lengths = [end - begin for begin, end in pairwise([start, *offsets[first + 1 : last + 1], stop])]
        self.pieces = Spans.of(lengths, device)
        self.ranks_before = rank - (bisect_right(edges, offsets[first]) - 1)
        """The earlier ranks that hold a piece of this rank's first document."""
        self.ranks_after = bisect_right(edges, offsets[last + 1] - 1) - 1 - rank
        """The later ranks that hold a piece of its last."""

        # With short shards, one rank's halo comes from several others.
        halos = [range(max(edge - reach, offsets[bisect_right(offsets, edge) - 1]), edge) for edge in edges[:-1]]
        self._sent_rows = [overlap(halo, range(start, stop)) for halo in halos]
        self._received_counts = [len(overlap(halos[rank], range(*shard))) for shard in pairwise(edges)]
        self.pieces_with_halo = Spans.of([lengths[0] + sum(self._received_counts), *lengths[1:]], device)

    @property
    def device(self) -> torch.device:
        return self.pieces.offsets.device

    def _copy_to(self, device: torch.device) -> "Halo":
        moved = copy(self)
        moved.pieces, moved.pieces_with_halo = self.pieces.to(device), self.pieces_with_halo.to(device)
        moved.holes = None if self.holes is None else self.holes.to(device)
        del moved._copies
        return moved

    def exchange(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> [this rank's halo, ...], which has at most `reach` rows and may have none."""
        if self.mesh.sp_size == 1:
            return local[:0]
        # Rows are only ever sent from a shard's end. One slice of it keeps backward to one pass over `local`.
        tail = local[max(len(local) - self.reach, 0) :]
        skipped = len(local) - len(tail)
        rows = [tail[span.start - skipped : span.stop - skipped] if span else tail[:0] for span in self._sent_rows]
        return all_to_all(torch.cat(rows), [len(part) for part in rows], self._received_counts, self.mesh)

    def send_along_documents(self, message: Tensor, *, backward: bool) -> Tensor:
        """Send `message` to all later ranks of the last document, and stack those from the first one's earlier ranks.

        With `backward`, the other way. Either way the farthest rank's message comes first.
        """
        rank, ranks = self.mesh.sp_rank, range(self.mesh.sp_size)
        earlier = [int(rank - self.ranks_before <= other < rank) for other in ranks]
        later = [int(rank < other <= rank + self.ranks_after) for other in ranks]
        sent, received = (earlier, later) if backward else (later, earlier)
        messages = all_to_all(message.expand(sum(sent), *message.shape), sent, received, self.mesh)
        return messages.flip(0) if backward else messages
