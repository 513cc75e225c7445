"""GLM-4V, dense and MoE."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from seqshard.patches.family import register
from seqshard.patches.vision import IMAGE, VIDEO, VisionFamily


@register("glm4v", "glm4v_moe")
class GLM4V(VisionFamily):
    """A video's frames use the image token too, between the tokens that open and close the video."""

    router = "TopkRouter"
    text_between_frames = True

    def token_kinds(self, config: PreTrainedConfig, ids: Tensor, starts: Tensor) -> Tensor:
        opens = ids == config.video_start_token_id
        edges = opens | (ids == config.video_end_token_id) | starts
        latest_edge = edges.nonzero()[:, 0][edges.cumsum(0) - 1]
        return (ids == config.image_token_id) * torch.where(opens[latest_edge], VIDEO, IMAGE)
