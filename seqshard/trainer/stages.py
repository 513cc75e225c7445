"""The part of `Trainer` that takes a step's batches through the stages together, so that all stages have work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from seqshard.parallel.mesh import Mesh
from seqshard.parallel.pipeline import from_last_stage
from seqshard.patches.parallelize import transformers_model
from seqshard.patches.pipeline.micro_batches import pass_through_stages
from seqshard.patches.pipeline.split import mesh_of
from seqshard.trainer.sharding.base import Weights

Batch = dict[str, Any]


class StagingTrainer(transformers.Trainer):
    mesh: Mesh
    _weights: Weights
    _splits_layers = True
    """Whether this kind of trainer works at pp > 1."""
    _given_mesh: Mesh | None = None
    _waiting: list[Batch]
    """This step's batches so far."""

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The whole model may not fit, so a stage is moved once it has been cut out."""
        mesh = self._given_mesh or mesh_of(transformers_model(model))
        if mesh is None or mesh.pp_size == 1:
            super()._move_model_to_device(model, device)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """At pp > 1, the step's last call runs all its batches, and gives the sum of their losses."""
        if self.mesh.pp_size == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        self._waiting.append(inputs)
        if len(self._waiting) < self.current_gradient_accumulation_steps:
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        losses = self._through_stages(self.model, self._before_stages(batches), step, trains=True)
        self._weights.reduce_gradients()
        total = torch.stack(losses).sum().item() if self.mesh.is_last_stage else None
        return torch.tensor(from_last_stage(total, self.mesh), device=self.args.device)

    @property
    def _batches_at_once(self) -> int:
        """In an evaluation. With this many, a stage waits for at most an eighth of the time."""
        return 1 + 7 * (self.mesh.pp_size - 1)

    def _evaluate_each(self, batches: Sequence[Batch], compute: Callable[[Batch], Any]) -> list[Any]:
        """None for each on the stages before the last."""
        if self.mesh.pp_size == 1:
            return list(map(compute, batches))
        return self._through_stages(self.model, self._before_stages(batches), compute)

    def _before_stages(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """A loss may call the model once, so whatever it needs of other forwards is added to the batches here."""
        return batches

    def _through_stages(
        self, model: nn.Module, batches: Sequence[Batch], compute: Callable[[Batch], Any], *, trains: bool = False
    ) -> list[Any]:
        autocasts = self.accelerator.mixed_precision != "no"
        return pass_through_stages(transformers_model(model), batches, compute, trains=trains, autocasts=autocasts)
