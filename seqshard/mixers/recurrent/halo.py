"""The documents that cross this shard's edges, and the two exchanges that a recurrent layer needs for them."""

from bisect import bisect_right
from copy import copy
from itertools import pairwise

import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import Movable
from seqshard.parallel.layout import Layout, Spans, overlap


class Halo(Movable):
    """Made once for a forward. A piece is the part of a document that one rank holds.

    `reach` is how many earlier tokens a convolution reads.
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

        # A rank's lead is what the convolution reads before its shard. Short shards make it span several ranks.
        leads = [range(max(edge - reach, offsets[bisect_right(offsets, edge) - 1]), edge) for edge in edges[:-1]]
        self._lead_rows = [overlap(lead, range(start, stop)) for lead in leads]
        self._lead_counts = [len(overlap(leads[rank], range(*shard))) for shard in pairwise(edges)]
        self.pieces_with_lead = Spans.of([lengths[0] + sum(self._lead_counts), *lengths[1:]], device)

    @property
    def device(self) -> torch.device:
        return self.pieces.offsets.device

    def _copy_to(self, device: torch.device) -> "Halo":
        moved = copy(self)
        moved.pieces, moved.pieces_with_lead = self.pieces.to(device), self.pieces_with_lead.to(device)
        moved.holes = None if self.holes is None else self.holes.to(device)
        del moved._copies
        return moved

    def lead(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> the first document's last `reach` rows before this shard, or as many as it has."""
        if self.mesh.sp_size == 1:
            return local[:0]
        # Rows are only ever sent from a shard's end. One slice of it keeps backward to one pass over `local`.
        tail = local[max(len(local) - self.reach, 0) :]
        skipped = len(local) - len(tail)
        rows = [tail[span.start - skipped : span.stop - skipped] if span else tail[:0] for span in self._lead_rows]
        return all_to_all(torch.cat(rows), [len(part) for part in rows], self._lead_counts, self.mesh)

    def relay(self, message: Tensor, *, backward: bool) -> Tensor:
        """Send `message` to all later ranks of the last document, and stack those from the first one's earlier ranks.

        With `backward`, the other way. Either way the farthest rank's message comes first.
        """
        rank, ranks = self.mesh.sp_rank, range(self.mesh.sp_size)
        earlier = [int(rank - self.ranks_before <= other < rank) for other in ranks]
        later = [int(rank < other <= rank + self.ranks_after) for other in ranks]
        sent, received = (earlier, later) if backward else (later, earlier)
        messages = all_to_all(message.expand(sum(sent), *message.shape), sent, received, self.mesh)
        return messages.flip(0) if backward else messages
