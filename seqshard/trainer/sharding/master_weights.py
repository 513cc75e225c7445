"""An optimizer for bf16 weights that loses no update to rounding."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from seqshard.parallel.balance import distribute_by_cost


class MasterWeights(Optimizer):
    """Steps an `inner` optimizer on fp32 copies of the weights, each of which one rank keeps with its state.

    A step of 1e-5 would leave most bf16 weights as they were: they have 8 bits. The gradients must be the same
    on all `ranks`, as DDP leaves them. Checkpoints read `inner` and `masters`; `state_dict` holds neither.
    With `offload`, the copies and their state are on the host, and are stepped there.
    """

    def __init__(
        self,
        params: Any,
        inner: type[Optimizer],
        ranks: dist.ProcessGroup | None = None,
        offload: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, options)
        self._make_inner, self._ranks, self._offload = inner, ranks, offload

    @cached_property
    def _owners(self) -> dict[Tensor, int]:
        weights = [weight for group in self.param_groups for weight in group["params"]]
        ranks = distribute_by_cost([weight.numel() for weight in weights], dist.get_world_size(self._ranks))
        return dict(zip(weights, ranks, strict=True))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("MasterWeights takes no closure. Call backward before step.")
        for ours, theirs in zip(self.param_groups, self.inner.param_groups, strict=True):
            theirs["lr"] = ours["lr"]
        # One at a time, so that only one gradient is held in fp32.
        for weight, master in self.masters.items():
            if weight.grad is not None:
                master.grad = weight.grad.to(master.device, torch.float32)
                self.inner.step()
                master.grad = None
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Round the masters into every rank's weights."""
        for weight, master in self.masters.items():
            weight.copy_(master)
        # One rank has no one to tell, and with a device_map NCCL would start on each of its devices.
        for weight, owner in self._owners.items() if dist.get_world_size(self._ranks) > 1 else ():
            dist.broadcast(weight.detach(), group=self._ranks, group_src=owner)

    @cached_property
    def masters(self) -> dict[Tensor, Tensor]:
        """This rank's. Made on first use, by which the weights are on their device and equal on all ranks."""
        mine = (weight for weight, owner in self._owners.items() if owner == dist.get_rank(self._ranks))
        return {
            weight: weight.detach().to("cpu" if self._offload else weight.device, torch.float32, copy=True)
            for weight in mine
        }

    @cached_property
    def inner(self) -> Optimizer:
        groups = [
            {**group, "params": [self.masters[weight] for weight in group["params"] if weight in self.masters]}
            for group in self.param_groups
        ]
        return self._make_inner(groups, **self.defaults)
