"""Qwen-Omni's audio encoders. They attend within windows, so a long sound is split into those."""

from abc import abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.parallel.devices import send_ahead
from seqshard.patches.state import shadowed
from seqshard.patches.structure import has_sharded_weights
from seqshard.patches.vision.encoder import AUDIO, PIXELS, REMEDY, Item, Origin, VisionEncoder, Work, joined, pixels_of
from seqshard.patches.vision.encoder_attention import encoder_arguments
from seqshard.patches.vision.grid import require_gradient

FEATURES, MASK = PIXELS[AUDIO], "feature_attention_mask"
FRAMES_SETTING = "audio_seqlens"
_PADDED = "padded_frames"


class AudioEncoder(VisionEncoder):
    """Convolutions run on each chunk of a spectrogram's frames alone. An item is a few neighbouring chunks."""

    kinds = (AUDIO,)
    arguments = (FEATURES, MASK)
    parts = ("audio_tower",)
    is_varlen = True
    stem: tuple[str, ...]
    """The modules before the blocks, in order."""

    @property
    def width(self) -> int:
        return self.config.audio_config.d_model

    @property
    def chunk(self) -> int:
        """In frames."""
        return 2 * self.config.audio_config.n_window

    @property
    @abstractmethod
    def item_chunks(self) -> int:
        """The fewest whose features depend on no others."""

    @abstractmethod
    def rows(self, frames: int) -> int:
        """What the convolutions make of a chunk of so many frames."""

    @abstractmethod
    def work(self, rows: list[int]) -> Work:
        """Of an item whose chunks have these."""

    @abstractmethod
    def tables(self, rows: list[list[int]]) -> dict[str, Tensor]:
        """What the encoder would work out on its device, from the rows of each item's chunks."""

    def prepare(self, tower: Any, items: list[Item], stack: ExitStack) -> None:
        """Changes to the encoder that last for its call."""

    def tokens(self, frames: int) -> int:
        """Of a whole sound."""
        size = self.item_chunks * self.chunk
        return frames // size * self._work_of(size).tokens + self._work_of(frames % size).tokens

    def example(self, size: int) -> dict[str, Any]:
        frames = size**2 * self.item_chunks * self.chunk // self._work_of(self.item_chunks * self.chunk).tokens
        mask = torch.ones(1, frames, dtype=torch.long)
        return {FEATURES: torch.ones(1, self.config.audio_config.num_mel_bins, frames), MASK: mask}

    def items(self, arguments: dict[str, Any]) -> list[Item]:
        if FEATURES not in arguments:
            return []
        features, bins = pixels_of(arguments, FEATURES, 3), self.config.audio_config.num_mel_bins
        if features.shape[1] != bins:
            raise BatchError(
                f"{FEATURES} has {features.shape[1]} mel bins, but the model takes {bins}. Use its own processor."
            )
        lengths, items = _lengths(arguments.get(MASK), features.shape), []
        for index, (sound, length) in enumerate(zip(features.split([1] * len(lengths)), lengths, strict=True)):
            origin = Origin(f"sound {index} of {FEATURES}", {FRAMES_SETTING: length})
            if not self.tokens(length):
                raise BatchError(f"The {origin.name} has {length} frames, too few for one token. Leave it out.")
            sizes = _cut(length, self.item_chunks * self.chunk)
            for size, stretch in zip(sizes, sound.narrow(2, 0, length).split(sizes, 2), strict=True):
                if (work := self._work_of(size)).tokens:  # pooling may drop a sound's last frames
                    items.append(Item(AUDIO, origin, {FEATURES: stretch}, work))
        return items

    def encode(self, host: Any, items: list[Item], like: Tensor) -> list[Tensor]:
        tower, device, chunks = host.audio_tower, like.device, list(map(self.chunks_of, items))
        counts, lengths = torch.tensor(list(map(len, chunks))), [frames for own in chunks for frames in own]
        features, most = joined(items, FEATURES, device), int(counts.max())
        features = F.pad(features, (0, most * self.chunk - features.shape[2]))
        features = features.unflatten(2, (most, self.chunk)).transpose(1, 2).flatten(0, 1)
        rows = [list(map(self.rows, own)) for own in chunks]
        tables = {
            "chunk_lengths": torch.tensor(lengths),
            "valid_indices": _filled(torch.tensor(list(map(self.rows, lengths))), self.rows(self.chunk)),
            **self.tables(rows),
        }
        features = features.index_select(0, send_ahead(_filled(counts, most), device))
        trains = any(weight.requires_grad for weight in tower.layers.parameters())
        with ExitStack() as stack:
            for name, wanted in ((self.stem[0], False), (self.stem[-1], trains)):
                stack.enter_context(getattr(tower, name).register_forward_hook(partial(require_gradient, wanted)))
            self.prepare(tower, items, stack)
            output = tower(padded_feature=features, **encoder_arguments(tables, device), return_dict=True)
        return [output.last_hidden_state]

    def chunks_of(self, item: Item) -> list[int]:
        return _cut(item.inputs[FEATURES].shape[2], self.chunk)

    def _work_of(self, frames: int) -> Work:
        return self.work(list(map(self.rows, _cut(frames, self.chunk))))


