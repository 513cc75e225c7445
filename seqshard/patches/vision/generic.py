"""The generic encoder, which calls the model's own `get_image_features` on this rank's items."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from seqshard.errors import BatchError
from seqshard.patches.device_map import CHECKPOINT
from seqshard.patches.state import shadowed
from seqshard.patches.structure import layer_list
from seqshard.patches.vision.encoder import REMEDY, Item, Origin, VisionEncoder, Work, joined, pixels_of
from seqshard.pixels import source_of
from seqshard.unread import PIXEL_ARGUMENTS, Unread, Values

Row = dict[str, Any]


class GenericEncoder(VisionEncoder):
    """By default each row of the processor's tensors is an item, whose tensors the model's method takes by name."""

    axes = 4
    """Of the pixels, which are the first of `arguments`."""
    noun = "image"
    """What an error calls an item."""
    optional: tuple[str, ...] = ()
    """Those of `arguments` that a batch may lack."""
    unused: tuple[str, ...] = ()
    """Those that the stock model takes, and has no use for."""
    casts_pixels = False
    """Whether they get the model's dtype first. Some encoders do not see to that, and Gemma 4's scales them before."""

    @abstractmethod
    def work(self, row: Row) -> Work: ...

    def trimmed(self, row: Row) -> Row:
        """Without what the processor has padded it with for other images of the batch."""
        return row

    def items(self, arguments: dict[str, Any]) -> list[Item]:
        if self.arguments[0] not in arguments:
            if name := next((name for name in self.arguments if name in arguments and name not in self.unused), None):
                raise BatchError(f"The batch has {name}, but {self.arguments[0]} is missing. {REMEDY}")
            return []
        (kind,), rows = self.kinds, map(self.trimmed, self.rows(self.columns(arguments)))
        return [
            Item(kind, Origin(f"{self.noun} {index} of {self.arguments[0]}"), row, self.work(row))
            for index, row in enumerate(rows)
        ]

    def columns(self, arguments: dict[str, Any]) -> dict[str, Values]:
        """Equally long, and the small ones on the host."""
        first, *others = (name for name in self.arguments if name not in self.unused)
        columns = {first: pixels_of(arguments, first, self.axes)}
        for name in others:
            if name not in arguments and name in self.optional:
                continue
            if name not in arguments:
                raise BatchError(f"{first} needs {name} beside it. Pass both, from this model's own processor.")
            values = source_of(arguments[name]) if name in PIXEL_ARGUMENTS else integers(arguments, name)
            if not isinstance(values, Tensor | Unread) or values.shape[:1] != columns[first].shape[:1]:
                raise BatchError(f"{name} needs a row for each of the {len(columns[first])} of {first}. {REMEDY}")
            columns[name] = values
        return columns

    def rows(self, columns: dict[str, Values]) -> Iterable[Row]:
        return cut(columns)

    def encode(self, host: Any, items: list[Item], like: Tensor) -> list[Tensor]:
        _record_hidden_states(modules := self.modules(host))
        with _only_needed_gradients(modules, any(item.needs_gradient for item in items)):
            features = self.features(host, items, like)
        parts = [features] if isinstance(features, Tensor) else features
        return [torch.cat([part.flatten(0, -2) for part in parts]) if parts[1:] else parts[0].flatten(0, -2)]

    def features(self, host: Any, items: list[Item], like: Tensor) -> Any:
        """A tensor or a list of them, with a token's features on the last axis."""
        return host.get_image_features(**self.inputs(items, like), return_dict=True).pooler_output

    def inputs(self, items: list[Item], like: Tensor) -> dict[str, Any]:
        """The model reads `image_sizes` number by number, so they stay on the host."""
        devices = {"image_sizes": torch.device("cpu")}
        inputs = {name: joined(items, name, devices.get(name, like.device)) for name in items[0].inputs}
        cast = (name for name in inputs if self.casts_pixels and "pixel_values" in name)
        return inputs | {name: inputs[name].to(like.dtype) for name in cast}

    def unreached(self, host: Any) -> list[nn.Module]:
        """CLIP's and SigLIP's pooled output, and the blocks after the last whose state is taken."""
        tower = self.modules(host)[0]
        tower = getattr(tower, "vision_model", tower)
        # A checkpoint may have the key though its model ignores it. The plural is VipLLaVA's in transformers 5.17.
        keys = {field.name for field in fields(self.config)} & {"vision_feature_layer", "vision_feature_layers"}
        taken = getattr(self.config, keys.pop()) if keys else None
        names, layers = ["head"], list(layer_list(tower))
        if taken is None:
            return [getattr(tower, name) for name in names if hasattr(tower, name)]
        last = max(index % (len(layers) + 1) for index in ([taken] if isinstance(taken, int) else taken))
        names += ["post_layernorm", *(["layernorm"] if last < len(layers) else [])]
        return [*layers[last:], *(getattr(tower, name) for name in names if hasattr(tower, name))]


