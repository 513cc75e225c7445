"""`tile_tokens`: run MLPs and norms on tiles of tokens, keep only their input, and run each tile again in backward.

A mixture of experts' router runs on the full shard, so its logits and the load-balancing loss are untouched. Its
experts are tiled.

FSDP2 and ZeRO-3 gather and release a module's weights in hooks around its call, and from there arrange the same for
backward. A call for each tile would be a collective for each tile, and ranks have different numbers of tiles. So the
weights are gathered once, around all tiles.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.fsdp import FSDPModule

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.rng import RandomState, current_autocast
from seqshard.patches.checks.modules import is_attention
from seqshard.patches.device_map import forward_attribute
from seqshard.patches.families.base import Family
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import base_of, has_split_experts, layers_of

_FEED_FORWARD = ("MLP", "Experts")
_NORM = re.compile("(?<!QK)Norm(?![a-z])")  # but not a NormedEmbedding, or ZAYA's norm of two tensors
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_SHARDING_PACKAGES = ("deepspeed.runtime.zero", "torch.distributed.fsdp")


def check_tiling(decoder: nn.Module, family: Family) -> None:
    layers = layers_of(decoder) or [decoder]
    if all(_is_norm(one) for layer in layers for one, _ in _chosen(layer, family)):
        raise UnsupportedModelError(
            f"{type(layers[0]).__name__} has no MLP module, whose forward could be run on tiles. Leave tile_tokens out."
        )


def set_tiles(root: Any) -> None:
    """Makes the modules agree with the patch's `tile_tokens`, which may be None."""
    patch = patch_of(root)
    decoder, tokens = patch.family.decoder(root), patch.memory_options.tile_tokens
    rows = {} if tokens is None else {module: tokens * count for module, count in _chosen(decoder, patch.family)}
    # Split experts are tiled within their exchange.
    set_forwards(decoder, _Tiled, {module: count for module, count in rows.items() if not has_split_experts(module)})


def set_forwards(decoder: nn.Module, kind: type["TiledForward"], rows: dict[nn.Module, int]) -> None:
    """Gives these modules such a forward, with so many rows in a tile, and takes it from all others."""
    for module in decoder.modules():
        attributes, name = vars(module), forward_attribute(module)
        present = attributes.get(name)
        if module in rows and isinstance(present, kind):
            present.rows = rows[module]
        elif module in rows:
            attributes[name] = kind(module, present, rows[module])
        elif isinstance(present, kind) and name == "forward" and present.replaced is None:
            del attributes[name]
        elif isinstance(present, kind):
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
    return type(base_of(module)).__name__


def _is_norm(module: nn.Module) -> bool:
    """DBRX has the word in the name of its attention block, too."""
    return _NORM.search(_class_name(module)) is not None and not any(map(is_attention, module.modules()))


