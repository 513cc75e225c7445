"""Which rank holds which token of a batch, and where its documents start and fork."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqshard.parallel.arrangement import Arrangement, Freedom, arrange
from seqshard.parallel.blocks import Blocks, blocks_among, place_blocks
from seqshard.parallel.branches import Branches
from seqshard.parallel.collectives import all_to_all
from seqshard.parallel.devices import Movable, send_ahead
from seqshard.parallel.documents import Documents
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.prefix_tree import NO_PARENT, PrefixTree
from seqshard.parallel.ranges import Ranges, count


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

    def holders(self, places: Tensor) -> Tensor:
        """The rank that holds each of these computed tokens. On the host."""
        return torch.bucketize(places, torch.tensor(self.real).cumsum(0), right=True)


@dataclass(frozen=True, eq=False)
class Spans:
    """The documents of a run of tokens, in the forms that varlen attention kernels take.

    A run may begin inside a document. Its first queries then also attend to `past_keys` keys that come before it.
    With `branches` the documents are those of a prefix tree, and a query attends to the keys on its path.
    """

    lengths: list[int]
    longest: int
    offsets: Tensor
    """`cu_seqlens_q`: [documents + 1], int32, on the device."""
    host_offsets: Tensor
    past_keys: int
    key_offsets: Tensor
    """`cu_seqlens_k`."""
    longest_keys: int
    """The most keys that a query could attend to."""
    branches: Branches | None = None
    """Of all the keys, so they start with the `past_keys`."""
    key_lengths: list[int] | None = None
    """If each document has keys of its own number."""
    blocks: Blocks = ()
    """Counted from the first key. The last may end after the last query, and its keys there follow the others."""

    @classmethod
    def of(
        cls,
        lengths: list[int],
        device: torch.device,
        past_keys: int = 0,
        branches: Branches | None = None,
        blocks: Blocks = (),
    ) -> "Spans":
        host_offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
        offsets, longest = send_ahead(host_offsets, device), max(lengths)
        key_offsets = torch.cat([offsets[:1], offsets[1:] + past_keys]) if past_keys else offsets
        longest_keys = branches.longest_path(past_keys) if branches else max(longest, past_keys + lengths[0])
        return cls(
            lengths, longest, offsets, host_offsets, past_keys, key_offsets, longest_keys, branches, None, blocks
        )

    @classmethod
    def with_keys(cls, lengths: list[int], key_lengths: list[int], device: torch.device) -> "Spans":
        queries = cls.of(lengths, device)
        if key_lengths == lengths:
            return queries
        keys = cls.of(key_lengths, device)
        return replace(queries, key_offsets=keys.offsets, longest_keys=keys.longest, key_lengths=key_lengths)

    @cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's document, and how far into it the token is. On the device."""
        tokens = torch.arange(sum(self.lengths), device=self.offsets.device)
        documents = torch.bucketize(tokens, self.offsets, right=True) - 1
        return documents, tokens - self.offsets[documents]

    @cached_property
    def paths(self) -> Branches:
        """The `branches`, or without a fork a root for each document."""
        return self.branches or Branches(self.lengths, [NO_PARENT] * len(self.lengths))

    @cached_property
    def calls(self) -> dict[Any, Any]:
        """The kernel calls that the first layer of a kind has planned, for the layers after it."""
        return {}

    def to(self, device: torch.device) -> "Spans":
        return self.of(self.lengths, device, self.past_keys, self.branches, self.blocks)

    def part(self, queries: int, keys: Ranges) -> "Spans":
        """Of only those `keys`, end to end, of which the last so many are the queries."""
        if queries == self.paths.edges[-1]:
            return self
        paths, past_keys = self.paths.part(keys), count(keys) - queries
        lengths = np.diff([past_keys, *(edge for edge in paths.edges if edge > past_keys)]).tolist()
        blocks = blocks_among(self.blocks, keys, past_keys)
        return self.of(lengths, self.offsets.device, past_keys, paths if paths.has_forks else None, blocks)


