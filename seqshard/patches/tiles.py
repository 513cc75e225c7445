"""Run a token-wise module on tiles of tokens, keep only its input, and run each tile again in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.precision import accumulator_dtype
from seqshard.patches.replay import RandomState, current_autocast
from seqshard.patches.whole_weights import sharding_hooks_off, with_whole_weights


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
        whole, tiles = None, self.tiles(inputs[0])
        with sharding_hooks_off(self.module):
            for tile in tiles:
                part = self.call(*(states[tile] for states in inputs))
                if not isinstance(part, Tensor):
                    raise UnsupportedModelError(
                        f"{type(self.module).__name__} returns a {type(part).__name__}, not one tensor, so its tiles "
                        "cannot be put together. Leave tile_tokens out."
                    )
                whole = part if len(tiles) == 1 else self.placed(whole, part, tile, inputs[0])
        assert whole is not None
        return whole

    def placed(self, whole: Tensor | None, part: Tensor, tile: tuple[slice, ...], like: Tensor) -> Tensor:
        """Written in place, because a concatenation would hold everything twice."""
        if whole is None:
            whole = part.new_empty(*part.shape[: self.axis], like.shape[self.axis], *part.shape[self.axis + 1 :])
        whole[tile] = part
        return whole


def run_in_tiles(tiling: Tiling, *inputs: Tensor) -> Tensor:
    module = tiling.module
    if not torch.is_grad_enabled() or not any(one.requires_grad for one in (*inputs, *module.parameters())):
        return with_whole_weights(module, tiling.run, *inputs)
    anchor = torch.empty(0, device=inputs[0].device, requires_grad=True)
    keeper = _Keep.apply(anchor, *(states.detach() for states in inputs))

    def run(*given: Tensor) -> Tensor:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return _Tiles.apply(tiling, keeper, *given, *weights)

    return with_whole_weights(module, run, *inputs)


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
        with _detached(tiling.module, ctx.weights) as weights, sharding_hooks_off(tiling.module), ctx.random.replayed():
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


@contextmanager
def _detached(module: nn.Module, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Puts leaves in the weights' places, so that a hook on a weight sees only the sum over the tiles."""
    leaves = {id(weight): nn.Parameter(weight.detach()) for weight in weights}
    places = [
        (child._parameters, name, weight)
        for child in module.modules()
        for name, weight in child._parameters.items()
        if id(weight) in leaves
    ]
    if len({id(weight) for *_, weight in places}) != len(leaves):
        raise RuntimeError(
            f"The weights of a {type(module).__name__} were replaced between forward and backward, so its tiles "
            "cannot be run again. Call backward first, or leave tile_tokens out."
        )
    for owner, name, weight in places:
        owner[name] = leaves[id(weight)]
    try:
        yield list(leaves.values())
    finally:
        for owner, name, weight in places:
            owner[name] = weight