class Qwen25AudioEncoder(AudioEncoder):
    """Each chunk is a window, and a token is the mean of two rows."""

    stem = ("conv1", "conv2")

    @property
    def stem_repeats(self) -> dict[str, float]:
        return {"conv1": 2}

    @property
    def item_chunks(self) -> int:
        return 1 + self.rows(self.chunk) % 2

    def rows(self, frames: int) -> int:
        return ceil(frames / 2)

    def work(self, rows: list[int]) -> Work:
        return Work(sum(rows) // 2, sum(rows), sum(count**2 for count in rows))

    def tables(self, rows: list[list[int]]) -> dict[str, Tensor]:
        edges = _offsets(list(map(sum, rows))).tolist()
        pairs = [torch.arange(start, stop - 1, 2) for start, stop in pairwise(edges)]
        return {"cu_seqlens": _offsets([count for own in rows for count in own]), "pool_indices": torch.cat(pairs)}

    def unreached(self, host: Any) -> list[nn.Module]:
        return [host.audio_tower.audio_bos_eos_token]


class Qwen3AudioEncoder(AudioEncoder):
    """A window has several chunks. The convolutions see a chunk's padding, up to the longest one of the call."""

    stem = ("conv2d1", "conv2d2", "conv2d3", "conv_out")

    @property
    def stem_repeats(self) -> dict[str, float]:
        bins, strides = self.config.audio_config.num_mel_bins, zip(self.stem, (2, 4, 8), strict=False)
        return {name: ceil(bins / by) * ceil(self.chunk / by) / self.rows(self.chunk) for name, by in strides}

    @property
    def item_chunks(self) -> int:
        return max(self.config.audio_config.n_window_infer // self.chunk, 1)

    def rows(self, frames: int) -> int:
        return ceil(frames / 8)

    def work(self, rows: list[int]) -> Work:
        return Work(sum(rows), sum(rows), sum(rows) ** 2)

    def tables(self, rows: list[list[int]]) -> dict[str, Tensor]:
        return {"cu_seqlens": _offsets(list(map(sum, rows)))}

    def in_one_document(self, items: list[Item]) -> list[Item]:
        longest = max(self.chunks_of(item)[0] for item in items)
        if longest < self.chunk:
            return [replace(item, inputs={**item.inputs, _PADDED: torch.tensor([longest])}) for item in items]
        if self.rows(self.chunk) != 13:
            raise BatchError(
                f"audio_config.n_window is {self.chunk // 2}, but transformers counts 13 tokens for each chunk of a "
                "sound, which holds for 50. Set it to 50."
            )
        return items

    def prepare(self, tower: Any, items: list[Item], stack: ExitStack) -> None:
        """All chunks are padded in full here, so what lies beyond their own document's padding is set to 0."""
        widths = torch.tensor([_padded_frames(item, self.chunk) for item in items for _ in self.chunks_of(item)])
        if has_sharded_weights(tower):  # the number of a module's calls must not follow the data
            stack.enter_context(shadowed(tower, "conv_chunksize", len(widths)))
        for name, stride in (("conv2d2", 2), ("conv2d3", 4)) if widths.min() < self.chunk else ():
            is_beyond = torch.arange(0, self.chunk, stride) >= widths[:, None, None, None]
            masks = iter(is_beyond.split(tower.conv_chunksize))
            stack.enter_context(getattr(tower, name).register_forward_pre_hook(partial(_zeroed, masks)))


def _padded_frames(item: Item, default: int) -> int:
    return int(width) if isinstance(width := item.inputs.get(_PADDED), Tensor) else default


def _zeroed(masks: Any, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].masked_fill(send_ahead(next(masks), args[0].device), 0)


def _cut(length: int, size: int) -> list[int]:
    return [min(size, length - start) for start in range(0, length, size)]


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0, dtype=torch.int32)


def _filled(counts: Tensor, width: int) -> Tensor:
    """The flat indices of the first `counts` places in rows of this width."""
    return (torch.arange(width) < counts[:, None]).flatten().nonzero()[:, 0]


def _lengths(mask: Any, shape: torch.Size) -> list[int]:
    if not isinstance(mask, Tensor) or mask.shape != (shape[0], shape[2]):
        found = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else "is missing"
        raise BatchError(f"{MASK} {found}, but {FEATURES} has {shape[0]} sounds of {shape[2]} frames. {REMEDY}")
    mask = mask.cpu()
    if not torch.equal(mask.bool(), torch.arange(shape[2]) < (lengths := mask.long().sum(1))[:, None]):
        raise BatchError(f"{MASK} must be 1 for a sound's frames, and 0 after them. Pad sounds on the right.")
    return lengths.tolist()
