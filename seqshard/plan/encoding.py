"""What the fullest rank holds, computes and sends for a batch's media.

An encoder treats its items alone, so all grows in proportion to them. Two dry runs of a few items tell how.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqshard.errors import first_line
from seqshard.patches.structure import layer_list
from seqshard.patches.vision.encoder import NOUNS, Item, host_within
from seqshard.patches.vision.grid import PatchEncoder
from seqshard.plan.batch import Batch
from seqshard.plan.choices import PlanError
from seqshard.plan.fake_tensor import MemoryTracker, fake_tensor
from seqshard.plan.media import Largest
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.meter import Event, Transfer, Usage, Wait
from seqshard.unread import PIXEL_ARGUMENTS

# The first dry run has about so many patches, so that a weight's gradient is not its peak, but no more items than this.
_PATCHES, _MOST_ITEMS = 4096, 16
_REAL_VALUES = 2**22
"""Pixels up to this many have values, since some encoders look for blank tiles."""


class Encoding(NamedTuple):
    """Of one rank. It comes after the embeddings' forward, and before their backward."""

    medium: Largest
    tokens: int
    """Whose features it makes."""
    forward: Usage
    backward: Usage
    copies: int
    """Autocast's of the weights, which stay until the model's forward ends."""
    is_trained: bool

    @property
    def peak(self) -> int:
        return max(self.forward.peak, self.forward.kept + self.backward.peak)


class _Counts(NamedTuple):
    """In bytes, but for the patches and the FLOPs."""

    patches: int
    peak: int
    kept: int
    copies: int
    backward_peak: int
    flops: int
    features: int
    """All that leave the encoder for one token."""
    first_features: int
    """Those that replace embeddings."""


def fullest_share(tokens: int, largest: int, ranks: int) -> int:
    """The most that `distribute_by_cost` gives a rank, of media with up to `largest` of these `tokens` each.

    The rank was the emptiest when it got its last. That is its only one, or no larger than `ranks` others.
    """
    last = min(largest, tokens // (ranks + 1))
    return max(min(largest, tokens), last + (tokens - last) // ranks)


class EncoderRuns:
    def __init__(self, meta_model: MetaModel, set_up: Callable[[bool, bool], AbstractContextManager[Any]]) -> None:
        """`set_up` gives the model fake weights and autocast, by whether it is checkpointed and all in half."""
        self._meta_model, self._set_up = meta_model, set_up
        self._counted = cache(self._count)

    def costliest(self, batch: Batch, sp: int) -> tuple[Largest, int] | None:
        """The kind of medium that takes most memory on a rank, and that rank's tokens of it."""

        def states(medium: Largest, tokens: int) -> float:
            work, blocks = medium.item.work, self._blocks(medium) if self._trains(medium) else 1
            return tokens / work.tokens * work.patches * medium.encoder.width * max(blocks, 1)

        meta_model = self._meta_model
        if not (total := batch.media_tokens(meta_model.media.share)):
            return None
        most = min(total, batch.prompt or batch.length)
        shares = [(one, fullest_share(total, min(one.tokens, most), sp)) for one in meta_model.largest_media]
        return max(shares, key=lambda share: states(*share), default=None)

    def encoding(self, batch: Batch, sp: int, checkpointing: bool, all_in_half: bool) -> Encoding | None:
        if (found := self.costliest(batch, sp)) is None:
            return None
        medium, tokens = found
        work, is_trained = medium.item.work, self._trains(medium)
        items = tokens / work.tokens
        # A frozen encoder keeps nothing either way.
        first, second = (self._counted(medium, times, checkpointing and is_trained, all_in_half) for times in (1, 2))
        more = (items * work.patches - first.patches) / (second.patches - first.patches)
        own = _Counts(*(max(round(one + (other - one) * more), 0) for one, other in zip(first, second, strict=True)))
        made = first.features * tokens

        # The features come back as those of this rank's own tokens, and their gradients go the other way.
        local_tokens = -(-batch.computed // sp)
        embeds = first.first_features * local_tokens
        arriving = first.features * min(local_tokens, batch.media_tokens(self._meta_model.media.share))
        exchange = made + (made + 2 * arriving) * (sp > 1) + embeds
        # The features of inner layers wait for the decoder, and their gradients for the encoder.
        waiting = arriving * (first.features > first.first_features)
        sizes = np.full(sp, made // sp), np.full(sp, arriving // sp)
        events: list[list[Event]] = [[Transfer(*way), Wait(0)] if sp > 1 else [] for way in (sizes, sizes[::-1])]
        flops = own.flops + round(4 * medium.encoder.width * work.pairs * self._blocks(medium) * items)
        peak = max(own.peak, own.kept + own.copies + made + exchange)
        forward = Usage(peak, own.kept + waiting, flops, events=events[0])
        backward = Usage(max(own.backward_peak, exchange), -forward.kept, events=events[1]) if is_trained else Usage()
        return Encoding(medium, tokens, forward, backward, own.copies, is_trained)

    def _trains(self, medium: Largest) -> bool:
        modules = medium.encoder.modules(self._meta_model.model)
        return any(weight.requires_grad for module in modules for weight in module.parameters())

    def _blocks(self, medium: Largest) -> int:
        return len(layer_list(medium.encoder.modules(self._meta_model.model)[0]))

    def _count(self, medium: Largest, times: int, checkpointing: bool, all_in_half: bool) -> _Counts:
        model, item, tracker = self._meta_model.model, _with_pixels(_small(medium)), MemoryTracker(counts_real=True)
        items = times * min(-(-_PATCHES // item.work.patches), _MOST_ITEMS)
        try:
            with self._set_up(checkpointing, all_in_half) as autocast, torch.enable_grad():
                like = torch.empty(0, dtype=next(model.get_input_embeddings().parameters()).dtype)
                with tracker:
                    with autocast:
                        made = [one.to(like) for one in medium.encoder.encode(host_within(model), [item] * items, like)]
                        with_copies, flops = tracker.live, tracker.flops
                    copies, peak, sizes = with_copies - tracker.live, tracker.peak, [one[0].nbytes for one in made]
                    # A sum saves nothing, and its gradient takes no room.
                    total = torch.stack([one.sum() for one in made]).sum()
                    del made
                    kept = tracker.peak = tracker.live
                    if total.requires_grad:
                        total.backward()
        except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise PlanError(
                f"The {NOUNS[medium.kind]} encoder of a {model.config.model_type} model cannot be run without its "
                f"weights' values ({first_line(error)}). Plan for text with --media-share 0, and leave room for it."
            ) from error
        return _Counts(items * item.work.patches, peak, kept, copies, tracker.peak - kept, flops, sum(sizes), sizes[0])


def _small(medium: Largest) -> Item:
    """Some encoders loop over an item's windows, which takes minutes for a large one."""
    if isinstance(encoder := medium.encoder, PatchEncoder) and medium.item.work.patches > _PATCHES:
        return encoder.items(encoder.example(isqrt(_PATCHES) // encoder.merge))[0]
    return medium.item


def _with_pixels(item: Item) -> Item:
    def blank(values: Any) -> Tensor:
        if values.shape.numel() > _REAL_VALUES:
            return fake_tensor(values.shape, values.dtype)
        return torch.ones(values.shape, dtype=values.dtype)

    inputs = {name: blank(values) if name in PIXEL_ARGUMENTS else values for name, values in item.inputs.items()}
    return replace(item, inputs=inputs)
