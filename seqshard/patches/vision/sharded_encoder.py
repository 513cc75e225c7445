"""Split the vision encoder's work over an SP group, and put its features into this rank's embeddings."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.parallel.balance import RowExchange, distribute_by_cost
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.patches.device_map import devices_of
from seqshard.patches.families.base import TEXT, VisionFamily
from seqshard.patches.vision.encoder_attention import encoder_arguments
from seqshard.patches.vision.grid import Frame, Media, values_in_patch

SHARE_ARGUMENT = "seqshard_encoder_share"


@dataclass(frozen=True, eq=False)
class EncoderShare:
    frames: list[Frame]
    """What this rank encodes, perhaps nothing."""
    exchange: RowExchange
    pixels_need_gradient: bool
    """Whether any rank's do."""

    @classmethod
    def plan(cls, media: Media, family: VisionFamily, encoder_config: Any, layout: Layout) -> "EncoderShare":
        sizes = [len(frame.patches) for frame in media.frames]
        ranks = distribute_by_cost([family.frame_cost(encoder_config, size) for size in sizes], layout.mesh.sp_size)
        tokens = torch.tensor(sizes, dtype=torch.long) // encoder_config.spatial_merge_size**2
        makers = torch.tensor(ranks, dtype=torch.long).repeat_interleave(tokens)
        return cls(
            frames=[frame for frame, rank in zip(media.frames, ranks, strict=True) if rank == layout.mesh.sp_rank],
            exchange=RowExchange.plan((media.kinds != TEXT).nonzero()[:, 0], makers, layout),
            pixels_need_gradient=any(frame.patches.requires_grad for frame in media.frames),
        )


def embed_with_features(
    backbone: Any, family: VisionFamily, share: EncoderShare, inputs: dict[str, Any]
) -> dict[str, Any]:
    """The backbone's arguments for a shard -> the text decoder's."""
    inputs = dict(inputs)
    embeds = inputs.pop("inputs_embeds", None)
    if embeds is None:
        embeds = backbone.get_input_embeddings()(inputs.pop("input_ids"))

    encoder = family.encoder(backbone)
    made = [rows.to(embeds) for rows in _encode(encoder, family, share, next(devices_of(encoder), embeds.device))]
    # Images, videos and all kinds of features travel together, so every rank runs this one collective.
    arrived = share.exchange(torch.stack(made, 1) if made[1:] else made[0][:, None])
    first, *others = arrived.unbind(1)
    places = share.exchange.places
    return {
        **inputs,
        "inputs_embeds": embeds.index_copy(1, places, first[None]),
        **family.decoder_inputs(others, places, embeds.shape[1]),
    }


def _encode(encoder: Any, family: VisionFamily, share: EncoderShare, device: torch.device) -> list[Tensor]:
    """One call of the encoder, on every rank: with sharded weights each call is a series of collectives."""
    side = encoder.config.spatial_merge_size
    # None of a filler's features is kept, which leaves every parameter with a gradient of 0.
    frames = share.frames or [Frame(side, side, torch.zeros(side**2, values_in_patch(encoder.config), device=device))]
    # transformers loops over the grid's rows, so frames of one size share a row, as those of a video do.
    runs = groupby((frame.height, frame.width) for frame in frames)
    grid = torch.tensor([[len(list(run)), *size] for size, run in runs], device="cpu")
    arguments = encoder_arguments(family.encoder_tables(encoder.config, grid), device)
    patches = _joined_patches(frames, device)
    if share.pixels_need_gradient:
        patches.requires_grad_()  # every rank must take part in backward's exchange
    blocks_train = any(parameter.requires_grad for parameter in encoder.blocks.parameters())
    with encoder.patch_embed.register_forward_hook(partial(_require_gradient, blocks_train)), family.encoding(encoder):
        features = family.features(encoder(patches, grid_thw=send_ahead(grid, device), **arguments, return_dict=True))
    return features if share.frames else [rows[:0] for rows in features]


def _joined_patches(frames: list[Frame], device: torch.device) -> Tensor:
    """On `device`. From the host, by one copy that the host does not wait for."""
    parts = [frame.patches for frame in frames]
    if device.type != "cuda" or any(part.requires_grad or not part.is_cpu for part in parts):
        return torch.cat([part.to(device) for part in parts])
    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    pinned = torch.empty(sum(map(len, parts)), parts[0].shape[1], dtype=dtype, device="cpu", pin_memory=True)
    return torch.cat(parts, out=pinned).to(device, non_blocking=True)


def _require_gradient(wanted: bool, module: nn.Module, args: Any, embeds: Tensor) -> Tensor:
    """Reentrant checkpointing gives a block gradients only if its input requires one.

    transformers sees to that in some encoders and not in others, and also in frozen ones, at the cost of a backward.
    """
    return embeds.detach().requires_grad_(wanted) if embeds.is_leaf else embeds
