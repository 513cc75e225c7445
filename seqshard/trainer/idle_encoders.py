"""Leave an encoder out of an optimizer step that had no media for it.

In one process its gradients would be None. Here it runs on a dummy, as DDP, FSDP2 and ZeRO wait for every gradient,
and on those zeros weight decay and momentum would move it.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers import TrainerCallback

from seqshard.patches.batch import Vision
from seqshard.patches.state import patch_of
from seqshard.trainer.sharding.base import ShardingStrategy, Slot
from seqshard.trainer.sharding.zero import ZeROStrategy

_START_AT_ZERO = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg")


class IdleEncoders(TrainerCallback):
    """A weight that has a gradient all the same, as from a script's own loss, takes its step."""

    def __init__(self, vision: Vision, sharding: ShardingStrategy) -> None:
        self._vision, self._sharding, self._patch = vision, sharding, patch_of(vision.host)
        self._kept: list[tuple[Slot, slice, dict[str | None, Tensor | None]]] = []
        """During a step of ZeRO: ranges of a slot, with their weights under None and their state. None for zeros."""

    def _idle(self) -> dict[str, Tensor]:
        """Alike on all ranks of the stage."""
        (family, host), fed = self._vision, self._patch.fed_encoders
        encoders = family.encoders(host.config)
        used = [encoder for index, encoder in enumerate(encoders) if fed >> index & 1]
        if len(used) == len(encoders):
            return {}
        idle = family.encoder_weights(host) - set(host.parameters(recurse=False) if used else ())
        idle -= {weight for encoder in used for module in encoder.modules(host) for weight in module.parameters()}
        if not any(weight.requires_grad for weight in idle):
            return {}
        return {name: weight for name, weight in self._sharding.trained().items() if weight in idle}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._patch.fed_encoders = 0
        if isinstance(self._sharding, ZeROStrategy):
            slots = self._sharding.slots(None)
            for optimizer in {slot.optimizer for slot in slots}:
                optimizer.register_step_pre_hook(partial(self._keep, slots))
                optimizer.register_step_post_hook(self._restore)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        idle = {} if isinstance(self._sharding, ZeROStrategy) else self._idle()
        if not (gradients := {weight: weight.grad for weight in idle.values() if weight.grad is not None}):
            return
        mesh, shards = (
            self._sharding.mesh,
            [one.to_local() if isinstance(one, DTensor) else one for one in gradients.values()],
        )
        norms = torch.stack([norm.to(mesh.device, torch.float32) for norm in torch._foreach_norm(shards, 1)])
        if self._sharding.is_sharded:
            dist.all_reduce(norms, group=mesh.stage_group)
        for weight, norm in zip(gradients, norms.tolist(), strict=True):
            if norm == 0:
                weight.grad = None

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._patch.fed_encoders = 0

    def _keep(self, slots: list[Slot], optimizer: Optimizer, *_: Any) -> None:
        """ZeRO steps runs of weights as one tensor, so their part is put back. It waits on the host, which has room."""
        idle, stepped = self._idle(), {weight for group in optimizer.param_groups for weight in group["params"]}
        self._kept = []
        for slot in slots if idle else ():
            if slot.tensor not in stepped or slot.tensor.grad is None:
                continue
            for span in slot.spans:
                place = slice(span.offset, span.offset + span.length)
                if span.name in idle and not slot.tensor.grad.view(-1)[place].any():
                    parts = _parts(slot, place).items()
                    self._kept.append(
                        (slot, place, {key: one.to("cpu", copy=True) if one.any() else None for key, one in parts})
                    )

    def _restore(self, *_: Any) -> None:
        kept, self._kept = self._kept, []
        for slot, place, before in kept:
            for key, values in _parts(slot, place).items():
                if (old := before.get(key)) is not None:
                    values.copy_(old)
                elif key in before or key in _START_AT_ZERO:
                    values.zero_()


def _parts(slot: Slot, place: slice) -> dict[str | None, Tensor]:
    tensors = {None: slot.tensor, **slot.optimizer.state.get(slot.tensor, {})}
    return {
        key: one.detach().view(-1)[place]
        for key, one in tensors.items()
        if isinstance(one, Tensor) and one.shape == slot.tensor.shape
    }