class TiledForward:
    """Stands as one instance's forward. An object, so that it survives deepcopy and pickle."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, rows: int) -> None:
        is_stock = getattr(replaced, "__func__", None) is type(module).forward
        self.module, self.replaced, self.rows = module, None if is_stock else replaced, rows

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or type(self.module).forward.__get__(self.module)


class _Tiled(TiledForward):
    # The number of tiles changes with each batch, so no graph of the loop could be used twice.
    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        # Backward keeps `call`, which therefore must not keep the tensors.
        others, count, forward = given | dict.fromkeys(tensors), len(args), self.__wrapped__
        keys, inputs = list(tensors), list(tensors.values())
        # DBRX's experts get states with a batch axis, and their routing without.
        is_flat = [states.ndim < inputs[0].ndim for states in inputs]

        def call(*tiles: Tensor) -> Tensor:
            values = others | {
                key: one[0] if flat else one for key, one, flat in zip(keys, tiles, is_flat, strict=True)
            }
            positional = [values.pop(index) for index in range(count)]
            return forward(*positional, **values)  # type: ignore[arg-type]

        inputs = [states[None] if flat else states for states, flat in zip(inputs, is_flat, strict=True)]
        return run_in_tiles(Tiling(self.module, call, self._token_axis(inputs[0]), self.rows), *inputs)

    def _token_axis(self, states: Tensor) -> int:
        """The longest that the module treats row by row. Some norms have a weight for each head, and so two others."""
        own = self.module.parameters() if _is_norm(self.module) else ()
        sizes = states.shape[: -max((1, *(weight.ndim for weight in own)))]
        return sizes.index(max(sizes))


@dataclass(frozen=True)
class Tiling:
    module: nn.Module
    call: Callable[..., Tensor]
    """The module's own forward, of the tensors that have a row for each token."""
    axis: int
    rows: int

    def tiles(self, states: Tensor) -> list[tuple[slice, ...]]:
        starts = range(0, max(states.shape[self.axis], 1), self.rows)
        return [(*[slice(None)] * self.axis, slice(start, start + self.rows)) for start in starts]

    def run(self, *inputs: Tensor) -> Tensor:
        full, tiles = None, self.tiles(inputs[0])
        with sharding_hooks_off(self.module):
            for tile in tiles:
                part = self.call(*(states[tile] for states in inputs))
                if not isinstance(part, Tensor):
                    raise UnsupportedModelError(
                        f"{type(self.module).__name__} returns a {type(part).__name__}, not one tensor, so its tiles "
                        "cannot be put together. Leave tile_tokens out."
                    )
                full = part if len(tiles) == 1 else self.placed(full, part, tile, inputs[0])
        assert full is not None
        return full

    def placed(self, full: Tensor | None, part: Tensor, tile: tuple[slice, ...], like: Tensor) -> Tensor:
        """Written in place, because a concatenation would hold everything twice."""
        if full is None:
            full = part.new_empty(*part.shape[: self.axis], like.shape[self.axis], *part.shape[self.axis + 1 :])
        full[tile] = part
        return full


def run_in_tiles(tiling: Tiling, *inputs: Tensor) -> Tensor:
    module = tiling.module
    if not torch.is_grad_enabled() or not any(one.requires_grad for one in (*inputs, *module.parameters())):
        return with_gathered_weights(module, tiling.run, *inputs)
    keeper = keep_inputs(*inputs)

    def run(*given: Tensor) -> Tensor:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return _Tiles.apply(tiling, keeper, *given, *weights)

    return with_gathered_weights(module, run, *inputs)


def keep_inputs(*inputs: Tensor) -> Tensor:
    """A tensor whose `grad_fn` has saved them."""
    anchor = torch.empty(0, device=inputs[0].device, requires_grad=True)
    return _Keep.apply(anchor, *(states.detach() for states in inputs))


class _Keep(torch.autograd.Function):
    """Saves the inputs before the work is done, not after it.

    Checkpointing ends a layer's second run at the last tensor that is saved, so an MLP at the end is left out of it.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.count = len(inputs)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * (1 + ctx.count)


class _Tiles(torch.autograd.Function):
    """The weights are inputs too, so each gets one gradient, and the hooks of DDP, FSDP2 and ZeRO fire once."""

    @staticmethod
    def forward(ctx: Any, tiling: Tiling, keeper: Any, *tensors: Tensor) -> Tensor:
        count, device = keeper.grad_fn.count, tensors[0].device
        ctx.tiling, ctx.keeper, ctx.weights = tiling, keeper.grad_fn, tensors[count:]
        ctx.dtypes = [states.dtype for states in tensors[:count]]  # a child's FSDP2 hook may have cast them
        ctx.random, ctx.autocast = RandomState(device), current_autocast(device)
        ctx.adapters = adapters_in_use(tiling.module)
        with ctx.autocast:
            # Detached, because a view could not be changed in place later.
            return tiling.run(*tensors[:count]).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tiling, inputs = ctx.tiling, ctx.keeper.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        totals: list[Tensor | None] = [None] * len(wanted)
        tiles = tiling.tiles(inputs[0])
        with (
            detached_weights(tiling.module, ctx.weights, ctx.adapters) as weights,
            sharding_hooks_off(tiling.module),
            ctx.random.replayed(),
        ):
            for tile in tiles:
                own = [
                    states[tile].detach().to(dtype).requires_grad_(needs)
                    for states, dtype, needs in zip(inputs, ctx.dtypes, wanted, strict=False)
                ]
                for index, part in _gradients(ctx, own, weights, gradient[tile]):
                    total = totals[index]
                    if len(tiles) == 1:
                        totals[index] = part
                    elif index < len(inputs):
                        totals[index] = tiling.placed(total, part, tile, inputs[index])
                    elif total is None:
                        totals[index] = part.to(accumulator_dtype(part.dtype), copy=True)
                    else:
                        total.add_(part)
        return None, None, *totals  # autograd rounds each sum to its weight's dtype


def _gradients(ctx: Any, inputs: list[Tensor], weights: list[Tensor], gradient: Tensor) -> list[tuple[int, Tensor]]:
    """One tile's, by their places among the inputs and weights. An adapter that is off gets none."""
    with torch.enable_grad(), ctx.autocast:
        output = ctx.tiling.call(*inputs)
    if not output.requires_grad:
        return []
    leaves = {index: leaf for index, leaf in enumerate((*inputs, *weights)) if leaf.requires_grad}
    parts = torch.autograd.grad(output, list(leaves.values()), gradient, allow_unused=True)
    return [(index, part) for index, part in zip(leaves, parts, strict=True) if part is not None]


