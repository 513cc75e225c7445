"""GLM-4V, dense and MoE, and the models that are built like it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.patches.families.base import VisionFamily, register
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.vision.encoder import IMAGE, VIDEO
from seqshard.patches.vision.grid import GridEncoder


class GLMEncoder(GridEncoder):
    text_between_frames = True

    def encoding(self, encoder: Any) -> AbstractContextManager[Any]:
        if not hasattr(encoder, "embeddings"):  # GLM-OCR's has rotary positions alone
            return nullcontext()
        return encoder.embeddings.register_forward_pre_hook(_lengths_of_rows)


class GLMTokens(VisionFamily):
    """A video's frames use the image token too, between the tokens that open and close the video."""

    def token_kinds(self, config: Any, ids: Tensor, starts: Tensor) -> Tensor:
        opens = ids == config.video_start_token_id
        edges = opens | (ids == config.video_end_token_id) | starts
        latest_edge = edges.nonzero()[:, 0][edges.cumsum(0) - 1]
        return (ids == config.image_token_id) * torch.where(opens[latest_edge], VIDEO, IMAGE)


@register("glm4v", "glm4v_moe")
class GLM4V(GLMTokens, GridFamily):
    encoder_classes: tuple[type[GLMEncoder], ...] = (GLMEncoder,)
    router = "TopkRouter"
    routing_biases: tuple[str, ...] = ("e_score_correction_bias",)
    splits_at_jumps = False


class _GLM46Encoder(GLMEncoder):
    needs_pixels = False


@register("glm46v", "glm_ocr", "glmga")
class GLM46V(GLM4V, UnbalancedMoE):
    """Its own loss has no load-balancing term, whichever decoder it holds."""

    encoder_classes = (_GLM46Encoder,)
    router = "Router"


def _lengths_of_rows(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The position embedding finds a patch's row of the grid by a [lengths, patches] comparison.

    Stock gives it a length and a row for each frame, which makes that gigabytes for a long video.
    """
    embeddings, _, grid, *coordinates = args
    return embeddings, grid.prod(1), grid, *coordinates
