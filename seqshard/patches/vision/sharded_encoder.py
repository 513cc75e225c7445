"""Split the encoders' work over an SP group, and put their features into this rank's embeddings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.notices import say_once
from seqshard.parallel.balance import RowExchange, distribute_by_cost
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.device_map import devices_of
from seqshard.patches.families.base import VisionFamily
from seqshard.patches.state import patch_of
from seqshard.patches.structure import has_sharded_weights
from seqshard.patches.vision.encoder import IMAGE, Item, VisionEncoder
from seqshard.patches.vision.media import NO_ROW, Media
from seqshard.unread import Unread, decode, read

SHARE_ARGUMENT = "seqshard_encoder_share"
ALL_ENCODERS = -1
_ZERO_GRADIENTS = (
    "A batch without media runs the encoder on a dummy and gives it zero gradients, on which weight decay acts unless "
    "a trainer of seqshard's takes the step. If the run has no media at all, freeze the encoder and its projector."
)


@dataclass(frozen=True, eq=False)
class _Job:
    """This rank's part in one encoder's work."""

    encoder: VisionEncoder
    items: list[Item]
    """Perhaps none."""
    order: Tensor | None
    """The row of their features for each token that takes one, unless that is each row in turn."""
    exchange: RowExchange
    has_items: bool
    """Whether any rank of the SP group has."""
    pixels_need_gradient: bool
    """Whether any rank's do."""

    @classmethod
    def plan(cls, encoder: VisionEncoder, media: Media, layout: Layout) -> "_Job":
        mesh, tokens = layout.mesh, (media.rows != NO_ROW).nonzero()[:, 0]
        numbers = media.item_numbers(media.rows[tokens])
        is_own = torch.tensor([item.kind in encoder.kinds for item in media.items], dtype=torch.bool)[numbers]
        tokens, (used, numbers) = tokens[is_own], numbers[is_own].unique(return_inverse=True)
        items = [media.items[at] for at in used.tolist()]
        ranks = torch.tensor(ranks_of(items, encoder, mesh.sp_size), dtype=torch.long)
        is_mine = ranks == mesh.sp_rank
        sizes = media.edges.diff()[used] * is_mine
        order = (media.rows[tokens] + (sizes.cumsum(0) - sizes - media.edges[used])[numbers])[is_mine[numbers]]
        return cls(
            encoder,
            items=[item for item, is_kept in zip(items, is_mine.tolist(), strict=True) if is_kept],
            order=None if torch.equal(order, torch.arange(int(sizes.sum()))) else order,
            exchange=RowExchange.plan(tokens, ranks[numbers], layout),
            has_items=bool(items),
            pixels_need_gradient=any(item.needs_gradient for item in items),
        )


@dataclass(frozen=True, eq=False)
class EncoderShare:
    host: Any
    family: VisionFamily
    jobs: list[_Job]
    sync: BatchSync | None
    """The forward's. Once the ranks have met, it says which encoders they need."""

    @classmethod
    def plan(
        cls, family: VisionFamily, host: Any, media: Media, layout: Layout, sync: BatchSync | None = None
    ) -> "EncoderShare":
        """It decodes this rank's files, which may fail on this rank alone."""
        jobs = [_Job.plan(encoder, media, layout) for encoder in family.encoders(host.config)]
        if objection := next(filter(None, (job.encoder.objection(host) for job in jobs if job.has_items)), None):
            raise BatchError(objection)
        if sync is not None:
            sync.encoders |= sum(job.has_items << index for index, job in enumerate(jobs))
        if layout.mesh.pp_rank == 0:
            _decode(item for job in jobs for item in job.items)
        return cls(host, family, jobs, sync)

    def due(self) -> list[_Job]:
        """Those that every rank runs: for some rank's items, or so that weights that are trained get a gradient."""
        due, reached = [], set[Tensor]()
        knows_all = self.sync is not None and self.sync.size >= self.sync.mesh.stage_size
        wanted = 0 if self.sync is None else self.sync.encoders
        if torch.is_grad_enabled():
            patch_of(self.host).fed_encoders |= wanted if knows_all else ALL_ENCODERS
        for index, job in enumerate(self.jobs):
            modules = job.encoder.modules(self.host)
            trained = {one for module in modules for one in module.parameters() if one.requires_grad}
            has_items = job.has_items or wanted >> index & 1
            lacks_gradient = torch.is_grad_enabled() and not trained <= reached
            if has_items or lacks_gradient or (not knows_all and any(map(has_sharded_weights, modules))):
                due.append(job)
                if lacks_gradient and knows_all and not wanted:
                    say_once(_ZERO_GRADIENTS)
                reached |= trained
        return due


