"""Pipeline parallelism: a step's micro-batches go through the stages together, so that all stages have work.

The ranks of a stage hold the same weights, and average their gradients here. DDP cannot do that: it expects each
forward's backward before the next forward.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from seqshard.parallel.mesh import Mesh
from seqshard.parallel.optimizers import check_on_stages
from seqshard.parallel.pipeline import from_all_stages, from_last_stage
from seqshard.patches.pipeline.micro_batches import pass_through_stages
from seqshard.patches.state import patch_of
from seqshard.patches.structure import transformers_model
from seqshard.trainer.optimizers.owners import OwnedSteps
from seqshard.trainer.sharding.base import Batch, Prepare, ShardingStrategy

_BUCKET_ELEMENTS = 2**23


class PipelineStrategy(ShardingStrategy):
    """The first stage owns a tied weight. The last has a copy, which sends its gradient there and takes no step."""

    def __init__(self, model: nn.Module, mesh: Mesh, accelerator: Any) -> None:
        super().__init__(model, mesh, accelerator)
        inner = transformers_model(model)
        stage = patch_of(inner).stage
        assert stage is not None
        self._ranges = stage.ranges
        prefix = next(f"{name}." if name else "" for name, module in model.named_modules() if module is inner)
        end = {0: 0, mesh.pp_size - 1: 1}.get(mesh.pp_rank)
        self._tied = {} if end is None else {inner.get_parameter(pair[end]): prefix + pair[0] for pair in stage.tied}
        """Each with its name on the first stage."""
        self._copies = self._tied if mesh.is_last_stage else {}
        self._hook: Any = None
        self._waiting: list[Batch] = []
        """This step's micro-batches so far."""
        self.evaluation_batches = 1 + 7 * (mesh.pp_size - 1)  # so that a stage waits for at most an eighth of the time

    def __str__(self) -> str:
        return "layers " + ", ".join(f"[{layers.start}, {layers.stop})" for layers in self._ranges)

    def place(self) -> None:
        if self._is_placed:
            return
        self._is_placed = True
        # As DDP does: a new adapter may have been drawn by each rank.
        self.hold_frozen(self.model)
        self._share_tied(frozen_too=True)
        # This gives it accelerate's autocast, and keeps `prepare` from wrapping it later.
        self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def evaluating(self) -> AbstractContextManager[Any]:
        self.place()
        return super().evaluating()

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        """One that the script made may also hold the other stages' weights."""
        if not isinstance(optimizer, OwnedSteps):  # which steps one weight at a time
            check_on_stages(optimizer, self.mesh.device)
        own = set(self.model.parameters()) - set(self._copies)
        for group in optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight in own]
        optimizer = super().adopt(optimizer)
        if self._hook is not None:
            self._hook.remove()
        self._hook = optimizer.register_step_post_hook(lambda *_: self._share_tied())
        return optimizer

    def start_step(self) -> None:
        self._waiting = []

    def train(self, batch: Batch, step: Callable[[Batch], Tensor], batch_count: int, prepare: Prepare) -> Tensor:
        """The step's last call runs all its micro-batches, and gives the sum of their losses."""
        self._waiting.append(batch)
        if len(self._waiting) < batch_count:
            return torch.zeros((), device=self.mesh.device)
        batches, self._waiting = self._waiting, []
        losses = self.run_forwards(self.model, prepare(batches), step, trains=True)
        self._reduce_gradients()
        total = torch.stack(losses).sum().item() if self.mesh.is_last_stage else None
        return torch.tensor(from_last_stage(total, self.mesh), device=self.mesh.device)

    def evaluate(self, batches: Sequence[Batch], compute: Callable[[Batch], Any], prepare: Prepare) -> list[Any]:
        return self.run_forwards(self.model, prepare(batches), compute)

    def run_forwards(
        self, model: nn.Module, batches: Sequence[Batch], compute: Callable[[Batch], Any], *, trains: bool = False
    ) -> list[Any]:
        autocasts = self.accelerator.mixed_precision != "no"
        return pass_through_stages(transformers_model(model), batches, compute, trains=trains, autocasts=autocasts)

    def _share_tied(self, frozen_too: bool = False) -> None:
        for weight in self._tied:
            if frozen_too or weight.requires_grad:
                self._pass_between_ends(weight.detach(), from_first=True)

    def _check_ends_agree(self) -> None:
        """Freezing the embeddings of a split model does not reach the head's copy, and the ends would wait in vain."""
        first, *_, last = from_all_stages({name: one.requires_grad for one, name in self._tied.items()}, self.mesh)
        if name := next((name for name in first if first[name] != last[name]), None):
            raise ValueError(
                f"{name} is tied to the head, but only one of the two is frozen. At pp > 1, freeze or thaw it before "
                "parallelize or Trainer splits the model."
            )

    def _pass_between_ends(self, tensor: Tensor, *, from_first: bool) -> None:
        group, other = self.mesh.pp_group, self.mesh.pp_size - 1 - self.mesh.pp_rank
        if from_first == (self.mesh.pp_rank == 0):
            dist.send(tensor, group=group, group_dst=other)
        else:
            dist.recv(tensor, group=group, group_src=other)

    @torch.no_grad()
    def _reduce_gradients(self) -> None:
        self._check_ends_agree()
        for weight in (weight for weight in self._tied if weight.requires_grad):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            if weight in self._copies:
                self._pass_between_ends(gradient, from_first=False)
                weight.grad = None
            else:
                self._pass_between_ends(from_head := torch.empty_like(gradient), from_first=False)
                weight.grad = gradient.add_(from_head)
        weights = [weight for weight in self.trained().values() if not self.is_split(weight)]
        if self.mesh.stage_size > 1 and weights:
            self._average(weights)

    def _average(self, weights: list[Tensor]) -> None:
        group = self.mesh.stage_group
        # A weight that no rank has used keeps no gradient, so that weight decay passes it by, as in one process.
        users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32).to(self.mesh.device)
        dist.all_reduce(users, group=group)
        gradients = []
        for weight in (weight for weight, count in zip(weights, users.tolist(), strict=True) if count):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            gradients.append(weight.grad.view(-1))
        for bucket in _buckets(gradients):
            flat = torch.cat(bucket) if bucket[1:] else bucket[0]
            dist.all_reduce(flat.div_(self.mesh.stage_size), group=group)
            if bucket[1:]:
                torch._foreach_copy_(bucket, flat.split([len(gradient) for gradient in bucket]))

    def trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in super().trained().items() if weight not in self._copies}

    def slots_changed(self, optimizer: Any) -> None:
        super().slots_changed(optimizer)
        self._share_tied(frozen_too=True)

    def _names_elsewhere(self) -> dict[Tensor, str]:
        return dict(self._copies)


def _buckets(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Small ones of one dtype share a collective. A large one goes alone, and so is not copied."""
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        bucket: list[Tensor] = []
        size = 0
        for gradient in (gradient for gradient in gradients if gradient.dtype == dtype):
            if bucket and size + len(gradient) > _BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
            bucket.append(gradient)
            size += len(gradient)
        yield bucket
