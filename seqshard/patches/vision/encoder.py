"""`VisionEncoder`: what seqshard must know about one way of turning media into features for placeholder tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.parallel.devices import send_ahead
from seqshard.pixels import source_of
from seqshard.unread import PIXEL_ARGUMENTS, Unread, Values, concatenate, read

TEXT, IMAGE, VIDEO, AUDIO = 0, 1, 2, 3
"""The values of transformers' `mm_token_type_ids`."""
KINDS_ARGUMENT = "mm_token_type_ids"
NOUNS = {IMAGE: "image", VIDEO: "video", AUDIO: "audio"}
PIXELS = {IMAGE: "pixel_values", VIDEO: "pixel_values_videos", AUDIO: "input_features"}
REMEDY = (
    "Pass what the processor gave for each sample, joined in the samples' order, and never truncate within "
    "or before an image or video whose pixels you keep."
)


class Work(NamedTuple):
    """An item's, in the encoder."""

    tokens: int
    """The features that it gives."""
    patches: int
    """The rows that pass through the encoder's blocks."""
    pairs: float
    """Of patches that attend to each other, in an average block."""


@dataclass(frozen=True, eq=False)
class Origin:
    """The image, video or sound that an item is, or is a part of. It must lie within one document."""

    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    """What its positions depend on, by the arguments' names."""


@dataclass(frozen=True, eq=False)
class Item:
    """What an encoder treats alone: an image, a tile that is encoded apart, a frame, or a stretch of a sound."""

    kind: int
    origin: Origin
    inputs: dict[str, Values]
    """Its part of the processor's tensors. The large ones are views, which may be on the host or not decoded yet."""
    work: Work

    @property
    def pixels(self) -> list[Values]:
        return [values for name, values in self.inputs.items() if name in PIXEL_ARGUMENTS]

    @property
    def needs_gradient(self) -> bool:
        return any(isinstance(values, Tensor) and values.requires_grad for values in self.inputs.values())

    @cached_property
    def outline(self) -> tuple[Any, ...]:
        """All of it but the values of the pixels that are in memory."""
        return self.kind, *(
            values.key if isinstance(values, Unread) else (*values.shape, name in PIXEL_ARGUMENTS or _hash(values))
            for name, values in self.inputs.items()
        )

    @property
    def is_unread(self) -> bool:
        """Then its `outline` tells it from any other."""
        return all(isinstance(values, Unread) for values in self.pixels)


