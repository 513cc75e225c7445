"""Stop before a loss or a gradient that is not finite reaches the weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType
from torch import Tensor

from seqshard.errors import NonFiniteError
from seqshard.patches.state import shadowed
from seqshard.trainer.sharding.base import ShardingStrategy


class FiniteCheck:
    """A step waits for the device once, for its losses and its gradient's norm together."""

    def __init__(self, sharding: ShardingStrategy, step: Callable[[], int]) -> None:
        self._sharding, self._step, self._accelerator = sharding, step, sharding.accelerator
        self._losses: list[Tensor] = []

    def watching(self) -> AbstractContextManager[None]:
        """Stands in for the accelerator's `backward`, which any `training_step` gives its loss."""
        self._losses = []
        return shadowed(self._accelerator, "backward", partial(self._backward, self._accelerator.backward))

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        self._losses.append(loss.detach())
        if self._accelerator.distributed_type == DistributedType.DEEPSPEED and self._accelerator.sync_gradients:
            # DeepSpeed steps within this backward, unless the gradient's norm is not finite.
            self.check(0.0)
        backward(loss, **options)

    def check(self, norm: Tensor | float) -> None:
        """Of the losses since the last call, and of the gradient's norm. Every rank must make this call."""
        device, losses, self._losses = self._sharding.mesh.device, self._losses, []
        values = [torch.as_tensor(value).to(device, torch.float32).sum() for value in (sum(losses), norm)]
        # A subclass's loss may differ by replica, and only the last stage has one. A sum keeps what is not finite.
        dist.all_reduce(sums := torch.stack(values) / dist.get_world_size())
        bad_loss, bad_norm = (~sums.isfinite()).tolist()
        # Under fp16's loss scale such a step is skipped on purpose, and the scale is lowered.
        if bad_loss or (bad_norm and not self._sharding.loss_scale()):
            name, value = ("loss", sums[0]) if bad_loss else ("gradient's norm", sums[1])
            raise NonFiniteError(
                f"The {name} is {value.item()} in step {self._step()}, so the step was not taken. Lower the learning "
                "rate, use bf16 or fp32 and not fp16, and check that step's samples and the model's weights."
            )