# Not frozen: torch 2.11's Dynamo reads all of a frozen dataclass, and would compile anew for each count of documents.
@dataclass(eq=False)
class Layout(Movable):
    """The tokens that one forward computes, cut into shards that differ by at most one token.

    They are the batch's real tokens, or with a `tree` its distinct ones. A rank with none of them holds one filler
    token. Fillers are one-token documents at the end of the run, so no token attends to them, and they have no target.

    Whatever has an entry for each computed token has them by rank: the first shard, then the second. Only `spans` and
    `shards` count along the documents. Without zigzag shards, the two orders are the same.
    """

    mesh: Mesh
    documents: Documents
    """The batch as it was given, whatever is shared."""
    tree: PrefixTree | None
    counts: TokenCounts
    """The computed tokens of each SP rank."""
    spans: Spans
    """The documents of all held tokens, fillers included, in the order chosen. In a tree they are its branches."""
    shards: list[Ranges]
    """The tokens of `spans` that each SP rank holds."""
    order: Tensor | None
    """[computed tokens]: each one's number in the batch's order, or the tree's. None if that is their order."""
    sources: Tensor | None
    """[computed tokens]: a real token of the batch that each one is. None without a `tree` or an `order`."""
    slots: Tensor
    """[computed tokens]: where each sits in the flattened batch. On the device."""

    @classmethod
    def cut(
        cls,
        documents: Documents,
        mesh: Mesh,
        device: torch.device,
        tree: PrefixTree | None = None,
        freedom: Freedom = "none",
    ) -> "Layout":
        sources = None if tree is None else tree.sources
        counts = TokenCounts(even_split(len(documents.slots if sources is None else sources), mesh.sp_size))
        lengths = (documents.lengths if tree is None else tree.lengths) + [1] * counts.fillers
        parents = [] if tree is None else tree.parents
        paths = Branches(lengths, parents + [NO_PARENT] * (len(lengths) - len(parents)))
        arrangement = arrange(paths, counts.held, "none" if counts.fillers else freedom)
        blocks = place_blocks(documents.blocks, tree, paths, arrangement.order)
        if (order := _token_order(paths, arrangement)) is not None:
            paths = paths.in_order(arrangement.order or [])
            sources = order if sources is None else sources.index_select(0, order)
        spans = Spans.of(paths.lengths, device, 0, paths if paths.has_forks else None, blocks)  # copies make no fork
        slots = documents.slots
        if sources is not None:  # without padding, a token's slot is its number
            slots = sources if len(slots) == prod(documents.shape) else slots.index_select(0, sources)
        return cls(mesh, documents, tree, counts, spans, arrangement.shards, order, sources, send_ahead(slots, device))

    def computed(self, values: Tensor, part: slice = slice(None)) -> Tensor:
        """[real tokens, ...] -> [computed tokens, ...], or that `part` of them. On the host, and perhaps a view."""
        return values[part] if self.sources is None else values[self.sources[part]]

    def places(self, tokens: Tensor) -> Tensor:
        """Which computed tokens these are, given their numbers in the batch's order, or the tree's. On the host."""
        return tokens if self.order is None else self._inverse_order[tokens]

    @cached_property
    def _inverse_order(self) -> Tensor:
        assert self.order is not None
        inverse = np.empty(len(self.order), np.int64)
        inverse[self.order.numpy()] = np.arange(len(self.order))
        return torch.from_numpy(inverse)

    @cached_property
    def nodes(self) -> Tensor:
        """[real tokens], in a tree: which computed token each one is. On the host."""
        assert self.tree is not None
        return self.places(self.tree.nodes)

    @property
    def device(self) -> torch.device:
        return self.slots.device

    def _copy_to(self, device: torch.device) -> "Layout":
        return replace(self, spans=self.spans.to(device), slots=send_ahead(self.computed(self.documents.slots), device))

    @cached_property
    def plans(self) -> dict[Any, Any]:
        """What the first layer of a kind has worked out from this layout, for the layers after it."""
        return {}

    @property
    def local_range(self) -> slice:
        """This rank's part of the computed tokens."""
        start = sum(self.counts.real[: self.mesh.sp_rank])
        return slice(start, start + self.local_count)

    @property
    def local_count(self) -> int:
        """This rank's computed tokens, without a filler."""
        return self.counts.real[self.mesh.sp_rank]

    @property
    def local_positions(self) -> Tensor:
        # A copy, as the positions may be a view of the caller's.
        return send_ahead(
            with_filler(self.computed(self.documents.positions, self.local_range), 0).clone(), self.device
        )

    @cached_property
    def local_holes(self) -> Tensor | None:
        """[local tokens]: whether each is a hole in the mask. None on all ranks if the batch has none."""
        if not len(self.documents.holes):
            return None
        return send_ahead(with_filler(self.computed(self.documents.is_hole, self.local_range), False), self.device)

    @property
    def local_copies(self) -> Tensor | None:
        """[local tokens], on the host: how often each counts in a statistic. None if each counts once.

        That is once for each document that has it, and never if it is a hole.
        """
        if self.tree is None and not len(self.documents.holes):
            return None
        copies = (~self.computed(self.documents.is_hole, self.local_range)).long()
        return copies if self.tree is None else copies * self.nodes.bincount()[self.local_range]

    def shard(self, values: Tensor, filler: float = 0) -> Tensor:
        """[batch, length, ...] -> [local tokens, ...]."""
        return with_filler(values.flatten(0, 1)[self.to(values.device).slots[self.local_range]], filler)

    def gather(self, local: Tensor) -> Tensor:
        """[local tokens, ...] -> [batch, length, ...], replicated on the SP ranks, with 0 at padding.

        A shared token's value goes to each of its documents, and its gradient is the sum of theirs.
        """
        joined, here = gather_rows(local, self.counts, self.mesh), self.to(local.device)
        if self.tree is None:
            return self.as_batch(joined[: len(here.slots)], here.slots)
        slots, nodes = here._real_tokens
        return self.as_batch(joined.index_select(0, nodes), slots)

    def as_batch(self, values: Tensor, slots: Tensor) -> Tensor:
        """[some tokens, ...] -> [batch, length, ...], with them at these `slots` and 0 elsewhere."""
        rows, length = self.documents.shape
        full = values.new_zeros(rows * length, *values.shape[1:])
        return full.index_copy(0, slots, values).view(rows, length, *values.shape[1:])

    @cached_property
    def _real_tokens(self) -> tuple[Tensor, Tensor]:
        """Each one's slot, and which computed token it is. On the device."""
        return send_ahead(self.documents.slots, self.device), send_ahead(self.nodes, self.device)