class VisionEncoder(ABC):
    """Made from the full model's config. The `host` is the module that has the stock `get_image_features`.

    With sharded weights, each call of a module is a collective. So all ranks call `encode` once or not at all, and it
    runs the same modules whatever its items are.
    """

    kinds: tuple[int, ...] = (IMAGE,)
    arguments: tuple[str, ...] = ("pixel_values",)
    """Those of the forward that it honours."""
    parts: tuple[str, ...] = ()
    """The host's children that it runs, the one with the blocks first. By default all but the decoder."""
    is_varlen = False
    """Whether its attention takes all items as one row, which seqshard then serves with one varlen call."""
    needs_pixels = True
    """With three axes, whether a placeholder without pixels is an error. Else it is text, as in the stock model."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def items(self, arguments: dict[str, Any]) -> list[Item]:
        """Those of each kind in the order of their placeholders. It raises `BatchError`, and reads no unread value."""

    @abstractmethod
    def example(self, size: int) -> dict[str, Any]:
        """What the processor could give for one blank medium. `size` is 1 for the least work, and else roughly
        the tokens along its side, if the model lets that vary."""

    @abstractmethod
    def encode(self, host: Any, items: list[Item], like: Tensor) -> list[Tensor]:
        """Each [the items' tokens, hidden]. The first replaces embeddings, and the others go to `decoder_inputs`.

        `like` has the encoder's device, and the embeddings' dtype.
        """

    @property
    def width(self) -> int:
        """Of its blocks."""
        return self.config.vision_config.hidden_size

    @property
    def stem_repeats(self) -> dict[str, float]:
        """How often those convolutions run for each patch that do so more than once, by their names."""
        return {}

    def cost(self, item: Item) -> float:
        """A block's FLOPs over 4 × width: 12 square matrices, then attention."""
        return 6 * self.width * item.work.patches + item.work.pairs

    def placeholder(self, kind: int) -> int:
        return getattr(self.config, f"{NOUNS[kind]}_token_id")

    def modules(self, model: Any) -> list[nn.Module]:
        """The encoder and its projector, of a model or of its host."""
        host = host_within(model)
        if self.parts:
            return [getattr(host, name) for name in self.parts]
        decoder = host.get_decoder()
        children = [child for child in host.children() if decoder not in child.modules()]
        return sorted(children, key=lambda child: child is not host.get_encoder("image"))

    def is_in(self, host: Any) -> bool:
        if self.parts:
            return all(getattr(host, name, None) is not None for name in self.parts)
        return host.get_encoder("image") not in (None, host)

    def objection(self, host: Any) -> str | None:
        """Why it cannot take items in this model as it is now, and the remedy, if it cannot."""
        return None

    def unreached(self, host: Any) -> list[nn.Module]:
        """Those within `modules` that no feature depends on."""
        return []

    def check_placeholders(self, items: list[Item], runs: list["Run"]) -> None:  # noqa: B027
        """Raise a `BatchError` if the model needs more of these runs than that their lengths add up."""

    def in_one_document(self, items: list[Item]) -> list[Item]:
        """All of a document's, with whatever else their features depend on when the stock model sees it alone."""
        return items

    def positions(self, host: Any, document: "Shown") -> Tensor:
        """[tokens, 3], for a document with media. Only the first encoder of a family with three axes is asked."""
        raise NotImplementedError

    def decoder_inputs(self, features: list[Tensor], places: Tensor, local_tokens: int) -> dict[str, Any]:
        """The decoder's arguments for those other features, whose rows belong to the local tokens at `places`."""
        return {}


class Run(NamedTuple):
    """Neighbouring placeholders of one kind."""

    kind: int
    length: int
    place: str
    """As an error names it."""


class Shown(NamedTuple):
    """One document with media. Each tensor is [1, tokens]."""

    ids: Tensor | None
    kinds: Tensor
    attended: Tensor
    settings: dict[str, list[Any]]
    """Those of its media's origins, in order."""


def host_within(model: Any) -> Any:
    """Llama 4 has no module between the model and its encoder."""
    base = getattr(model, "base_model", model)
    return base if hasattr(base, "get_image_features") else model


def pixels_of(arguments: dict[str, Any], name: str, axes: int | None = None) -> Values:
    pixels = source_of(arguments[name])
    if not isinstance(pixels, Tensor | Unread) or not pixels.dtype.is_floating_point:
        raise BatchError(f'{name} is not a floating-point tensor. Call the processor with return_tensors="pt".')
    if axes is not None and pixels.ndim != axes:
        raise BatchError(
            f"{name} has shape {list(pixels.shape)}, but this model's processor gives {axes} axes. {REMEDY}"
        )
    return pixels


def joined(items: list[Item], name: str, device: torch.device, fill: int = 0) -> Tensor:
    """These items' parts of one tensor, on `device`. From the host, by one copy that the host does not wait for."""
    parts = [read(item.inputs[name]) for item in items]
    if device.type != "cuda" or any(part.requires_grad or not part.is_cpu for part in parts):
        return read(concatenate([part.to(device) for part in parts], fill))
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        return send_ahead(read(concatenate(parts, fill)), device)
    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    pinned = torch.empty(sum(map(len, parts)), *parts[0].shape[1:], dtype=dtype, device="cpu", pin_memory=True)
    return torch.cat(parts, out=pinned).to(device, non_blocking=True)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _hash(values: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(raw_bytes(values))
