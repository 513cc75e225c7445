"""What the families that take images have in common: the generic encoder, or Qwen's scheme."""

from typing import Any

from seqshard.patches.families.base import VisionFamily
from seqshard.patches.families.moe import UnbalancedMoE
from seqshard.patches.vision.encoder import VisionEncoder
from seqshard.patches.vision.generic import TileEncoder
from seqshard.patches.vision.grid import GRIDS, GridEncoder


class ImageTextFamily(VisionFamily, UnbalancedMoE):
    """A model whose `get_image_features` encodes each image or tile alone, all of the encoder's `image_size`.

    Its own head has none of the decoder's transforms of the logits, nor its load-balancing loss.
    """

    def image_tokens(self, config: Any, patches: int) -> int:
        """The features that an image or tile of so many patches gives, by the full model's `config`."""
        return patches

    def encoders(self, config: Any) -> tuple[VisionEncoder, ...]:
        return super().encoders(config) or (TileEncoder(config, self.image_tokens),)


class GridFamily(VisionFamily):
    """A text decoder with three-axis rotary positions, and an encoder in Qwen's scheme."""

    multimodal_positions = True
    encoder_classes: tuple[type[VisionEncoder], ...] = (GridEncoder,)

    def hole_position(self, arguments: dict[str, Any]) -> int | None:
        """`get_rope_index` passes over masked tokens, but the stock model calls it only for a batch with media."""
        return 0 if arguments.keys() & GRIDS.values() else None
