"""What a vision-language family may say about itself."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.vision_utils import get_vision_cu_seqlens, get_vision_position_ids

from seqshard.patches.family import Family

# The values of transformers' `mm_token_type_ids`.
TEXT, IMAGE, VIDEO = 0, 1, 2


class VisionFamily(Family):
    """A text decoder with three-axis rotary positions, and a tower whose features replace placeholder tokens.

    The tower takes flat patches and their `grid_thw`, and treats each frame alone. An image is one frame.
    """

    multimodal_positions = True
    text_between_frames = False
    """Whether each frame of a video is its own run of placeholders, with a timestamp between the runs."""
    video_settings: tuple[str, ...] = ()
    """Further arguments of the forward that hold one number for each video, and that `get_rope_index` takes."""

    def backbone(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model

    def tower(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model.visual

    def hole_position(self, arguments: dict[str, Any]) -> int | None:
        """`get_rope_index` passes over masked tokens, but the stock model calls it only for a batch with media."""
        return 0 if arguments.keys() & {"image_grid_thw", "video_grid_thw"} else None

    def token_kinds(self, config: PreTrainedConfig, ids: Tensor, starts: Tensor) -> Tensor:
        """`TEXT`, `IMAGE` or `VIDEO` for each of the real tokens. `starts` marks those that open a document."""
        return IMAGE * (ids == config.image_token_id) + VIDEO * (ids == config.video_token_id)

    def frame_cost(self, tower_config: PreTrainedConfig, patches: int) -> float:
        """In proportion to the tower's work on one frame."""
        return block_cost(patches, tower_config.hidden_size, keys=patches)

    def encoder_tables(self, tower_config: PreTrainedConfig, grid: Tensor) -> dict[str, Tensor]:
        """What the encoder would work out on its device, row by row of `grid`, by its keyword arguments' names."""
        return {
            "position_ids": get_vision_position_ids(grid, tower_config.spatial_merge_size),
            "cu_seqlens": get_vision_cu_seqlens(grid),
        }

    def encoding(self, tower: Any) -> AbstractContextManager[Any]:
        """Around the encoder's call, in which a row of `grid_thw` stands for a run of frames of one size."""
        return nullcontext()

    def features(self, tower_output: Any) -> list[Tensor]:
        """Each [placeholders, hidden]. The first replaces the embeddings, and the others go to `decoder_inputs`."""
        return [tower_output.pooler_output]

    def decoder_inputs(self, features: list[Tensor], places: Tensor, local_tokens: int) -> dict[str, Any]:
        """The decoder's arguments for those other features, whose rows belong to the local tokens at `places`."""
        return {}


def block_cost(patches: int, width: int, keys: float) -> float:
    """A transformer block's FLOPs over 4 × width: 12 square matrices, then attention to `keys` patches."""
    return patches * (6 * width + keys)