def adapters_in_use(module: nn.Module) -> list[list[str]]:
    """Of each of PEFT's layers."""
    layers: list[Any] = [one for one in module.modules() if hasattr(type(one), "disable_adapters")]
    return [[] if layer.disable_adapters else list(layer.active_adapters) for layer in layers]


@contextmanager
def detached_weights(module: nn.Module, weights: Sequence[Tensor], adapters: list[list[str]]) -> Iterator[list[Tensor]]:
    """Puts leaves in the weights' places, so that a hook on a weight sees only the sum over the tiles.

    `weights` and `adapters` are those of the forward.
    """
    leaves = {id(weight): nn.Parameter(weight.detach()) for weight in weights}
    places = [
        (child._parameters, name, weight)
        for child in module.modules()
        for name, weight in child._parameters.items()
        if id(weight) in leaves
    ]
    if len({id(weight) for *_, weight in places}) != len(leaves) or adapters_in_use(module) != adapters:
        raise RuntimeError(
            f"The weights of a {type(module).__name__} were replaced between forward and backward, or its adapters "
            "switched, so its tiles cannot be run again. Call backward first, or leave tile_tokens out."
        )
    for owner, name, weight in places:
        owner[name] = leaves[id(weight)]
    try:
        yield list(leaves.values())
    finally:
        for owner, name, weight in places:
            owner[name] = weight


def with_gathered_weights(module: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, as if it were the forward of all those children at once, so that their hooks surround it."""
    for child in reversed(hooked_children(module)):
        is_unit = isinstance(child, FSDPModule) or getattr(child, "_z3_leaf", False)
        if is_unit or list(child.parameters(recurse=False)):
            function = partial(_as_forward_of, child, function)
    return function(*inputs)


@contextmanager
def sharding_hooks_off(module: nn.Module) -> Iterator[None]:
    """Any other hook of a child still runs."""
    with ExitStack() as stack:
        for child in hooked_children(module):
            stack.enter_context(_only_hooks(child, sharding=False))
        yield


def _as_forward_of(child: nn.Module, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with ExitStack() as stack:

        def forward(*given: Tensor) -> Tensor:
            stack.close()  # `function` will call the child as it really is
            result = function(*given)
            stack.enter_context(_only_hooks(child, sharding=True))
            return result

        stack.enter_context(_only_hooks(child, sharding=True))
        stack.enter_context(shadowed(child, "forward", forward))
        return child._call_impl(*inputs)


@contextmanager
def _only_hooks(child: nn.Module, *, sharding: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for name in _HOOKS:
            hooks = {key: hook for key, hook in vars(child)[name].items() if is_sharding_hook(hook) == sharding}
            stack.enter_context(shadowed(child, name, hooks))
        yield


def hooked_children(module: nn.Module) -> list[nn.Module]:
    _, *children = module.modules()
    return [child for child in children if any(map(is_sharding_hook, child._forward_pre_hooks.values()))]


def is_sharding_hook(hook: Any) -> bool:
    # DeepSpeed's profiling decorator hides the module of some of its hooks.
    return (getattr(hook, "__module__", None) or "").startswith((*_SHARDING_PACKAGES, "deepspeed.utils.nvtx"))
