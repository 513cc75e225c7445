"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: Qwen-VL's encoders, one for audio, and positions that follow time."""

from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.patches.families.base import register
from seqshard.patches.families.moe import MoE
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.families.qwen2_vl import Qwen25Encoder
from seqshard.patches.families.qwen3_vl import Qwen3Encoder
from seqshard.patches.vision.audio import FRAMES_SETTING, AudioEncoder, Qwen3AudioEncoder, Qwen25AudioEncoder
from seqshard.patches.vision.encoder import AUDIO, NOUNS, REMEDY, TEXT, VIDEO, Item, Run, Shown
from seqshard.patches.vision.grid import GRIDS, GridEncoder

_SECONDS, _WITH_SOUND = "video_second_per_grid", "use_audio_in_video"
_NO_TOKEN = -1


class OmniEncoder(GridEncoder):
    """With `use_audio_in_video`, a video's placeholders take turns with those of its sound."""

    video_settings: tuple[str, ...] = (_SECONDS,)
    arguments: tuple[str, ...] = (*GridEncoder.arguments, _SECONDS, _WITH_SOUND)
    needs_pixels = False
    text_between_frames = False
    audio: type[AudioEncoder]

    def items(self, arguments: dict[str, Any]) -> list[Item]:
        items, with_sound = super().items(arguments), bool(arguments.get(_WITH_SOUND))
        for origin in {item.origin for item in items if item.kind == VIDEO}:
            origin.settings[_WITH_SOUND] = with_sound
        return items

    def check_placeholders(self, items: list[Item], runs: list[Run]) -> None:
        """`positions` does, where a video's are seen together with its sound's."""

    def positions(self, host: Any, document: Shown) -> Tensor:
        settings, attended = document.settings, document.attended
        grids = {name: torch.tensor(settings[name]) for name in GRIDS.values() if name in settings}
        if GRIDS[VIDEO] in grids and _SECONDS not in settings:
            raise BatchError(f"A video's positions follow {_SECONDS}, which is missing. {REMEDY}")
        ids = torch.full_like(document.kinds, _NO_TOKEN)
        if grids:  # without any, the stock model counts the tokens
            ids[attended] = self._media_ids(document)
        axes, _ = host.get_rope_index(
            ids,
            **grids,
            attention_mask=attended.long(),
            use_audio_in_video=any(settings.get(_WITH_SOUND, ())),
            audio_seqlens=torch.tensor(settings.get(FRAMES_SETTING, [])),
            second_per_grids=torch.tensor(list(map(float, settings.get(_SECONDS, ())))),
        )
        return axes[:, 0].T

    def _media_ids(self, document: Shown) -> Tensor:
        """The attended tokens' ids, with only the media's own left in.

        `get_rope_index` counts media by their start tokens, though a model may well have written one in its text. It
        takes for granted that each medium is one run with its own start and end tokens.
        """
        config, settings, kinds = self.config, document.settings, document.kinds[document.attended]
        sizes = {kind: [prod(grid) // self.merge**2 for grid in settings.get(name, ())] for kind, name in GRIDS.items()}
        sizes[AUDIO] = list(map(self.audio(config).tokens, settings.get(FRAMES_SETTING, ())))
        given = None if document.ids is None else document.ids[document.attended]
        ids, stop, free = torch.full_like(kinds, _NO_TOKEN), 0, 0
        for kind in sizes:
            ids[kinds == kind] = self.placeholder(kind)
        for is_medium, group in groupby(kinds.tolist(), TEXT.__ne__):
            start, stop = stop, stop + len(run := list(group))
            if not is_medium:
                continue
            held = self._kinds_in(run, any(settings.get(_WITH_SOUND, ())))
            place = f"The {NOUNS[run[0]]} placeholders at token {start} of a document"
            if len(run) != sum(map(run.count, held)) or any(run.count(one) != sizes[one].pop(0) for one in held):
                raise BatchError(f"{place} are not those of exactly one {NOUNS[run[0]]}. {REMEDY}")
            openers = [config.audio_start_token_id if one == AUDIO else config.vision_start_token_id for one in held]
            first = start - len(held)
            is_opened = first >= free and (given is None or given[first:start].tolist() == openers)
            if not is_opened or (free := stop + len(held)) > len(ids):
                raise BatchError(
                    f"{place} lack the start or end tokens by which the model finds their positions. Keep those "
                    "that the chat template and the processor put around them."
                )
            ids[first:start] = torch.tensor(openers)
        return ids

    @staticmethod
    def _kinds_in(run: list[int], with_sound: bool) -> tuple[int, ...]:
        if run[0] != VIDEO:
            return (run[0],)
        if with_sound and AUDIO not in run:
            raise BatchError(
                f"{_WITH_SOUND} is set, but a video has no sound, and the stock model would give it wrong positions. "
                "Give every video of the batch a sound, or none."
            )
        if AUDIO in run and not with_sound:
            raise BatchError(f"A video's placeholders are mixed with a sound's. Pass {_WITH_SOUND}=True to the model.")
        return (VIDEO, AUDIO) if with_sound else (VIDEO,)


class OmniFamily(GridFamily):
    def hole_position(self, arguments: dict[str, Any]) -> int:
        return 1

    def check_inputs(self, config: Any, arguments: dict[str, Any]) -> None:
        positions = arguments.get("position_ids")
        has_three_axes = isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 3
        if arguments.get(_WITH_SOUND) and GRIDS[VIDEO] in arguments and has_three_axes:
            raise BatchError(
                "All three axes of position_ids fall where a video's sound begins, as they do where a document "
                "does. Leave them out, or put the text's positions in front of them: [4, batch, length]."
            )


class Qwen25OmniEncoder(OmniEncoder, Qwen25Encoder):
    audio = Qwen25AudioEncoder


@register("qwen2_5_omni_thinker")
class Qwen25Omni(OmniFamily):
    encoder_classes = (Qwen25OmniEncoder, Qwen25AudioEncoder)
    splits_at_jumps = False


class Qwen3OmniEncoder(OmniEncoder, Qwen3Encoder):
    audio = Qwen3AudioEncoder


@register("qwen3_omni_moe_thinker")
class Qwen3Omni(OmniFamily, MoE):
    """The times of a video's frames are not rounded, so from there on the positions may be fractions."""

    encoder_classes = (Qwen3OmniEncoder, Qwen3AudioEncoder)

    def first_stage_layers(self, config: Any) -> int:
        return len(config.vision_config.deepstack_visual_indexes)
