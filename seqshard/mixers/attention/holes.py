"""Mask out holes (masked tokens within a document) in a way that fused kernels take, without a dense mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

HOLE_SCORE = -(2.0**20)
"""Far below any real score, and yet finite, so that a query which sees only holes gets their values: zeros."""


def hide_holes(query: Tensor, key: Tensor, value: Tensor, holes: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [tokens, heads, dim]. Queries and keys get one more channel, which gives a hole's key `HOLE_SCORE`."""
    factor = (-HOLE_SCORE / scale) ** 0.5  # each of the two factors fits fp16
    holes = holes[:, None, None]
    penalty = (holes * -factor).to(key.dtype).expand(-1, key.shape[1], 1)
    key = torch.cat([key.masked_fill(holes, 0), penalty], 2)
    return F.pad(query, (0, 1), value=factor), key, value.masked_fill(holes, 0)


def holes_among(key: Tensor) -> Tensor:
    """[keys], from what `hide_holes` gave."""
    return key[:, 0, -1] != 0