def _token_order(paths: Branches, arrangement: Arrangement) -> Tensor | None:
    roots, shards = arrangement
    is_contiguous = all(len(shard) == 1 for shard in shards) and sorted(shards, key=lambda one: one[0].start) == shards
    if roots is None or (is_contiguous and roots == sorted(roots)):
        return None
    edges = np.array(paths.root_edges)
    lengths = np.diff(edges)[roots]
    starts, held = lengths.cumsum() - lengths, np.array([one.start for shard in shards for one in shard])
    # Cut at the edges of both documents and shards, the tokens are runs of consecutive numbers.
    cuts, ascending = np.union1d(starts, held), held.argsort()
    by_rank = ascending[held[ascending].searchsorted(cuts, "right") - 1].argsort(kind="stable")
    firsts = (cuts + (edges[roots] - starts)[starts.searchsorted(cuts, "right") - 1])[by_rank]
    sizes = np.diff(cuts, append=edges[-1])[by_rank]
    steps = np.ones(edges[-1], np.int64)
    steps[sizes.cumsum() - sizes] = firsts - np.append(0, (firsts + sizes - 1)[:-1])
    return torch.from_numpy(steps).cumsum_(0)


def gather_rows(local: Tensor, counts: TokenCounts, mesh: Mesh) -> Tensor:
    """The held rows of all SP ranks, on each of them.

    The ranks' gradients are summed, so once all ranks are averaged an SP group counts as one.
    """
    size = mesh.sp_size
    return all_to_all(torch.cat([local] * size), [len(local)] * size, counts.held, mesh) if size > 1 else local


def even_split(total: int, parts: int) -> tuple[int, ...]:
    """Sizes that add up to `total` and differ by at most one, the larger ones first."""
    size, extra = divmod(total, parts)
    return tuple(size + (part < extra) for part in range(parts))


def overlap(wanted: range, held: range) -> range:
    """What is in both, counted from the start of `held`."""
    start = max(wanted.start, held.start)
    return range(start - held.start, max(min(wanted.stop, held.stop), start) - held.start)


def with_filler(local: Tensor, filler: float) -> Tensor:
    # Concatenating keeps the empty source in the graph, so its parameters still get a (zero) gradient.
    return local if len(local) else torch.cat([local, local.new_full((1, *local.shape[1:]), filler)])