class TileEncoder(GenericEncoder):
    """Images, or the tiles, crops or frames that the processor has cut them into, all of one size."""

    arguments: tuple[str, ...] = ("pixel_values", "image_sizes")
    unused: tuple[str, ...] = ("image_sizes",)
    noun = "tile"
    casts_pixels = True

    def __init__(self, config: Any, tokens: Callable[[Any, int], int]) -> None:
        """`tokens` gives the features of a tile, from the config and its patches."""
        super().__init__(config)
        self._tokens = tokens

    @property
    def tile(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return getattr(self.config.vision_config, "num_channels", 3), *_both(self.config.vision_config.image_size)

    def patches(self, shape: tuple[int, ...]) -> int:
        return prod(
            side // step for side, step in zip(shape[-2:], _both(self.config.vision_config.patch_size), strict=True)
        )

    def check_size(self, shape: tuple[int, ...]) -> None:
        if shape[-3:] != self.tile:
            raise BatchError(
                f"{self.arguments[0]} holds tiles of {list(shape[-3:])}, but the encoder takes {list(self.tile)}. "
                "Use this model's own processor."
            )

    def work(self, row: Row) -> Work:
        self.check_size(shape := row["pixel_values"].shape)
        return Work(self._tokens(self.config, patches := self.patches(shape)), patches, patches**2)

    def example(self, size: int) -> Row:
        return {"pixel_values": torch.ones(1, *self.tile)}


def cut(columns: dict[str, Values], axis: int = 0) -> Iterator[Row]:
    """Slices of length 1."""
    if next(iter(columns.values())).shape[axis]:
        for row in zip(*(values.split(1, axis) for values in columns.values()), strict=True):
            yield dict(zip(columns, row, strict=True))


def real_tiles(columns: dict[str, Values]) -> list[Row]:
    """Of [samples, tiles, ...], without the tiles of zeros with which a sample is filled up."""
    name, tiles = next(iter(columns)), [tile for sample in cut(columns) for tile in cut(sample, 1)]
    if isinstance(pixels := columns[name], Unread):
        return [tile for tile in tiles if tile[name].parts]
    return list(compress(tiles, pixels.flatten(2).any(2).flatten().tolist()))


def integers(arguments: dict[str, Any], name: str) -> Tensor:
    """A processor's sizes or positions, on the host. Some give them as lists."""
    try:
        values = torch.as_tensor(arguments[name], device="cpu")
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None or (values.is_floating_point() and values.numel()):
        raise BatchError(f'{name} is not a tensor of integers. Call the processor with return_tensors="pt".')
    return values


def _both(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _record_hidden_states(modules: list[nn.Module]) -> None:
    """Many projectors read them. transformers looks up what to record by the class's name, which FSDP2 changes."""
    for module in modules:
        if isinstance(module, PreTrainedModel):
            dict.setdefault(_CAN_RECORD_REGISTRY, str(type(module)), module._can_record_outputs)


@contextmanager
def _only_needed_gradients(modules: list[nn.Module], pixels_need_them: bool) -> Iterator[None]:
    """Reentrant checkpointing gives a block gradients only if its input requires one.

    transformers sees to that in some encoders and not in others, and also in frozen ones, at the cost of a backward.
    """
    tower = modules[0]
    with ExitStack() as stack:
        if not pixels_need_them and not _is_trained(tower):
            stack.enter_context(shadowed(tower, "forward", torch.no_grad()(tower.forward)))
        for block in (block for module in modules for block in module.modules()):
            if checkpoint := vars(block).get(CHECKPOINT):
                stack.enter_context(shadowed(block, CHECKPOINT, partial(_keeping_gradients, checkpoint, block)))
        yield


def _keeping_gradients(checkpoint: Callable[..., Any], block: nn.Module, call: Any, *inputs: Any) -> Any:
    # The reentrant kind cannot follow what a block gets by name: Llama 4's states, or a rotation that is trained.
    named = tree_leaves(getattr(call, "keywords", {}))
    if not inputs or any(isinstance(one, Tensor) and one.requires_grad for one in named):
        return checkpoint(call, *inputs, use_reentrant=False)
    if torch.is_grad_enabled() and _is_trained(block):
        inputs[0].requires_grad_()
    return checkpoint(call, *inputs)


def _is_trained(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())
