"""Which rank holds which token of a batch, and where its documents start."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import Movable, send_ahead
from seqshard.parallel.documents import Documents
from seqshard.parallel.mesh import Mesh


@dataclass(frozen=True)
class TokenCounts:
    """The token counts of the ranks of an SP group, or of all replicas. Every rank derives them by the same rule."""

    real: tuple[int, ...]
    """What each rank counts in a loss or a statistic, perhaps nothing."""

    @property
    def held(self) -> tuple[int, ...]:
        """The rows that each rank computes and sends. A rank without a token has a filler, to join the collectives."""
        return tuple(max(count, 1) for count in self.real)

    @property
    def edges(self) -> list[int]:
        """Where each rank's held rows start, and where the last one's end."""
        return [0, *accumulate(self.held)]

    @property
    def total(self) -> int:
        return sum(self.real)

    @property
    def fillers(self) -> int:
        return sum(self.held) - self.total


@dataclass(frozen=True, eq=False)
class Spans:
    """The documents of a run of tokens, in the forms that varlen attention kernels take.

    A run may begin inside a document. Its first queries then also attend to `past_keys` keys that come before it.
    """

    lengths: list[int]
    longest: int
    offsets: Tensor
    """`cu_seqlens_q`: [documents + 1], int32, on the device."""
    host_offsets: Tensor
    past_keys: int
    key_offsets: Tensor
    """`cu_seqlens_k`."""

    @classmethod
    def of(cls, lengths: list[int], device: torch.device, past_keys: int = 0) -> "Spans":
        host_offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        offsets = send_ahead(host_offsets, device)
        key_offsets = torch.cat([offsets[:1], offsets[1:] + past_keys]) if past_keys else offsets
        return cls(lengths, max(lengths), offsets, host_offsets, past_keys, key_offsets)

    @property
    def longest_keys(self) -> int:
        return max(self.longest, self.past_keys + self.lengths[0])

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's document, and how far into it the token is. On the device."""
        tokens = torch.arange(sum(self.lengths), device=self.offsets.device)
        documents = torch.bucketize(tokens, self.offsets, right=True) - 1
        return documents, tokens - self.offsets[documents]

    @cached_property
    def calls(self) -> dict[Any, Any]:
        """The kernel calls that the first layer of a kind has planned, for the layers after it."""
        return {}

    def to(self, device: torch.device) -> "Spans":
        return self.of(self.lengths, device, self.past_keys)

    def part(self, queries: range, keys: range) -> "Spans":
        """The documents as cut off at both ends of `queries`. `keys` end with them."""
        edges = self.host_offsets.clamp(queries.start, queries.stop).unique_consecutive()
        return self.of(edges.diff().tolist(), self.offsets.device, queries.start - keys.start)


# Not frozen: torch 2.11's Dynamo reads all of a frozen dataclass, and would compile anew for each count of documents.
@dataclass(eq=False)
class Layout(Movable):
    """One forward's batch, cut into contiguous shards that differ by at most one token.

    A rank with no real token holds one filler token. Fillers are one-token documents at the end of the
    run, so no real token attends to them, and they have no target.
    """

    mesh: Mesh
    documents: Documents
    counts: TokenCounts
    """Of each SP rank."""
    spans: Spans
    """The documents of all held tokens, fillers included."""
    slots: Tensor
    """`documents.slots`, on the device."""

    @classmethod
    def cut(cls, documents: Documents, mesh: Mesh, device: torch.device) -> "Layout":
        counts = TokenCounts(even_split(len(documents.slots), mesh.sp_size))
        return cls(
            mesh=mesh,
            documents=documents,
            counts=counts,
            spans=Spans.of(documents.lengths + [1] * counts.fillers, device),
            slots=send_ahead(documents.slots, device),
        )

    @property
    def device(self) -> torch.device:
        return self.slots.device

    def _copy_to(self, device: torch.device) -> "Layout":
        return replace(self, spans=self.spans.to(device), slots=send_ahead(self.documents.slots, device))

    @cached_property
    def plans(self) -> dict[Any, Any]:
        """What the first layer of a kind has worked out from this layout, for the layers after it."""
        return {}

    @property
    def local_range(self) -> slice:
        """This rank's part of the real tokens."""
        start = sum(self.counts.real[: self.mesh.sp_rank])
        return slice(start, start + self.local_count)

    @property
    def local_count(self) -> int:
        """This rank's real tokens."""
        return self.counts.real[self.mesh.sp_rank]

    @property
    def local_positions(self) -> Tensor:
        # A copy, as the positions may be a view of the caller's.
        return send_ahead(_fill(self.documents.positions[self.local_range], 0).clone(), self.device)

    @cached_property
    def local_holes(self) -> Tensor | None:
        """[local tokens]: whether each is a hole in the mask. None on all ranks if the batch has none."""
        if not len(self.documents.holes):
            return None
        return send_ahead(_fill(self.documents.is_hole[self.local_range], False), self.device)

    def shard(self, values: Tensor, filler: float = 0) -> Tensor:
        """[batch, length, ...] -> [local tokens, ...]."""
        return _fill(values.flatten(0, 1)[self.to(values.device).slots[self.local_range]], filler)

    def gather(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> [batch, length, ...], replicated on the SP ranks, with 0 at padding.

        The ranks' gradients are summed, so once all ranks are averaged an SP group counts as one.
        """
        size = self.mesh.sp_size
        if size > 1:
            local = all_to_all(torch.cat([local] * size), [len(local)] * size, self.counts.held, self.mesh)
        rows, length = self.documents.shape
        full = local.new_zeros(rows * length, *local.shape[1:])
        slots = self.to(local.device).slots
        return full.index_copy(0, slots, local[: len(slots)]).view(rows, length, *local.shape[1:])


def even_split(total: int, parts: int) -> tuple[int, ...]:
    """Sizes that add up to `total` and differ by at most one, the larger ones first."""
    size, extra = divmod(total, parts)
    return tuple(size + (part < extra) for part in range(parts))


def overlap(wanted: range, held: range) -> range:
    """What is in both, counted from the start of `held`."""
    start = max(wanted.start, held.start)
    return range(start - held.start, max(min(wanted.stop, held.stop), start) - held.start)


def _fill(local: Tensor, filler: float) -> Tensor:
    # Concatenating keeps the empty source in the graph, so its parameters still get a (zero) gradient.
    return local if len(local) else torch.cat([local, local.new_full((1, *local.shape[1:]), filler)])
