"""NEFTune: uniform noise on the token embeddings, scaled as if each document were a batch of its own."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, with_filler
from seqshard.parallel.precision import accumulator_dtype
from seqshard.patches.state import patch_of


def has_neftune(backbone: nn.Module) -> bool:
    return bool(patch_of(backbone).neftune_alpha) and backbone.training


def embedding_noise(backbone: Any, layout: Layout) -> AbstractContextManager[Any]:
    """Around the decoder's call. As in the stock model, image features then replace their placeholders' noise."""
    patch = patch_of(backbone)
    if not has_neftune(backbone) or patch.mesh.pp_rank:
        return nullcontext()
    assert layout.tree is None, "each document draws its own noise"
    lengths = torch.tensor(layout.documents.lengths, dtype=torch.long)
    local = with_filler(layout.computed(lengths.repeat_interleave(lengths), layout.local_range), 1)
    return backbone.get_input_embeddings().register_forward_hook(partial(_with_noise, patch.neftune_alpha, local))


def _with_noise(alpha: float, lengths: Tensor, module: nn.Module, args: Any, embeds: Tensor) -> Tensor:
    """`embeds` is [1, local tokens, hidden], and `lengths` has the length of each token's document."""
    noise = torch.empty_like(embeds, dtype=accumulator_dtype(embeds.dtype)).uniform_(-1, 1)
    bounds = alpha * (lengths * embeds.shape[-1]).to(noise.dtype).rsqrt()
    return embeds + noise.mul_(send_ahead(bounds, embeds.device)[:, None]).to(embeds.dtype)
