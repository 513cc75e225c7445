"""The halo exchange: what a convolution, window or recurrence needs of the tokens before a shard or a fork."""

from bisect import bisect_right
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, Spans, overlap
from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.prefix_tree import NO_PARENT


class Halo:
    """What comes before this rank's pieces, worked out once for a forward.

    A piece is the part of a document, or in a prefix tree of a branch, that one rank holds. Its halo is the up to
    `reach` tokens before it on its path from the root, wherever they are held. Without a tree only the first has one.
    """

    def __init__(self, layout: Layout, reach: int) -> None:
        self.mesh, self.device, self.reach = layout.mesh, layout.device, reach
        rank, device = self.mesh.sp_rank, self.device
        offsets, edges = layout.spans.host_offsets.tolist(), layout.counts.edges
        start, stop = edges[rank], edges[rank + 1]
        first, last = bisect_right(offsets, start) - 1, bisect_right(offsets, stop - 1) - 1

        lengths = [end - begin for begin, end in pairwise([start, *offsets[first + 1 : last + 1], stop])]
        self.pieces = Spans.of(lengths, device)
        self.ranks_before = rank - (bisect_right(edges, offsets[first]) - 1)
        """The earlier ranks that hold a piece of this rank's first document."""
        self.ranks_after = bisect_right(edges, offsets[last + 1] - 1) - 1 - rank
        """The later ranks that hold a piece of its last."""

        self.is_tree, self.edges = layout.tree is not None, edges
        self._tables: dict[str, Tensor] = {}
        self.halo_lengths = self._plan_tree(layout) if self.is_tree else self._plan_documents(offsets, edges)
        self.pieces_with_halo = Spans.of([sum(both) for both in zip(self.halo_lengths, lengths, strict=True)], device)

    def _plan_documents(self, offsets: list[int], edges: list[int]) -> list[int]:
        rank, shards = self.mesh.sp_rank, [range(*shard) for shard in pairwise(edges)]
        # With short shards, one rank's halo comes from several others.
        halos = [range(max(edge - self.reach, offsets[bisect_right(offsets, edge) - 1]), edge) for edge in edges[:-1]]
        self._sent_rows = [overlap(halo, shards[rank]) for halo in halos]
        self._received_counts = [len(overlap(halos[rank], shard)) for shard in shards]
        self.remote_tokens = np.array(halos[rank], np.int64)
        """The tokens of this rank's halos that earlier ranks hold, each once and in order."""
        return [len(halos[rank])] + [0] * (len(self.pieces.lengths) - 1)

    def _plan_tree(self, layout: Layout) -> list[int]:
        rank, edges = self.mesh.sp_rank, layout.counts.edges
        offsets, parents = layout.spans.paths.edges, layout.spans.paths.parents
        before = np.arange(-1, edges[-1] - 1)
        before[offsets[:-1]] = parents
        self.starts = starts = np.union1d(offsets[:-1], edges[:-1])
        """In a tree: the first token of each of all ranks' pieces."""
        self.parents = before[starts]
        """The token before each of those, or `NO_PARENT`."""
        # [all ranks' pieces, reach], with NO_PARENT before a root
        halos, tokens = np.empty((len(starts), self.reach), np.int64), starts
        for column in reversed(range(self.reach)):
            halos[:, column] = tokens = np.where(tokens == NO_PARENT, NO_PARENT, before[tokens])
        of_ranks = np.split(halos, starts.searchsorted(edges[1:-1]))
        wanted = [np.unique(halo[halo != NO_PARENT]) for halo in of_ranks]
        sent = [rows[slice(*rows.searchsorted(edges[rank : rank + 2]))] - edges[rank] for rows in wanted]
        self._sent_counts = [len(rows) for rows in sent]
        self._received_counts = np.diff(wanted[rank].searchsorted(edges)).tolist()
        self.remote_tokens = wanted[rank][: sum(self._received_counts[:rank])]

        is_token, lengths = of_ranks[rank] != NO_PARENT, self.pieces.lengths
        halo_lengths = is_token.sum(1).tolist()
        own = np.arange(sum(lengths)) + np.cumsum(halo_lengths).repeat(lengths)
        is_own = np.zeros(len(own) + sum(halo_lengths), bool)
        is_own[own] = True
        tables = {
            "sent": np.concatenate(sent),
            "halos": wanted[rank].searchsorted(of_ranks[rank][is_token]),
            "extended": np.where(is_own, sum(halo_lengths) + is_own.cumsum(), (~is_own).cumsum()) - 1,
            "own": own,
        }
        self._tables = {name: send_ahead(torch.from_numpy(rows), layout.device) for name, rows in tables.items()}
        return halo_lengths

    def extend(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> [piece 0's halo, piece 0, piece 1's halo, piece 1 and so on, ...].

        Even an empty halo joins the graph, so that every rank takes part in backward's exchange.
        """
        if not self.is_tree:
            return torch.cat([self.exchange(local), local]) if self.mesh.sp_size > 1 else local
        rows = self._distinct_rows(local)
        if rows.requires_grad:  # a row's gradient is a sum over all the branches behind it
            rows = rows.to(accumulator_dtype(rows.dtype))
        halos = rows.index_select(0, self._tables["halos"]).to(local.dtype)
        return torch.cat([halos, local]).index_select(0, self._tables["extended"])

    def _distinct_rows(self, local: Tensor) -> Tensor:
        rows = local.index_select(0, self._tables["sent"])
        return all_to_all(rows, self._sent_counts, self._received_counts, self.mesh) if self.mesh.sp_size > 1 else rows

    def own(self, extended: Tensor) -> Tensor:
        """The local tokens' rows of what is laid out as `extend` gives it."""
        if self.is_tree:
            return extended.index_select(0, self._tables["own"])
        return extended[self.halo_lengths[0] :] if self.halo_lengths[0] else extended

    def exchange(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> [`remote_tokens`, ...], which may be none. Without a tree they are the one halo."""
        if self.mesh.sp_size == 1:
            return local[:0]
        if self.is_tree:
            return self._distinct_rows(local)[: len(self.remote_tokens)]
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
