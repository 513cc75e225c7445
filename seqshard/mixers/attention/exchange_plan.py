"""One rank's part in a layer's exchange: what it sends and receives in each round, and the kernel call that follows."""

from collections.abc import Sequence
from typing import NamedTuple

from seqshard.mixers.attention.all_to_all import Route
from seqshard.mixers.attention.options import BlockAttention
from seqshard.mixers.attention.partition import IDLE, NOTHING, Block, Partition, Piece
from seqshard.mixers.attention.schemes import plan_rounds
from seqshard.parallel.layout import Layout, Spans
from seqshard.parallel.ranges import Ranges, common, count, merged, rows_of


class PieceCall(NamedTuple):
    """A piece, as this rank runs it."""

    heads: range
    keys_round: int
    keys: range
    """Rows of the block that arrives in that round."""
    spans: Spans
    repeats: int


class ExchangePlan:
    """Made once a forward for each kind of layer. Round `i` brings a rank what it lacks for its call `i`."""

    def __init__(
        self,
        layout: Layout,
        heads: int,
        kv_heads: int,
        window: int | None,
        exchange: str = "auto",
        blocks: BlockAttention = None,
    ) -> None:
        both_ways = layout.spans.blocks if blocks else ()
        partition = Partition(layout.spans.paths, layout.shards, heads, kv_heads, window, both_ways, blocks == "whole")
        rounds = plan_rounds(partition, layout.mesh, exchange)
        self.queries = Route([[piece.queries for piece in pieces] for pieces in rounds], heads, layout)
        keys_by_rank = map(_keys_once, zip(*rounds, strict=True))
        self.keys = Route(list(zip(*keys_by_rank, strict=True)), kv_heads, layout)

        self.pieces = [pieces[layout.mesh.sp_rank] for pieces in rounds]
        keys = [piece.keys for piece in self.pieces]
        shapes = [(len(piece.queries.heads), len(piece.keys.heads), piece.queries.tokens) for piece in self.pieces]
        parts: dict[tuple[Ranges, Ranges], tuple[range, Spans]] = {}
        self.calls: list[PieceCall | None] = []
        for piece, shape in zip(self.pieces, shapes, strict=True):
            if piece == IDLE:
                self.calls.append(None)
                continue
            if (tokens := (piece.queries.tokens, piece.keys.tokens)) not in parts:
                parts[tokens] = _part(layout.spans, *tokens, partition.keys_of(tokens[0]))
            self.calls.append(
                PieceCall(piece.queries.heads, keys.index(piece.keys), *parts[tokens], shapes.count(shape))
            )

        calls = list(filter(None, self.calls))
        travels = any(one.travels for route in (self.queries, self.keys) for one in route.rounds)
        self.local_spans = calls[0].spans if len(calls) == 1 and not travels else None
        """If nothing travels, and one call serves the shard."""


def _keys_once(pieces: Sequence[Piece]) -> list[Block]:
    """Keys come with a rank's first piece that needs them."""
    blocks: list[Block] = []
    for piece in pieces:
        blocks.append(NOTHING if piece.keys in blocks else piece.keys)
    return blocks


def _part(spans: Spans, queries: Ranges, keys: Ranges, seen: Ranges) -> tuple[range, Spans]:
    """The rows of a block of `keys` that these queries read, and their documents there."""
    read, causal = (common(keys, (range(seen[0].start, last[-1].stop),)) for last in (seen, queries))
    return merged(rows_of(read, keys))[0], spans.part(count(queries), causal)
