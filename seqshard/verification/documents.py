"""The documents of a check: random text, and random media as the model's processor would give them."""

from collections.abc import Collection
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from seqshard.patches.families.base import Family, VisionFamily
from seqshard.patches.families.glm4v import GLMTokens
from seqshard.patches.structure import output_vocabulary
from seqshard.patches.vision.encoder import AUDIO, IMAGE, KINDS_ARGUMENT, NOUNS, PIXELS, TEXT, VIDEO
from seqshard.patches.vision.grid import GRIDS, PatchEncoder
from seqshard.patches.vision.padded import Gemma4FrameEncoder
from seqshard.unread import PIXEL_ARGUMENTS

NO_LABEL = -100
Inputs = dict[str, Tensor]
"""A forward's arguments."""
TOKEN_TYPES = (KINDS_ARGUMENT, "token_type_ids")
PER_TOKEN = ("input_ids", "labels", *TOKEN_TYPES)
SMALL, LARGE = 2, 6
"""A medium's sizes, as `VisionEncoder.example` takes them."""
_FRAMES = 2
_WITH_SOUND = "use_audio_in_video"
_SECONDS_PER_FRAME = 1.5


class Writer:
    """Makes the same documents on every rank."""

    def __init__(self, config: PreTrainedConfig, family: Family, media: Collection[str] | None = None) -> None:
        """`media` are the kinds to make, by default all that the model takes."""
        self._config, self._family, self._generator = config, family, torch.Generator().manual_seed(0)
        text = config.get_text_config()
        named = (value for part in (config, text) for key, value in vars(part).items() if "token_i" in key)
        special = {token for value in named for token in (value if isinstance(value, list) else [value])}
        self._plain = torch.tensor([token for token in range(output_vocabulary(config)) if token not in special])
        encoders = family.encoders(config) if isinstance(family, VisionFamily) else ()
        by_kind = {kind: encoder for encoder in encoders for kind in encoder.kinds}
        self.encoders = {kind: by_kind[kind] for kind in sorted(by_kind) if media is None or NOUNS[kind] in media}
        # The stock model says which token types it reads, so that a family that overlooks them is found out.
        stock = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if self.encoders else None
        self._taken: Collection[str] = signature(stock.forward).parameters if stock else ()

    def text(self, length: int, prompt: int = 0) -> Inputs:
        ids = self._plain[torch.randint(len(self._plain), (1, length), generator=self._generator)]
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, NO_LABEL)}

    def forked(self, source: Inputs, kept: int, length: int) -> Inputs:
        """`length` tokens, of which the first `kept` are those of `source`, with its labels and media."""
        own = self.text(length)
        return source | {
            name: torch.cat([values[:, : min(kept, length)], own.get(name, 0 * own["input_ids"])[:, kept:]], 1)
            for name, values in source.items()
            if name in PER_TOKEN
        }

    def medium(self, kind: int, size: int) -> Inputs:
        """The processor's tensors, with other random values each time."""
        return {
            name: torch.randn(values.shape, generator=self._generator)
            if name in PIXEL_ARGUMENTS and values.is_floating_point()
            else values
            for name, values in self._blank(kind, size).items()
        }

    def around(self, kind: int, medium: Inputs, before: int = 2) -> Inputs:
        """So many tokens of text, the medium's tokens, and text with labels."""
        return self._document(*self.tokens_of(kind, medium), before) | medium

    def video_with_sound(self) -> Inputs:
        """As Qwen-Omni takes it: the sound with its markers lies within the video's."""
        video, sound = self.medium(VIDEO, SMALL), self.medium(AUDIO, LARGE)
        ids, kinds = (
            torch.cat([outer[:1], inner[:1], outer[1:-1], inner[1:], outer[-1:]])
            for outer, inner in zip(self.tokens_of(VIDEO, video), self.tokens_of(AUDIO, sound), strict=True)
        )
        return self._document(ids, kinds, 2) | video | sound | {_WITH_SOUND: torch.tensor([True])}

    @property
    def has_video_sound(self) -> bool:
        return {VIDEO, AUDIO} <= self.encoders.keys() and _WITH_SOUND in self._taken

    def _document(self, ids: Tensor, kinds: Tensor, before: int) -> Inputs:
        document, places = self.text(before + len(ids) + 4, prompt=before + len(ids)), slice(before, before + len(ids))
        document["input_ids"][0, places] = ids
        types = torch.full_like(document["input_ids"], TEXT)
        types[0, places] = kinds
        names = {name for name in TOKEN_TYPES if name in self._taken}
        if isinstance(self._family, VisionFamily) and (name := self._family.block_argument(self._config)):
            names.add(name)
        return document | dict.fromkeys(sorted(names), types)

    def tokens_of(self, kind: int, medium: Inputs) -> tuple[Tensor, Tensor]:
        """Its placeholders with the markers around them, and the kind of each token."""
        encoder = self.encoders[kind]
        runs = [item.work.tokens for item in encoder.items(medium)]
        runs = runs if getattr(encoder, "text_between_frames", kind == VIDEO) else [sum(runs)]
        are_frames_images = kind == VIDEO and isinstance(self._family, GLMTokens)
        shown_as = IMAGE if are_frames_images else kind
        placeholder, (start, end) = encoder.placeholder(shown_as), self._markers(shown_as)
        ids = [token for run in runs for token in (start, *[placeholder] * run, end)]
        if are_frames_images:
            start, end = self._markers(VIDEO)
            ids = [start, *ids, end]
        return torch.tensor(ids), kind * (torch.tensor(ids) == placeholder)

    def _markers(self, kind: int) -> list[int]:
        """The tokens that open and close a medium. Where the config names none, any text does."""
        nouns = (NOUNS[kind],) if kind == AUDIO else (NOUNS[kind], "vision")
        names = [[f"{noun}_{side}_token_id" for noun in nouns] for side in ("start", "end")]
        found = [[getattr(self._config, name, None) for name in side] for side in names]
        return [next((token for token in side if token is not None), int(self._plain[-1])) for side in found]

    def _blank(self, kind: int, size: int) -> Inputs:
        encoder = self.encoders[kind]
        if isinstance(encoder, PatchEncoder):  # not square, so that swapped axes show
            grid = torch.tensor([[_FRAMES if kind == VIDEO else 1, size * encoder.merge, 3 * encoder.merge]])
            rates = encoder.video_settings if kind == VIDEO else ()
            blank = {PIXELS[kind]: torch.ones(int(grid.prod()), *encoder.patch_shape), GRIDS[kind]: grid}
            return blank | dict.fromkeys(rates, torch.tensor([_SECONDS_PER_FRAME]))
        example: dict[str, Any] = encoder.example(size)
        if not isinstance(encoder, Gemma4FrameEncoder):
            return example
        frames = {name: torch.cat([values] * _FRAMES) for name, values in example.items()}
        if "num_frames_per_video" in self._taken:
            return frames | {"num_frames_per_video": torch.tensor([_FRAMES])}
        return {name: values[None] for name, values in frames.items()}  # as in transformers 5.17
