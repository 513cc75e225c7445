"""GLM-4V, dense and MoE."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from seqshard.patches.families.base import IMAGE, VIDEO, VisionFamily, register


@register("glm4v", "glm4v_moe")
class GLM4V(VisionFamily):
    """A video's frames use the image token too, between the tokens that open and close the video."""

    router = "TopkRouter"
    text_between_frames = True
    splits_at_jumps = False

    def token_kinds(self, config: PreTrainedConfig, ids: Tensor, starts: Tensor) -> Tensor:
        opens = ids == config.video_start_token_id
        edges = opens | (ids == config.video_end_token_id) | starts
        latest_edge = edges.nonzero()[:, 0][edges.cumsum(0) - 1]
        return (ids == config.image_token_id) * torch.where(opens[latest_edge], VIDEO, IMAGE)

    def encoding(self, encoder: Any) -> AbstractContextManager[Any]:
        return encoder.embeddings.register_forward_pre_hook(_lengths_of_rows)


def _lengths_of_rows(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The position embedding finds a patch's row of the grid by a [lengths, patches] comparison.

    Stock gives it a length and a row for each frame, which makes that gigabytes for a long video.
    """
    embeddings, _, grid, *coordinates = args
    return embeddings, grid.prod(1), grid, *coordinates
