"""Choose the modules that `tile_tokens` applies to, and wrap their forwards.

A mixture's router runs on the whole shard, so its logits and the balance loss are untouched. Its experts are tiled.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from seqshard.errors import UnsupportedModelError
from seqshard.patches.family import Family
from seqshard.patches.placement import forward_attribute
from seqshard.patches.state import patch_of
from seqshard.patches.tiles import Tiling, run_in_tiles

_FEED_FORWARD = ("MLP", "Experts")
_NORM = re.compile("Norm(?![a-z])")  # but not a NormedEmbedding


def check_tiling(decoder: nn.Module, family: Family) -> None:
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers or [decoder]:
        if all(_is_norm(one) for one, _ in _chosen(layer, family)):
            raise UnsupportedModelError(
                f"{type(layer).__name__} has no MLP module, whose forward could be run on tiles. Leave tile_tokens out."
            )


def set_tiles(root: Any) -> None:
    """Makes the modules agree with the patch's `tile_tokens`, which may be None."""
    patch = patch_of(root)
    decoder, tokens = patch.family.decoder(root), patch.levers.tile_tokens
    rows = {} if tokens is None else {module: tokens * count for module, count in _chosen(decoder, patch.family)}
    for module in decoder.modules():
        attributes, name = vars(module), forward_attribute(module)
        present = attributes.get(name)
        if module in rows and isinstance(present, _Tiled):
            present.rows = rows[module]
        elif module in rows:
            attributes[name] = _Tiled(module, present, rows[module])
        elif isinstance(present, _Tiled) and name == "forward" and present.replaced is None:
            del attributes[name]
        elif isinstance(present, _Tiled):
            attributes[name] = present.__wrapped__


def _chosen(parent: nn.Module, family: Family) -> Iterator[tuple[nn.Module, int]]:
    """The outermost MLPs, experts and norms, each with the rows that its input has for one token."""
    for module in parent.children():
        name = _class_name(module)
        if _is_norm(module):
            # Gated DeltaNet gives its norm a row for each head.
            yield module, getattr(parent, "num_v_heads", 1)
        elif name.endswith(_FEED_FORWARD) and not any(map(family.is_router, module.modules())):
            yield module, 1
        else:
            yield from _chosen(module, family)


def _class_name(module: Any) -> str:
    """PEFT's wrapper of a weight changes that weight only during its own call, so it is the one to run again."""
    return type(module.get_base_layer() if hasattr(type(module), "get_base_layer") else module).__name__


def _is_norm(module: nn.Module) -> bool:
    return _NORM.search(_class_name(module)) is not None


class _Tiled:
    """Stands as one instance's forward. An object, so that it survives deepcopy and pickle."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, rows: int) -> None:
        is_stock = getattr(replaced, "__func__", None) is type(module).forward
        self.module, self.replaced, self.rows = module, None if is_stock else replaced, rows

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    # The number of tiles changes with each batch, so no graph of the loop could be used twice.
    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        # Backward keeps `call`, which therefore must not keep the tensors.
        others, count, forward = given | dict.fromkeys(tensors), len(args), self.__wrapped__
        keys = list(tensors)

        def call(*tiles: Tensor) -> Tensor:
            values = others | dict(zip(keys, tiles, strict=True))
            positional = [values.pop(index) for index in range(count)]
            return forward(*positional, **values)  # type: ignore[arg-type]

        inputs = list(tensors.values())
        return run_in_tiles(Tiling(self.module, call, self._token_axis(inputs[0]), self.rows), *inputs)

    def _token_axis(self, states: Tensor) -> int:
        """The longest that the module treats row by row. Some norms have a weight for each head, and so two others."""
        own = self.module.parameters() if _is_norm(self.module) else ()
        sizes = states.shape[: -max((1, *(weight.ndim for weight in own)))]
        return sizes.index(max(sizes))