def ranks_of(items: Sequence[Item], encoder: VisionEncoder, size: int) -> list[int]:
    """The SP rank of each. One rank gets all tiles of an image that is yet to be decoded, so that no other decodes it.

    For such items the result does not depend on their order, so a loader's worker can foresee it.
    """
    groups = defaultdict[tuple[Any, ...], list[int]](list)
    for at, item in enumerate(items):
        if not item.is_unread:
            groups["", at].append(at)
        elif item.kind == IMAGE and isinstance(pixels := item.pixels[0], Unread):
            groups[repr([(part.recording.key, part.index) for part in pixels.parts]), 0].append(at)
        else:
            groups[repr(item.outline), 0].append(at)
    members, ranks = [groups[key] for key in sorted(groups)], [0] * len(items)
    costs = [sum(encoder.cost(items[at]) for at in group) for group in members]
    for group, rank in zip(members, distribute_by_cost(costs, size), strict=True):
        for at in group:
            ranks[at] = rank
    return ranks


@dataclass(frozen=True)
class ReadAhead:
    """Decodes those files of a batch that this rank is going to encode, in a loader's worker."""

    encoders: tuple[VisionEncoder, ...]
    rank: int
    size: int

    def __call__(self, batch: Mapping[str, Any]) -> None:
        for encoder in self.encoders:
            try:
                items = list({one.outline: one for one in encoder.items(dict(batch)) if one.is_unread}.values())
            except BatchError:  # the forward raises it, on all ranks
                return
            ranks = ranks_of(items, encoder, self.size)
            _decode(item for item, rank in zip(items, ranks, strict=True) if rank == self.rank)


def embed_with_features(share: EncoderShare, inputs: dict[str, Any]) -> dict[str, Any]:
    """The backbone's arguments for a shard -> the text decoder's."""
    host, inputs = share.host, dict(inputs)
    if not (due := share.due()):
        return inputs
    if (embeds := inputs.pop("inputs_embeds", None)) is None:
        embeds = host.get_input_embeddings()(ids := inputs.pop("input_ids"))
        inputs |= share.family.inputs_from_ids(host, ids)
    for job in due:
        device = next(devices_of(job.encoder.modules(host)[0]), embeds.device)
        made = [rows.to(embeds) for rows in _encode(host, job, embeds.new_empty(0, device=device))]
        # All kinds of an encoder's features travel together.
        rows = torch.stack(made, 1) if made[1:] else made[0][:, None]
        if job.order is not None:
            rows = rows.index_select(0, send_ahead(job.order, rows.device))
        if job.pixels_need_gradient and torch.is_grad_enabled():
            rows.requires_grad_()  # every rank must take part in backward's exchange
        first, *others = job.exchange(rows).unbind(1)
        embeds = embeds.index_copy(1, job.exchange.places, first[None])
        inputs |= job.encoder.decoder_inputs(others, job.exchange.places, embeds.shape[1])
    return {**inputs, "inputs_embeds": embeds}


def _encode(host: Any, job: _Job, like: Tensor) -> list[Tensor]:
    # None of a filler's features is kept, which leaves every parameter with a gradient of 0.
    items = job.items or job.encoder.items(job.encoder.example(1))[:1]
    if job.pixels_need_gradient:  # with sharded weights, every rank's backward must pass through the same modules
        items = [items[0] if items[0].needs_gradient else _wanting_gradient(items[0]), *items[1:]]
    features = job.encoder.encode(host, items, like)
    if len(features[0]) != (expected := sum(item.work.tokens for item in items)):
        raise UnsupportedModelError(
            f"The encoder of {type(host).__name__} gave {len(features[0])} features, where its family counts "
            f"{expected} by the config. Check the model with seqshard verify."
        )
    return features if job.items else [rows[:0] for rows in features]


def _wanting_gradient(item: Item) -> Item:
    name, pixels = next(iter(item.inputs.items()))
    return replace(item, inputs={**item.inputs, name: read(pixels).detach().requires_grad_()})


def _decode(items: Iterable[Item]) -> None:
    decode(pixels for item in items for pixels in item.pixels)
