"""Models whose encoder takes flat patches with their grid, as Qwen's does, but whose positions have one axis."""

from math import prod
from typing import Any

from transformers import PreTrainedModel

from seqshard.patches.families.base import register
from seqshard.patches.families.dense import HyperClovaX, SoftCapped
from seqshard.patches.families.multimodal import ImageTextFamily
from seqshard.patches.vision.encoder import Work
from seqshard.patches.vision.generic import Row
from seqshard.patches.vision.grid import PatchEncoder


class _UntimedEncoder(PatchEncoder):
    """Its processor gives a video's rate, for which the model has no use."""

    arguments = (*PatchEncoder.arguments, "second_per_grid_ts")


@register("exaone4_5", "llava_onevision1_5")
class WithPatches(ImageTextFamily):
    encoder_classes = (_UntimedEncoder,)


@register("hyperclovax_vision_v2")
class HyperClovaXVision(HyperClovaX, WithPatches):
    pass


class _KimiEncoder(PatchEncoder):
    """The frames of a video's chunk attend to each other, and are averaged."""

    keeps_frames_apart = False

    @property
    def merge(self) -> int:
        return self.config.vision_config.merge_kernel_size[0]

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return 3, self.config.vision_config.patch_size, self.config.vision_config.patch_size

    def work(self, row: Row) -> Work:
        area = int(row["image_grid_thw"][0, 1:].prod())
        return super().work(row)._replace(tokens=area // prod(self.config.vision_config.merge_kernel_size))


@register("kimi_k25")
class KimiK25(ImageTextFamily):
    encoder_classes = (_KimiEncoder,)


class _MuseEncoder(PatchEncoder):
    @property
    def merge(self) -> int:
        return self.config.vision_config.merge_size

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return (3 * self.config.vision_config.patch_temporal * self.config.vision_config.patch_size**2,)


@register("muse_glimmer")
class MuseGlimmer(SoftCapped, ImageTextFamily):
    encoder_classes = (_MuseEncoder,)

    def logit_scale(self, model: PreTrainedModel) -> float:
        return model.config.get_text_config().output_multiplier

    def embedded_ids(self, config: Any, ids: Any) -> Any:
        return ids.masked_fill((ids == config.image_token_id) | (ids == config.video_token_id), 0)
