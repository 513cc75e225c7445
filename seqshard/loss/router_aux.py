"""The routers' load-balancing loss and the experts' load, over the real tokens of many ranks.

The loss is `experts · Σₑ countₑ · probₑ / rows²`, with both sums over all routed layers and tokens, as in transformers.
Its gradient cannot follow the graph from the logits, as reentrant checkpointing builds none in forward. Instead each
layer adds it as backward passes through, when the counts of all ranks have long been known.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.parallel.precision import accumulator_dtype
from seqshard.parallel.sync import BatchSync


class Routing(NamedTuple):
    hidden: Tensor
    """The decoder's output. Whatever is computed from that must be computed from this."""
    aux_loss: Tensor | None
    expert_load: Tensor
    """[routed layers, experts]: the real tokens that each expert was given."""


class RouterStats:
    """Collects what the routers of one forward do on this rank. Not a dataclass, which FSDP2 would copy."""

    def __init__(
        self, sync: BatchSync, *, keeps_logits: bool, with_aux_loss: bool = True, loads: dict[Any, Tensor] | None = None
    ) -> None:
        """It covers the real tokens of the ranks that have met in `sync`. It adds this rank's own load to `loads`."""
        self._sync, self.with_aux_loss, self._loads = sync, with_aux_loss and sync.with_aux_loss, loads
        self._sums: dict[Hashable, Tensor] = {}
        self._logits: list[Tensor] | None = [] if keeps_logits else None
        self._is_open = True
        self.pending: dict[Hashable, Tensor] = {}
        """For each layer that this backward has yet to pass, the gradient of each expert's summed probability."""
        self.earlier: Tensor | None = None
        """What `hand_on` gave on the stage before this one."""
        self.sums_gradient: Tensor | None = None
        """That gradient, once backward has begun, for the stage before."""

    # A compiler would trace backward now, when the gradients are not yet known.
    @torch.compiler.disable
    def record(self, layer: Hashable, output: Tensor, logits: Tensor, chosen: Tensor) -> Tensor:
        """Takes a router's [held tokens, experts] and [held tokens, top k], and gives its layer's `output` back."""
        if self._is_open:  # checkpointing runs a layer again
            self._sums[layer] = self._count(logits.detach()[: self.rows], chosen[: self.rows])
            if self._loads is not None:
                self._loads[layer] = self._sums[layer][0] + self._loads.get(layer, 0)
            if self._logits is not None:
                self._logits.append(logits)
        if self.with_aux_loss and logits.requires_grad:
            return _AddRouterGradient.apply(output, logits, self, layer)
        return output

    @property
    def rows(self) -> int:
        """Of this rank, without a filler."""
        return self._sync.local_tokens if self._sync.local_copies is None else len(self._sync.local_copies)

    def copies(self, device: torch.device) -> Tensor | None:
        """[rows, 1], unless each counts once. A shared token counts for each document, and a hole for none."""
        return None if self._sync.local_copies is None else self._sync.local_copies.to(device)[:, None]

    def take_logits(self) -> list[Tensor]:
        """The graph holds this object, which therefore must not go on holding a part of the graph."""
        logits, self._logits = self._logits or [], None
        return logits

    def _count(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The load, then the load-balancing loss's counts and probabilities. fp64 keeps the counts exact."""
        sums = logits.new_zeros(3, logits.shape[1], dtype=torch.float64)
        copies = self.copies(logits.device)
        sums[0] = _histogram(chosen, copies, logits.shape[1])
        if self.with_aux_loss:
            # A router with a bias or with groups may choose otherwise, but transformers counts the largest logits.
            sums[1] = _histogram(logits.topk(chosen.shape[1], sorted=False).indices, copies, logits.shape[1])
            sums[2] = (_probabilities(logits) if copies is None else _probabilities(logits) * copies).sum(0)
        return sums

    def hand_on(self) -> Tensor | None:
        """Ends the count. Gives this rank's [routed layers so far, 3, experts], if there are any."""
        self._is_open = False
        layers = [*(() if self.earlier is None else self.earlier), *self._sums.values()]
        return torch.stack([sums.to(layers[-1].device) for sums in layers]) if layers else None

    def set_gradient(self, sums_gradient: Tensor) -> None:
        """Before backward reaches this rank's layers."""
        self.sums_gradient, self.pending = sums_gradient, dict.fromkeys(self._sums, sums_gradient)

    @torch.compiler.disable
    def close(self, hidden: Tensor) -> Routing:
        """One collective, over those ranks."""
        sums = self.hand_on()
        assert sums is not None
        ranks = self._sync.size
        if ranks > 1:
            sums = sums.to(self._sync.mesh.device)
            dist.all_reduce(sums, group=self._sync.group)
        sums = sums.to(hidden.device)
        load = sums[:, 0].long()
        if not self.with_aux_loss:
            return Routing(hidden, None, load)
        _, counts, probabilities = sums.sum(0)
        sums_gradient = counts * (len(counts) / max(len(sums) * self._sync.counts.total, 1) ** 2)
        value = (sums_gradient @ probabilities).to(accumulator_dtype(hidden.dtype))
        # The ranks' gradients are averaged, but their parts of the sum must add up.
        hidden, value = _AttachLoss.apply(hidden, value, sums_gradient * ranks, self)
        return Routing(hidden, value, load)


def _histogram(indices: Tensor, copies: Tensor | None, size: int) -> Tensor:
    # `bincount` would make the host wait for the device.
    flat = indices.flatten().long()
    weights = torch.ones_like(flat) if copies is None else copies.expand_as(indices).flatten()
    return flat.new_zeros(size).scatter_add_(0, flat, weights)


def _probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1, dtype=accumulator_dtype(logits.dtype))


class _AttachLoss(torch.autograd.Function):
    """Ties the loss to the decoder's output, so that backward learns the loss's weight before it reaches a layer."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, value: Tensor, sums_gradient: Tensor, router_stats: RouterStats
    ) -> tuple[Tensor, Tensor]:
        ctx.sums_gradient, ctx.router_stats = sums_gradient, router_stats
        return hidden.detach(), value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, hidden_gradient: Tensor, weight: Tensor) -> tuple[Tensor | None, ...]:
        ctx.router_stats.set_gradient(ctx.sums_gradient * weight)
        return hidden_gradient, None, None, None


class _AddRouterGradient(torch.autograd.Function):
    """Passes a layer's output on, and in backward gives its router's logits the load-balancing loss's gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, logits: Tensor, router_stats: RouterStats, layer: Hashable) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.router_stats, ctx.layer = router_stats, layer
        return output.detach()  # `output` itself would come back as a view, which may not be changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A backward from an earlier layer's hidden states never passed the loss.
        if (sums_gradient := ctx.router_stats.pending.pop(ctx.layer, None)) is None:
            return output_gradient, None, None, None
        probabilities = _probabilities(*ctx.saved_tensors)
        # Softmax ignores a constant. With even counts that is nearly all of the gradient, and would cost precision.
        weighted = probabilities * (sums_gradient - sums_gradient.mean()).to(probabilities)
        gradient = weighted - probabilities * weighted.sum(1, keepdim=True)
        gradient[ctx.router_stats.rows :] = 0
        if (copies := ctx.router_stats.copies(gradient.device)) is not None:
            gradient[: len(copies)] *= copies
        return output_gradient, gradient, None, None
