"""A short depthwise causal convolution, within each document, across shard edges and through forks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.recurrent.fla import fla_convolution, runs_fla
from seqshard.mixers.recurrent.halo import Halo
from seqshard.parallel.layout import Spans


def silu_convolution(states: Tensor, weight: Tensor, halo: Halo) -> Tensor:
    """[local tokens, channels] -> the same. `weight` is [channels, reach + 1], with the token's own tap last."""
    kernel = fla_convolution if runs_fla(states) else _torch_convolution
    return halo.own(kernel(halo.extend(states), weight, halo.pieces_with_halo))


def _torch_convolution(states: Tensor, weight: Tensor, pieces: Spans) -> Tensor:
    """Zeros before each piece keep it from reading the one before."""
    reach, count = weight.shape[1] - 1, len(pieces.lengths)
    if count == 1:
        return F.silu(_along_tokens(F.pad(states, (0, 0, reach, 0)), weight))
    index = torch.arange(len(states), device=states.device)
    places = index + reach * torch.bucketize(index, pieces.offsets.long(), right=True)
    spread = states.new_zeros(len(states) + reach * count, states.shape[1]).index_put((places,), states)
    return F.silu(_along_tokens(spread, weight).index_select(0, places - reach))


def _along_tokens(states: Tensor, weight: Tensor) -> Tensor:
    # Seen as a channels-last image of one row, [tokens, channels] needs no transposing.
    image = states.to(weight.dtype)[None, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, None, None], groups=len(weight)).permute(0, 2, 3, 1).flatten(0, 2).to(states.dtype)
