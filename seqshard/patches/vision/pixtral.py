"""Pixtral's encoder, as in Mistral 3: images of any size, whose patches pass through the blocks as one row."""

from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.vision.encoder import REMEDY, Item, Work
from seqshard.patches.vision.encoder_attention import EncoderAttentionConfig, EncoderSpans
from seqshard.patches.vision.generic import GenericEncoder, Row


class PixtralEncoder(GenericEncoder):
    arguments = ("pixel_values", "image_sizes")
    is_varlen = True

    @property
    def _side(self) -> int:
        """A token's, in pixels."""
        return self.config.vision_config.patch_size * getattr(self.config, "spatial_merge_size", 1)

    def trimmed(self, row: Row) -> Row:
        pixels, sizes = row["pixel_values"], row["image_sizes"][0].tolist()
        fits = row["image_sizes"].shape == (1, 2) and all(
            self._side <= size <= most for size, most in zip(sizes, pixels.shape[2:], strict=True)
        )
        if not fits:
            raise BatchError(f"image_sizes holds {sizes}, for pixels of {list(pixels.shape[2:])}. {REMEDY}")
        return row | {"pixel_values": pixels.narrow(2, 0, sizes[0]).narrow(3, 0, sizes[1])}

    def work(self, row: Row) -> Work:
        (height, width), step = row["pixel_values"].shape[2:], self.config.vision_config.patch_size
        patches = (height // step) * (width // step)
        return Work((height // self._side) * (width // self._side), patches, patches**2)

    def example(self, size: int) -> Row:
        side = min(size, self.config.vision_config.image_size // self._side) * self._side
        pixels = torch.ones(1, self.config.vision_config.num_channels, side, side)
        return {"pixel_values": pixels, "image_sizes": torch.tensor([[side, side]])}

    def features(self, host: Any, items: list[Item], like: Tensor) -> Any:
        """For any attention function but flash's, the encoder would build a dense mask over all its images."""
        if sum(item.work.tokens for item in items) == 1:  # Mistral 3 would squeeze a lone token's axis away
            return self.features(host, items * 2, like)[:1]
        tower, spans = self.modules(host)[0], EncoderSpans([[item.work.patches for item in items]], like.device)
        with shadowed(tower, "config", EncoderAttentionConfig(tower.config, patch_of(host))):
            output = host.get_image_features(**self.inputs(items, like), seqshard_spans=spans, return_dict=True)
        return output.pooler_output
